"""Running a function of images over more of them than fit in a batch."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.backend import compiled, default_lanes
from jaxdef.core.defense import Defense, Model, Verdict, as_defense
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, to_float
from jaxdef.core.progress import progress
from jaxdef.core.pytree import as_arrays


class Stream(enum.IntEnum):
    """Independent random streams of one seed. An attack never sees the judge's."""

    CLEAN = 0
    SEARCH = 1
    JUDGE = 2
    REPEAT = 3


def stream_key(seed: int, stream: Stream) -> Array:
    return jax.random.fold_in(jax.random.key(seed), stream)


def batch_width(batch_size: int | None, count: int) -> int:
    """Few images take a power of two, so that similar counts share a compiled program."""
    if batch_size is not None and batch_size < 1:
        raise InputError(f"the batch size is {batch_size}; it must be at least 1")
    return min(batch_size or default_lanes(), 1 << (count - 1).bit_length())


@compiled
def _apply(function: Any, key: Array, indices: Array, images: Array) -> Any:
    def one(index: Array, image: Array) -> Any:
        outputs = function(jax.random.fold_in(key, index), image[None])
        return jax.tree.map(lambda leaf: leaf[0], outputs)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(indices, images)


def map_images(
    function: Callable[[Array, Array], Any],
    images: np.ndarray,
    key: Array,
    width: int | None = None,
    indices: np.ndarray | None = None,
) -> Any:
    """Apply a callable pytree to `images[indices]`, each under the key of its index."""
    indices = np.arange(len(images)) if indices is None else indices
    width = width or batch_width(None, len(indices))
    function, outputs = as_arrays(function), None
    with progress("predicting", len(indices)) as report:
        for start in range(0, len(indices), width):
            chosen = indices[start : start + width]
            padded = np.resize(chosen, width).astype(np.int32)
            batch = jax.device_get(_apply(function, key, padded, to_float(images[padded])))
            if outputs is None:
                outputs = jax.tree.map(partial(_allocate, len(indices)), batch)
            for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(batch), strict=True):
                whole[start : start + width] = part[: len(chosen)]
            report(start + len(chosen))
    return outputs


def _allocate(count: int, batch: np.ndarray) -> np.ndarray:
    return np.empty((count, *batch.shape[1:]), batch.dtype)


def count_classes(defense: Defense, image_shape: tuple[int, ...]) -> int:
    """Trace the defense, without running it."""
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    try:
        verdict = jax.eval_shape(_call, defense, jax.random.key(0), images)
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(
            f"the model fails on a batch of shape {images.shape} ({cause}); it must be a JAX "
            "function of NHWC images of the data's size"
        ) from error
    if not isinstance(verdict, Verdict):
        raise InputError(f"{type(defense).__name__} must return a Verdict; see Verdict.from_logits")
    return verdict.scores.shape[-1]


def _call(defense: Defense, key: Array, images: Array) -> Verdict:
    return defense(key, images)


def predict(
    model: Model, images: ArrayLike, *, seed: int = 0, batch_size: int | None = None
) -> Verdict:
    """The verdict on each image, as NumPy arrays."""
    defense, images = as_defense(model), check_images(images)
    count_classes(defense, images.shape[1:])
    width = batch_width(batch_size, len(images))
    return map_images(defense, images, stream_key(seed, Stream.CLEAN), width)
