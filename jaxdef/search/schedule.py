"""Keeping the lanes full: a finished image leaves, and a waiting one takes its place."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.adapters.hosted import hosted_parts, raising_host_errors
from jaxdef.compiler import Program
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.devices import ROWS, WHOLE, naming_batch_size, place
from jaxdef.core.policy import policy
from jaxdef.core.progress import progress
from jaxdef.core.pytree import as_arrays
from jaxdef.core.threads import side_by_side
from jaxdef.search import lane, memory
from jaxdef.search.narrowing import Waste, narrowest
from jaxdef.search.predict import BATCH_SETTING
from jaxdef.search.queue import JobsFor, queue_for
from jaxdef.search.step import Found, Job, Lane, Search
from jaxdef.storage.journal import Journal

# A step outside JAX cannot be counted, and is taken for a typical one.
_HOSTED_FLOPS = 1e9
_MOST_STEPS = 64
# Lanes that hold no more pixel values than this would leave the kernels too little work if halved.
_LEAST_VALUES = 1 << 19


class _Seating(NamedTuple):
    """Which image is where."""

    width: Any
    """At the start; a saved search goes on only in lanes like its own."""
    occupants: np.ndarray
    busy: np.ndarray
    waiting: np.ndarray
    idle_steps: Any


def steps_per_call(search: Search, step: Program) -> int:
    if hosted_parts(search):  # The host sees every step, and can stop on an error.
        return 1
    only_asks = isinstance(search.attack, QueryAttack) and not hasattr(search.attack, "surrogate")
    slow_in_loops = step.leaves_convolutions_to_xla and not only_asks
    if slow_in_loops and not policy().loops_over_convolutions:
        return 1
    return int(np.clip(policy().flops_a_call // max(step.flops, 1), 1, _MOST_STEPS))


def fewer_if_costly(lanes: int, forward_flops: float, image_size: int) -> int:
    """Each call on a CPU maps its working memory anew, so it should take many steps."""
    while lanes * image_size > _LEAST_VALUES:
        if 2 * forward_flops * lanes * policy().least_steps_a_call <= policy().flops_a_call:
            break
        lanes //= 2
    return max(lanes, 1)


def _queries_ahead(attack: Attack, steps: np.ndarray) -> int:
    """A guess at how long these searches will last: as long again, within the budget."""
    if not isinstance(attack, QueryAttack):
        return 0
    return int(np.minimum(steps, int(attack.queries) - steps).max())


def _prepared(search: Search, step: Program) -> tuple[Any, Search]:
    models, rest = search.split()
    return place((step.prepare(models), rest), rest.mesh, WHOLE)


def _until(steps: int) -> lane.Until:
    return lane.Until(np.int32(steps), np.float32(policy().finished_share))


def search_bytes(search: Search, job: Job, width: int) -> int:
    """What each device holds while `width` lanes of jobs like this one take their steps."""
    search, jobs = as_arrays(search), memory.row_types(job, width, search.mesh)
    empty = lane.empty(search.replace(defense=None), jobs)
    while empty is not None:
        lanes, step = empty, lane.step_program(search, jobs, empty)
        empty = lane.widened(lanes, step)
    shared, looped = (*_prepared(search, step), _until(1)), steps_per_call(search, step) > 1
    lanes = memory.row_types(lanes, width, search.mesh)
    return lane.advance_bytes(step, looped, shared, jobs, lanes)


class _Lanes:
    def __init__(
        self, search: Search, jobs_for: JobsFor, seating: _Seating, saved: list[np.ndarray]
    ) -> None:
        self.whole, self.queue = as_arrays(search), queue_for(jobs_for, search.mesh)
        self.hosted, self.waste = hosted_parts(search), Waste(search.attack)
        self.devices = search.mesh.size if search.mesh else 1
        # Starting and ending need no model, so all models share those programs.
        self.search = place(self.whole.replace(defense=None), search.mesh, WHOLE)
        self.width, self.occupants, self.busy, self.waiting, self.idle_steps = seating
        self.jobs = self.queue.seat(None, self.occupants, self.busy, self.waiting)
        empty = lane.empty(self.search, self.jobs)
        while empty is not None:
            self.refill = lane.refiller(self.search, self.jobs, empty)
            # XLA compiles the start and the end while the step is traced.
            tasks = partial(self._prepare_step, empty), partial(self._start, empty, saved)
            _, self.lanes = side_by_side(tasks)
            empty = lane.widened(empty, self.step)
        self.steps: np.ndarray = np.array(self.lanes.steps)

    def _start(self, empty: Lane, saved: list[np.ndarray]) -> Lane:
        if saved:
            leaves, form = jax.tree.flatten(empty)
            saved = [x.astype(like.dtype) for x, like in zip(saved, leaves, strict=True)]
            lanes = place(jax.tree.unflatten(form, saved), self.search.mesh, ROWS)
        else:
            lanes = self.refill(self.jobs, self.queue.place_empty(empty), self.busy.copy())
        lane.harvest(self.search, self.jobs, lanes)
        return lanes

    def _prepare_step(self, lanes: Lane) -> None:
        self.step = lane.step_program(self.whole, self.jobs, lanes)
        self.shared = _prepared(self.whole, self.step)
        self.most_steps = steps_per_call(self.whole, self.step)
        flops = self.step.flops * self.devices
        self.lane_flops = flops / len(self.busy) + _HOSTED_FLOPS * bool(self.hosted)

    def state(self) -> Any:
        seating = _Seating(self.width, self.occupants, self.busy, self.waiting, self.idle_steps)
        return seating, self.lanes

    def _spare(self) -> int:
        """The lanes that a narrower program would do without."""
        if self.search.mesh and not policy().narrows_a_mesh:
            return 0
        return len(self.busy) - narrowest(int(self.busy.sum()), self.devices)

    def advance(self) -> np.ndarray:
        """Step on, and return the lanes that have just finished."""
        most = self.most_steps
        if self._spare() > 0:
            most = int(np.clip(self.waste.steps_allowed(self.busy), 1, most))
        with raising_host_errors(self.hosted):
            arguments = (*self.shared, _until(most)), self.jobs, self.lanes
            self.lanes, work = lane.advance(self.step, self.most_steps > 1, *arguments)
            work, steps, finished = jax.device_get((work, self.lanes.steps, self.lanes.finished))
        self.queries_a_step = max((steps - self.steps).max() / max(work.steps.max(), 1), 1)
        self.steps = np.array(steps)
        self.idle_steps += int(work.steps.max()) * (~self.busy).sum()
        self.waste.add(work, len(self.busy), self.steps)
        return np.flatnonzero(self.busy & finished)

    def release(self, finished: np.ndarray) -> tuple[np.ndarray, Found]:
        """Hand over these lanes' results, and give the lanes to waiting images."""
        numbers = self.occupants[finished]
        found = self.queue.fetch(lane.harvest(self.search, self.jobs, self.lanes), finished)
        self.busy[finished] = False
        if len(free := finished[: len(self.waiting)]):
            self.occupants[free], self.waiting = np.split(self.waiting, [len(free)])
            self.busy[free], self.steps[free] = True, 0
            fresh = np.isin(np.arange(len(self.busy)), free)
            self.jobs = self.queue.seat(self.jobs, self.occupants, fresh, self.waiting)
            self.lanes = self.refill(self.jobs, self.lanes, fresh)
        return numbers, found

    def narrow(self) -> None:
        """Idle lanes cost as much as busy ones, so a long tail sheds them."""
        if not self.busy.any() or (spare := self._spare()) <= 0:
            return
        ahead = _queries_ahead(self.search.attack, self.steps[self.busy]) / self.queries_a_step
        wasted = self.idle_steps + spare * ahead
        if (
            wasted * self.lane_flops > policy().idle_flops
            or self.waste.steps_allowed(self.busy) < 1
        ):
            # The busy lanes are dealt out to the devices in turn.
            kept = (
                np.argsort(~self.busy, kind="stable")[:-spare].reshape(-1, self.devices).T.ravel()
            )
            self.jobs, self.lanes = self.queue.keep((self.jobs, self.lanes), kept)
            self.occupants, self.busy = self.occupants[kept], self.busy[kept]
            self.steps, self.idle_steps = self.steps[kept], 0
            self.waste.narrowed()
            self._prepare_step(self.lanes)

    def left(self) -> float:
        """The work that remains, in images."""
        attack = self.search.attack
        spent = self.steps[self.busy].sum() / int(getattr(attack, "queries", 2**31))
        return len(self.waiting) + self.busy.sum() - spent


def _fits(saved: list[np.ndarray], search: Search, job: Job) -> bool:
    """Another release may have kept an attack's state in another form, or on other devices."""
    leaves = jax.tree.leaves(lane.empty(search.replace(defense=None), job))
    alike = [(x.shape[1:], x.dtype) for x in saved] == [(x.shape[1:], x.dtype) for x in leaves]
    return alike and not (search.mesh and len(saved[0]) % search.mesh.size)


def _first_seating(numbers: np.ndarray, first_width: int, width: int) -> _Seating:
    busy = np.arange(width) < len(numbers)
    return _Seating(first_width, np.resize(numbers, width), busy, numbers[width:], 0)


def _drain(lanes: _Lanes, journal: Journal, total: int) -> Iterator[tuple[np.ndarray, Found]]:
    with progress(type(lanes.search.attack).__name__, total) as report:
        while lanes.busy.any():
            if len(finished := lanes.advance()):
                done, results = lanes.release(finished)
                journal.add((done, *results))
                yield done, results
            lanes.narrow()
            journal.offer(lanes.state(), at_end=not lanes.busy.any())
            report(total - lanes.left())


def run_lanes(
    search: Search, jobs_for: JobsFor, numbers: np.ndarray, width: int, *, fixed: bool
) -> Iterator[tuple[np.ndarray, Found]]:
    """Search for each image in `numbers`, and yield results as images finish.

    Unless the `width` is `fixed`, memory may lower it.
    """
    journal, total = Journal((search, numbers)), len(numbers)
    saved = journal.state()
    for done, *found in journal.records():
        numbers = numbers[~np.isin(numbers, done)]
        yield done, Found(*found)
    if not len(numbers):
        return
    parts, job = len(_Seating._fields), jobs_for(numbers[:1])
    if not fixed:
        width = memory.fitted(width, search.mesh, partial(search_bytes, search, job))
    if saved and saved[-1].dtype == bool:  # Older lanes end before their count of abstentions.
        saved.append(np.zeros(len(saved[-1]), np.int32))
    if saved and saved[0] == width and _fits(saved[parts:], search, job):
        seating, saved = _Seating(*saved[:parts]), saved[parts:]
    else:
        seating, saved = _first_seating(numbers, width, width), []

    while len(numbers):
        with naming_batch_size(len(seating.busy), BATCH_SETTING):
            try:
                for done, results in _drain(
                    _Lanes(search, jobs_for, seating, saved), journal, total
                ):
                    numbers = numbers[~np.isin(numbers, done)]
                    yield done, results
            except (RuntimeError, ValueError) as error:
                if fixed:
                    raise
                # The failed call took the lanes with it, so their images start again.
                half = memory.halved(len(seating.busy), search.mesh, error)
                seating, saved = _first_seating(numbers, width, half), []
