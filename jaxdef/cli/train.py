"""`jaxdef train`: train a built-in architecture, and save it as a run."""

import dataclasses
from pathlib import Path

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.flags import ClusterFlags, DataFlags, RunFlags
from jaxdef.cli.settings import check_seed, override


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    """The network, and how to train it."""

    # small-cnn, medium-cnn, fast-cnn, fast-cnn-narrow, fast-cnn-wide, small-vgg, small-wrn,
    # small-vit, substitute, resnet18, resnet34, resnet20, resnet56, resnet56-v2, vgg16, wrn28 or
    # vit-tiny.
    arch: str
    # Passes over the training images.
    epochs: int = 10
    # Images in each training step.
    batch_size: int = 64
    # Other fields of the recipe, such as optimizer=sgd learning_rate=0.1 shift=4 flip=true
    # precision=bfloat16.
    set: tuple[str, ...] = ()


def train(data: DataFlags, training: TrainingFlags, run: RunFlags, device: ClusterFlags) -> None:
    """Train a classifier. Its run's folder can then be passed as --model."""
    if device.distributed:
        join_cluster()

    from jaxdef.adapters.checkpoints import MODEL_FOLDER, write_checkpoint
    from jaxdef.core.metrics import proportion
    from jaxdef.models.network import Blueprint
    from jaxdef.report.results import Results
    from jaxdef.report.workspace import workspace
    from jaxdef.search.predict import predict
    from jaxdef.training import supervised
    from jaxdef.training.recipe import Recipe

    check_seed(run.seed)
    arch = training.arch
    recipe = override(Recipe(training.epochs, training.batch_size), training.set)
    dataset = data.load()
    Blueprint(arch, dataset.image_shape, dataset.num_classes)  # Refuses an unknown name.
    arguments = dataset.train.pixels, dataset.train.labels, arch, recipe
    with workspace(run.out, [Path(MODEL_FOLDER)]) as space:
        network = space.stages.run(
            "train", supervised.train, *arguments, num_classes=dataset.num_classes, seed=run.seed
        )
        results = Results()
        correct = predict(network, dataset.test.pixels).label == dataset.test.labels
        results.add(arch, "clean", "none", "clean_accuracy", proportion(correct))
        settings = {"arch": arch, "recipe": dataclasses.asdict(recipe)}

        def write(folder: Path) -> None:
            write_checkpoint(folder / MODEL_FOLDER, network, {"class_names": dataset.class_names})

        space.finish("train", dataset.name, run.seed, settings, results, write)
