"""The compiled programs that start, step and end the searches in all lanes at once.

Each is a function of `step` under `vmap`, and under `shard_map` if there are several devices.
Images need no communication, so each device loops by itself. A `LaneGroup` calls them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxdef.compiler import Program, program_for, remembered, saved, type_of
from jaxdef.core.pytree import select
from jaxdef.core.runtime.devices import WHOLE, per_device, place
from jaxdef.core.runtime.policy import policy
from jaxdef.search.memory import program_bytes
from jaxdef.search.step import Found, Job, Lane, Search, harvest_one, start_one, step_one

_MOST_BRIEF_VALUES = 1 << 16


def _start(search: Search, job: Job) -> Lane:
    return start_one(search, job, jax.random.fold_in(search.key, job.number))


def _over_lanes(function: Any, search: Search, *arguments: Any) -> Any:
    return jax.vmap(partial(function, search))(*arguments)


# Jitted, so that `empty` and `refiller` share one trace.
@jax.jit
def _start_all(search: Search, jobs: Job) -> Lane:
    return _over_lanes(_start, search, jobs)


@remembered
def _lane_types(search: Search, jobs: Job) -> Lane:
    with jax.default_matmul_precision("highest"):
        return jax.tree.map(type_of, jax.eval_shape(_start_all, search, jobs))


def empty(search: Search, jobs: Job) -> Lane:
    """Lanes on the host that are all finished, for `refill` to fill."""
    shapes = _lane_types(*jax.tree.map(type_of, (search, jobs)))
    lanes = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return lanes._replace(finished=~lanes.finished)


def promoted(lanes: Lane, step: Program) -> Any:
    """Empty lanes in the types that a step returns, or None if they have those already.

    An attack may start with an integer that its first step turns into a float.
    """
    pairs = zip(jax.tree.leaves(lanes), jax.tree.leaves(step.result_types), strict=True)
    if all(before.dtype == after.dtype for before, after in pairs):
        return None
    return jax.tree.map(lambda x, after: x.astype(after.dtype), lanes, step.result_types)


def _own_rows(mesh: Mesh | None, tree: Any) -> Any:
    """The shapes and types of one device's share of these rows."""
    devices = mesh.size if mesh else 1
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((len(x) // devices, *x.shape[1:]), x.dtype), tree
    )


def _restart(_: None, search: Search, jobs: Job, lanes: Lane, fresh: Array) -> Lane:
    """Start new searches in the `fresh` lanes. The first argument is a `Program`'s weights."""
    return jax.vmap(select)(fresh, _start_all(search, jobs), lanes)


def _restart_lanes(
    restart: Program, shared: tuple[Any, Search], jobs: Job, lanes: Lane, fresh: Array
) -> Lane:
    run = per_device(lambda shared, *rows: restart(*shared, *rows), shared[1].mesh)
    return run(shared, jobs, lanes, fresh)


_refill = saved(_restart_lanes, effort="light", static=1, donate_argnums=3)
_refill_briefly = saved(_restart_lanes, effort="brief", static=1, donate_argnums=3)


def _are_small(jobs: Job) -> bool:
    """Whether the lanes start and end in less time than the host takes, however compiled."""
    return not policy().queues_on_device and jobs.image.size <= _MOST_BRIEF_VALUES


def refiller(search: Search, jobs: Job, lanes: Lane) -> Callable[[Job, Lane, np.ndarray], Lane]:
    """A function of (jobs, lanes, fresh) that starts new searches in the `fresh` lanes."""
    restart = program_for(
        _restart, None, search, *_own_rows(search.mesh, (jobs, lanes, lanes.finished))
    )
    refill = _refill_briefly if _are_small(jobs) else _refill
    return partial(refill, restart, (place(restart.prepare(None), search.mesh, WHOLE), search))


def _step_all(models: Search, rest: Search, jobs: Job, lanes: Lane) -> Lane:
    return _over_lanes(step_one, models.join(rest), jobs, lanes)


def step_program(search: Search, jobs: Job, lanes: Lane) -> Program:
    """One step of one device's lanes."""
    own = _own_rows(search.mesh, (jobs, lanes))
    # Both precisions share one trace.
    models = search.replace(bfloat16=False).split()
    return program_for(_step_all, *models, *own, rewrite=search.rewrite, bfloat16=search.bfloat16)


class Until(NamedTuple):
    """When a device's loop ends."""

    steps: Any
    """After this many steps."""
    finished_share: Any
    """Or when this share of its busy lanes has finished, and at least one."""
    least_steps: Any = 0
    """Until this many steps have been taken, that share must be all of its lanes."""


def _steps_here(
    step: Program, looped: bool, shared: Any, jobs: Job, lanes: Lane
) -> tuple[Lane, Array]:
    """`advance` on one device."""
    *models, until = shared
    busy = (~lanes.finished).sum(keepdims=True)
    if not looped:
        return step(*models, jobs, lanes), jnp.ones_like(busy)
    to_finish = jnp.maximum((busy * until.finished_share).astype(int), 1)
    stay_busy = jnp.maximum(busy - to_finish, 0)

    def goes_on(carry: tuple[Lane, Array]) -> Array:
        lanes, taken = carry
        too_few = jnp.where(taken < until.least_steps, 0, stay_busy)
        return ((taken < until.steps) & ((~lanes.finished).sum() > too_few))[0]

    def take_step(carry: tuple[Lane, Array]) -> tuple[Lane, Array]:
        lanes, taken = carry
        return step(*models, jobs, lanes), taken + 1

    return jax.lax.while_loop(goes_on, take_step, (lanes, jnp.zeros_like(busy)))


def _advance(
    step: Program, looped: bool, shared: Any, jobs: Job, lanes: Lane
) -> tuple[Lane, Array]:
    """Take one step, or loop until each device has finished some of its own lanes.

    `shared` is the step's prepared weights, the search without its models, and an `Until`. Return
    the lanes, and the number of steps that each device took.
    """
    return per_device(partial(_steps_here, step, looped), shared[1].mesh)(shared, jobs, lanes)


advance = saved(_advance, effort="hot", static=2, donate_argnums=4)
# The same, for searches that may well end before a hot program would have repaid its compiling.
advance_briefly = saved(_advance, effort="brief", static=2, donate_argnums=4)
advance_bytes = partial(program_bytes, advance)


def _harvest_lanes(search: Search, jobs: Job, lanes: Lane) -> Found:
    return per_device(partial(_over_lanes, harvest_one), search.mesh)(search, jobs, lanes)


_harvest = saved(_harvest_lanes, effort="light")
_harvest_briefly = saved(_harvest_lanes, effort="brief")


def harvest(search: Search, jobs: Job, lanes: Lane) -> Found:
    """Every lane's result so far. The scheduler reads those of the finished lanes."""
    return (_harvest_briefly if _are_small(jobs) else _harvest)(search, jobs, lanes)
