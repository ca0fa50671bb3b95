"""Tests whether a model's gradient survives the rounding in a bfloat16 search's backward pass.

That pass multiplies in 8-bit integers. If one channel's gradient is far larger than the others',
they are rounded to zero. That does harm if the large one later cancels, or meets a dead unit.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdef.compiler import optimised
from jaxdef.core.defense import Defense
from jaxdef.core.images import to_float
from jaxdef.core.precision import MOST_GRADIENT_ERROR

_TESTED_IMAGES = 2


def _gradient(defense: Defense, image: Array, cotangent: Array) -> Array:
    return jax.grad(lambda x: defense(jax.random.key(0), x[None]).scores[0] @ cotangent)(image)


_brief = partial(optimised, _gradient, effort="brief", winograd=False)
_EXACT: Any = _brief()
_ROUNDED: Any = _brief(bfloat16=True, exact_forward=True)


def has_fragile_gradient(defense: Defense, images: np.ndarray, classes: int) -> bool:
    """Whether rounding turns the gradient of a random mix of the scores, on the first images."""
    cotangent = np.random.default_rng(0).standard_normal(classes, np.float32)
    calls = [(image, cotangent) for image in to_float(images[:_TESTED_IMAGES])]
    exact, rounded = (np.array(run.each(defense, calls), float) for run in (_EXACT, _ROUNDED))
    return bool(np.linalg.norm(rounded - exact) > MOST_GRADIENT_ERROR * np.linalg.norm(exact))
