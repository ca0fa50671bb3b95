"""Which of the unbroken images a pass gets, and how many: a first slice, and more for each break.

An attack that leaves an image a small part of its clean margin may only have stopped at a local
optimum, and one that leaves most of it is seldom outdone. So a pass takes the nearest images first,
and drops the hopeless ones, as A³ does (Liu et al., 2022). It then goes on for as long as it breaks
enough to pay for itself, so that one lucky break buys only a few more images.

A chunk of a large evaluation is judged by its own yield, and gets at least the `fewest` images of a
small run. Nothing is carried between chunks, so a resumed run makes the same choices.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdef.attacks.wrapper import innermost
from jaxdef.core.attack import Attack
from jaxdef.search.best_examples import BestExamples
from jaxdef.search.judge import Judge, margins_of
from jaxdef.search.predict import Stream
from jaxdef.search.problem import forward_flops

# A margin is clearly less than another if the difference is this share of what the other's attack
# gained or left, and is no tie.
_CLEAR_SHARE, _TIE = 0.25, 1e-3


class Allowance(NamedTuple):
    """A pass's images. It begins with the most that `share`, `fewest` or `spare_flops` give."""

    share: float
    """Of the unbroken images."""
    fewest: int
    per_break: int = 0
    """The further images that each break earns. The pass soon ends if under 1 in this falls."""
    margin: float = math.inf
    """An image with this share of its clean margin left is hopeless, and never taken."""
    spare_flops: float = 0
    """The operations of forward passes that it may spend, however few the images are."""
    unknown_too: bool = False
    """Whether images with no margin to go by come next: under randomness, or behind a gate."""
    mixed: bool = False
    """Take the nearest, the farthest and random images by turns, since margins may mislead."""


EVERY_IMAGE = Allowance(share=1, fewest=0, unknown_too=True)


def margins_left(judge: Judge, examples: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """How far each example's scores are from its goal.

    It is infinite where that is unknown: outside `numbers`, or if the scores are missing or random.
    """
    margins = np.full(len(examples), np.inf)
    if len(numbers) and judge.has_scores and not judge.is_random:
        scores = np.zeros(judge.clean.scores.shape, np.float32)
        scores[numbers] = judge.verdicts(examples, Stream.JUDGE, numbers, narrow=True).scores
        margins[numbers] = np.asarray(margins_of(judge.goals, scores))[numbers]
    return margins


def clean_margins(judge: Judge) -> np.ndarray:
    """How far each clean image's scores are from its goal."""
    return np.asarray(margins_of(judge.goals, judge.clean.scores))


def clearly_nearer(margins: np.ndarray, least: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Where `margins` beat the `least` so far by more than a little more searching would."""
    with np.errstate(invalid="ignore"):  # Both may be unknown, and so infinite.
        lead = np.maximum(_CLEAR_SHARE * np.minimum(clean - least, least), _TIE)
        return margins < least - lead


def _by_turns(*orders: np.ndarray) -> np.ndarray:
    """Interleave several orders of the same numbers, and keep each number's first place."""
    merged = np.stack(orders, 1).ravel()
    return merged[np.sort(np.unique(merged, return_index=True)[1])]


def ranked(allowance: Allowance, best: BestExamples, margins: np.ndarray) -> np.ndarray:
    """The unbroken images that a pass may get, in turn. `margins` are the least yet left."""
    judge, numbers = best.problem.judge, best.unbroken()
    left, clean = margins[numbers], clean_margins(judge)[numbers]
    # An unbroken image with a negative margin has a wrong class, which a gate rejects.
    is_known = (left >= 0) & np.isfinite(left) & (clean > 0)
    shares = left[is_known] / clean[is_known]
    order = numbers[is_known][np.argsort(shares, kind="stable")]
    order = order[: (shares < allowance.margin).sum()]
    if allowance.unknown_too:
        unknown = numbers[~is_known]
        worst_first = np.argsort(-best.severity[unknown], kind="stable")
        order = np.concatenate([order, unknown[worst_first]])
    if not allowance.mixed:
        return order
    shuffled = np.random.default_rng(judge.settings.seed).permutation(order)
    return _by_turns(order, order[::-1], shuffled)


def first_count(allowance: Allowance, best: BestExamples, attack: Attack) -> int:
    """The size of a pass's first slice. Work is counted and not timed, so that runs repeat."""
    steps = innermost(attack).estimate_steps() * attack.traits().images_per_lane
    affordable = int(allowance.spare_flops / (forward_flops(best.problem) * steps))
    return max(allowance.fewest, int(allowance.share * len(best.unbroken())), affordable)


def slices(
    allowance: Allowance,
    best: BestExamples,
    order: np.ndarray,
    count: int,
    with_idle_lanes: Callable[[int], int] = lambda count: count,
) -> Iterator[np.ndarray]:
    """Yield the first `count` images of `order`, and then those that their breaks have earned.

    The caller attacks each slice before it asks for the next. Breaks among the very nearest images
    say little about the rest, so only the farther half of a first slice of those earns more.
    `with_idle_lanes` raises a slice to the images that can be searched in the same time.
    """
    skipped, count = 0 if allowance.mixed else count // 2, with_idle_lanes(count)
    while count and len(order):
        taken, order = order[:count], order[count:]
        before = best.severity[taken[skipped:]].sum()
        yield np.sort(taken)
        # Under a random defense, this counts the rises in the examples' rates of success.
        breaks = round(best.severity[taken[skipped:]].sum() - before)
        count, skipped = with_idle_lanes(breaks * allowance.per_break), 0
