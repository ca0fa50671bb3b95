"""Translation-invariant gradients (Dong et al., 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.transfer.base import (
    ModifiedObjective,
    TransferWrapper,
    along_both_axes,
    require_whole,
)
from jaxdef.core.attack import Objective, Probe
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range

# The kernel spans this many deviations each way.
_DEVIATIONS = 3
# By default it reaches 1 pixel each way for every 32 of the image's side, up to 7: 15 wide at 224.
_PIXELS_PER_REACH, _MOST_REACH = 32, 7


def _blur(side: int, reach: Array | int) -> Array:
    """The matrix that convolves a line with a Gaussian, cut off `reach` pixels each way."""
    gaps = jnp.arange(side)[:, None] - jnp.arange(side)
    bell = jnp.exp(-0.5 * (_DEVIATIONS * gaps / jnp.maximum(reach, 1)) ** 2)
    bell = jnp.where(jnp.abs(gaps) <= reach, bell, 0)
    return bell / bell[side // 2].sum()


class TranslationSmoothing(TransferWrapper, saved_as="ti"):
    """Translation invariance: runs `base` on a blurred gradient.

    The blur stands for the mean gradient over shifted images. See `BSR` for how transfer wrappers
    combine.

    Args:
        base: any gradient attack that works within a radius and takes its gradients from
            `objective.probe`, or another transfer wrapper. The norms are the base's.
        size: the Gaussian kernel's odd width, which spans six deviations. By default it is the
            paper's 15 from 224 pixels up, and shrinks with the image, to 3 at 32 pixels.

    Example:
        >>> attack = jaxdef.attacks.TranslationSmoothing(base=jaxdef.attacks.InputDiversity())
        >>> jaxdef.craft(attack, model, images, labels, jaxdef.Linf(0.1)).shape
        (16, 28, 28, 1)

    Reference:
        Dong, Pang, Su and Zhu, "Evading Defenses to Transferable Adversarial Examples by
        Translation-Invariant Attacks", 2019.
    """

    size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(self, "size")
        require_range(self, "size", low=1)
        if not isinstance(self.size, jax.core.Tracer | None) and self.size % 2 == 0:
            raise InputError(f"TranslationSmoothing's size is {self.size}; it must be odd")

    def _smooth(self, gradient: Array) -> Array:
        height, width, _ = gradient.shape
        usual = min(max(round(min(height, width) / _PIXELS_PER_REACH), 1), _MOST_REACH)
        reach = usual if self.size is None else self.size // 2
        return along_both_axes(_blur(height, reach), _blur(width, reach), gradient)

    def step(self, objective: Objective, state: Any) -> tuple[Any, Probe]:
        modified = ModifiedObjective.of(objective)
        return self._step_base(modified.replace(filters=(*modified.filters, self._smooth)), state)
