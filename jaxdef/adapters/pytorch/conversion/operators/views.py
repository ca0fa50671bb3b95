"""The rules for tensors that share memory, which JAX's arrays never do.

The recorder passes each tensor's `Layout`. From those, the elements that two tensors have in common
are worked out in NumPy while tracing.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdef.adapters.pytorch.graph import Layout


def _sources(layout: Layout, source: Layout) -> np.ndarray:
    """For each element of `layout`, its index in the flattened `source`, or −1 if it has none."""
    ours, theirs = layout.addresses(), source.addresses().ravel()
    numbers = np.full(max(ours.max(initial=0), theirs.max(initial=0)) + 1, -1, np.int32)
    numbers[theirs] = np.arange(len(theirs))
    return np.asarray(numbers[ours])


def _rearranged(x: Array, source: Layout, layout: Layout) -> Array | None:
    """`x` in the new layout, by reshapes and transposes. None if their elements differ."""
    ours, theirs = (each.addresses().transpose(each.order()) for each in (layout, source))
    if not np.array_equal(ours.ravel(), theirs.ravel()):
        return None
    if np.array_equal(layout.addresses().ravel(), source.addresses().ravel()):
        return x.reshape(layout.shape)
    return x.transpose(source.order()).reshape(ours.shape).transpose(*np.argsort(layout.order()))


def _overwritten(old: Array, layout: Layout, new: Array, written: Layout) -> Array:
    """The value of the tensor `old` after `new` was written to another view of its memory.

    Where it can, this avoids a gather: if the write covers the whole tensor, or a box within it.
    """
    if new.dtype != old.dtype:
        raise NotImplementedError("a write through a view of another type")
    whole = _rearranged(new, written, layout)
    if whole is not None:
        return whole
    sources = _sources(layout, written)
    changed = sources >= 0
    if not changed.any():
        return old
    box = tuple(slice(int(x.min()), int(x.max()) + 1) for x in changed.nonzero())
    if not np.array_equal(sources[box].ravel(), np.arange(new.size)):
        return jnp.where(changed, new.ravel()[np.maximum(sources, 0)], old)
    edges = [(x.start, size - x.stop, 0) for x, size in zip(box, old.shape, strict=True)]
    padded = lax.pad(new.reshape(sources[box].shape), np.zeros((), new.dtype), edges)
    return jnp.where(changed, padded, old)


def _as_strided(
    x: Array, own: Layout, shape: tuple[int, ...], strides: tuple[int, ...], offset: Any = None
) -> Array:
    layout = Layout(shape, strides, own.offset if offset is None else offset)
    whole = _rearranged(x, own, layout)
    if whole is not None:
        return whole
    sources = _sources(layout, own)
    if (sources < 0).any():
        raise NotImplementedError("as_strided reaches outside its tensor")
    return x.ravel()[sources]


RULES: dict[str, Callable[..., Any]] = {"overwritten": _overwritten, "as_strided": _as_strided}
