"""Running a function of images over more of them than fit in a batch."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, adopt_modules, as_defense
from jaxdef.adapters.access import count_classes, refuse_known_faults
from jaxdef.adapters.black_box import muted
from jaxdef.adapters.hosted import hosted_parts, raising_host_errors
from jaxdef.adapters.identity import refresh_model
from jaxdef.compiler import Program, program_for
from jaxdef.core import hosts
from jaxdef.core.backend import compiled
from jaxdef.core.defense import Verdict
from jaxdef.core.devices import (
    WHOLE,
    lanes_per_device,
    mesh_of,
    naming_batch_size,
    per_device,
    place,
)
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, to_float
from jaxdef.core.policy import capped
from jaxdef.core.progress import progress
from jaxdef.core.pytree import as_arrays
from jaxdef.search import memory

BATCH_SETTING = "batch_size (--batch-size)"


class Stream(enum.IntEnum):
    """Independent random streams of one seed. An attack never sees the judge's."""

    CLEAN = 0
    SEARCH = 1
    JUDGE = 2
    REPEAT = 3


def stream_key(seed: int, stream: Stream) -> Array:
    return jax.random.fold_in(jax.random.key(seed), stream)


def mesh_for(function: Any) -> Mesh | None:
    """All local devices, unless the model runs outside JAX and so has a device of its own."""
    return None if hosted_parts(function) else mesh_of(jax.local_devices())


def default_width(images: np.ndarray, mesh: Mesh | None) -> int:
    return capped((mesh.size if mesh else 1) * lanes_per_device(images[0].size))


def batch_width(batch_size: int | None, images: np.ndarray, mesh: Mesh | None) -> int:
    """Few images take a power of two, so that similar counts share a compiled program."""
    if batch_size is not None and batch_size < 1:
        raise InputError(f"the batch size is {batch_size}; it must be at least 1")
    devices, wanted = mesh.size if mesh else 1, batch_size or default_width(images, mesh)
    return -(-min(wanted, 1 << (len(images) - 1).bit_length()) // devices) * devices


def _one_by_one(function: Any, key: Array, indices: Array, images: Array) -> Any:
    def one(index: Array, image: Array) -> Any:
        outputs = muted(function, index < 0)(jax.random.fold_in(key, index), image[None])
        return jax.tree.map(lambda leaf: leaf[0], outputs)

    return jax.vmap(one)(indices, images)


def _apply(program: Program, mesh: Mesh | None, shared: Any, indices: Array, images: Array) -> Any:
    return per_device(lambda shared, *rows: program(*shared, *rows), mesh)(shared, indices, images)


_APPLY = {hot: compiled(_apply, hot=hot, static_argnums=(0, 1)) for hot in (False, True)}


def _prepared(
    function: Any, key: Array, shape: tuple[int, ...], rewrite: bool, width: int
) -> tuple[Program, Mesh | None, Any]:
    mesh = mesh_for(function)
    rows = width // (mesh.size if mesh else 1)
    program = program_for(_one_by_one, function, key, *_batch_types(rows, shape), rewrite=rewrite)
    return program, mesh, place((program.prepare(function), key), mesh, WHOLE)


def _batch_types(rows: int, shape: tuple[int, ...]) -> tuple[Any, Any]:
    return jax.ShapeDtypeStruct((rows,), np.int32), jax.ShapeDtypeStruct((rows, *shape), np.float32)


def _batch_bytes(
    function: Any, key: Array, shape: tuple[int, ...], rewrite: bool, width: int
) -> int:
    prepared = _prepared(function, key, shape, rewrite, width)
    return memory.program_bytes(_APPLY[rewrite], *prepared, *_batch_types(width, shape))


def _map_here(
    function: Any,
    images: np.ndarray,
    key: Array,
    width: int,
    fixed: bool,
    rewrite: bool,
    first: int,
    indices: Any,
) -> Any:
    mesh, outputs, hosted = mesh_for(function), None, hosted_parts(function)
    settings, start = (as_arrays(function), key, images.shape[1:], rewrite), 0
    if not fixed:
        width = memory.fitted(width, mesh, partial(_batch_bytes, *settings))
    prepared = _prepared(*settings, width)
    with progress("predicting", len(indices)) as report:
        while len(chosen := indices[start : start + width]):
            padded = np.resize(chosen, width).astype(np.int32)
            inputs, numbers = to_float(images[padded]), padded + first
            numbers[len(chosen) :] = -1  # Marks the padding.
            with naming_batch_size(width, BATCH_SETTING):
                try:
                    with raising_host_errors(hosted):
                        found = jax.device_get(_APPLY[rewrite](*prepared, numbers, inputs))
                except (RuntimeError, ValueError) as error:
                    if fixed:
                        raise
                    width = memory.halved(width, mesh, error)
                    memory.rule_out(prepared[0])
                    prepared = _prepared(*settings, width)
                    continue
            if outputs is None:
                outputs = jax.tree.map(partial(_allocate, len(indices)), found)
            for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(found), strict=True):
                whole[start : start + width] = part[: len(chosen)]
            report(start := start + len(chosen))
    return outputs


def _allocate(count: int, batch: np.ndarray) -> np.ndarray:
    return np.empty((count, *batch.shape[1:]), batch.dtype)


def map_images(
    function: Callable[[Array, Array], Any],
    images: np.ndarray,
    key: Array,
    batch_size: int | None = None,
    indices: np.ndarray | None = None,
    *,
    like: np.ndarray | None = None,
    rewrite: bool = False,
    first: int = 0,
) -> Any:
    """Apply a callable pytree to `images[indices]`, each under the key of `first` + its index.

    Batches are sized as they would be for the images `like`, so that one program serves both.
    Only what serves a search may let the optimiser `rewrite` the function.
    """
    function = adopt_modules(function)
    indices = np.arange(len(images)) if indices is None else indices
    width = batch_width(batch_size, images if like is None else like, mesh_for(function))
    map_here = partial(_map_here, function, images, key, width, bool(batch_size), rewrite, first)
    if not hosts.share_work((function, images, key, indices)):
        return map_here(indices)
    # With fewer images than processes, the last ones repeat an image to learn the outputs' form.
    count = jax.process_count()
    shares = np.array_split(np.resize(indices, max(len(indices), count)), count)
    own, form = jax.tree.flatten(map_here(shares[jax.process_index()]))
    columns = zip(*hosts.gather(own), strict=True)
    return jax.tree.unflatten(form, [np.concatenate(parts)[: len(indices)] for parts in columns])


def predict(
    model: Model, images: ArrayLike, *, seed: int = 0, batch_size: int | None = None
) -> Verdict:
    """Ask a model about any number of images, a batch at a time.

    Args:
        model: a `Defense`, a JAX function from images to logits, or a Flax or PyTorch module.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        seed: of a random defense's draws.
        batch_size: images at once; by default, sized to the device. It changes no random draw.

    Returns:
        The verdict on each image, as NumPy arrays.

    Example:
        >>> verdict = jaxdef.predict(model, images)
        >>> verdict.label.shape, verdict.scores.shape
        ((16,), (16, 10))
    """
    defense, images = as_defense(model), check_images(images)
    refresh_model(defense, images.shape[1:], gradient=False)
    count_classes(defense, images.shape[1:])
    refuse_known_faults(defense)
    return map_images(defense, images, stream_key(seed, Stream.CLEAN), batch_size)
