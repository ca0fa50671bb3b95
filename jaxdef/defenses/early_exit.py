"""Asking a member about only those images whose label still depends on it."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.compiler import until_finished
from jaxdef.core.defense import ABSTAIN, Defense

# Images a call. More would waste work on the last call; fewer would slow the kernels.
_ROWS = 4


def _label(member: Defense, key_data: Array, image: Array, wanted: Array) -> Array:
    label = member(jax.random.wrap_key_data(key_data), image[None]).label[0]
    return jnp.where(wanted, label, ABSTAIN)


_skipping = jax.custom_batching.custom_vmap(_label)


def _next_rows(member: Defense, given: tuple[Array, ...], state: tuple[Array, Array]) -> tuple:
    (*rows, order), (labels, done) = given, state
    chosen = jax.lax.dynamic_slice(order, (done,), (min(_ROWS, len(order)),))
    found = jax.vmap(_label, (None, 0, 0, 0))(member, *(x[chosen] for x in rows))
    return (labels.at[chosen].set(found), done + _ROWS), done + _ROWS >= rows[-1].sum()


@_skipping.def_vmap
def _wanted_first(size: int, mapped: list, member: Defense, *given: Array) -> tuple[Array, bool]:
    rows = [
        x if own else jnp.broadcast_to(x, (size, *x.shape))
        for x, own in zip(given, mapped[1:], strict=True)
    ]
    if any(jax.tree.leaves(mapped[0])):
        axes = jax.tree.map(lambda own: 0 if own else None, mapped[0])
        return jax.vmap(_label, (axes, 0, 0, 0))(member, *rows), True
    start, wanted = (jnp.full(size, ABSTAIN, jnp.int32), jnp.int32(0)), rows[-1]
    arguments = *rows, jnp.argsort(~wanted)
    return until_finished(_next_rows, member, arguments, start, ~wanted.any())[0], True


def label_if(wanted: Array, member: Defense, key: Array, image: Array) -> Array:
    """One image's label, or `ABSTAIN` if it is not wanted. Under `vmap`, that costs nothing."""
    return _skipping(member, jax.random.key_data(key), image, wanted)
