"""A gradient attack for patches, which searches for the place as well as the colours."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.draws import Draws
from jaxdef.attacks.gradient.ranking import strength
from jaxdef.attacks.gradient.rivals import ANY_CLASS, Rivals, loss_toward
from jaxdef.attacks.gradient.soft_relu import Softness, SoftReLUs
from jaxdef.attacks.sparse_moves import (
    coloured_blocks,
    free_places,
    linear_gain,
    log_uniform,
    nearest,
    scaled,
    squared_distances,
)
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.sparse_threats import place_of_largest, square_at, square_sums
from jaxdef.core.threats import unit
from jaxdef.core.traits import Traits

_KEPT_PATCHES, _TRIAL_STEPS = 4, 4
_MOMENTUM = 0.5
# Step sizes, in pixel values: a trial's first, the range of a revisit's first, and the last.
_TRIAL_STEP, _REVISIT_STEPS, _LAST_STEP = 1.0, (0.15, 1.0), 0.02
# A place's odds are this power of its share of the greatest gain, which counts as at least this.
_SHARPNESS, _LEAST_GAIN = 4.0, 1e-3
# Each trial lowers the logarithm of the odds around its place by this much.
_TRIED_COST = 1.5


class _Patch(NamedTuple):
    colours: Array
    """For every pixel of the image. Only those in the square are shown."""
    corner: Array
    rank: Array
    gap: Array
    """The margin that it leaves."""


class _Run(NamedTuple):
    patch: _Patch
    """The next to probe."""
    best: _Patch
    momentum: Array
    step: Array
    length: Array
    first_step: Array
    softness: Array
    rival: Array
    row: Array
    """The row of `_State.kept` that its best patch competes for."""


class _State(NamedTuple):
    run: _Run
    runs_done: Array
    """Trials and revisits. The first run is one probe of the clean image."""
    kept: _Patch
    """The best patches, stacked."""
    visits: Array
    gains: Array
    """For each pixel, the summed gains that all gradients have promised for changing it."""
    tried: Array
    """For each corner, how many trials have been near it."""
    rivals: Rivals


class PatchPGD(GradientAttack, saved_as="patch-pgd"):
    """A gradient attack for `Patch`, which searches for the square's place and its colours.

    Each round first tries `places` new places, for four steps each. They are drawn by the gain
    that the gradients so far promise there, and away from those already tried. The best four
    patches are kept. The round then revisits one of them, the nearer to a break the more often: it
    moves the patch a little or repaints a part of it, and climbs for `steps` steps.

    A step follows the sign of the gradient, with momentum and a falling size. Gradients come from
    softened ReLUs, as in `Anneal`. Half of the runs climb the lead of one class that came near.

    Args:
        steps: gradient steps in each revisit.
        places: the new places in each round.
        rounds: in all.
        softness: a ReLU's usual width, as a share of its layer's root mean square. It fades over a
            run, and 0 keeps the exact gradient.

    Example:
        >>> attack = jaxdef.attacks.PatchPGD(rounds=1)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Patch(8))
        >>> bool(outcome.success.any()), bool(outcome.distance.max() <= 8)
        (True, True)

    Reference:
        The method is this library's. Rao, Stutz and Schiele, "Adversarial Training against
        Location-Optimized Adversarial Patches", 2020, also move a patch while they optimise it.
    """

    norms = ("patch",)

    steps: int = 12
    places: int = 5
    rounds: int = 30
    softness: float = 0.4

    def __post_init__(self) -> None:
        require_range(self, "steps", "places", "rounds", low=1)
        require_range(self, "softness", low=0)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps, geometry="over square patches")

    def estimate_steps(self) -> int:
        return int(1 + self.rounds * (self.places * _TRIAL_STEPS + self.steps))

    def _run_from(self, colours: Array, corner: Array, **settings: Array) -> _Run:
        patch = _Patch(colours, corner, jnp.array(-jnp.inf), jnp.array(jnp.inf))
        return _Run(patch, patch, jnp.zeros_like(colours), jnp.array(0), **settings)

    def init(self, key: Array, task: Task) -> _State:
        zero, blank = jnp.array(0), jnp.zeros(task.image.shape[:2])
        run = self._run_from(
            task.image,
            jnp.zeros(2, int),
            length=jnp.array(1),
            first_step=jnp.array(0.0),
            softness=jnp.float32(self.softness),
            rival=jnp.array(ANY_CLASS),
            row=zero,
        )
        kept = jax.tree.map(lambda x: jnp.stack([x] * _KEPT_PATCHES), run.best)
        return _State(run, zero, kept, jnp.zeros(_KEPT_PATCHES), blank, blank, Rivals.start(task))

    def _new_place(self, draws: Draws, task: Task, state: _State) -> Array:
        """The corner for a trial. The first is the one that would be best on a linear model."""
        gain = scaled(square_sums(state.gains, task.threat.eps)) + _LEAST_GAIN
        odds = _SHARPNESS * jnp.log(gain) - _TRIED_COST * state.tried
        odds += (state.runs_done > 0) * draws.gumbel(*odds.shape)
        return place_of_largest(jnp.where(free_places(task), odds, -jnp.inf))

    def _disturbed(
        self, draws: Draws, task: Task, patch: _Patch, paint: Array
    ) -> tuple[Array, Array]:
        """A kept patch's colours and corner, after a short move, or with a square repainted."""
        side, shape = task.threat.eps, task.image.shape
        kind, spot = draws.uniform(), draws.uniform(2)
        size = log_uniform(draws.uniform(), side / 2 + 1)
        shift = jnp.round((2 * spot - 1) * (size + 0.5)).astype(int)
        corner = nearest(patch.corner + shift, free_places(task))
        # The colours move with the square, or stay while it slides over them.
        moved = jnp.roll(patch.colours, (kind < 0.25) * (corner - patch.corner), (0, 1))
        square = square_at(patch.corner + jnp.floor(spot * (side - size + 1)), size, shape)
        repainted = jnp.where(square[..., None], paint, patch.colours)
        return select(kind < 0.6, (moved, corner), (repainted, patch.corner))

    def _next_run(self, draws: Draws, task: Task, state: _State, gradient: Array) -> _State:
        """Keep the best of the run that has ended, and begin a trial or a revisit."""
        run, rows, side = state.run, jnp.arange(_KEPT_PATCHES), task.threat.eps
        wins = (rows == run.row) & (run.best.rank > state.kept.rank) & (state.runs_done > 0)
        kept = jax.vmap(select, (0, None, 0))(wins, run.best, state.kept)
        visits = jnp.where(wins & (state.runs_done % (self.places + 1) != 0), 0, state.visits)
        runs_done = state.runs_done + 1
        revisits = runs_done % (self.places + 1) == 0

        block, is_blind, is_aimed, stride, spread = draws.uniform(5)
        paint = coloured_blocks(draws, task.image.shape, log_uniform(block, side / 2))
        place = self._new_place(draws, task, state)
        start = jnp.where((is_blind < 0.5) & (state.runs_done > 0), paint, gradient > 0)
        row = (jnp.maximum(kept.gap, 1e-6) * (2 + visits)).argmin()
        again = self._disturbed(draws, task, jax.tree.map(lambda x: x[row], kept), paint)
        rival, visited = state.rivals.choose(task)
        is_aimed = is_aimed < 0.5
        least, most = _REVISIT_STEPS
        run = self._run_from(
            *select(revisits, again, (start, place)),
            length=jnp.where(revisits, self.steps, _TRIAL_STEPS),
            first_step=jnp.where(revisits, least * (most / least) ** stride, _TRIAL_STEP),
            softness=self.softness * 3 ** (2 * spread - 1),
            rival=jnp.where(is_aimed, rival, ANY_CLASS),
            row=jnp.where(revisits, row, kept.rank.argmin()),
        )
        around = jnp.exp(-squared_distances(place, task.image.shape) / jnp.maximum(side**2 / 4, 1))
        return state._replace(
            run=run,
            runs_done=runs_done,
            kept=kept,
            visits=visits + (revisits & (rows == row)),
            tried=state.tried + jnp.where(revisits, 0, around),
            rivals=select(is_aimed, visited, state.rivals),
        )

    def _climb(self, task: Task, run: _Run, probe: Probe) -> _Run:
        """Record the probe of the run's patch, and take one step."""
        gap = task.goal.margin(probe.scores)
        here = run.patch._replace(rank=strength(-gap, probe.achieved), gap=gap)
        momentum = _MOMENTUM * run.momentum + unit(probe.gradient)
        size = _LAST_STEP + run.first_step * jnp.cos(jnp.pi / 2 * run.step / run.length) ** 2
        colours = jnp.clip(here.colours + size * jnp.sign(momentum), 0, 1)
        return run._replace(
            patch=here._replace(colours=colours),
            best=select(here.rank > run.best.rank, here, run.best),
            momentum=momentum,
            step=run.step + 1,
        )

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, run = objective.task, state.run
        square = square_at(run.patch.corner, task.threat.eps, task.image.shape)[..., None]
        width = run.softness * (1 - run.step / run.length)
        soft = objective.replace(_defense=SoftReLUs(objective._defense, Softness(width, width)))
        point = jnp.where(square, run.patch.colours, task.image)
        probe = soft.probe(point, loss_toward(task, run.rival))

        # A patch draws the gradient to itself, which says nothing of other places.
        gain = scaled(linear_gain(task.image, probe.gradient).sum(-1))
        state = state._replace(
            run=self._climb(task, run, probe),
            gains=state.gains + gain * ((state.runs_done == 0) | ~square[..., 0]),
            rivals=state.rivals.after(task, probe),
        )
        following = self._next_run(Draws(objective.key), task, state, probe.gradient)
        return select(state.run.step >= run.length, following, state), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.runs_done > self.rounds * (self.places + 1)

    def result(self, task: Task, state: _State) -> Array:
        return state.rivals.strongest
