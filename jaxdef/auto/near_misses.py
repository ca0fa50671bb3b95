"""Which unbroken images deserve a longer search.

An attack that leaves an image a small part of its clean margin may only have stopped at a local
optimum. `Auto` spends its longest searches on those images.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.wrapper import innermost
from jaxdef.core.attack import Attack
from jaxdef.search.best_examples import BestExamples
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream
from jaxdef.search.search_copy import SearchCopy

# What a step costs beside the model, and a guess at a model outside JAX, which cannot be counted.
_STEP_FLOPS, _HOSTED_FLOPS = 3e6, 1e9
_margins = jax.jit(jax.vmap(lambda goal, scores: goal.margin(scores)))


class NearMisses(NamedTuple):
    """Which unbroken images count as near misses, and how many of the nearest are taken.

    The limit on their number is the largest that `share`, `fewest` and `spare_flops` give.
    """

    margin: float
    """An image counts if less than this share of its clean margin is left."""
    share: float
    """Up to this share of the unbroken images is taken."""
    fewest: int
    """Or up to this many."""
    spare_flops: float = 0
    """Or as many as this many operations of forward passes would pay for."""
    unknown_too: bool = False
    """Whether images with no margin to go by come next: under randomness, or behind a gate."""


def margins_left(judge: Judge, examples: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """How far each example's scores are from its goal.

    It is infinite where that is unknown: outside `numbers`, or if the scores are missing or random.
    """
    margins = np.full(len(examples), np.inf)
    if len(numbers) and judge.has_scores and not judge.is_random:
        scores = np.zeros(judge.clean.scores.shape, np.float32)
        scores[numbers] = judge.verdicts(examples, Stream.JUDGE, numbers, narrow=True).scores
        margins[numbers] = np.asarray(_margins(judge.goals, scores))[numbers]
    return margins


def _affordable_images(search_copy: SearchCopy, attack: Attack, flops: float) -> int:
    """How many images `flops` pays for. Work is counted and not timed, so that runs repeat."""
    forward = search_copy.flops + _STEP_FLOPS
    if hosted_parts(search_copy.defense):
        forward += _HOSTED_FLOPS
    steps = innermost(attack).estimate_steps()
    return int(flops / (forward * steps * attack.traits().images_per_lane))


def choose_near_misses(
    rule: NearMisses, best: BestExamples, margins: np.ndarray, attack: Attack
) -> np.ndarray:
    """The numbers of the images for `attack`. `margins` are the least that attacks have left."""
    judge, numbers = best.problem.judge, best.unbroken()
    left = margins[numbers]
    clean = np.asarray(_margins(judge.goals, judge.clean.scores))[numbers]
    near = np.flatnonzero((left >= 0) & (left < rule.margin * clean))
    order = numbers[near[np.argsort(left[near] / clean[near])]]
    if rule.unknown_too:
        # An unbroken image with a negative margin has a wrong class, which a gate rejects.
        unknown = numbers[(left < 0) | np.isinf(left)]
        worst_first = np.argsort(-best.severity[unknown], kind="stable")
        order = np.concatenate([order, unknown[worst_first]])
    affordable = _affordable_images(best.problem.search_copy, attack, rule.spare_flops)
    return np.sort(order[: max(rule.fewest, int(rule.share * len(numbers)), affordable)])
