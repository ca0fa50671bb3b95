"""What a stage keeps of one attack on one chunk, and how the chunks' outcomes are joined."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxdef.core.diagnostic import Diagnostic, merged
from jaxdef.core.images import for_display, to_bytes, to_float
from jaxdef.core.pytree import Pytree
from jaxdef.core.threat_models import strongest
from jaxdef.evaluation.chunks import Chunk
from jaxdef.search.conclusive import AttackTest
from jaxdef.search.outcome import Outcome

_GALLERY_IMAGES = 4
# The fields of an `Outcome` that have one value for each image.
_COLUMNS = "label", "clean_prediction", "prediction", "success", "distance", "queries", "no_start"
# More such fields. Two are None for transferred examples, and the last is None without `survive`.
_OPTIONAL_COLUMNS = "abstained_queries", "stalled", "uncompressed_prediction"
# And those that only `Auto` sets. They are not published with the examples.
_AUTO_COLUMNS = "broken_at", "resubmitted"


def _gallery(outcome: Outcome, images: np.ndarray) -> dict[str, np.ndarray]:
    """A few examples for the report: their `rows`, and `panels` of image, change and example.

    Broken images are preferred, from all over the chunk, and then those that stayed correct. Each
    change is magnified by its factor in `gains`, to fill the range of the pixels.
    """
    correct = outcome.clean_prediction == outcome.label
    ranks = np.select([correct & outcome.success, correct], [0, 1], 2)
    rows = np.argsort(ranks, kind="stable")[: max(_GALLERY_IMAGES, (ranks == 0).sum())]
    rows = rows[np.linspace(0, len(rows) - 1, min(_GALLERY_IMAGES, len(rows))).astype(int)]
    change = outcome.x_adv[rows] - to_float(images[rows])
    largest = np.abs(change).max((1, 2, 3), keepdims=True)
    gains = np.where(largest > 0, np.maximum(np.floor(0.5 / (largest + 1e-9) + 1e-3), 0.5), 1)
    before, after = for_display(images[rows], outcome.x_adv[rows])
    panels = np.stack([before, to_bytes(0.5 + gains * change), after], 1)
    return {"rows": rows, "gains": gains.ravel(), "panels": panels}


def _without_examples(outcome: Outcome) -> Outcome:
    weaker = {name: _without_examples(x) for name, x in (outcome.by_threat_model or {}).items()}
    return outcome.replace(x_adv=outcome.x_adv[:0].copy(), by_threat_model=weaker or None)


class ChunkResult(Pytree, saved_as="chunk-result"):
    """One attack's result on one chunk, as the stage cache stores it."""

    outcome: Outcome
    """Without its examples, which are in `ExampleFiles`."""
    gallery: dict[str, np.ndarray] | None
    """Only the first chunk has one."""
    severity: np.ndarray | None = None
    """Under a random defense, each example's mean severity, by which the worst case is chosen."""
    unattacked: tuple[np.ndarray, np.ndarray] | None = None
    """Under a random defense, each unchanged image's answer and mean severity."""

    @classmethod
    def of(cls, outcome: Outcome, chunk: Chunk) -> Self:
        judge = chunk.judge
        gallery = _gallery(outcome, judge.images) if judge.first == 0 else None
        result = cls(_without_examples(outcome), gallery)
        if not judge.is_random:
            return result
        severity = chunk.severity(outcome.x_adv)
        return result.replace(severity=severity, unattacked=chunk.unattacked(severity))


class FinishedStage(NamedTuple):
    name: str
    """The attack and the digest of its inputs. It is the same in a grid and in a single run."""
    rows: range
    """The chunk's rows in the test split."""
    result: ChunkResult


def answers_for_worst_case(results: Sequence[ChunkResult]) -> np.ndarray:
    """The answers that count in one chunk's worst case: a row for each attack, and one for none.

    Under a random defense, each further attack would be one more try for a chance success. So there
    each image's most severe example is chosen first, and its one answer fills all the rows.
    """
    answers = [result.outcome.prediction for result in results]
    unattacked = next((x.unattacked for x in results if x.unattacked is not None), None)
    if unattacked is None:
        return np.array([*answers, results[0].outcome.clean_prediction])
    clean_answers, clean_severity = unattacked
    severities = [x.outcome.success if x.severity is None else x.severity for x in results]
    worst = np.argmax([*severities, clean_severity], 0)
    chosen = np.array([*answers, clean_answers])[worst, np.arange(len(worst))]
    return np.tile(chosen, (len(results) + 1, 1))


def _merged_diagnostics(outcomes: Sequence[Outcome]) -> list[Diagnostic]:
    """The chunks' diagnostics, with counts that are out of all the images and all the breaks."""
    images, breaks = 0, 0
    for outcome in outcomes:
        images += len(outcome.label)
        breaks += (outcome.success & (outcome.clean_prediction == outcome.label)).sum()
        if outcome.vanished is not None:
            breaks += outcome.vanished.sum()
    found = (diagnostic for outcome in outcomes for diagnostic in outcome.diagnostics)
    return merged(found, {"images": images, "breaks": breaks})


def join_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    """One outcome for all the chunks: their rows in order, and the sums of their counts.

    Whether it is inconclusive is decided afresh, since one chunk has too few images to tell.
    """
    columns: dict[str, np.ndarray | None] = {}
    for name in (*_COLUMNS, "curve", *_OPTIONAL_COLUMNS, *_AUTO_COLUMNS):
        parts = [getattr(outcome, name) for outcome in outcomes]
        columns[name] = None if any(x is None for x in parts) else np.concatenate(parts)
    passes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, int))
    weaker = defaultdict(list)
    for outcome in outcomes:
        for name, *counts in outcome.passes:
            passes[name] += counts
        for name, part in (outcome.by_threat_model or {}).items():
            weaker[name].append(part)
    naive = [outcome.naive for outcome in outcomes if outcome.naive]
    tests = [outcome.attack_test for outcome in outcomes if outcome.attack_test is not None]
    whole = outcomes[0].replace(
        **columns,
        by_threat_model={name: join_outcomes(parts) for name, parts in weaker.items()} or None,
        apart_rows=None,
        passes=tuple((name, *counts.tolist()) for name, counts in passes.items()),
        vanished=None,
        findings=tuple(dict.fromkeys(x for outcome in outcomes for x in outcome.findings)),
        remedies=tuple(dict.fromkeys(x for outcome in outcomes for x in outcome.remedies)),
        naive=tuple(map(sum, zip(*naive, strict=True))),
        side_work=" ".join(dict.fromkeys(x.side_work for x in outcomes if x.side_work)),
        protocol=tuple(dict.fromkeys(x for outcome in outcomes for x in outcome.protocol)),
        attack_test=sum(tests, AttackTest()) if tests else None,
        threat_model=strongest(outcome.threat_model for outcome in outcomes),
    )
    return whole._diagnosed(_merged_diagnostics(outcomes))._concluded()


def columns_of(outcome: Outcome) -> dict[str, np.ndarray]:
    """The arrays of an outcome that are published beside its examples."""
    present = [name for name in _OPTIONAL_COLUMNS if getattr(outcome, name) is not None]
    return {x: getattr(outcome, x) for x in (*_COLUMNS, *present, "curve_queries", "curve")}
