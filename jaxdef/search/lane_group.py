"""A group of lanes on the devices, and the host's account of which image is in each.

It calls the compiled programs of `lane`. Each call takes up to 64 steps, and returns early when
lanes finish. Between calls the group hands over results, refills its lanes and drops idle ones.
What depends on the hardware comes from `core.runtime.policy`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.adapters.hosted import hosted_parts, raising_host_errors
from jaxdef.compiler import Program
from jaxdef.core.precision import Rounded
from jaxdef.core.pytree import as_arrays
from jaxdef.core.runtime.devices import ROWS, WHOLE, place
from jaxdef.core.runtime.policy import policy
from jaxdef.core.runtime.threads import run_in_threads
from jaxdef.search import lane, memory
from jaxdef.search.narrowing import cheapest_width, narrowest
from jaxdef.search.queue import JobsFor, queue_for
from jaxdef.search.step import Found, Job, Lane, Search

ATTACK_FLOPS = 1_000
"""What an attack's own arithmetic and memory traffic add to a step, for each pixel value."""
_MOST_STEPS = 64


class Assignment(NamedTuple):
    """Which image is in which lane. The journal saves this before the lanes themselves."""

    first_width: Any
    """The lanes that the search began with. A saved search resumes only if these are the same."""
    occupants: np.ndarray
    """The number of each lane's image."""
    busy: np.ndarray
    """Whether each lane's image is still being searched."""
    waiting: np.ndarray
    """The numbers of the images that have no lane yet."""
    idle_steps: Any
    """The lane-steps that were spent in idle lanes since the width last changed."""


def assigned(numbers: np.ndarray, first_width: int, width: int) -> Assignment:
    """Give the first images a lane each. Spare lanes repeat them, and are not busy."""
    busy = np.arange(width) < len(numbers)
    return Assignment(first_width, np.resize(numbers, width), busy, numbers[width:], 0)


class LaneGroup:
    """Lanes that step together. They begin as they were `saved`, or else with fresh searches."""

    def __init__(
        self,
        search: Search,
        jobs_for: JobsFor,
        assignment: Assignment,
        saved: list[np.ndarray],
        brief_steps: int = 0,
    ) -> None:
        self.brief_steps = brief_steps
        self.first_width, self.occupants, self.busy, self.waiting, self.idle_steps = assignment
        self.queue = queue_for(jobs_for, search.mesh)
        self.hosted = hosted_parts(search)
        self.query_budget = int(search.attack.traits().queries)
        self.search_steps = search.attack.estimate_steps()
        self.queries_a_step: float = 1
        self.devices = search.mesh.size if search.mesh else 1
        self.with_model = as_arrays(search)
        # Starting and ending need no model, so all models and precisions share those programs.
        self.search = place(
            self.with_model.replace(defense=None, bfloat16=False), search.mesh, WHOLE
        )
        self.jobs = self.queue.fill(None, self.occupants, self.busy, self.waiting)

        empty = lane.empty(self.search, self.jobs)
        while empty is not None:  # Again if a step changes the types of the attack's state.
            self.refill = lane.refiller(self.search, self.jobs, empty)
            # XLA compiles the start and the end while the step is traced.
            tasks = partial(self._prepare_step, empty), partial(self._start, empty, saved)
            _, self.lanes = run_in_threads(tasks)
            empty = lane.promoted(empty, self.step)
        self.steps: np.ndarray = np.array(self.lanes.steps)

    def _start(self, empty: Lane, saved: list[np.ndarray]) -> Lane:
        """The first lanes: those that were `saved`, or else a fresh search in each busy one."""
        if saved:
            leaves, form = jax.tree.flatten(empty)
            saved = [x.astype(like.dtype) for x, like in zip(saved, leaves, strict=True)]
            lanes = place(jax.tree.unflatten(form, saved), self.search.mesh, ROWS)
        else:
            lanes = self.refill(self.jobs, self.queue.place_empty(empty), self.busy.copy())
        lane.harvest(self.search, self.jobs, lanes)  # Only to compile it now.
        return lanes

    def _prepare_step(self, lanes: Lane) -> None:
        """Trace the step for lanes of this width, and put the model's weights on the devices."""
        self.step = lane.step_program(self.with_model, self.jobs, lanes)
        self.shared = _prepared(self.with_model, self.step)
        self.most_steps = steps_per_call(self.with_model, self.step)
        step_flops = self.step.flops + ATTACK_FLOPS * self.jobs.image.size
        self.least_steps = int(policy().flops_between_refills // step_flops)
        self.lane_flops = self.step.flops * self.devices / len(self.busy)
        if self.hosted:
            self.lane_flops += policy().hosted_flops
        elif isinstance(self.with_model.defense, Rounded):
            self.lane_flops /= policy().rounded_speed

    def compile_step(self) -> None:
        """Compile what `advance` will call, and take no step."""
        shared, looped = (*self.shared, _until(1)), self.most_steps > 1
        lane.advance.ahead(self.step, looped, shared, self.jobs, self.lanes)  # type: ignore[attr-defined]

    def state(self) -> tuple[Assignment, Lane]:
        """All that the journal needs to resume the search."""
        assignment = Assignment(
            self.first_width, self.occupants, self.busy, self.waiting, self.idle_steps
        )
        return assignment, self.lanes

    def advance(self) -> np.ndarray:
        """Make one call of the compiled step, and return the lanes that have just finished."""
        until = _until(self.most_steps, self.least_steps)
        shared, looped = (*self.shared, until), self.most_steps > 1
        advance = lane.advance_briefly if self.steps.max() < self.brief_steps else lane.advance
        with raising_host_errors(self.hosted):
            self.lanes, taken = advance(self.step, looped, shared, self.jobs, self.lanes)
            taken, steps, finished = jax.device_get((taken, self.lanes.steps, self.lanes.finished))
        self.queries_a_step = max((steps - self.steps).max() / max(taken.max(), 1), 1)
        self.steps = np.array(steps)
        self.idle_steps += int(taken.max()) * (~self.busy).sum()
        return np.flatnonzero(self.busy & finished)

    def release(self, finished: np.ndarray) -> tuple[np.ndarray, Found]:
        """Return these lanes' image numbers and results, and give the lanes to waiting images."""
        numbers = self.occupants[finished]
        found = self.queue.fetch(lane.harvest(self.search, self.jobs, self.lanes), finished)
        self.busy[finished] = False
        refilled = finished[: len(self.waiting)]
        if len(refilled):
            self.occupants[refilled], self.waiting = np.split(self.waiting, [len(refilled)])
            self.busy[refilled] = True
            self.steps[refilled] = 0
            fresh = np.isin(np.arange(len(self.busy)), refilled)
            self.jobs = self.queue.fill(self.jobs, self.occupants, fresh, self.waiting)
            self.lanes = self.refill(self.jobs, self.lanes, fresh)
        return numbers, found

    def _steps_ahead(self) -> float:
        """A guess at how long a query attack will last: as long again, within its budget."""
        if not self.query_budget:
            return 0
        asked = self.steps[self.busy]
        return int(np.minimum(asked, self.query_budget - asked).max()) / self.queries_a_step

    def _steps_left(self) -> int:
        """The most steps that a busy lane has yet to take. Past its estimate, as many again."""
        taken, estimate = int(self.steps[self.busy].min()), self.search_steps
        return int((estimate - taken if taken < estimate else taken) / self.queries_a_step)

    def _spare(self) -> int:
        """How many idle lanes to drop, since they waste more than compiling again would cost."""
        width, busy = len(self.busy), int(self.busy.sum())
        if not busy or (self.search.mesh and not policy().narrows_a_mesh):
            return 0
        if policy().tunes_kernels and not self.hosted:
            first, now, rows = (-(-x // self.devices) for x in (self.first_width, width, busy))
            best = cheapest_width(int(first), rows, self._steps_left(), self.lane_flops, now)
            return width - best * self.devices
        spare = width - narrowest(busy, self.devices)
        wasted_flops = (self.idle_steps + spare * self._steps_ahead()) * self.lane_flops
        return spare if wasted_flops > policy().idle_flops else 0

    def narrow(self) -> None:
        """Go on in fewer lanes, if enough of them are idle."""
        if (spare := self._spare()) <= 0:
            return
        busy_first = np.argsort(~self.busy, kind="stable")[:-spare]
        kept = busy_first.reshape(-1, self.devices).T.ravel()  # Dealt out to the devices in turn.
        self.jobs, self.lanes = self.queue.keep((self.jobs, self.lanes), kept)
        self.occupants, self.busy = self.occupants[kept], self.busy[kept]
        self.steps, self.idle_steps = self.steps[kept], 0
        self._prepare_step(self.lanes)

    def images_left(self) -> float:
        """For the progress bar. An image under a query attack counts by its remaining budget."""
        left = len(self.waiting) + self.busy.sum()
        if self.query_budget:
            return left - self.steps[self.busy].sum() / self.query_budget
        return left


def steps_per_call(search: Search, step: Program) -> int:
    """The most steps for one call, which should last a few seconds at most."""
    if hosted_parts(search):  # The host sees every step, and can stop on an error.
        return 1
    # On a CPU, XLA's gradient of a convolution misses the fast kernels inside a compiled loop.
    differentiates = search.attack.traits().gradient != "none"
    if differentiates and step.leaves_convolutions_to_xla and not policy().loops_over_convolutions:
        return 1
    return int(np.clip(policy().flops_per_call // max(step.flops, 1), 1, _MOST_STEPS))


def _prepared(search: Search, step: Program) -> tuple[Any, Search]:
    """On every device: the weights in the form that `step` takes, and the rest of the search."""
    models, rest = search.split()
    return place((step.prepare(models), rest), rest.mesh, WHOLE)


def _until(steps: int, least_steps: int = 0) -> lane.Until:
    return lane.Until(np.int32(steps), np.float32(policy().finished_share), np.int32(least_steps))


def search_bytes(search: Search, job: Job, width: int) -> int:
    """What each device holds while `width` lanes of jobs like this one take their steps."""
    search, jobs = as_arrays(search), memory.row_types(job, width, search.mesh)
    empty = lane.empty(search.replace(defense=None), jobs)
    while empty is not None:
        lanes, step = empty, lane.step_program(search, jobs, empty)
        empty = lane.promoted(lanes, step)
    shared, looped = (*_prepared(search, step), _until(1)), steps_per_call(search, step) > 1
    lanes = memory.row_types(lanes, width, search.mesh)
    return lane.advance_bytes(step, looped, shared, jobs, lanes)
