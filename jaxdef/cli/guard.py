"""`jaxdef guard`."""

from pathlib import Path
from typing import Any

from jaxdef.cli.data_flags import Classes, Crop, Interpolation, Labels, Resize
from jaxdef.cli.model_flags import Normalise, parse_normalisation, with_normalise
from jaxdef.cli.settings import check_seed, parse_number
from jaxdef.cli.studies import data_for
from jaxdef.core.errors import InputError


def guard(
    model: str,
    data: str,
    out: Path,
    eps: str = "8/255",
    false_alarms: float = 0.05,
    surrogates: tuple[str, ...] = (),
    limit: int = 5000,
    seed: int = 0,
    resize: Resize = None,
    crop: Crop = None,
    interpolation: Interpolation = None,
    classes: Classes = None,
    labels: Labels = None,
    normalise: Normalise = (),
) -> None:
    """Fit the MRD detector to your model, so that `jaxdef predict` rejects adversarial images.

    Args:
        model: A checkpoint folder, file.py:function, timm:NAME, hf:NAME, or such a model's folder.
        data: sample, fashion_mnist, cifar10, cifar100, or a path. The model must not have trained
            on the test images: 60% of them fit the detector, 20% set its threshold, 20% measure it.
        out: The run's folder, which is then a --model for predict.
        eps: The L∞ radius to expect. The detector learns from a quarter of it to twice it.
        false_alarms: The share of clean images to reject.
        surrogates: Other models of the same classes, whose examples the detector learns from too;
            or none. By default two small ones are trained, if the data have a training split.
        limit: Use at most this many test images.
        seed: Fixes every random draw.
    """
    from jaxdef.adapters import as_defense
    from jaxdef.adapters.channels import with_models_channels
    from jaxdef.adapters.saved import MODEL_FOLDER
    from jaxdef.core.errors import collecting_warnings
    from jaxdef.core.warnings import show
    from jaxdef.data.dataset import in_memory
    from jaxdef.report.results import PLAIN
    from jaxdef.storage.checkpoint import write_checkpoint
    from jaxdef.storage.runs.workspace import cache_compilations, workspace
    from jaxdef.studies import guarding
    from jaxdef.studies.entries import name_of, opened
    from jaxdef.studies.study import checked_model

    check_seed(seed)
    if not 0 < (radius := parse_number(eps, "--eps")) <= 0.5:
        raise InputError(f"--eps is {eps}; pass a radius above 0 and up to 0.5, such as 8/255")
    if not 0 <= false_alarms < 1:
        raise InputError(f"--false-alarms is {false_alarms}; pass a share from 0 to below 1")
    normalisation = parse_normalisation(normalise)
    cache_compilations()
    flags: dict[str, Any] = {"resize": resize, "crop": crop, "interpolation": interpolation}
    flags |= {"classes": classes, "labels": labels, "limit": limit}
    with collecting_warnings():  # The dataset keeps its notes, for the report.
        dataset = data_for(model, data, **flags, lazy=True)
    names = model, *(x for x in surrogates if x != "none")
    models = [opened(x, dataset.class_names, [], False) for x in names]
    models = with_normalise(names, models, normalisation)
    dataset = with_models_channels(dataset, as_defense(models[0]))
    if len(test := in_memory(dataset.test)) < guarding.FEWEST_IMAGES:
        raise InputError(
            f"{dataset.name} gives {len(test)} test images; a detector needs at least "
            f"{guarding.FEWEST_IMAGES}, and is better with thousands"
        )
    notes = list(dataset._warnings)
    victim, *sources = (
        checked_model(name, x, dataset, test, notes) for name, x in zip(names, models, strict=True)
    )
    with workspace(out, [Path(MODEL_FOLDER)]) as space:
        show(notes)
        with collecting_warnings(show) as texts:
            if not surrogates and dataset._train is not None:
                design = dataset.num_classes, radius, guarding.SURROGATE_RECIPE, seed
                sources = guarding.train_surrogates(space.stages.run, dataset.train, *design)
            inputs = victim, test, sources, radius, false_alarms, seed
            guarded, results = guarding.guard_and_measure(space.stages.run, *inputs)
        results.warnings = [*dict.fromkeys([*notes, *texts, *results.warnings])]
        settings = {"model": name_of(model), "eps": radius, "false_alarms": false_alarms}
        settings |= {"normalise": str(normalisation)} if normalisation else {}
        settings["surrogates"] = [*map(name_of, surrogates)] or ["small-cnn"] * len(sources)

        def write(folder: Path) -> None:
            write_checkpoint(folder / MODEL_FOLDER, guarded, {"class_names": dataset.class_names})

        space.finish(PLAIN, dataset.name, seed, settings, results, write)
