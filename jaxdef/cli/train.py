"""`jaxdef train`."""

import dataclasses
from pathlib import Path

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.data_flags import Classes, Crop, Interpolation, Labels, Resize, load_for_training
from jaxdef.cli.settings import check_seed, override


def train(
    data: str,
    arch: str,
    out: Path,
    epochs: int = 10,
    batch_size: int = 64,
    set: tuple[str, ...] = (),
    seed: int = 0,
    distributed: bool = False,
    resize: Resize = None,
    crop: Crop = None,
    interpolation: Interpolation = None,
    classes: Classes = None,
    labels: Labels = None,
) -> None:
    """Train a classifier, and save it where --model can find it.

    Args:
        data: sample, fashion_mnist, cifar10, cifar100, or a path.
        arch: small-cnn, medium-cnn, small-vgg, small-wrn, small-vit, substitute, resnet18,
            resnet34, resnet20, resnet56, resnet56-v2, vgg16, wrn28 or vit-tiny.
        out: The run's folder, which is then also the model's.
        epochs: Passes over the training images.
        batch_size: Images a step.
        set: Other fields of the recipe, such as optimizer=sgd learning_rate=0.1 shift=4 flip=true
            precision=bfloat16.
        seed: Fixes every random draw.
        distributed: Share the work with other processes that run this same command.
    """
    if distributed:
        join_cluster()

    from jaxdef.adapters.saved import MODEL_FOLDER
    from jaxdef.core.metrics import proportion
    from jaxdef.models.network import Blueprint
    from jaxdef.report.results import Results
    from jaxdef.search.predict import predict
    from jaxdef.storage.checkpoint import write_checkpoint
    from jaxdef.storage.runs.workspace import workspace
    from jaxdef.training import supervised
    from jaxdef.training.recipe import Recipe

    check_seed(seed)
    recipe = override(Recipe(epochs, batch_size), set)
    dataset = load_for_training(data, resize, crop, interpolation, classes, labels)
    Blueprint(arch, dataset.image_shape, dataset.num_classes)  # Refuses an unknown name.
    arguments = dataset.train.pixels, dataset.train.labels, arch, recipe
    with workspace(out, [Path(MODEL_FOLDER)]) as space:
        network = space.stages.run(
            "train", supervised.train, *arguments, num_classes=dataset.num_classes, seed=seed
        )
        results = Results()
        correct = predict(network, dataset.test.pixels).label == dataset.test.labels
        results.add(arch, "clean", "none", "clean_accuracy", proportion(correct))
        settings = {"arch": arch, "recipe": dataclasses.asdict(recipe)}

        def write(folder: Path) -> None:
            write_checkpoint(folder / MODEL_FOLDER, network, {"class_names": dataset.class_names})

        space.finish("train", dataset.name, seed, settings, results, write)
