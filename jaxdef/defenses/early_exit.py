"""Asking a committee's member about only those images whose label still depends on it.

A plain `vmap` would run the member on every image and mask the result. The batching rule here sorts
the wanted images to the front, and runs the member on a few at a time until none is left.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.compiler import until_finished
from jaxdef.core.defense import ABSTAIN, Defense

# The images in each call of a member. More would waste work in the last call, and fewer would slow
# the kernels.
_ROWS = 4


def _label(member: Defense, key_data: Array, image: Array, wanted: Array) -> Array:
    label = member(jax.random.wrap_key_data(key_data), image[None]).label[0]
    return jnp.where(wanted, label, ABSTAIN)


_label_with_skipping = jax.custom_batching.custom_vmap(_label)


def _next_rows(member: Defense, given: tuple[Array, ...], state: tuple[Array, Array]) -> tuple:
    """Label the next few images in `order`, and say whether all the wanted ones are now done."""
    *rows, order = given
    labels, done = state
    wanted = rows[-1]
    chosen = jax.lax.dynamic_slice(order, (done,), (min(_ROWS, len(order)),))
    found = jax.vmap(_label, (None, 0, 0, 0))(member, *(x[chosen] for x in rows))
    return (labels.at[chosen].set(found), done + _ROWS), done + _ROWS >= wanted.sum()


@_label_with_skipping.def_vmap
def _label_wanted_rows(
    size: int, mapped: list, member: Defense, *given: Array
) -> tuple[Array, bool]:
    """The batching rule of `_label`. `given` is its other arguments, with `wanted` last."""
    rows = [
        x if own else jnp.broadcast_to(x, (size, *x.shape))
        for x, own in zip(given, mapped[1:], strict=True)
    ]
    if any(jax.tree.leaves(mapped[0])):  # Each row has its own weights, so none can be skipped.
        axes = jax.tree.map(lambda own: 0 if own else None, mapped[0])
        return jax.vmap(_label, (axes, 0, 0, 0))(member, *rows), True
    wanted = rows[-1]
    start = jnp.full(size, ABSTAIN, jnp.int32), jnp.int32(0)
    arguments = *rows, jnp.argsort(~wanted)
    return until_finished(_next_rows, member, arguments, start, ~wanted.any())[0], True


def label_if(wanted: Array, member: Defense, key: Array, image: Array) -> Array:
    """One image's label, or `ABSTAIN` if it is not wanted. `vmap` skips unwanted images."""
    return _label_with_skipping(member, jax.random.key_data(key), image, wanted)
