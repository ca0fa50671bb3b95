"""Which unbroken images deserve a longer search: a local maximum may be all that protects them."""

import numpy as np

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.cascade import Nearness
from jaxdef.attacks.gradient.anneal import Anneal
from jaxdef.core.attack import Attack
from jaxdef.search.best_examples import Survivors

# What a step costs beside the model, and a guess at a model outside JAX, which cannot be counted.
_STEP_FLOPS, _HOSTED_FLOPS = 3e6, 1e9


def _affordable(survivors: Survivors, attack: Attack, flops: float) -> int:
    """How many images this pays for. Work is counted and not timed, so runs repeat."""
    searched, base = survivors.problem.searched, getattr(attack, "base", attack)
    if not isinstance(base, Anneal):
        return 0
    forward = searched.flops + _STEP_FLOPS + _HOSTED_FLOPS * bool(hosted_parts(searched.defense))
    return int(flops / (forward * base._most_gradients() * attack._images_per_lane()))


def near_misses(
    survivors: Survivors, gaps: np.ndarray, nearness: Nearness, attack: Attack
) -> np.ndarray:
    """`gaps` are the least margins that attacks have left, and infinite where unknown."""
    numbers = survivors.numbers()
    gaps, clean = gaps[numbers], survivors.clean_gaps()[numbers]
    near = np.flatnonzero((gaps >= 0) & (gaps < nearness.margin * clean))
    order = numbers[near[np.argsort(gaps[near] / clean[near])]]
    if nearness.blind:
        others = numbers[(gaps < 0) | np.isinf(gaps)]
        order = np.concatenate([order, others[np.argsort(-survivors.harm[others], kind="stable")]])
    affordable = _affordable(survivors, attack, nearness.spare_flops)
    return np.sort(order[: max(nearness.fewest, int(nearness.share * len(numbers)), affordable)])
