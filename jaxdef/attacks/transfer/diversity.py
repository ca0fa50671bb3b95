"""Input diversity (Xie et al., 2019)."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.transfer.base import WarpWrapper, along_both_axes
from jaxdef.core.pytree import require_range


def _source(places: Array, old: Array | int, new: Array | int) -> Array:
    """Where the pixels of a line that was resized from `old` to `new` lay before."""
    return jnp.clip((places + 0.5) * old / new - 0.5, 0, old - 1)


def resize_and_pad(side: int, enlarged: Array, before: Array, canvas: Array) -> Array:
    """The matrix that enlarges a line, lays it on a black canvas, and shrinks that to `side`."""
    pixels = jnp.arange(side)
    on_canvas = _source(pixels, canvas, side)
    near = jnp.floor(on_canvas) + jnp.arange(2)[:, None]
    is_on_image = (near >= before) & (near < before + enlarged)
    weights = jnp.where(is_on_image, 1 - jnp.abs(on_canvas - near), 0)
    gaps = jnp.abs(_source(near - before, side, enlarged)[..., None] - pixels)
    return (weights[..., None] * jnp.maximum(1 - gaps, 0)).sum(0)


def diversify(key: Array, image: Array, scale: float, probability: Array | float) -> Array:
    """With this probability, the image resized and padded at random; otherwise the image itself.

    The random sizes are traced, so the resizing is done by a matrix of fixed shape for each axis.
    """
    coin, growth, top, left = jax.random.uniform(key, (4,))

    def matrix(side: int, place: Array) -> Array:
        canvas = jnp.floor(side * scale + 1e-3)  # Or 109.99999 would give 109, not 110.
        enlarged = side + jnp.floor(growth * (canvas - side))
        return resize_and_pad(side, enlarged, jnp.floor(place * (canvas - enlarged)), canvas)

    resized = along_both_axes(matrix(image.shape[0], top), matrix(image.shape[1], left), image)
    return jnp.where(coin < probability, resized, image)


class InputDiversity(WarpWrapper, saved_as="di"):
    """Input diversity: runs `base` on the gradient of a copy that is resized and padded at random.

    The image is enlarged, laid somewhere on a larger black canvas, and shrunk back to its size
    bilinearly, as in TransferAttack. Each image has draws of its own. See `BSR` for how transfer
    wrappers combine.

    Args:
        base: any gradient attack that works within a radius and takes its gradients from
            `objective.probe`, or another transfer wrapper. The norms are the base's.
        copies: how many copies each gradient is averaged over.
        scale: the canvas's side, as a multiple of the image's.
        probability: the chance that a copy is changed at all.

    Example:
        >>> attack = jaxdef.attacks.InputDiversity(base=jaxdef.attacks.PGD(steps=3))
        >>> jaxdef.craft(attack, model, images, labels, jaxdef.Linf(0.1)).shape
        (16, 28, 28, 1)

    Reference:
        Xie et al., "Improving Transferability of Adversarial Examples with Input Diversity", 2019.
    """

    scale: float = 1.1
    probability: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "scale", low=1, high=16)
        require_range(self, "probability", low=0, high=1)

    def _warp(self, key: Array, image: Array) -> Array:
        return diversify(key, image, self.scale, self.probability)
