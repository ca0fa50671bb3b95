"""What `jaxdef buzz`, `jaxdef detection` and `jaxdef demo` share: opening and running a study."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxdef.cli.flags import DataFlags, DeviceFlags, NormaliseFlag, RunFlags
from jaxdef.cli.normalise import with_normalise
from jaxdef.cli.settings import check_seed, override
from jaxdef.core.errors import InputError

if TYPE_CHECKING:
    from jaxdef.adapters.normalisation import Normalisation
    from jaxdef.data import Dataset
    from jaxdef.report.results import Results
    from jaxdef.studies import Study


@dataclasses.dataclass(frozen=True, kw_only=True)
class PresetFlags:
    """The size of the study."""

    # quick checks that everything runs; cpu uses all the data with small networks; paper has the
    # paper's networks and budgets, and needs an accelerator. For buzz, gpu is cpu with a far larger
    # network in guarded-anchor.
    preset: Literal["quick", "cpu", "gpu", "paper"]
    # Fields of the preset, such as recipe.epochs=20 recipe.batch_size=32. For buzz also
    # queries=5000, and for detection test_images=2000 kl_weight=0.1 cw.steps=100.
    set: tuple[str, ...] = ()
    # List the stages with an estimate of their time, and write nothing.
    dry_run: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class VictimFlags(NormaliseFlag):
    """Trained models of your own, in place of those that the study would train."""

    # The undefended classifier, as evaluate's --model takes it.
    victim: str | None = None


def _normalised_models(
    victim: str | None, sources: Sequence[str], dataset: "Dataset", step: "Normalisation"
) -> dict[str, Any]:
    """A study's keywords for --victim and --sources, opened with --normalise in front."""
    from jaxdef.studies.entries import is_ready, opened

    specs = [*sources] if victim is None else [victim, *sources]
    models = [opened(spec, dataset.class_names, [], False) for spec in specs]
    if not (models and all(map(is_ready, models))):
        raise InputError("--normalise is for a trained model of your own; name it with --victim")
    models = with_normalise(specs, models, step)
    keywords: dict[str, Any] = {}
    if victim is not None:
        keywords["victim"] = models.pop(0)
    if sources:
        keywords["sources"] = models
    return keywords


def open_study(
    study_class: Any,
    data: DataFlags,
    preset: PresetFlags,
    model: VictimFlags,
    run: RunFlags,
    device: DeviceFlags,
    **keywords: Any,
) -> Any:
    """Make a study from the shared flags. `keywords` are further arguments of its class."""
    from jaxdef.core.runtime.compilation_cache import cache_compilations
    from jaxdef.studies.entries import name_of

    check_seed(run.seed)
    normalisation = model.normalisation()
    cache_compilations()
    dataset = data.load(model.victim)
    keywords |= {"victim": model.victim, "seed": run.seed, "batch_size": device.batch_size}
    if preset.set:
        keywords |= vars(override(study_class._preset_for(preset.preset, dataset), preset.set))
    if normalisation is None:
        return study_class(dataset, preset.preset, **keywords)
    sources = keywords.get("sources", ())
    keywords |= _normalised_models(model.victim, sources, dataset, normalisation)
    study = study_class(dataset, preset.preset, **keywords)
    study._settings["normalise"] = str(normalisation)
    if model.victim:
        study._settings["victim"] = name_of(model.victim)
    return study


def run_in(
    out: Path,
    command: str,
    study: "Study",
    run: Callable[[], "Results"],
    products: Iterable[Path] = (),
    write: Callable[..., None] = lambda folder, results: None,
    outdated: Iterable[Path] = (),
) -> None:
    """Call `run` with the study's stages cached in `out`, and publish its results there.

    `write(folder, results)` adds the files `products`. Earlier files in `outdated` are removed.
    """
    from jaxdef.report.workspace import workspace

    with workspace(out, products) as space:
        study._stages = space.stages
        results = study._run(run)
        data, settings = study.data.name, results._settings
        write_products = functools.partial(write, results=results)
        space.finish(command, data, study.seed, settings, results, write_products, outdated)
