"""Keeping the lanes full: a finished image leaves, and a waiting one takes its place."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.backend import on_cpu
from jaxdef.core.progress import progress
from jaxdef.core.pytree import as_arrays
from jaxdef.engine import lane
from jaxdef.engine.lane import Found, Job, Search

# Idle steps that cost about as much as compiling a narrower program. They are counted and not
# timed, so that a run is repeatable.
_IDLE_GRADIENT_STEPS = 400
_IDLE_QUERIES = 1500


def steps_per_call(attack: Attack) -> int:
    # On a CPU, a convolution's gradient inside a compiled loop misses the fast kernels.
    return 1 if on_cpu() and not isinstance(attack, QueryAttack) else 64


def _narrowest(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12… that holds `count`; few widths mean few programs."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _steps_ahead(attack: Attack, steps: np.ndarray) -> int:
    """A guess at how long these searches will last: as long again, within the budget."""
    if not isinstance(attack, QueryAttack):
        return 0
    return int(np.minimum(steps, int(attack.queries) - steps).max())


def _rows(tree: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], jax.device_get(tree))


def run_lanes(
    search: Search, jobs_for: Callable[[np.ndarray], Job], numbers: np.ndarray, width: int
) -> Iterator[tuple[np.ndarray, Found]]:
    """Search for each image in `numbers`, and yield results as images finish."""
    if not len(numbers):
        return
    search = as_arrays(search)
    asks = isinstance(search.attack, QueryAttack)
    patience = _IDLE_QUERIES if asks else _IDLE_GRADIENT_STEPS
    occupants, waiting = np.resize(numbers, width), numbers[width:]
    busy = np.arange(width) < len(numbers)
    jobs = jax.device_put(jobs_for(occupants))
    lanes = lane.refill(search, jobs, lane.empty(search, jobs), busy.copy())
    idle_steps, steps = 0, np.zeros(width, np.int32)

    with progress(type(search.attack).__name__, len(numbers)) as report:
        while busy.any():
            # An accelerator waits for several lanes to finish: visiting the host costs more.
            enough = (~busy).sum() + (1 if on_cpu() else max(1, busy.sum() // 8))
            lanes = lane.advance(search, jobs, lanes, steps_per_call(search.attack), int(enough))
            before, steps = steps, np.array(lanes.steps)
            idle_steps += (steps - before).max() * (~busy).sum()

            if len(finished := np.flatnonzero(busy & np.asarray(lanes.finished))):
                yield occupants[finished], _rows(lane.harvest(search, jobs, lanes), finished)
                busy[finished] = False
                if len(free := finished[: len(waiting)]):
                    occupants[free], waiting = waiting[: len(free)], waiting[len(free) :]
                    busy[free], steps[free] = True, 0
                    jobs = jax.device_put(jobs_for(occupants))
                    lanes = lane.refill(search, jobs, lanes, np.isin(np.arange(len(busy)), free))

            spare = len(busy) - _narrowest(int(busy.sum())) if on_cpu() and busy.any() else 0
            if spare and idle_steps + spare * _steps_ahead(search.attack, steps[busy]) > patience:
                kept = np.argsort(~busy, kind="stable")[:-spare]
                jobs, lanes = jax.device_put(_rows((jobs, lanes), kept))
                occupants, busy, steps, idle_steps = occupants[kept], busy[kept], steps[kept], 0

            spent = steps[busy].sum() / int(search.attack.queries) if asks else 0  # type: ignore[attr-defined]
            report(len(numbers) - len(waiting) - busy.sum() + spent)
