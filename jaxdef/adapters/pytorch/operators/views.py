"""Tensors that share memory: what one holds after a write to another."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Layout(NamedTuple):
    """Where in its memory a tensor's elements lie."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def addresses(self) -> np.ndarray:
        steps = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return sum((index * stride for index, stride in steps), np.full(self.shape, self.offset))

    def order(self) -> list[int]:
        """Its axes, from the longest stride to the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])


def _sources(layout: Layout, source: Layout) -> np.ndarray:
    """For each element, its number in the flattened source, or −1 if the source lacks it."""
    ours, theirs = layout.addresses(), source.addresses().ravel()
    numbers = np.full(max(ours.max(initial=0), theirs.max(initial=0)) + 1, -1, np.int32)
    numbers[theirs] = np.arange(len(theirs))
    return np.asarray(numbers[ours])


def _rearranged(x: Array, source: Layout, layout: Layout) -> Array | None:
    """Without a gather, if both layouts hold the same elements."""
    ours, theirs = (each.addresses().transpose(each.order()) for each in (layout, source))
    if not np.array_equal(ours.ravel(), theirs.ravel()):
        return None
    if np.array_equal(layout.addresses().ravel(), source.addresses().ravel()):
        return x.reshape(layout.shape)
    return x.transpose(source.order()).reshape(ours.shape).transpose(*np.argsort(layout.order()))


def _overwritten(old: Array, layout: Layout, new: Array, written: Layout) -> Array:
    if new.dtype != old.dtype:
        raise NotImplementedError("a write through a view of another type")
    if (whole := _rearranged(new, written, layout)) is not None:
        return whole
    sources = _sources(layout, written)
    if not (changed := sources >= 0).any():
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
    if (whole := _rearranged(x, own, layout)) is not None:
        return whole
    if ((sources := _sources(layout, own)) < 0).any():
        raise NotImplementedError("as_strided reaches outside its tensor")
    return x.ravel()[sources]


RULES: dict[str, Callable[..., Any]] = {"overwritten": _overwritten, "as_strided": _as_strided}
