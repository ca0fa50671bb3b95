"""Seam carving (Avidan and Shamir, 2007) at a fixed array size, for `zoom`."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdef.defenses.bart.colour import XYZ
from jaxdef.defenses.bart.planes import pad, per_channel

# Energies are whole multiples of 1 / RESOLUTION, so that ties fall alike on every backend.
RESOLUTION = 1024
# The energy of the filler columns, which no seam may cross.
WALL = 2.0**30


def sobel(image: Array) -> Array:
    """The gradient magnitude of the luminance."""
    grey = image[0] if len(image) == 1 else (per_channel(XYZ[1]) * image).sum(0)
    padded = pad(grey, 1, "edge")

    def slope(plane: Array) -> Array:
        change = plane[2:] - plane[:-2]
        return (change[:, :-2] + 2 * change[:, 1:-1] + change[:, 2:]) / 4

    return jnp.sqrt((slope(padded) ** 2 + slope(padded.T).T ** 2) / 2)


def cheapest_seam(energy: Array) -> Array:
    """The column in each row of the connected top-to-bottom path with the least energy."""

    def descend(above: Array, row: Array) -> tuple[Array, Array]:
        best = jnp.minimum(jnp.minimum(above[:-2], above[2:]), above[1:-1])
        cost = jnp.pad(row + best, 1, constant_values=jnp.inf)
        return cost, cost

    def climb(column: Array, cost: Array) -> tuple[Array, Array]:
        left, middle, right = lax.dynamic_slice(cost, (column,), (3,), allow_negative_indices=False)
        column += jnp.where(left <= jnp.minimum(middle, right), -1, right < middle)
        return column, column

    bottom, costs = lax.scan(descend, jnp.zeros(energy.shape[1] + 2, energy.dtype), energy)
    return lax.scan(climb, bottom[1:-1].argmin(), costs, reverse=True)[1]


def remove_seams(image: Array, count: Array) -> Array:
    """Remove `count` vertical seams, moving the rest left and filling the last columns with 0.

    The energy is computed once, and not again after each seam.
    """

    def remove(_: Array, stack: Array) -> Array:
        shifted = jnp.pad(stack[..., 1:], ((0, 0), (0, 0), (0, 1)), constant_values=WALL)
        before = jnp.arange(stack.shape[2]) < cheapest_seam(stack[0])[:, None]
        return jnp.where(before, stack, shifted)

    energy = jnp.round(sobel(image) * RESOLUTION)
    carved = lax.fori_loop(0, count, remove, jnp.concatenate([energy[None], image]))
    return jnp.where(carved[0] < WALL, carved[1:], 0)
