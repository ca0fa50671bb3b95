"""BaRT's denoising group: total-variation denoising by Chambolle's projection (2004)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdef.defenses.bart.dice import Dice

# scikit-image's settings.
STEP, TOLERANCE, MAX_STEPS = 0.25, 2e-4, 200


class _State(NamedTuple):
    steps: Array
    dual: Array
    result: Array
    energy: Array
    change: Array


def _denoise_plane(plane: Array, weight: Array) -> Array:
    """Iterate on the dual field of one channel until the energy stops changing."""

    def slopes(result: Array) -> tuple[Array, Array]:
        down = jnp.pad(jnp.diff(result, axis=0), ((0, 1), (0, 0)))
        across = jnp.pad(jnp.diff(result, axis=1), ((0, 0), (0, 1)))
        return jnp.stack([down, across]), jnp.sqrt(down**2 + across**2)

    def step(state: _State) -> _State:
        down, across = state.dual
        removed = jnp.diff(down, axis=0, prepend=0) + jnp.diff(across, axis=1, prepend=0)
        result = plane - removed
        slope, length = slopes(result)
        energy = (removed**2 + weight * length).sum()
        dual = (state.dual - STEP * slope) / (1 + STEP / weight * length)
        return _State(state.steps + 1, dual, result, energy, jnp.abs(energy - state.energy))

    enough = TOLERANCE * weight * slopes(plane)[1].sum()
    zero, dual = jnp.zeros((), plane.dtype), jnp.zeros((2, *plane.shape), plane.dtype)
    start = _State(jnp.array(0), dual, plane, zero, zero + jnp.inf)
    return lax.while_loop(lambda s: (s.steps < MAX_STEPS) & (s.change > enough), step, start).result


def chambolle(image: Array, weight: Array) -> Array:
    """Denoise each channel. A higher `weight` smooths more."""
    return jax.vmap(_denoise_plane)(image, weight)


def random_chambolle(dice: Dice, image: Array) -> Array:
    return chambolle(image, dice.maybe_shared(dice.uniform(0.05, 0.25, (len(image),))))
