"""Running a function over more images than fit in a batch: `map_images`, and `predict`."""

import enum
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, adopt_modules, as_defense
from jaxdef.adapters.access import count_classes, refuse_known_faults
from jaxdef.adapters.black_box import mask_black_boxes
from jaxdef.adapters.hosted import Hosted, hosted_parts, raising_host_errors
from jaxdef.adapters.refresh import refresh_model
from jaxdef.adapters.search_copies import compile_hosted
from jaxdef.compiler import Program, has_hard_steps_between_layers, program_for, saved
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.images import check_images, to_float
from jaxdef.core.output.progress import progress
from jaxdef.core.pytree import as_arrays
from jaxdef.core.runtime import hosts
from jaxdef.core.runtime.backend import Effort
from jaxdef.core.runtime.devices import (
    WHOLE,
    explaining_oom,
    lanes_per_device,
    mesh_of,
    per_device,
    place,
)
from jaxdef.core.runtime.policy import capped, policy
from jaxdef.search import memory
from jaxdef.search.settings import check_batch_size

BATCH_SETTING = "batch_size (--batch-size)"
_CHECKED_IMAGES = 4


class Stream(enum.IntEnum):
    """Independent random streams of one seed. An attack never sees the judge's."""

    CLEAN = 0
    """The verdicts on the clean images."""
    SEARCH = 1
    """The attack's own draws, and the defense's while it is attacked."""
    JUDGE = 2
    """The verdicts on the examples."""
    REPEAT = 3
    """Trial draws, for the checks and for choosing among examples."""


@partial(saved, effort="brief")
def _folded(key: Array, number: Any) -> Array:
    return jax.random.fold_in(key, number)


def stream_key(seed: int, stream: Stream, *numbers: int) -> Array:
    """The key of a seed's stream, with any further numbers folded in."""
    return functools.reduce(_folded, (int(stream), *numbers), jax.random.key(seed))


def mesh_for(function: Any) -> Mesh | None:
    """All local devices, unless the model runs outside JAX and so has a device of its own."""
    return None if hosted_parts(function) else mesh_of(jax.local_devices())


def default_width(images: np.ndarray, mesh: Mesh | None) -> int:
    """The usual number of images in flight, over all devices, for images of this size."""
    return capped((mesh.size if mesh else 1) * lanes_per_device(images[0].size))


def batch_width(batch_size: int | None, images: np.ndarray, mesh: Mesh | None) -> int:
    """The number of images in flight, as a multiple of the number of devices.

    If there are few images, it is the next power of two, so that similar counts share a program.
    """
    check_batch_size(batch_size)
    devices = mesh.size if mesh else 1
    next_power_of_two = 1 << (len(images) - 1).bit_length()
    width = min(batch_size or default_width(images, mesh), next_power_of_two)
    return -(-width // devices) * devices


# A program of its own, since it takes longer to compile than all the rest of a hosted model's.
@partial(saved, effort="brief")
def _keys_of(key: Array, indices: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def _one_by_one(function: Any, keys: Array, indices: Array, images: Array) -> Any:
    """Show `function` each image as a batch of one, under its own key.

    A negative index marks padding, which a `BlackBox` is not asked about.
    """

    def one(key: Array, index: Array, image: Array) -> Any:
        outputs = mask_black_boxes(function, index < 0)(key, image[None])
        return jax.tree.map(lambda leaf: leaf[0], outputs)

    return jax.vmap(one)(keys, indices, images)


def _apply(program: Program, mesh: Mesh | None, prepared: Any, *batch: Array) -> Any:
    return per_device(program, mesh)(prepared, *batch)


_APPLY = {effort: saved(_apply, effort=effort, static=2) for effort in get_args(Effort)}


def _effort(function: Any, rewrite: bool) -> Effort:
    """A search's probes run often. For a model outside JAX, XLA has little to do."""
    if isinstance(function, Hosted):
        return "brief"
    return "hot" if rewrite else "usual"


def _prepared(
    function: Any, key: Array, shape: tuple[int, ...], rewrite: bool, width: int
) -> tuple[Program, Mesh | None, Any]:
    """The first arguments of `_APPLY`, for batches of `width` images of this shape."""
    mesh = mesh_for(function)
    rows = width // (mesh.size if mesh else 1)
    program = program_for(_one_by_one, function, *_batch_types(rows, key, shape), rewrite=rewrite)
    return program, mesh, place(program.prepare(function), mesh, WHOLE)


def _batch_types(rows: int, key: Array, shape: tuple[int, ...]) -> list[Any]:
    """Those of a batch's keys, indices and images."""
    each = (key.shape, key.dtype), ((), np.int32), (shape, np.float32)
    return [jax.ShapeDtypeStruct((rows, *own_shape), dtype) for own_shape, dtype in each]


@partial(saved, effort="brief")
def _verdicts_of(logits: Array) -> Verdict:
    return Verdict.from_logits(logits)


def _padded(rows: np.ndarray) -> np.ndarray:
    """Repeat a few rows, so that narrow batches share their programs."""
    return np.resize(rows, (max(len(rows), policy().most_lanes), *rows.shape[1:]))


def _directly(logits_of: Callable[..., np.ndarray], key: Array, numbers: Any, images: Any) -> Any:
    """A lone module's verdicts, padded. A program that called it back could not be saved."""
    keys = np.asarray(jax.random.key_data(_keys_of(key, _padded(numbers))))[: len(images)]
    return _verdicts_of(_padded(logits_of(keys, images)))


def _map_here(
    function: Any,
    images: np.ndarray,
    key: Array,
    width: int,
    fixed: bool,
    rewrite: bool,
    effort: Effort,
    first: int,
    indices: Any,
) -> Any:
    """`map_images` within this process. Unless the width is `fixed`, memory may lower it."""
    mesh, hosted = mesh_for(function), hosted_parts(function)
    prepare = partial(_prepared, as_arrays(function), key, images.shape[1:], rewrite)
    apply = _APPLY[effort]
    prepared: tuple[Any, ...] = ()

    def batch_bytes(width: int) -> int:
        batch = _batch_types(width, key, images.shape[1:])
        return memory.program_bytes(apply, *prepare(width), *batch)

    if logits_of := isinstance(function, Hosted) and function._batch_function():
        # The bridge itself splits a batch that does not fit.
        apply, fixed = partial(_directly, logits_of), True
    else:
        width = width if fixed else memory.fitted(width, mesh, batch_bytes)
        prepared = prepare(width)
    outputs, start = None, 0
    with progress("predicting", len(indices), minor=True) as report:
        while start < len(indices):
            chosen = indices[start : start + width]
            padded = np.resize(chosen, width).astype(np.int32)
            inputs, numbers = to_float(images[padded]), padded + first
            numbers[len(chosen) :] = -1  # Marks the padding.
            with explaining_oom(width, BATCH_SETTING):
                try:
                    with raising_host_errors(hosted):
                        batch = key if logits_of else _keys_of(key, numbers), numbers, inputs
                        found = jax.device_get(apply(*prepared, *batch))
                except (RuntimeError, ValueError) as error:
                    if fixed:
                        raise
                    width = memory.halved(width, mesh, error)
                    memory.rule_out(prepared[0])
                    prepared = prepare(width)
                    continue
            if outputs is None:
                outputs = jax.tree.map(partial(_allocate, len(indices)), found)
            for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(found), strict=True):
                whole[start : start + width] = part[: len(chosen)]
            start += len(chosen)
            report(start)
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
    effort: Effort | None = None,
    first: int = 0,
) -> Any:
    """Apply a callable pytree to `images[indices]`, each under the key of `first` + its index.

    Batches are sized as they would be for the images `like`, so that one program serves both.
    Only what serves a search may let the compiler `rewrite` the function, which changes its
    rounding. A probe of a few images may ask for a brief `effort`. Several processes share the
    images, and each gets all of the outputs.
    """
    function = adopt_modules(function)
    indices = np.arange(len(images)) if indices is None else indices
    width = batch_width(batch_size, images if like is None else like, mesh_for(function))
    effort, fixed = effort or _effort(function, rewrite), bool(batch_size)
    map_here = partial(_map_here, function, images, key, width, fixed, rewrite, effort, first)
    if not hosts.share_work((function, images, key, indices)):
        return map_here(indices)
    # With fewer images than processes, the last ones repeat an image to learn the outputs' form.
    count = jax.process_count()
    shares = np.array_split(np.resize(indices, max(len(indices), count)), count)
    own, form = jax.tree.flatten(map_here(shares[jax.process_index()]))
    columns = zip(*hosts.gather(own), strict=True)
    return jax.tree.unflatten(form, [np.concatenate(parts)[: len(indices)] for parts in columns])


def call_defense(defense: Defense, key: Array, images: Array) -> Verdict:
    """The defense's call as a function of the defense, so that its weights are traced."""
    return defense(key, images)


def predict(
    model: Model,
    images: ArrayLike,
    *,
    seed: int = 0,
    batch_size: int | None = None,
    exact: bool = True,
) -> Verdict:
    """Ask a model about any number of images, a batch at a time.

    Args:
        model: a `Defense`, a JAX function, or a PyTorch, Flax, Equinox, Haiku or Keras model.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        seed: of a random defense's draws.
        batch_size: images at once; by default, sized to the device. It changes no random draw.
        exact: if false, the model runs compiled, as it does in a search but always in float32. That
            takes seconds to start, and is then quicker. The scores' last digits change, and a
            PyTorch module's own random draws too, so do not report an accuracy from it.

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
    key, rewrite = stream_key(seed, Stream.CLEAN), False
    if not exact:
        sample = to_float(images[:_CHECKED_IMAGES])
        defense = as_arrays(compile_hosted(defense, call_defense, sample, once_a_run=True)[0])
        # A quantised model's rounding would magnify the rewrites' own.
        traced = jax.make_jaxpr(call_defense)(defense, key, sample[:1])
        rewrite = not has_hard_steps_between_layers(traced, comparisons=False)
    return map_images(defense, images, key, batch_size, rewrite=rewrite)
