"""Spreading a batch over devices, and sizing it to their memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdef.core.backend import on_cpu
from jaxdef.core.errors import InputError

T = TypeVar("T")

ROWS, WHOLE = PartitionSpec("rows"), PartitionSpec()
# A generous guess at one image's gradient: WRN-28-10 at 32 pixels, ResNet-50 at 224.
_BYTES_PER_IMAGE, _BYTES_PER_VALUE = 32 << 20, 1536
_CPU_VALUES = 1 << 21


def mesh_of(devices: list[Any]) -> Mesh | None:
    """One device needs no mesh, and its programs compile quicker without."""
    return Mesh(np.array(devices), ("rows",)) if len(devices) > 1 else None


def lanes_per_device(image_size: int) -> int:
    """Images in flight at once: what a CPU's cache or an accelerator's memory holds."""
    if on_cpu():
        room, most = _CPU_VALUES // image_size, 32
    else:
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 8 << 30)
        room, most = memory // (_BYTES_PER_IMAGE + _BYTES_PER_VALUE * image_size), 1024
    return min(most, 1 << max(room.bit_length() - 1, 0))


def per_device(function: Callable[..., T], mesh: Mesh | None) -> Callable[..., T]:
    """Run `function(shared, *batches)` on each device's own rows, with no communication."""
    if mesh is None:
        return function

    def sharded(shared: Any, *batches: Any) -> T:
        specs = WHOLE, *[ROWS] * len(batches)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=ROWS, check_vma=False)
        return mapped(shared, *batches)

    return sharded


def place(tree: T, mesh: Mesh | None, spec: PartitionSpec) -> T:
    """Put a tree that every process holds whole onto the devices."""
    if mesh is None:
        return jax.device_put(tree)
    sharding = NamedSharding(mesh, spec)
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # `device_put` would first compare the processes' copies, at every training step.
    return jax.tree.map(functools.partial(_from_host, sharding), jax.device_get(tree))


def _from_host(sharding: NamedSharding, leaf: Any) -> jax.Array:
    array = np.asarray(leaf)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def constrain(tree: T, mesh: Mesh | None, spec: PartitionSpec) -> T:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))


@contextlib.contextmanager
def naming_batch_size(size: int, setting: str) -> Iterator[None]:
    """Turn running out of device memory into advice."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        text = str(error).lower()
        signs = "resource_exhausted", "out of memory", "can't allocate memory"
        if isinstance(error, InputError) or not any(sign in text for sign in signs):
            raise
        raise InputError(
            f"the device ran out of memory with {size} images at once; lower {setting}"
        ) from error
