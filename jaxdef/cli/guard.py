"""`jaxdef guard`: fit a detector to a user's model, and save the two as one defense."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxdef.cli.flags import DataFlags, NormaliseFlag, RunFlags
from jaxdef.cli.normalise import with_normalise
from jaxdef.cli.settings import check_seed, parse_number
from jaxdef.core.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(NormaliseFlag):
    """The model to guard. The run's folder is afterwards a --model for predict and evaluate."""

    # A checkpoint folder, file.py:function, timm:NAME, hf:NAME, such a model's folder, or
    # FILE.onnx.
    model: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectorFlags:
    """How the detector is fitted.

    Four fifths of the test images fit it and set its threshold, and a fifth measure it. The model
    must not have trained on them.
    """

    # The L∞ radius to expect. The detector learns from an eighth of it to twice it.
    eps: str = "8/255"
    # The most clean images to reject, as a share, in whichever form they arrive.
    false_alarms: float = 0.05
    # Expect only images that were never compressed or resized. By default the detector is also
    # fitted to JPEG files and to resized images.
    lossless: bool = False
    # Other models of the same classes, whose examples the detector learns from too; or none. By
    # default two small ones are trained, if the data have a training split.
    surrogates: tuple[str, ...] = ()
    # Use at most this many test images.
    limit: int = 5000


def guard(model: ModelFlags, data: DataFlags, detector: DetectorFlags, run: RunFlags) -> None:
    """Fit the MRD detector to your model, so that `jaxdef predict` rejects adversarial images."""
    from jaxdef.adapters import as_defense
    from jaxdef.adapters.channels import with_models_channels
    from jaxdef.adapters.checkpoints import MODEL_FOLDER, write_checkpoint
    from jaxdef.adapters.model_records import named_sources
    from jaxdef.core.errors import collecting_warnings
    from jaxdef.core.output.warnings import show
    from jaxdef.core.runtime.compilation_cache import cache_compilations
    from jaxdef.data.dataset import in_memory
    from jaxdef.loading.saved import photo_notes
    from jaxdef.report.workspace import workspace
    from jaxdef.studies import guarding
    from jaxdef.studies.entries import name_of, opened
    from jaxdef.studies.guard.fitting import FEWEST_IMAGES, Plan, fit_guard, split
    from jaxdef.studies.guard.measuring import measure_guard
    from jaxdef.studies.study import checked_model

    check_seed(run.seed)
    radius, false_alarms = parse_number(detector.eps, "--eps"), detector.false_alarms
    if not 0 < radius <= 0.5:
        raise InputError(
            f"--eps is {detector.eps}; pass a radius above 0 and up to 0.5, such as 8/255"
        )
    if not 0 <= false_alarms < 1:
        raise InputError(f"--false-alarms is {false_alarms}; pass a share from 0 to below 1")
    normalisation = model.normalisation()
    cache_compilations()

    with collecting_warnings():  # The dataset keeps its warnings, which are shown below.
        dataset = data.load(model.model, limit=detector.limit, lazy=True)
    specs = [model.model, *(x for x in detector.surrogates if x != "none")]
    models = [opened(spec, dataset.class_names, [], False) for spec in specs]
    models = with_normalise(specs, models, normalisation)
    dataset = with_models_channels(dataset, as_defense(models[0]))
    test = in_memory(dataset.test)
    if len(test) < FEWEST_IMAGES:
        raise InputError(
            f"{dataset.name} gives {len(test)} test images; a detector needs at least "
            f"{FEWEST_IMAGES}, and is better with thousands"
        )
    notes = list(dataset._warnings)
    victim, *sources = (
        checked_model(spec, x, dataset, test, notes) for spec, x in zip(specs, models, strict=True)
    )

    with workspace(run.out, [Path(MODEL_FOLDER)]) as space:
        show(notes)
        with collecting_warnings(show) as later_notes:
            if not detector.surrogates and dataset._train is not None:
                sources = guarding.train_surrogates(
                    space.stages.run,
                    dataset.train,
                    dataset.num_classes,
                    radius,
                    guarding.SURROGATE_RECIPE,
                    run.seed,
                )
            fitting, held_out = split(test, run.seed)
            plan = Plan.of(fitting.pixels, radius, run.seed, detector.lossless)
            guarded = fit_guard(space.stages.run, victim, sources, fitting, plan, false_alarms)
            results = measure_guard(space.stages.run, guarded, sources, held_out, plan)
        if len(fitting) * false_alarms < 10:
            notes.append(
                f"Only {len(fitting)} images set the threshold, so the share of false alarms is "
                "rough."
            )
        results.warnings = list(dict.fromkeys([*notes, *later_notes, *results.warnings]))
        settings: dict[str, Any] = {
            "model": name_of(model.model),
            "eps": radius,
            "false_alarms": false_alarms,
            "forms": list(plan.forms),
            "fitting_images": len(fitting),
        }
        if normalisation:
            settings["normalise"] = str(normalisation)
        given = [name_of(spec) for spec in detector.surrogates]
        settings["surrogates"] = given or ["small-cnn" for _ in sources]

        card = next((source.card for source in named_sources(victim)), None)
        photos = photo_notes(data.options().chosen_fit(card), dataset.image_shape)

        def write(folder: Path) -> None:
            facts = {"class_names": dataset.class_names, **photos}
            write_checkpoint(folder / MODEL_FOLDER, guarded, facts)

        space.finish("guard", dataset.name, run.seed, settings, results, write)
