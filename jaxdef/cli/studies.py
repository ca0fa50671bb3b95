"""What the commands that run a study share."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxdef.cli.model_flags import parse_normalisation, with_normalise
from jaxdef.cli.settings import check_seed, override
from jaxdef.core.errors import InputError

if TYPE_CHECKING:
    from jaxdef.adapters.normalisation import Normalisation
    from jaxdef.data import Dataset
    from jaxdef.report.results import Results
    from jaxdef.studies import Study


def data_for(model: str | None, data: str, **flags: Any) -> "Dataset":
    """`flags` go with `--data`, which is brought to a model that names its size or classes."""
    from jaxdef.adapters.datasets import load_data
    from jaxdef.adapters.named import is_named

    knows_classes = model is not None and (is_named(model) or Path(model).is_dir())
    return load_data(data, model=model if knows_classes else None, **flags)


def _normalised_models(
    options: dict[str, Any], dataset: "Dataset", step: "Normalisation"
) -> dict[str, Any]:
    """The study's `victim` and `sources`, opened, with --normalise in front."""
    from jaxdef.studies.entries import is_ready, opened

    victim, sources = options["victim"], options.get("sources", ())
    specs = [*sources] if victim is None else [victim, *sources]
    models = [opened(x, dataset.class_names, [], False) for x in specs]
    if not (models and all(map(is_ready, models))):
        raise InputError("--normalise is for a trained model of your own; name it with --victim")
    models = with_normalise(specs, models, step)
    found = {} if victim is None else {"victim": models.pop(0)}
    return found | {"sources": models} if sources else found


def open_study(
    kind: Any,
    data: str,
    flags: dict[str, Any],
    preset: str,
    set: Sequence[str],
    normalise: Sequence[str],
    **options: Any,
) -> Any:
    from jaxdef.storage.runs.workspace import cache_compilations
    from jaxdef.studies.entries import name_of

    check_seed(options["seed"])
    normalisation = parse_normalisation(normalise)
    cache_compilations()
    dataset = data_for(options["victim"], data, **flags)
    changes = vars(override(kind._preset_for(preset, dataset), set)) if set else {}
    if normalisation is None:
        return kind(dataset, preset, **options, **changes)
    models = _normalised_models(options, dataset, normalisation)
    study = kind(dataset, preset, **(options | models), **changes)
    study._settings["normalise"] = str(normalisation)
    if options["victim"]:
        study._settings["victim"] = name_of(options["victim"])
    return study


def run_in(
    out: Path,
    command: str,
    study: "Study",
    run: Callable[[], "Results"],
    products: Iterable[Path] = (),
    write: Callable[[Path, "Results"], None] = lambda folder, results: None,
    outdated: Iterable[Path] = (),
) -> None:
    from jaxdef.storage.runs.workspace import workspace

    with workspace(out, products) as space:
        study._stages = space.stages
        results = study._run(run)
        about = command, study.data.name, study.seed, results._origin["settings"], results
        space.finish(*about, lambda folder: write(folder, results), outdated)
