"""Where the waiting images are kept, and how rows travel between the host and the lanes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxdef.core.images import to_float
from jaxdef.core.pytree import select
from jaxdef.core.runtime.devices import ROWS, WHOLE, constrain, memory_limit, place
from jaxdef.core.runtime.policy import policy
from jaxdef.search.step import Job, Lane

JobsFor = Callable[[np.ndarray], Job]
"""Gives the jobs of the images with these numbers, on the host."""

# A queue of over 512 MiB, or over a sixteenth of the device's memory, goes there in parts.
_MOST_BYTES, _PARTS_OF_MEMORY = 1 << 29, 16
_JOBS_AT_ONCE = 64
# Bytes become floats through this table, since a device may round a division by 255 differently.
_LEVELS = to_float(np.arange(256, dtype=np.uint8))


class HostQueue:
    """Keeps the waiting images on the host, and copies all lanes' jobs at each refill.

    That suits a CPU, where copies cost less than compiling more programs.
    """

    def __init__(self, jobs_for: JobsFor, mesh: Mesh | None) -> None:
        self.jobs_for, self.mesh = jobs_for, mesh

    def fill(self, jobs: Any, occupants: np.ndarray, fresh: np.ndarray, waiting: np.ndarray) -> Job:
        """All lanes' jobs, once the `fresh` lanes have new occupants. At first, `jobs` is None."""
        return place(self.jobs_for(occupants), self.mesh, ROWS)

    def place_empty(self, empty: Lane) -> Lane:
        """Empty lanes on the devices."""
        return place(empty, self.mesh, ROWS)

    def fetch(self, tree: Any, rows: np.ndarray) -> Any:
        """These lanes' rows, on the host."""
        return jax.tree.map(lambda leaf: leaf[rows], jax.device_get(tree))

    def keep(self, tree: Any, rows: np.ndarray) -> Any:
        """These lanes' rows, on the devices."""
        return place(self.fetch(tree, rows), self.mesh, ROWS)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _take(mesh: Mesh | None, spec: Any, tree: Any, rows: Array) -> Any:
    return constrain(jax.tree.map(lambda leaf: leaf[rows], tree), mesh, spec)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(mesh: Mesh | None, types: tuple[Any, ...]) -> list[Array]:
    return constrain([jnp.zeros(*x) for x in types], mesh, ROWS)


@functools.partial(jax.jit, static_argnums=0)
def _fill_from_queue(
    mesh: Mesh | None, pixels: Array, queue: Job, jobs: Job | None, places: Array
) -> Job:
    """Give each lane the job at its place in the queue. A lane whose place is -1 keeps its own."""

    def look_up(rows: Array) -> Array:
        return jnp.asarray(_LEVELS)[pixels[rows]] if pixels.dtype == np.uint8 else pixels[rows]

    new = jax.tree.map(lambda leaf: leaf[places], queue)
    new = new._replace(image=look_up(new.image), starts=look_up(new.starts))
    return constrain(new if jobs is None else jax.vmap(select)(places >= 0, new, jobs), mesh, ROWS)


def _as_bytes_if_exact(pixels: np.ndarray) -> np.ndarray:
    levels = np.rint(pixels * 255).astype(np.uint8)
    return levels if np.array_equal(to_float(levels), pixels) else pixels


class DeviceQueue(HostQueue):
    """Keeps the waiting images on an accelerator, and fetches only finished lanes.

    Each distinct image or start is sent once, and a refill sends one index for each lane.
    """

    def __init__(self, jobs_for: JobsFor, mesh: Mesh | None) -> None:
        super().__init__(jobs_for, mesh)
        self.places: dict[int, int] = {}
        """For each image that is on the device, its row in the loaded queue."""

    def _load(self, needed: np.ndarray, waiting: np.ndarray) -> None:
        """Send the jobs of the `needed` images, and of as many `waiting` ones as fit.

        In the loaded jobs, images and starts are row numbers in one table of distinct pixels.
        """
        numbers = np.concatenate([needed, waiting])
        room = min(_MOST_BYTES, memory_limit() // _PARTS_OF_MEMORY)
        distinct: dict[bytes, int] = {}

        def rows_of(images: np.ndarray) -> np.ndarray:
            each = images.reshape(-1, *images.shape[-3:])
            rows = [distinct.setdefault(x.tobytes(), len(distinct)) for x in each]
            return np.array(rows, np.int32).reshape(images.shape[:-3])

        parts, count = [], 0
        while count < len(numbers):
            jobs = self.jobs_for(numbers[count : count + _JOBS_AT_ONCE])
            parts.append(jobs._replace(image=rows_of(jobs.image), starts=rows_of(jobs.starts)))
            count += len(jobs.number)
            if count >= len(needed) and len(distinct) * jobs.image[0].nbytes >= room:
                break
        pixels = np.frombuffer(b"".join(distinct), np.float32).reshape(-1, *jobs.image.shape[1:])
        queue = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
        self.loaded = place((_as_bytes_if_exact(pixels), queue), self.mesh, WHOLE)
        self.places = {number: i for i, number in enumerate(numbers[:count].tolist())}

    def fill(self, jobs: Any, occupants: np.ndarray, fresh: np.ndarray, waiting: np.ndarray) -> Job:
        needed = occupants[fresh].tolist()
        if any(number not in self.places for number in needed):
            self._load(occupants[fresh], waiting)
        places = np.full(len(occupants), -1, np.int32)
        places[fresh] = [self.places[number] for number in needed]
        return _fill_from_queue(self.mesh, *self.loaded, jobs, place(places, self.mesh, ROWS))

    def place_empty(self, empty: Lane) -> Lane:
        leaves, form = jax.tree.flatten(empty)
        zeros = jax.tree.unflatten(
            form, _zeros(self.mesh, tuple((x.shape, x.dtype) for x in leaves))
        )
        return zeros._replace(finished=place(empty.finished, self.mesh, ROWS))

    def fetch(self, tree: Any, rows: np.ndarray) -> Any:
        # Pieces of one size need one program, however many lanes have finished.
        size = int(np.clip(len(jax.tree.leaves(tree)[0]) // 16, 1, 32))
        pieces = np.resize(rows, (-(-len(rows) // size), size)).astype(np.int32)
        found = jax.device_get([_take(self.mesh, WHOLE, tree, x) for x in pieces])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *found)

    def keep(self, tree: Any, rows: np.ndarray) -> Any:
        return _take(self.mesh, ROWS, tree, rows.astype(np.int32))


def queue_for(jobs_for: JobsFor, mesh: Mesh | None) -> HostQueue:
    return (DeviceQueue if policy().queues_on_device else HostQueue)(jobs_for, mesh)
