"""`Outcome`: what an attack achieved, image by image."""

import math
import textwrap
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.core.defense import ABSTAIN
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.output.warnings import warn
from jaxdef.core.pytree import Pytree, static
from jaxdef.search.accuracy_curve import checked_radii, correct_at
from jaxdef.search.conclusive import AttackTest, LateBreaks
from jaxdef.search.warning_signs import check_missing_examples

SUBMISSIONS = 10
"""How often an attacker may submit each example, for `Outcome.resubmitted`."""

_SHOWN_WARNINGS = 3


class Outcome(Pytree, saved_as="outcome"):
    """What `run` and `judge` return: NumPy arrays with a row for each image, in the order given.

    Args:
        x_adv: always within the radius and the pixel range, whether or not the attack succeeded.
        label: the true classes.
        clean_prediction: the defense's answers for the clean images.
        prediction: its answers for `x_adv`, under random draws that the attack never saw.
        success: whether the goal was met. An abstention never meets it.
        distance: from the image to `x_adv`, as the threat measures it.
        queries: queries made; for a gradient attack, steps taken. A cascade counts only queries.
        no_start: a boundary attack met no adversarial image at any distance. This is not
            robustness.
        curve_queries: (points,) query counts, the same for all images; empty for a gradient attack.
        curve: (images, points) the distance of the closest success within that many queries.
        warnings: the `diagnostics` as text: what jaxdef corrected, and signs that the figure
            reflects a failed evaluation.
        passes: from a cascade, each attack that ran, the images it was given, and those it broke.
        sweep: from `Auto`, rows of a radius, the shares correct, wrong and abstained, and the
            number of images.
        modules: for each PyTorch module, whether the search ran it compiled, and if not, why.
        vanished: from `run`, the search saw a success within the radius, and the judge did not.
        threat_model: what the attacker had. It is the attack's own, the strongest among a
            cascade's attacks that ran, or `pure` from `judge`.
        abstained_queries: from `run`, how many of a query attack's queries the defense refused.
        stalled: from `run`, a query attack failed with over a third of its queries refused, and
            the later half found no success that was 5% closer. This is not robustness.
        by_threat_model: from `Auto`, the outcomes of attackers who have less than the model
            offers, as `boundary` (labels only) and `score-based`, on a sample of the images.
        apart_rows: the numbers of the images in that sample.
        minimal_within: from `run`, the radius up to which `distance` is the least that the attack
            could find. It is 0 if the attack did not seek that.
        diagnostics: what the checks found, each as a `Diagnostic`.
        findings: what was found in the model, as clauses, such as where its gradient is cut.
        remedies: the name of each pass that was adapted to those, and what it did, as a clause.
        naive: from `Auto`, how many images a gradient attack that was not adapted left correct,
            and how many it was given. It is empty if none ran.
        resubmitted: from `Auto` on a random defense, whether each example met its goal in any of
            10 submissions.
        broken_at: from `Auto`, the queries that had been made when each image was broken; 0 if
            it took none, or was not broken.
        attack_test: if the attack was tested, how many breaks were `planted` in the model, how
            many it `found`, and the `result`: `passed`, `failed`, `undecided` or `skipped`.
        precision: `bfloat16` or `tensorfloat32` if gradient attacks searched in it, before float32
            took up their near misses, and else `float32`.
        side_work: from `Auto`, a sentence on the further figures that it left out, if any.
        uncompressed_prediction: with `survive`, the answers for the clean images as they were
            given. `clean_prediction` and `prediction` are then the answers after compression.
        protocol: from `AutoAttack`, sentences on the version that ran, and on any way in which it
            differed from its authors'.

    Example:
        >>> outcome = jaxdef.run(jaxdef.attacks.FGSM(), model, images, labels, jaxdef.Linf(0.1))
        >>> outcome.correct.shape, outcome.threat_model
        ((16,), 'white-box')
        >>> outcome
        Outcome of 16 images, white-box
          clean: ... correct, ... wrong, 0.0% abstained
          attacked: ...
    """

    x_adv: np.ndarray
    label: np.ndarray
    clean_prediction: np.ndarray
    prediction: np.ndarray
    success: np.ndarray
    distance: np.ndarray
    queries: np.ndarray
    no_start: np.ndarray
    curve_queries: np.ndarray
    curve: np.ndarray
    warnings: tuple[str, ...] = static(default=())
    passes: tuple[tuple[str, int, int], ...] = static(default=())
    sweep: np.ndarray | None = None
    modules: tuple[str, ...] = static(default=())
    vanished: np.ndarray | None = None
    threat_model: str = static(default="")
    abstained_queries: np.ndarray | None = None
    stalled: np.ndarray | None = None
    by_threat_model: "dict[str, Outcome] | None" = None
    apart_rows: np.ndarray | None = None
    minimal_within: float = static(default=0.0)
    diagnostics: tuple[Diagnostic, ...] = static(default=())
    findings: tuple[str, ...] = static(default=())
    remedies: tuple[tuple[str, str], ...] = static(default=())
    naive: tuple[int, ...] = static(default=())
    resubmitted: np.ndarray | None = None
    broken_at: np.ndarray | None = None
    attack_test: AttackTest | None = static(default=None)
    precision: str = static(default="float32")
    side_work: str = static(default="")
    uncompressed_prediction: np.ndarray | None = None
    protocol: tuple[str, ...] = static(default=())

    def __post_init__(self) -> None:
        if not self.threat_model:
            object.__setattr__(self, "threat_model", self._inferred_threat_model())

    def _diagnosed(self, diagnostics: Iterable[Diagnostic]) -> "Outcome":
        """A copy with these diagnostics, each once, and with their texts as its warnings."""
        distinct = tuple(dict.fromkeys(diagnostics))
        return self.replace(diagnostics=distinct, warnings=tuple(map(str, distinct)))

    def _concluded(self) -> "Outcome":
        """A copy whose diagnostics say whether the figure for these images is inconclusive."""
        diagnostics = [x for x in self.diagnostics if x.kind not in ("weak-attack", "late-breaks")]
        if self.attack_test is not None:
            diagnostics += self.attack_test.check()
        if self.broken_at is not None:
            queries_alone = self.threat_model in ("boundary", "score-based")
            diagnostics += self._late_breaks().check(math.prod(self.x_adv.shape[1:]), queries_alone)
        return self._diagnosed(diagnostics)

    def _late_breaks(self) -> LateBreaks:
        """The breaks that came late in the budget of `Auto` or of a single query attack."""
        broken_at = self.broken_at
        if broken_at is None:
            # A search that used its whole budget did not stop at its break, so that has no time.
            budget = np.max(self.curve_queries, initial=0)
            broken_at = np.where(self.queries < budget, self.queries, 0)
        return LateBreaks.among(broken_at, self.queries, self.success)

    def _inferred_threat_model(self) -> str:
        """Work out the threat model of a stored outcome whose format did not record one."""
        names = " ".join(name for name, *_ in self.passes)
        for sign, found in ("+", "adaptive"), ("apgd", "white-box"), ("square", "score-based"):
            if sign in names:
                return found
        if names or np.size(self.curve_queries):
            return "boundary"
        return "white-box" if np.any(self.queries) or self.vanished is not None else "pure"

    def __repr__(self) -> str:
        if not (isinstance(self.label, np.ndarray) and self.label.ndim == 1 and len(self.label)):
            return object.__repr__(self)  # A tree map may leave anything in the leaves.
        lines = _summary_lines(self)
        return "\n  ".join(textwrap.shorten(line, 98, placeholder=" ...") for line in lines)

    @property
    def inconclusive(self) -> bool:
        """Whether the attack was shown to be too weak, so that `correct` is not robust accuracy."""
        return any(x.handling == "inconclusive" for x in self.diagnostics)

    @property
    def correct(self) -> np.ndarray:
        """Whether each example got its true class."""
        return self.prediction == self.label

    @property
    def abstained(self) -> np.ndarray:
        """Whether the defense refused each example."""
        return self.prediction == ABSTAIN

    @property
    def wrong(self) -> np.ndarray:
        """Whether each example got another class."""
        return ~self.correct & ~self.abstained

    def accuracy_at(self, radii: ArrayLike) -> np.ndarray:
        """The share of images that stay correct at each radius, from one run of a minimal attack.

        The run needs an infinite radius, or `stop_early=False` and then serves up to its own. An
        image that is not correct when clean falls at radius 0, and one with no example never does.

        Args:
            radii: one radius, or an array of them.

        Returns:
            A share for each, in the same shape. A stronger attack may give lower ones.

        Example:
            >>> attack = jaxdef.attacks.FMN(steps=30, classes=1)
            >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L2())
            >>> outcome.accuracy_at([0, 0.5, 1, 2]).shape
            (4,)
        """
        radii = checked_radii(radii, self.minimal_within)
        distances = least_distances(self)
        warn(check_missing_examples(distances, self.minimal_within))
        return correct_at(distances, radii) / len(distances)


def worst_case(
    answers: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Correct, wrong and abstained, for the worst of each image's answers along the first axis."""
    wrong = ((answers != ABSTAIN) & (answers != labels)).any(0)
    abstained = (answers == ABSTAIN).any(0) & ~wrong
    return ~wrong & ~abstained, wrong, abstained


def least_distances(outcome: Outcome) -> np.ndarray:
    """Where each image stops being correct: 0 if it never was, and infinite with no example."""
    found = np.where(outcome.correct, np.inf, outcome.distance)
    return np.where(outcome.clean_prediction == outcome.label, found, 0).astype(np.float32)


def weaker_attacker_name(threat_model: str) -> str:
    """How messages name a key of `Outcome.by_threat_model`."""
    return "label-only attacker" if threat_model == "boundary" else f"{threat_model} attacker"


def _summary_lines(outcome: Outcome) -> Iterator[str]:
    """The lines of an outcome's `repr`."""
    heading = f"Outcome of {len(outcome.label):,} images, {outcome.threat_model}"
    yield f"{heading}, inconclusive" if outcome.inconclusive else heading
    if outcome.uncompressed_prediction is not None:
        share = (outcome.uncompressed_prediction == outcome.label).mean()
        yield f"before compression: {share:.1%} correct"
    for name, answers in ("clean", outcome.clean_prediction), ("attacked", outcome.prediction):
        correct, wrong, abstained = (x.mean() for x in worst_case(answers[None], outcome.label))
        yield f"{name}: {correct:.1%} correct, {wrong:.1%} wrong, {abstained:.1%} abstained"

    was_correct = outcome.clean_prediction == outcome.label
    broken = was_correct & outcome.success
    line = f"broken: {broken.sum():,} of {was_correct.sum():,} correct"
    if broken.any():
        line += f", at a median distance of {np.median(outcome.distance[broken]):.3g}"
    yield line

    if (late := outcome._late_breaks()).still_arriving:
        yield f"still breaking: {late.late:,} fell in the last 3/4 of {late.budget:,} queries"
    yield from outcome.protocol
    yield from (f"found: {finding}" for finding in outcome.findings)
    if outcome.passes:
        line = f"passes: {len(outcome.passes)} ran"
        breaks = ", ".join(f"{name} {count}" for name, _, count in outcome.passes if count)
        yield f"{line}; breaks by {breaks}" if breaks else line

    if outcome.naive:
        yield "naive attack: {:,} of {:,} stay correct".format(*outcome.naive)
    if outcome.resubmitted is not None:
        yield f"with {SUBMISSIONS} submissions: {outcome.resubmitted.mean():.1%} meet the goal"
    if outcome.attack_test is not None and outcome.attack_test.planted:
        yield f"attack test: {outcome.attack_test}"

    for threat_model, sample in (outcome.by_threat_model or {}).items():
        line = f"{weaker_attacker_name(threat_model)}, on a sample of {len(sample.label):,}: "
        line += f"{sample.correct.sum():,} stay correct"
        for marks, words in (sample.no_start, "had no start"), (sample.stalled, "stalled"):
            if marks is not None and marks.any():
                line += f"; {marks.sum():,} {words}"
        yield line

    if outcome.side_work:
        yield "side work: some was left out; see .side_work"

    for warning in outcome.warnings[:_SHOWN_WARNINGS]:
        yield f"warning: {warning}"
    if len(outcome.warnings) > _SHOWN_WARNINGS:
        yield f"and {len(outcome.warnings) - _SHOWN_WARNINGS} more in .warnings"
