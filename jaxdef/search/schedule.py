"""The scheduler, which keeps the lanes full: a finished image leaves, and a waiting one enters.

It runs on the host, and steps a `LaneGroup` until every image is done. Between the calls it shows
progress, and offers its state to the journal, so that a killed run can resume.

A small model's step is too short to be shared among cores. Its images are then dealt out to
several groups of lanes, which run side by side and never exchange an image.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.compiler import is_own_code, key_of
from jaxdef.core.output.progress import progress
from jaxdef.core.runtime.devices import explaining_oom
from jaxdef.core.runtime.policy import policy
from jaxdef.core.runtime.threads import rehearse, side_by_side, usable_cores
from jaxdef.search import lane, memory
from jaxdef.search.lane_group import Assignment, LaneGroup, assigned, search_bytes
from jaxdef.search.predict import BATCH_SETTING
from jaxdef.search.queue import JobsFor
from jaxdef.search.step import Found, Job, Search
from jaxdef.storage.cache.journal import Journal

# Lanes that hold no more pixel values than this would leave the kernels too little work if halved.
_LEAST_VALUES = 1 << 19
# A step gains little from more cores if its lanes' forward passes take fewer operations than this.
_SMALL_STEP_FLOPS = 1e8


class _Report(NamedTuple):
    """What a group of lanes has done in one call."""

    group: int
    images_done: float
    """So far, for the progress bar."""
    results: tuple[np.ndarray, Found] | None
    """The numbers and results of the images that have just finished, if any have."""


def count_groups(search: Search, images: int, width: int, forward_flops: float) -> int:
    """How many groups of `width` lanes are to share these images."""
    most = min(policy().lane_groups, usable_cores(), -(-images // width))
    is_small = width * forward_flops < _SMALL_STEP_FLOPS
    # Finding a boundary attack's starts asks the model as given, which may be a user's code.
    if most < 2 or not is_small or search.mesh or search.attack.num_starts:
        return 1
    return most if is_own_code(search) else 1


def run_lanes(
    search: Search,
    jobs_for: JobsFor,
    numbers: np.ndarray,
    width: int,
    *,
    fixed: bool,
    brief_steps: int = 0,
    groups: int = 1,
) -> Iterator[tuple[np.ndarray, Found]]:
    """Search for each image in `numbers`. As some finish, yield their numbers and results.

    `width` is the number of lanes in each of the `groups`. Unless it is `fixed`, the device's
    memory may lower it. While no search has taken `brief_steps`, a program runs that is slower, but
    compiles sooner.
    """

    def run_group(group: int, numbers: np.ndarray, journal: Journal) -> Iterator[_Report]:
        total, saved = len(numbers), journal.state()
        for done, *columns in journal.records():
            numbers = numbers[~np.isin(numbers, done)]
            yield _Report(group, total - len(numbers), (done, Found(*columns)))
        if not len(numbers):
            return
        job, fitted = jobs_for(numbers[:1]), width
        if not fixed:
            fitted = memory.fitted(width, search.mesh, partial(search_bytes, search, job))
        assignment, saved_lanes = _resumed(saved, search, job, fitted)
        assignment = assignment or assigned(numbers, fitted, fitted)

        while len(numbers):
            with explaining_oom(len(assignment.busy), BATCH_SETTING):
                try:
                    lanes = LaneGroup(search, jobs_for, assignment, saved_lanes, brief_steps)
                    while lanes.busy.any():
                        results = None
                        if len(finished := lanes.advance()):
                            results = done, found = lanes.release(finished)
                            journal.add((done, *found))
                            numbers = numbers[~np.isin(numbers, done)]
                        yield _Report(group, total - lanes.images_left(), results)
                        lanes.narrow()
                        journal.offer(lanes.state(), at_end=not lanes.busy.any())
                except (RuntimeError, ValueError) as error:
                    if fixed:
                        raise
                    # Out of memory, go on with half as many lanes. The failed call has consumed
                    # their buffers, so the images that were in flight start again.
                    lanes = None  # Free what is left of them.
                    half = memory.halved(len(assignment.busy), search.mesh, error)
                    assignment, saved_lanes = assigned(numbers, fitted, half), []

    shares = [numbers[group::groups] for group in range(groups)]
    journal_for = partial(Journal, holds_latest=counts_queries(search))
    runs = [run_group(group, x, journal_for((search, x))) for group, x in enumerate(shares)]
    if not len(numbers):
        return
    images_done = np.zeros(groups)
    with progress(type(search.attack).__name__, len(numbers)) as show:
        for report in side_by_side(runs):
            if report.results:
                yield report.results
            images_done[report.group] = report.images_done
            show(images_done.sum())


def can_rehearse(*parts: Any) -> bool:
    """Whether there is a core to compile these parts' programs ahead, and a place to keep them."""
    return usable_cores() > 1 and key_of(*parts) is not None


def compile_ahead(search: Search, jobs_for: JobsFor, width: int) -> None:
    """Begin to compile a later search's programs on another thread, if that can be done."""
    if can_rehearse(search):
        assignment = assigned(np.arange(1), width, width)
        rehearse(lambda: LaneGroup(search, jobs_for, assignment, []).compile_step())


def _resumed(
    saved: list[np.ndarray], search: Search, job: Job, width: int
) -> tuple[Assignment | None, list[np.ndarray]]:
    """The assignment and the lanes' leaves from the journal, if this search can go on from them.

    It cannot if they were saved with another width, attack state or number of devices.
    """
    if not saved or saved[0] != width:
        return None, []
    count = len(Assignment._fields)
    assignment, leaves = Assignment(*saved[:count]), saved[count:]
    expected = jax.tree.leaves(lane.empty(search.replace(defense=None), job))
    if [(x.shape[1:], x.dtype) for x in leaves] != [(x.shape[1:], x.dtype) for x in expected]:
        return None, []
    if search.mesh and len(assignment.busy) % search.mesh.size:
        return None, []
    return assignment, leaves


def fewer_if_costly(lanes: int, forward_flops: float, image_size: int) -> int:
    """Halve the lanes until one call has room for the policy's `min_steps_per_call`.

    Each call on a CPU maps its working memory anew, which only many steps make up for.
    """
    while lanes * image_size > _LEAST_VALUES:
        if 2 * forward_flops * lanes * policy().min_steps_per_call <= policy().flops_per_call:
            break
        lanes //= 2
    return max(lanes, 1)
