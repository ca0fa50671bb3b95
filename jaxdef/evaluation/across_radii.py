"""Compares one model's cells across radii, since a larger radius should never help a defense."""

from collections import defaultdict
from collections.abc import Sequence

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.evaluation.summary import CellSummary
from jaxdef.search.warning_signs import check_radii
from jaxdef.storage.runs.settings import recorded


def _by_kind_of_threat(cells: Sequence[CellSummary]) -> list[dict[float, CellSummary]]:
    """Groups of cells whose threats differ only in the radius, each in rising order of that."""
    groups: dict[tuple[str, str], dict[float, CellSummary]] = defaultdict(dict)
    for cell in cells:
        other_settings = recorded(cell.threat) | {"eps": None}
        groups[cell.threat.name, str(other_settings)][cell.radius] = cell
    return [dict(sorted(group.items())) for group in groups.values()]


def compare_radii(cells: Sequence[CellSummary]) -> list[Diagnostic]:
    """Find the attacks that succeed less often at a larger radius, and correct the worst case.

    An example within a smaller radius lies within the larger too. So where some attack does worse,
    each cell of that threat gets `smaller_radii`, whose examples then count in its worst case. On a
    random model those could be chance successes, so there is only a warning.
    """
    count, is_random = len(cells[0].evaluation.test), cells[0].is_random
    found = []
    for by_radius in _by_kind_of_threat(cells):
        successes: dict[str, dict[float, int]] = defaultdict(dict)
        for radius, cell in by_radius.items():
            for name, outcome in cell.outcomes.items():
                successes[name][radius] = int(outcome.success.sum())
        drops = []
        for name, counts in successes.items():
            drops += [drop._within(name) for drop in check_radii(counts, count, is_random)]
        if drops and not is_random:
            for radius, cell in by_radius.items():
                cell.smaller_radii = [x for smaller, x in by_radius.items() if smaller < radius]
        found += drops
    return found
