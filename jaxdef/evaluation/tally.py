"""What is left of an attack on a chunk once its examples are stored, and the sum over chunks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxdef.core.diagnostic import Diagnostic, merged
from jaxdef.core.images import for_display, to_bytes, to_float
from jaxdef.core.pytree import Pytree
from jaxdef.core.threat_models import strongest
from jaxdef.evaluation.chunks import Chunk
from jaxdef.search.outcome import Outcome

_SHOWN_IMAGES = 4
_COLUMNS = "label", "clean_prediction", "prediction", "success", "distance", "queries", "no_start"
# Transferred examples have none of these.
_SEARCH_COLUMNS = "abstained_queries", "stalled"


def _gallery(outcome: Outcome, images: np.ndarray) -> dict[str, np.ndarray]:
    """Images that the attack broke, from all over the chunk; if too few, others too."""
    correct = outcome.clean_prediction == outcome.label
    ranks = np.where(correct, ~outcome.success, 2)
    rows = np.argsort(ranks, kind="stable")[: max(_SHOWN_IMAGES, (ranks == 0).sum())]
    rows = rows[np.linspace(0, len(rows) - 1, min(_SHOWN_IMAGES, len(rows))).astype(int)]
    change = outcome.x_adv[rows] - to_float(images[rows])
    largest = np.abs(change).max((1, 2, 3), keepdims=True)
    gains = np.where(largest > 0, np.maximum(np.floor(0.5 / (largest + 1e-9) + 1e-3), 0.5), 1)
    before, after = for_display(images[rows], outcome.x_adv[rows])
    panels = np.stack([before, to_bytes(0.5 + gains * change), after], 1)
    return {"rows": rows, "gains": gains.ravel(), "panels": panels}


def _without_examples(outcome: Outcome) -> Outcome:
    apart = {name: _without_examples(x) for name, x in (outcome.by_threat_model or {}).items()}
    return outcome.replace(x_adv=outcome.x_adv[:0].copy(), by_threat_model=apart or None)


class Tally(Pytree, saved_as="tally"):
    outcome: Outcome
    """Without its examples."""
    gallery: dict[str, np.ndarray] | None
    """For the first chunk: rows, each one's image, magnified change and example, and the gains."""
    luck: tuple[np.ndarray, ...] | None
    """Under a random defense: the examples' harm, and the unchanged images' answers and harm."""

    @classmethod
    def of(cls, outcome: Outcome, chunk: Chunk) -> "Tally":
        gallery = None if chunk.evaluator.first else _gallery(outcome, chunk.evaluator.images)
        luck = (chunk.harm(outcome.x_adv), *chunk.left_alone) if chunk.baseline.random else None
        return cls(_without_examples(outcome), gallery, luck)


def worst_answers(tallies: Sequence[Tally]) -> np.ndarray:
    """Several attacks' answers on one chunk, for the worst case. An image may also stay as it is.

    A random defense gives each image one answer, or every attack would be a chance for luck.
    """
    answers = [x.outcome.prediction for x in tallies]
    if not (luck := next((x.luck for x in tallies if x.luck), None)):
        return np.array([*answers, tallies[0].outcome.clean_prediction])
    harms = [x.luck[0] if x.luck else x.outcome.success for x in tallies]
    chosen = np.argmax([*harms, luck[2]], 0)
    picked = np.array([*answers, luck[1]])[chosen, np.arange(len(chosen))]
    return np.tile(picked, (len(tallies) + 1, 1))


def _merged_diagnostics(outcomes: Sequence[Outcome]) -> list[Diagnostic]:
    totals = {"images": sum(len(x.label) for x in outcomes), "breaks": 0}
    for x in outcomes:
        broken = x.success & (x.clean_prediction == x.label)
        totals["breaks"] += broken.sum() + (0 if x.vanished is None else x.vanished.sum())
    return merged((diagnostic for x in outcomes for diagnostic in x.diagnostics), totals)


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    columns: dict[str, np.ndarray | None] = {}
    for name in (*_COLUMNS, "curve", *_SEARCH_COLUMNS):
        parts = [getattr(x, name) for x in outcomes]
        columns[name] = None if any(x is None for x in parts) else np.concatenate(parts)
    passes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, int))
    for name, *counts in (row for outcome in outcomes for row in outcome.passes):
        passes[name] += counts
    apart = defaultdict(list)
    for name, part in (x for y in outcomes for x in (y.by_threat_model or {}).items()):
        apart[name].append(part)
    whole = outcomes[0].replace(
        **columns,
        by_threat_model={name: joined(parts) for name, parts in apart.items()} or None,
        apart_rows=None,
        passes=tuple((name, *counts.tolist()) for name, counts in passes.items()),
        vanished=None,
        threat_model=strongest(x.threat_model for x in outcomes),
    )
    return whole._diagnosed(_merged_diagnostics(outcomes))


def columns_of(outcome: Outcome) -> dict[str, np.ndarray]:
    searched = [x for x in _SEARCH_COLUMNS if getattr(outcome, x) is not None]
    return {x: getattr(outcome, x) for x in (*_COLUMNS, *searched, "curve_queries", "curve")}
