"""When a gradient attack searches in bfloat16 or TF32, and which images float32 searches again.

bfloat16 doubles the rate of a recent CPU's products, and keeps eight bits of each number. TF32
raises a GPU's about sixfold, and keeps eleven. That must never cost a break. So by default they are
used only where the search's scores can be compared with the judge's, and that comparison decides
what is searched again: the near misses if the scores are close, and everything if they are not.
Scores say nothing of a CPU's backward pass in integers, so that is tested beforehand.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.pytorch import is_compiled_module
from jaxdef.compiler import has_bfloat16_kernels, has_cpu_kernels
from jaxdef.core.attack import GradientAttack
from jaxdef.core.masked import unmasked
from jaxdef.core.precision import LEAST_ROUNDED_FLOPS, Precision
from jaxdef.core.runtime.backend import has_tensorfloat32
from jaxdef.core.runtime.policy import policy
from jaxdef.search.fragile_gradient import has_fragile_gradient
from jaxdef.search.judge import Judge, margins_of
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem
from jaxdef.search.step import Found

# A later pass of a cascade must have the work of this many compilations, as the policy counts them.
_LEAST_COMPILATIONS = 3
# A search with the work of this many repays the two programs that test its gradient.
_WORTH_TESTING = 30
# Rounding would hide the effect of a smaller change to each pixel, and mislead an attack that
# compares its losses.
_LEAST_CHANGE = 0.25 / 255
# On this many images, the scores of a rounded search are compared with the judge's.
CHECKED_IMAGES = 4
# Scores are compared on this many leading classes of each image.
_COMPARED_CLASSES = 5
# A precision is too coarse for a model if it changes a margin by this share of the scores' spread.
_MOST_ERROR = 0.05
# An image is a near miss if its margin is within this share of what the attack took off it, plus
# this many times the rounding error.
_NEAR_SHARE, _NEAR_ERRORS = 0.02, 3
# That share grows to this many times the most by which float32 has done better on a near miss.
_WIDENING = 2


def on_this_machine(precision: Precision) -> str:
    """What a setting means here, for the key of a cached result.

    Studies and training name their precision, so that their stages serve on any machine.
    """
    if has_bfloat16_kernels():
        return precision if precision == "float32" else f"{precision} with bfloat16 kernels"
    if has_tensorfloat32() and precision == "auto":
        return "auto with tensorfloat32"
    return "float32" if precision == "auto" else precision


def _can_be_checked(problem: Problem) -> bool:
    """Whether the judge's scores should equal those that the search sees."""
    copy = problem.search_copy
    differs = copy.is_surrogate or copy.on_logits or copy.draws_at_random
    return problem.attack.traits().differentiates_model and not differs


def _change_per_pixel(problem: Problem) -> float:
    """How far the threat lets all of an image's values move at once."""
    values = problem.images[0].size
    radius = float(np.asarray(problem.threat.eps))
    return radius / {"l2": values**0.5, "l1": values}.get(unmasked(problem.threat).name, 1)


def _compilations(problem: Problem, count: int) -> float:
    """The work of searching `count` images, in units of what it costs to compile a program."""
    attack = problem.attack
    passes = 2 * count * attack.estimate_steps() * attack.traits().images_per_lane
    return passes * problem.search_copy.flops / policy().idle_flops


def _is_brief(problem: Problem, count: int) -> bool:
    """Whether a pass that compiles a program of its own would not repay compiling a second."""
    is_little = _compilations(problem, count) < _LEAST_COMPILATIONS
    return is_little and bool(problem.narrow or problem.lanes)


def _proves_fragile(problem: Problem) -> bool:
    """Whether a test shows that rounding turns the gradient. A short search does not repay one.

    A lone PyTorch module has had that test as a part of its verification.
    """
    defense, rounding = problem.search_copy.defense, problem.rounding
    count = problem.judge.total or len(problem.images)
    is_long = _compilations(problem, count) >= _WORTH_TESTING
    if is_long and not (rounding.was_tested or is_compiled_module(defense)):
        rounding.was_tested = True
        rounding.is_fragile = has_fragile_gradient(defense, problem.images, problem.num_classes)
    return rounding.is_fragile


def _tolerates_rounding(problem: Problem) -> bool:
    """Whether nothing that is known of the model or the attack calls for float32."""
    attack, copy = problem.attack, problem.search_copy
    is_fragile = copy.quantises or any(x.has_fragile_gradient for x in copy.paths)
    tolerates = copy.rewrite and not (is_fragile or problem.rounding.is_too_coarse)
    needs_detail = attack.minimal or _change_per_pixel(problem) < _LEAST_CHANGE
    # Only the classes' scores are compared, so a gate that rounding blurs would go unnoticed.
    return tolerates and not (needs_detail or copy.has_gates) and _can_be_checked(problem)


def first_precision(problem: Problem, count: int) -> Precision:
    """The precision in which `count` images are searched first. Work is counted, so runs repeat."""
    copy, asked = problem.search_copy, problem.settings.precision
    if not isinstance(problem.attack, GradientAttack):
        return "float32"
    if asked != "auto":
        return asked
    is_large = copy.flops >= LEAST_ROUNDED_FLOPS and not hosted_parts(copy.defense)
    if not (is_large and _tolerates_rounding(problem)):
        return "float32"
    if has_tensorfloat32():  # It seldom needs a second search, so even a brief pass takes it.
        return "tensorfloat32"
    pays = has_bfloat16_kernels() and not _is_brief(problem, count)
    return "bfloat16" if pays and not _proves_fragile(problem) else "float32"


def in_precision(problem: Problem, precision: Precision) -> Problem:
    """The problem for a search in this precision, which the run will then report."""
    if precision != "float32":
        problem.rounding.used = precision
    return problem.replace(settings=dataclasses.replace(problem.settings, precision=precision))


def _is_too_coarse(error: float, scores: np.ndarray) -> bool:
    """Whether the error is not finite, or large beside the gap from top score to middle one."""
    spread = np.median(scores.max(1) - np.sort(scores)[:, (scores.shape[1] - 1) // 2])
    return not (np.isfinite(error) and error <= _MOST_ERROR * spread)


class _Sample(NamedTuple):
    number: int
    point: np.ndarray


class SeenScores:
    """The scores that a search saw where each image came closest to its goal."""

    def __init__(self, problem: Problem, checked_images: int = 0) -> None:
        self._problem, self._checked_images = problem, checked_images
        self._scores = np.zeros((len(problem.images), problem.num_classes), np.float32)
        self._searched = np.zeros(len(problem.images), bool)
        self._samples: list[_Sample] = []

    def add(self, done: np.ndarray, found: Found) -> None:
        """Note some finished searches. Only the lowest-numbered images' points are kept."""
        self._scores[done], self._searched[done] = found.closest_scores, True
        samples = *self._samples, *map(_Sample, done, found.fallback)
        self._samples = sorted(samples, key=lambda x: x.number)[: self._checked_images]

    def _error(self, judge: Judge, count: int | None = None) -> float:
        """The typical error of a margin, from the judge's scores for `count` sampled points."""
        points = np.stack([x.point for x in self._samples[:count]])
        exact = np.asarray(judge.verdicts(points, Stream.REPEAT, narrow=True).scores)
        seen = self._scores[[x.number for x in self._samples[:count]]]
        leading = np.argsort(-exact)[:, :_COMPARED_CLASSES]
        with np.errstate(invalid="ignore"):  # A class that is ruled out has a score of −∞.
            errors = np.take_along_axis(np.where(seen == exact, 0, seen - exact), leading, 1)
            return float(np.sqrt(2 * errors.var(1, ddof=1, dtype=np.float64).mean()))

    def misled(self) -> bool:
        """Whether the precision was chosen by default, and has proved too coarse on the samples.

        On a CPU, where each sample costs time, one with enough classes may pass the check alone.
        Its error is only a rough guide, so failing takes them all.
        """
        problem = self._problem
        if problem.settings.precision == "auto":
            scores = self._scores[[x.number for x in self._samples]]
            may_pass_alone = has_cpu_kernels() and problem.num_classes >= _COMPARED_CLASSES
            counts = (1, None) if may_pass_alone else (None,)
            errors = (self._error(problem.judge, count) for count in counts)
            problem.rounding.is_too_coarse |= all(_is_too_coarse(x, scores) for x in errors)
        return problem.rounding.is_too_coarse

    def _shares_left(self, clean_scores: np.ndarray, allowance: float = 0) -> np.ndarray:
        """Each image's margin, less an `allowance`, as a share of what the attack took off it."""
        goals = self._problem.goals
        left, clean = (np.asarray(margins_of(goals, x)) for x in (self._scores, clean_scores))
        with np.errstate(all="ignore"):
            return np.where(left > allowance, (left - allowance) / np.abs(clean - left), 0)

    def near_misses(self, failed: np.ndarray, again: "SeenScores") -> Iterator[np.ndarray]:
        """Yield, in rounds, the numbers of the `failed` images that float32 might break.

        The caller searches each round's images in float32, and adds the results to `again`. Two
        searches that round differently take different paths, and on a rough model they end far
        apart. So the better float32 does in one round, the more images are in the next. After TF32
        there is one round, of the images that lie within its error of their goal.
        """
        problem, waiting = self._problem, failed & self._searched
        if not (waiting.any() and _can_be_checked(problem)):
            return
        error, clean_scores = self._error(problem.judge), np.asarray(problem.judge.clean.scores)
        if problem.settings.precision == "auto" and _is_too_coarse(error, clean_scores):
            problem.rounding.is_too_coarse = True
            yield np.flatnonzero(waiting)
            return
        shares, bound = self._shares_left(clean_scores, _NEAR_ERRORS * error), _NEAR_SHARE
        if problem.rounding.used == "tensorfloat32":
            yield np.flatnonzero(waiting & ~(shares > 0))
            return
        while (near := waiting & ~(shares > bound)).any():
            yield np.flatnonzero(near)
            waiting &= ~near
            gains = self._shares_left(clean_scores, error) - again._shares_left(clean_scores)
            bound = max(bound, _WIDENING * np.nan_to_num(gains[near]).max())
