"""Finding the `RunKind` that makes a given run's report."""

from collections.abc import Iterable, Sequence
from functools import partial

from jaxdef.report import registry
from jaxdef.report.evaluation.kind import EVALUATION
from jaxdef.report.glossary import Glossary, UserName
from jaxdef.report.plot import Plot
from jaxdef.report.run_kind import RunKind
from jaxdef.report.selection import SELECTION
from jaxdef.report.spelling import spelled, spelled_table
from jaxdef.report.table import Table
from jaxdef.report.training import TRAINING
from jaxdef.storage.runs.rows import PLAIN
from jaxdef.storage.runs.run import Run

_BUILT_IN = {"evaluate": EVALUATION, "train": TRAINING, PLAIN: SELECTION}


def all_kinds() -> dict[str, RunKind]:
    """Every kind of run, by command. This imports the packages that registered kinds."""
    kinds = dict(_BUILT_IN)
    for load in registry.loaders:
        kinds.update(load())
    return kinds


def kind_of(run: Run) -> RunKind:
    """The kind of a run. That of an unknown command simply lists the rows."""
    if run.command in _BUILT_IN:
        return _BUILT_IN[run.command]
    return all_kinds().get(run.command, SELECTION)


def headline_tables(run: Run) -> list[Table]:
    """A run's main tables, which the terminal and `Results` show."""
    return [spelled_table(run, table) for table in kind_of(run).headline_tables(run)]


def detail_tables(run: Run) -> list[Table]:
    return [spelled_table(run, table) for table in kind_of(run).detail_tables(run)]


def findings(run: Run) -> list[str]:
    return [spelled(run, paragraph) for paragraph in kind_of(run).findings(run)]


def plots(run: Run) -> list[Plot]:
    found = [plot for plot in kind_of(run).plots(run) if plot is not None]
    for plot in found if run.settings.get("spellings") else ():
        plot.reword(partial(spelled, run))
    return found


def glossary_for(runs: Sequence[Run], labels: Iterable[str] = ()) -> Glossary:
    """The glossary of a page about some runs, which also shows the user's `labels`."""
    # Selected rows may come from any kind of run, and one study may use another's detectors. So
    # every kind's terms apply, except to runs that hold nothing of any study.
    general_only = all(run.command in ("evaluate", "train") for run in runs)
    terms = [] if general_only else [kind.terms for kind in all_kinds().values()]
    names = [UserName(label) for label in labels]
    for run in runs:
        own = [UserName(run.data), *kind_of(run).user_names(run)]
        # A built-in entry has a spelling too if its name holds a point, and stays jaxdef's term.
        chosen = {name for name, _ in own} | set(run.distinct("threat_model"))
        spellings = run.settings.get("spellings", {})
        names += own + [UserName(spellings[name]) for name in spellings if name in chosen]
    return Glossary(terms, names, [name for run in runs for name in run.distinct("threat_model")])
