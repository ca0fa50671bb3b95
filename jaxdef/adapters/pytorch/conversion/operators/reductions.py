"""The rules for operators that work along axes: sums, extremes, sorting and FFTs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdef.adapters.pytorch.conversion.operators.elementwise import absolute

Axes = Sequence[int] | int | None
# A top-k of this many values or more finds its last one by itself.
_MANY_VALUES = 32


def _over(reduce: Callable[..., Array]) -> Callable[..., Array]:
    """Give a NumPy-style reduction ATen's arguments, in which no axes means all of them."""

    def rule(x: Array, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
        x = x if dtype is None else x.astype(dtype)
        return reduce(x, axis=None if axes == () or not x.ndim else axes, keepdims=keepdim)

    return rule


def _variance(x: Array, axes: Axes = None, correction: Any = None, keepdim: bool = False) -> Array:
    return _over(partial(jnp.var, ddof=1 if correction is None else correction))(x, axes, keepdim)


def _root(x: Array, degree: float = 2) -> Array:
    """A root with PyTorch's gradient of 0 at 0, where the true one is infinite."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _with_mean(spread: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """The rule that returns `spread`, a variance or a deviation, together with the mean."""
    return lambda x, axes=None, correction=None, keepdim=False: (
        spread(x, axes, correction, keepdim),
        _over(jnp.mean)(x, axes, keepdim),
    )


def _deviation(*arguments: Any, **options: Any) -> Array:
    return _root(_variance(*arguments, **options))


def _norm(
    x: Array, order: float = 2, axes: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    if math.isinf(order):
        return _over(jnp.max if order > 0 else jnp.min)(absolute(x), axes, keepdim)
    if order == 0:
        return _over(jnp.sum)(x != 0, axes, keepdim)
    powers = x * x if order == 2 and x.dtype == jnp.float32 else absolute(x) ** order
    return _root(_over(jnp.sum)(powers, axes, keepdim), order)


def _running_sum(x: Array, axis: int, dtype: Any = None) -> Array:
    """A cumulative sum that widens integers, as PyTorch does. In JAX, bytes would overflow."""
    if dtype is None and jnp.issubdtype(x.dtype, jnp.integer):
        dtype = jnp.int32
    return jnp.cumsum(x, axis, dtype)


def _picked(x: Array, places: Array, axis: int, keepdim: bool = True) -> tuple[Array, Array]:
    """The values at `places` along an axis, and `places`: ATen's (values, indices) pair."""
    values = jnp.take_along_axis(x, places, axis)
    return (values, places) if keepdim else (values.squeeze(axis), places.squeeze(axis))


def _extreme(
    reduce: Any, locate: Any, x: Array, axis: int | None = None, keepdim: bool = False
) -> Any:
    """`max` or `min`. Along an axis, the whole gradient goes to the first of any equal values."""
    if axis is None:
        return reduce(x)
    return _picked(x, locate(x, axis, keepdims=True), axis, keepdim)


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _picked(x, jnp.argsort(x, dim, descending=descending), dim)


def _value_of_rank(x: Array, rank: int, axis: int) -> Array:
    """The `rank`-th least float, from 0. XLA sorts bare integers far faster than an argsort."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    keys = jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # These are in the floats' order.
    key = lax.index_in_dim(lax.sort(keys, axis, is_stable=False), rank, axis)
    return jnp.take_along_axis(x, jnp.argmax(keys == key, axis, keepdims=True), axis)


def _top(x: Array, count: int, axis: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    order = jnp.argsort(x, axis, descending=largest)
    values, places = _picked(x, lax.slice_in_dim(order, 0, count, axis=axis), axis)
    if count < _MANY_VALUES or not jnp.issubdtype(x.dtype, jnp.floating):
        return values, places
    # Often only the last value is read, as a threshold. XLA then drops the argsort.
    axis %= x.ndim
    last = _value_of_rank(x, x.shape[axis] - count if largest else count - 1, axis)
    return jnp.concatenate([lax.slice_in_dim(values, 0, -1, axis=axis), last], axis), places


def _kth(x: Array, rank: int, axis: int = -1, keepdim: bool = False) -> Any:
    order = jnp.argsort(x, axis)
    return _picked(x, lax.slice_in_dim(order, rank - 1, rank, axis=axis), axis, keepdim)


def _median(x: Array, axis: int | None = None, keepdim: bool = False) -> Any:
    if axis is None:
        return _median(x.ravel(), 0)[0]
    return _kth(x, (x.shape[axis] + 1) // 2, axis, keepdim)


# NumPy's `norm` for a forward or an inverse FFT, by ATen's code for dividing by 1, √n or n.
_FORWARD, _INVERSE = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")


def _real_transform(x: Array, axes: Sequence[int], scaling: int, one_sided: bool) -> Array:
    return (jnp.fft.rfftn if one_sided else jnp.fft.fftn)(x, axes=axes, norm=_FORWARD[scaling])


def _complex_transform(x: Array, axes: Sequence[int], scaling: int, forward: bool) -> Array:
    transform, names = (jnp.fft.fftn, _FORWARD) if forward else (jnp.fft.ifftn, _INVERSE)
    return transform(x, axes=axes, norm=names[scaling])


def _inverse_real_transform(x: Array, axes: Sequence[int], scaling: int, last: int) -> Array:
    shape = [*(x.shape[axis] for axis in axes[:-1]), last]
    return jnp.fft.irfftn(x, shape, axes, _INVERSE[scaling])


RULES: dict[str, Callable[..., Any]] = {
    **{
        name: _over(getattr(jnp, name))
        for name in ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "all", "any")
    },
    "logsumexp": _over(jax.nn.logsumexp),
    "var": _variance,
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    "linalg_vector_norm": _norm,
    "max": partial(_extreme, jnp.max, jnp.argmax),
    "min": partial(_extreme, jnp.min, jnp.argmin),
    "cumsum": _running_sum,
    "sort": _sort,
    "topk": _top,
    "kthvalue": _kth,
    "median": _median,
    "_fft_r2c": _real_transform,
    "_fft_c2c": _complex_transform,
    "_fft_c2r": _inverse_real_transform,
}
