"""How many draws of a random defense a gradient needs, going by its variance."""

import math

import jax
import numpy as np
from jax import Array

from jaxdef.core.attack import finite
from jaxdef.core.defense import Defense
from jaxdef.core.goals import Untargeted
from jaxdef.core.pytree import Pytree
from jaxdef.search.judge import spread
from jaxdef.search.predict import Stream, map_images, stream_key
from jaxdef.search.problem import Problem

_IMAGES, _COPIES = 4, 8
# `Auto.draws` is raised by this factor at most.
_MOST_DRAWS_FACTOR = 4


class _LossGradient(Pytree):
    """The gradient of the loss of one fixed class, which is the same under every draw."""

    defense: Defense
    label: Array

    def __call__(self, key: Array, images: Array) -> Array:
        def loss(x: Array) -> Array:
            return jax.vmap(Untargeted(self.label).loss)(self.defense(key, x).scores).sum()

        return finite(jax.grad(loss)(images))


def noise_to_signal(gradients: np.ndarray) -> float:
    """The variance of gradients that are stacked by draw, over the squared length of their mean.

    It is infinite if they have no common part that shows above the noise.
    """
    rows = gradients.reshape(len(gradients), -1).astype(np.float64)
    variance = rows.var(0, ddof=1).sum()
    # The mean of a few draws still holds some of their variance.
    signal = np.square(rows.mean(0)).sum() - variance / len(rows)
    if variance == 0:
        return 0
    return float(variance / signal) if signal > 0 else math.inf


def draws_needed(problem: Problem, defense: Defense, least: int) -> int:
    """`least`, doubled until the mean gradient's noise is below its signal, within a limit."""
    settings, ratios = problem.settings, []
    key = stream_key(settings.seed, Stream.REPEAT)
    for number in spread(len(problem.images), _IMAGES):
        function = _LossGradient(defense, problem.goals.label[number])
        copies = problem.images[np.full(_COPIES, number)]
        ratios.append(noise_to_signal(map_images(function, copies, key, settings.batch_size)))
    draws = least
    while draws < min(float(np.median(ratios)), _MOST_DRAWS_FACTOR * least):
        draws *= 2
    return draws
