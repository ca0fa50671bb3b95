"""What the commands that run a study share."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxdef.cli.settings import check_seed, override

if TYPE_CHECKING:
    from jaxdef.data import Dataset
    from jaxdef.report.results import Results
    from jaxdef.studies import Study


def data_for(model: str | None, data: str, **flags: Any) -> "Dataset":
    """`flags` go with `--data`, which is brought to a model that names its size or classes."""
    from jaxdef.adapters.datasets import load_data
    from jaxdef.adapters.named import is_named

    knows_classes = model is not None and (is_named(model) or Path(model).is_dir())
    return load_data(data, model=model if knows_classes else None, **flags)


def open_study(
    kind: Any, data: str, flags: dict[str, Any], preset: str, set: Sequence[str], **options: Any
) -> Any:
    from jaxdef.runs.workspace import cache_compilations

    check_seed(options["seed"])
    cache_compilations()
    dataset = data_for(options["victim"], data, **flags)
    changes = vars(override(kind._preset_for(preset, dataset), set)) if set else {}
    return kind(dataset, preset, **options, **changes)


def run_in(
    out: Path,
    command: str,
    study: "Study",
    run: Callable[[], "Results"],
    products: Iterable[Path] = (),
    write: Callable[[Path, "Results"], None] = lambda folder, results: None,
    outdated: Iterable[Path] = (),
) -> None:
    from jaxdef.runs.workspace import workspace

    with workspace(out, products) as space:
        study._stages = space.stages
        results = study._run(run)
        about = command, study.data.name, study.seed, results._origin["settings"], results
        space.finish(*about, lambda folder: write(folder, results), outdated)
