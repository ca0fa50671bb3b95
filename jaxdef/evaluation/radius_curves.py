"""An evaluation's curves of accuracy against radius, kept as each image's least distance."""

from typing import TYPE_CHECKING

import numpy as np

from jaxdef.report.results import Results
from jaxdef.search.least_distance import least_distances, minimal_within
from jaxdef.search.warning_signs import check_missing_examples

if TYPE_CHECKING:
    from jaxdef.evaluation.summary import Summary


def add_least_distances(results: Results, summary: "Summary") -> None:
    """As `least/ATTACK`, and `least/all` for the closest of any attack's examples."""
    evaluation, curves = summary.evaluation, {}
    random = any(x[0].tally.luck for x in summary.finished.values())
    distances = {name: least_distances(x) for name, x in summary.outcomes.items()}
    for name, attack in summary.attacks.items():
        within = minimal_within(attack, summary.threat, evaluation.options.stop_early, random)
        # A transferred example is the closest only on its sources.
        if within and not evaluation.transfers(attack):
            curves[f"least/{name}"] = distances[name]
            missing = check_missing_examples(distances[name], within)
            results.warnings += [str(x._within(name)) for x in missing]
    if curves:
        results.arrays |= curves | {"least/all": np.min([*distances.values()], 0)}
