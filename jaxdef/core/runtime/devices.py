"""Spreading a batch over devices, and sizing it to their memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdef.core.errors import InputError
from jaxdef.core.runtime.policy import policy

T = TypeVar("T")

# An array is either split over the devices along its first axis, or copied whole to each.
ROWS, WHOLE = PartitionSpec("rows"), PartitionSpec()
# The memory that is assumed for a device that reports no limit.
_USUAL_MEMORY = 8 << 30


def mesh_of(devices: list[Any]) -> Mesh | None:
    """A mesh with the one axis `rows`; None for one device, which compiles quicker without."""
    return Mesh(np.array(devices), ("rows",)) if len(devices) > 1 else None


def lanes_per_device(image_size: int) -> int:
    """The most images in flight on a device, whatever the model. It is a power of two."""
    room = policy().most_values // image_size
    return min(policy().most_lanes, 1 << max(room.bit_length() - 1, 0))


def memory_limit() -> int:
    """The bytes that JAX may use on each device."""
    limit = policy().memory_limit
    if limit:
        return limit
    return min(
        (x.memory_stats() or {}).get("bytes_limit", _USUAL_MEMORY) for x in jax.local_devices()
    )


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
    # Build the array from this process's copy. `device_put` would first compare all the processes'
    # copies, at every training step.
    return jax.tree.map(functools.partial(_from_host, sharding), jax.device_get(tree))


def _from_host(sharding: NamedSharding, leaf: Any) -> jax.Array:
    array = np.asarray(leaf)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def constrain(tree: T, mesh: Mesh | None, spec: PartitionSpec) -> T:
    """Inside `jit`, require this sharding of a tree."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))


def is_out_of_memory(error: Exception) -> bool:
    """Whether an error from XLA or PyTorch says that the device's memory ran out."""
    signs = "resource_exhausted", "out of memory", "can't allocate memory"
    return not isinstance(error, InputError) and any(x in str(error).lower() for x in signs)


@contextlib.contextmanager
def explaining_oom(size: int, setting: str) -> Iterator[None]:
    """Turn running out of device memory into an `InputError` that says to lower `setting`."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        if size > 1:
            advice = f"{size} images at once; lower {setting}"
        else:
            advice = "one image; free some of its memory, or use a smaller model or fewer draws"
        raise InputError(f"the device ran out of memory with {advice}") from error
