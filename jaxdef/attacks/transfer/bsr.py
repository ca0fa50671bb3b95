"""Block shuffle and rotation (Wang et al., 2024)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.transfer.base import WarpWrapper, require_whole
from jaxdef.core.pytree import require_range, static

# Smaller images get gentler defaults: nine blocks and a rotation would leave no object to see.
_SMALL_SIDE = 64


class Cuts(NamedTuple):
    """The pieces of a line that was cut and shuffled, in their new order."""

    starts: Array
    """Where each began before the shuffle."""
    lengths: Array


class Layout(NamedTuple):
    """How one copy is rearranged. Each strip has its own angle and its own cuts into blocks."""

    upright: Array
    """Whether the strips are columns."""
    strips: Cuts
    angles: Array
    blocks: Cuts


def _cut(draws: Array, length: Array) -> Cuts:
    """Cut a line and shuffle it. `draws` are two uniform rows: for the lengths and the order."""
    shares, sort_keys = 1 + draws[0], draws[1]
    lengths = jnp.round(shares.cumsum() / shares.sum() * length).astype(jnp.int32)
    lengths = jnp.diff(lengths, prepend=0)
    order = jnp.argsort(sort_keys)
    return Cuts((lengths.cumsum() - lengths)[order], lengths[order])


def draw_layout(key: Array, shape: tuple[int, ...], blocks: int, degrees: float) -> Layout:
    """A random layout of `blocks` strips, each of `blocks` blocks."""
    draws = jax.random.uniform(key, (blocks + 2, 2, blocks))
    upright, angles = draws[0, 0, 0] < 0.5, jnp.radians(degrees) * (2 * draws[0, 1] - 1)
    across, along = jnp.where(upright, jnp.array(shape[1::-1]), jnp.array(shape[:2]))
    return Layout(
        upright, _cut(draws[1], across), angles, jax.vmap(_cut, (0, None))(draws[2:], along)
    )


def _of_piece(values: Array, lengths: Array, places: Array) -> Array:
    """For each place on a line, the value of the piece that covers it."""
    found, end = values[0], lengths[0]
    for value, length in zip(values[1:], lengths[1:], strict=True):
        found, end = jnp.where(places >= end, value, found), end + length
    return found


def _shifts(cuts: Cuts) -> Array:
    """What to add to a place in each shuffled piece, to find where it lay before."""
    return cuts.starts - (cuts.lengths.cumsum(-1) - cuts.lengths)


def rearrange(layout: Layout, image: Array) -> Array:
    """The copy of `image` that `layout` describes.

    The pieces' sizes are traced, so they cannot be sliced out. Instead each pixel of the copy works
    out where it came from, and samples the image there bilinearly.
    """
    height, width, channels = image.shape
    upright, strips, angles, blocks = layout
    rows, columns = jnp.indices((height, width))
    across, along = jnp.where(upright, columns, rows), jnp.where(upright, rows, columns)
    length = jnp.where(upright, height, width)

    def of_strip(values: Array) -> Array:
        return _of_piece(values, strips.lengths, across)

    start, breadth = of_strip(strips.starts), of_strip(strips.lengths)
    shift = of_strip(jax.vmap(_of_piece, (0, 0, None))(_shifts(blocks), blocks.lengths, along))
    # Undo the shuffles, and then the rotation about the strip's centre. u runs across the strip.
    u = across + of_strip(_shifts(strips)) - start - (breadth - 1) / 2
    v = along + shift - (length - 1) / 2
    cos, sin = of_strip(jnp.cos(angles)), of_strip(jnp.sin(angles))
    u, v = cos * u - sin * v + (breadth - 1) / 2, sin * u + cos * v + (length - 1) / 2

    # The four pixels around each source, on a first axis. Outside its strip all is black.
    near_u = jnp.floor(u).astype(jnp.int32) + jnp.array([0, 0, 1, 1])[:, None, None]
    near_v = jnp.floor(v).astype(jnp.int32) + jnp.array([0, 1, 0, 1])[:, None, None]
    inside = (near_u >= 0) & (near_u < breadth) & (near_v >= 0) & (near_v < length)
    weights = jnp.where(inside, (1 - jnp.abs(u - near_u)) * (1 - jnp.abs(v - near_v)), 0)
    places = jnp.where(upright, near_v * width + start + near_u, (start + near_u) * width + near_v)
    places = jnp.where(inside, places, 0)
    pixels = image.reshape(-1, channels).at[places].get(mode="promise_in_bounds")
    return (weights[..., None] * pixels).sum(0)


class BSR(WarpWrapper, saved_as="bsr"):
    """Block shuffle and rotation: runs `base` on the mean gradient of rearranged copies.

    A copy is cut into strips of random breadth, which are shuffled. Each strip is rotated, and cut
    into blocks, which are shuffled too. This follows the authors' code in TransferAttack; their
    paper rotates each block by itself. It averages the gradients of the log-odds, since
    cross-entropy gives almost no weight to copies that the model still gets right with confidence.

    A step evaluates the point itself beside its copies, in one batch, and only the point's own
    verdict counts as a success. Transfer wrappers nest in any order. If two of them make copies,
    both change every copy and the larger `copies` holds. Against a random or non-differentiable
    model, put `Adaptive` outside: `Adaptive(base=BSR())`.

    Args:
        base: any gradient attack that works within a radius and takes its gradients from
            `objective.probe`, or another transfer wrapper. The norms are the base's.
        copies: how many copies each gradient is averaged over.
        blocks: the strips in a copy, and the blocks in a strip. By default the authors' 3, or 2 if
            the image's shorter side is under 64 pixels.
        degrees: the largest rotation, either way. By default their 24, or 0 on such small images.

    Example:
        >>> attack = jaxdef.attacks.BSR(base=jaxdef.attacks.MIM(steps=3), copies=2)
        >>> jaxdef.craft(attack, model, images, labels, jaxdef.Linf(0.1)).shape
        (16, 28, 28, 1)

    Reference:
        Wang, He, Wang and Wang, "Boosting Adversarial Transferability by Block Shuffle and
        Rotation", 2024.
    """

    copies: int = static(default=20)
    blocks: int | None = static(default=None)
    degrees: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(self, "blocks")
        require_range(self, "blocks", low=1, high=32)
        require_range(self, "degrees", low=0, high=180)

    def _warp(self, key: Array, image: Array) -> Array:
        blocks, degrees = (2, 0.0) if min(image.shape[:2]) < _SMALL_SIDE else (3, 24.0)
        blocks = blocks if self.blocks is None else self.blocks
        degrees = degrees if self.degrees is None else self.degrees
        return rearrange(draw_layout(key, image.shape, blocks, degrees), image)
