"""Decides whether an evaluation's robust accuracy reaches a minimum, and holds against a baseline.

Robust accuracy is always an upper bound, since each broken image has a real example. So a figure
that falls short *fails* even if it is inconclusive. One that does not fall short *passes* only if
it is conclusive, and nothing in its cell was withheld.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.evaluation.baseline import Baseline, Counterpart
from jaxdef.evaluation.model_evaluation import ModelEvaluation
from jaxdef.evaluation.summary import Cell, CellSummary
from jaxdef.report.gate import Gate, Status
from jaxdef.report.results import Results
from jaxdef.report.text import listed, percent
from jaxdef.search.conclusive import binomial_tail
from jaxdef.storage.runs.rows import Row

Minimum: TypeAlias = float | str | Sequence[float | str] | None
"""The least robust accuracy, as 0.4 or "40%": one for all the threats, or one for each."""

_SIGNIFICANCE = 0.05
# The fewest lost images that are significant. Four, with none gained, have a p-value of 1/16.
_FEWEST_LOST = 5
# What the attacker has in each threat model, from labels alone to gradients.
_ACCESS = {"boundary": 1, "score-based": 2, "white-box": 3, "adaptive": 3}
_WITHOUT_GRADIENTS = "boundary", "score-based", "pure", "mixed"


def _read_share(given: Any) -> Fraction:
    """A share from 0.4 or "40%". It is exact, so that 40 images of 100 reach it."""
    text = str(given).strip()
    try:
        share = Fraction(text.removesuffix("%").strip()) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        share = None
    if share is not None and 0 <= share <= 1:
        return share
    if share is not None and 1 < share <= 100 and not text.endswith("%"):
        advice = f"write {text}% or {float(share / 100):g}"
    else:
        advice = "write a share from 0 to 1, such as 0.4, or a per cent, such as 40%"
    raise InputError(f"the minimum accuracy is {text!r}; {advice}")


def _minima(given: Minimum, threats: Sequence[str]) -> dict[str, Fraction]:
    """Each threat's minimum."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        raise InputError("the minimum accuracy is a mapping; list the values in the threats' order")
    shares = [_read_share(x) for x in (given if np.ndim(given) else [given])]  # type: ignore[union-attr]
    if len(shares) not in (1, len(threats)):
        raise InputError(
            f"{len(shares)} minimum accuracies are given for {listed(threats)}; give one for all "
            "the threats, or one for each"
        )
    return dict(zip(threats, shares * len(threats), strict=False))


def paired_p_value(lost: int, gained: int) -> float:
    """McNemar's exact one-sided test: the chance of so many losses, were gains just as likely."""
    return min(binomial_tail(lost, lost + gained, 0.5), 1.0)


def _has_less_access(figure: Row, than: Row) -> bool:
    """Whether the attacker had less of the model, as when `auto` gets no gradient."""
    ours, theirs = (_ACCESS.get(row.threat_model) for row in (figure, than))
    return bool(ours and theirs and ours < theirs)


def _doubt(cell: CellSummary) -> str:
    """A clause on why a cell cannot pass, if it cannot."""
    withheld = [x.name for x in cell.evaluation.withheld if x.threat_name == cell.threat_name]
    if withheld:
        return f"the figure of {listed(withheld)} was withheld"
    weak = [name for name, outcome in cell.outcomes.items() if outcome.inconclusive]
    return f"{listed(weak)} proved too weak" if weak else ""


def _check(kind: str, figure: Row, falls_short: bool, doubt: str, finding: str) -> dict[str, Any]:
    """One check's record. `finding` continues the sentence that gives the cell's figure."""
    status: Status = "failed" if falls_short else "inconclusive" if doubt else "passed"
    bound = "at most " if figure.is_inconclusive else ""
    reason = (
        f"{figure.subject} at {figure.threat} keeps {bound}{round(figure.value * figure.n):,} of "
        f"{figure.n:,} images correct ({percent(figure.value)}), {finding}."
    )
    if status == "inconclusive":
        reason += f" That is no pass, because {doubt}."
    where = {"model": figure.subject, "threat": figure.threat}
    return {"kind": kind, **where, "status": status, "reason": reason}


def _check_minimum(cell: CellSummary, figure: Row, minimum: Fraction) -> dict[str, Any]:
    falls_short = int(cell.robust().sum()) < minimum * figure.n
    finding = f"which {'is below' if falls_short else 'reaches'} the minimum of "
    finding += f"{float(100 * minimum):g}%"
    check = _check("min-accuracy", figure, falls_short, _doubt(cell), finding)
    return check | {"minimum": float(minimum)}


def _check_baseline(cell: CellSummary, figure: Row, before: Counterpart) -> dict[str, Any]:
    robust = cell.robust()
    lost, gained = int((before.robust & ~robust).sum()), int((robust & ~before.robust).sum())
    p_value = paired_p_value(lost, gained)
    falls_short, doubt = p_value <= _SIGNIFICANCE, _doubt(cell)
    if before.figure.is_inconclusive:
        # The baseline's true figure may be far lower, so not even a drop shows anything.
        falls_short, doubt = False, "the baseline is itself inconclusive"
    elif _has_less_access(figure, before.figure):
        doubt = (
            f"this attack was {figure.threat_model}, and the baseline's was "
            f"{before.figure.threat_model}"
        )
    elif lost > gained and before.robust.sum() < _FEWEST_LOST:
        doubt = "the baseline keeps too few images for any drop to be significant"
    finding = (
        f"against the baseline's {percent(before.figure.value)}. It lost {lost:,} and gained "
        f"{gained:,}, which is {'a' if p_value <= _SIGNIFICANCE else 'no'} significant drop "
        f"(p = {p_value:.2g})"
    )
    counts = {"lost": lost, "gained": gained, "p_value": p_value}
    check = _check("baseline", figure, falls_short, doubt, finding)
    return check | {"baseline_accuracy": before.figure.value, **counts}


def _caveats(cell: CellSummary, figure: Row) -> list[str]:
    """Why the images that a cell leaves correct may not be robust."""
    if not cell.robust().any() or _doubt(cell):
        return []
    caveats = []
    if not any(map(cell.is_strong, cell.attacks)):
        caveats.append(
            f"The gate rests on {listed(cell.attacks)} alone, which may leave many breakable "
            "images correct. For a gate to rely on, use auto or autoattack."
        )
    if figure.threat_model in _WITHOUT_GRADIENTS:
        caveats.append(
            f"No attack had the gradient of {cell.subject}, and one that has it may break far more "
            "images."
        )
    if cell.evaluation.targets is not None:
        caveats.append("The attacks aimed at a target. Untargeted ones would leave fewer correct.")
    if accepted := sorted(cell.evaluation.settings.allow):
        caveats.append(f"The run allowed {listed(accepted)}, which may flatter the model.")
    return caveats


class Requirements:
    """What a gate asks of an evaluation. Call `prepare` for each cell, and later `verdict`.

    Args:
        minimum: The least robust accuracy, if there is one.
        baseline: The folder of the run to compare with, if there is one.
        threats: The names of the evaluation's threats.
    """

    def __init__(
        self, minimum: Minimum, baseline: str | os.PathLike[str] | None, threats: Iterable[str]
    ) -> None:
        self._minima = _minima(minimum, list(threats))
        self._baseline = None if baseline is None else Baseline(Path(baseline).expanduser())
        self._counterparts: dict[tuple[str, str], Counterpart] = {}
        self.warnings: list[str] = []
        """What `prepare` has found that limits the comparison with the baseline."""

    def is_baseline(self, folder: Path) -> bool:
        return self._baseline is not None and self._baseline.is_at(folder)

    def prepare(self, cell: Cell, settings: dict[str, Any], seed: int) -> None:
        """Find a cell's counterpart in the baseline. It is an error if there is none."""
        if self._baseline is None:
            return
        before = self._baseline.counterpart(cell, settings, seed)
        self._counterparts[cell.subject, cell.threat_name] = before
        notes, kept = list(before.caveats), int(before.robust.sum())
        if before.figure.is_inconclusive:
            notes.append(
                f"The baseline's figure at {cell.threat_name} is inconclusive, so the gate cannot "
                "pass. Make a new baseline, with a stronger attack."
            )
        elif kept < _FEWEST_LOST:
            notes.append(
                f"The baseline keeps only {kept} of {len(before.robust):,} images correct at "
                f"{cell.threat_name}, and the paired test cannot fail with fewer than "
                f"{_FEWEST_LOST}. Use more images, or a smaller radius."
            )
        self.warnings += [note for note in notes if note not in self.warnings]

    def verdict(
        self,
        evaluations: Sequence[ModelEvaluation],
        cells: Sequence[CellSummary],
        results: Results,
    ) -> Gate | None:
        """Check each cell, and each that was withheld. It is None if nothing is required."""
        kinds = ["min-accuracy"] if self._minima else []
        kinds += ["baseline"] if self._baseline else []
        if not kinds:
            return None
        worst = results._run().figures("correct_rate", attack="all")
        figures = {(row.subject, row.threat): row for row in worst}
        checks, caveats = [], list(self.warnings)
        for cell in cells:
            key = cell.subject, cell.threat_name
            if self._minima:
                checks.append(_check_minimum(cell, figures[key], self._minima[cell.threat_name]))
            if self._baseline:
                check = _check_baseline(cell, figures[key], self._counterparts[key])
                checks.append(check | {"baseline": str(self._baseline.folder)})
            caveats += _caveats(cell, figures[key])
        withheld = [(x.subject, pair.threat_name) for x in evaluations for pair in x.withheld]
        for model, threat in dict.fromkeys(key for key in withheld if key not in figures):
            reason = f"{model} at {threat} has no figure, because it was withheld."
            check = {"model": model, "threat": threat, "status": "inconclusive", "reason": reason}
            checks += [{"kind": kind, **check} for kind in kinds]
        return Gate(checks, list(dict.fromkeys(caveats)))
