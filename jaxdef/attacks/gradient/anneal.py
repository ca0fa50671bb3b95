"""A search for the last breaks: softened gradients, and one window of the image at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.soft_relu import Softness, SoftReLUs
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import TINY, Linf, unit
from jaxdef.core.traits import Traits

_KEPT_CLASSES = 3
_MOMENTUM = 0.5
# The share of a run after which its gradients are exact.
_COOLED = 0.8
# Steps are shares of the radius.
_FRESH_STEP, _POLISHING_STEP, _LAST_STEP = 1.5, 0.06, 0.002
# Of a fresh run: how soft the hindering units are beside the helping ones.
_HINDERING = 0.3
# A revisit draws these log-uniformly: its first step, its share of `softness`, and `_HINDERING`.
_LEAST, _MOST = (0.25, 0.1, 0.1), (1.5, 3.0, 1.0)
# Shares of the image's side: the repainted window's, and the most that moves around it.
_SIDES, _BORDER = (0.2, 0.8), 0.17
# Of each ten revisits, one starts afresh, one moves every pixel, and one only polishes.
_CYCLE, _AFRESH, _UNFROZEN, _POLISH = 10, 4, 7, 9


class _Best(NamedTuple):
    point: Array
    loss: Array
    gap: Array
    """By which the class trails."""
    target: Array


class _Run(NamedTuple):
    point: Array
    momentum: Array
    step: Array
    first_step: Array
    softness: Softness
    moving: Array
    """The rectangle of pixels that may change: its centre and half its sides."""
    best: _Best
    place: Array
    """Which of the kept points it may replace."""


class _State(NamedTuple):
    run: _Run
    runs_done: Array
    kept: _Best
    visits: Array
    leads: Array
    """The most by which each class has led the true one; −∞ once it has had its run."""
    strongest: Array
    strongest_rank: Array


def _inside(rectangle: Array, image: Array) -> Array:
    rows, columns = (
        jnp.abs(jnp.arange(size) + 0.5 - centre * size) <= jnp.maximum(half * size, 0.5)
        for size, centre, half in zip(image.shape[:2], *rectangle, strict=True)
    )
    return (rows[:, None] & columns)[..., None]


class Anneal(GradientAttack, saved_as="anneal"):
    """Sign or unit steps on softened gradients, with restarts that repaint part of the image.

    In each run the step shrinks, and the slopes of the model's ReLUs harden from smooth to exact,
    so that units which are off still guide it at first. One run climbs the goal's loss, and one the
    margin of each likely class. It then revisits the three best classes, the nearest most often: it
    repaints a random window of the best point, and climbs again. In L∞ the pixels outside the
    window stay still, so that small gains add up.

    Other activations, and ReLUs inside loops or an uncompiled PyTorch module, keep their gradient.

    Args:
        steps: gradient steps in each run.
        classes: how many wrong classes get a run of their own.
        revisits: runs after those.
        softness: a ReLU's first width, as a share of its layer's root mean square; 0 is exact.

    Example:
        >>> attack = jaxdef.attacks.Anneal(steps=5, classes=2, revisits=2)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        It is this library's own. A margin for each class is from Gowal et al., "An Alternative
        Surrogate Loss for PGD-based Adversarial Testing", 2019, and the windows follow
        Andriushchenko et al., "Square Attack", 2020.
    """

    steps: int = 40
    classes: int = 9
    revisits: int = 40
    softness: float = 0.3

    def __post_init__(self) -> None:
        require_range(self, "steps", "classes", low=1)
        require_range(self, "revisits", "softness", low=0)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps)

    def estimate_steps(self) -> int:
        return int((1 + self.classes + self.revisits) * (self.steps + 1))

    def _first_runs(self, task: Task) -> Array:
        wrong = 1 if isinstance(task.goal, Targeted) else task.num_classes - 1
        return 1 + jnp.minimum(self.classes, wrong)

    def _fresh(self, key: Array, task: Task, target: Array, place: Array) -> _Run:
        point, soft = task.threat.sample(key, task.image), jnp.float32(self.softness)
        return _Run(
            point=point,
            momentum=jnp.zeros_like(point),
            step=jnp.array(0),
            first_step=jnp.array(_FRESH_STEP),
            softness=Softness(soft, _HINDERING * soft),
            moving=jnp.full((2, 2), 0.5),
            best=_Best(point, jnp.array(-jnp.inf), jnp.array(jnp.inf), target),
            place=place,
        )

    def _revisit(self, key: Array, task: Task, fresh: _Run, point: Array, turn: Array) -> _Run:
        image, threat = task.image, task.threat
        draws = jax.random.uniform(key, (9 + image.shape[-1],))
        centre, sides, scales, (border, kind), colour = jnp.split(draws, [2, 4, 7, 9])
        half = (_SIDES[0] + sides * (_SIDES[1] - _SIDES[0])) / 2
        window = _inside(jnp.stack([centre, half]), image)
        paint = jnp.where(kind < 0.75, image - point, fresh.point - image)
        paint = jnp.where(kind < 0.5, colour - 0.5, paint)
        painted = image + threat.eps * threat.ascent(jnp.where(window, paint, 0))
        least, most = jnp.array(_LEAST), jnp.array(_MOST)
        first_step, soft, hindering = least * (most / least) ** scales
        # In other threats the pixels share the radius, so none can move alone.
        frozen = isinstance(threat, Linf) & (turn != _UNFROZEN)
        repainted = fresh._replace(
            point=task.project(jnp.where(window, painted, point)),
            first_step=first_step,
            softness=Softness(self.softness * soft, self.softness * soft * hindering),
            moving=jnp.where(frozen, jnp.stack([centre, half + border * _BORDER]), fresh.moving),
        )
        exact, small = Softness(*jnp.zeros(2)), jnp.array(_POLISHING_STEP)
        polishing = fresh._replace(point=point, first_step=small, softness=exact)
        afresh = fresh._replace(softness=repainted.softness)
        return select(turn == _AFRESH, afresh, select(turn == _POLISH, polishing, repainted))

    def _next_run(self, key: Array, task: Task, state: _State) -> _State:
        """Keep the best of the run that has ended, and begin another."""
        run, places = state.run, jnp.arange(_KEPT_CLASSES)
        # The first run's loss is another, and cannot be compared with margins.
        gains = (places == run.place) & (run.best.loss > state.kept.loss) & (state.runs_done > 0)
        kept = jax.vmap(select, (0, None, 0))(gains, run.best, state.kept)
        runs_done = state.runs_done + 1
        revisits = runs_done >= self._first_runs(task)
        # A class that trails by twice as much gets half as many visits.
        nearest = (jnp.maximum(kept.gap, TINY) * (state.visits + 1)).argmin()
        place = jnp.where(revisits, nearest, kept.loss.argmin())
        target = jnp.where(revisits, kept.target[place], state.leads.argmax())
        start_key, window_key = jax.random.split(key)
        fresh = self._fresh(start_key, task, target, place)
        turn = state.visits[place] % _CYCLE
        again = self._revisit(window_key, task, fresh, kept.point[place], turn)
        return state._replace(
            run=select(revisits, again, fresh),
            runs_done=runs_done,
            kept=kept,
            visits=state.visits + (revisits & (places == place)),
            leads=jnp.where(jnp.arange(task.num_classes) == target, -jnp.inf, state.leads),
        )

    def _climb(self, task: Task, run: _Run, gradient: Array) -> _Run:
        momentum = _MOMENTUM * run.momentum + unit(gradient)
        # In L2, a push against the pixel range would use up the step.
        blocked = jnp.where(momentum > 0, run.point >= 1, run.point <= 0)
        direction = task.threat.ascent(jnp.where(blocked, 0, momentum))
        left = jnp.cos(jnp.pi / 2 * run.step / self.steps) ** 3
        size = task.threat.eps * (_LAST_STEP + left * run.first_step)
        move = jnp.where(_inside(run.moving, task.image), size * direction, 0)
        return run._replace(
            point=task.project(run.point + move), momentum=momentum, step=run.step + 1
        )

    def init(self, key: Array, task: Task) -> _State:
        zero, least = jnp.array(0), jnp.finfo(jnp.float32).min
        run = self._fresh(key, task, zero, zero)
        return _State(
            run=run,
            runs_done=zero,
            kept=jax.tree.map(lambda x: jnp.stack([x] * _KEPT_CLASSES), run.best),
            visits=jnp.zeros(_KEPT_CLASSES, int),
            leads=jnp.where(jnp.arange(task.num_classes) == task.goal.label, -jnp.inf, least),
            strongest=task.image,
            strongest_rank=jnp.array(-jnp.inf),
        )

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, run, goal = objective.task, state.run, objective.task.goal

        def gap(scores: Array) -> Array:
            if isinstance(goal, Targeted):
                return goal.margin(scores)
            return scores[goal.label] - scores[run.best.target]

        def loss(scores: Array) -> Array:
            return jnp.where(state.runs_done > 0, -gap(scores), goal.loss(scores))

        warmth = jnp.maximum(1 - run.step / (_COOLED * self.steps), 0)
        soft = SoftReLUs(objective._defense, Softness(*(warmth * x for x in run.softness)))
        probe = objective.replace(_defense=soft).probe(run.point, loss)

        here = _Best(run.point, probe.loss, gap(probe.scores), run.best.target)
        run = run._replace(best=select(here.loss > run.best.loss, here, run.best))
        rank = jnp.tanh(-goal.margin(probe.scores) / 100) + 2 * probe.achieved
        strongest, rank = select(
            rank > state.strongest_rank,
            (probe.point, rank),
            (state.strongest, state.strongest_rank),
        )
        leads = probe.scores - probe.scores[goal.label]
        state = state._replace(
            run=self._climb(task, run, probe.gradient),
            leads=jnp.where(jnp.isfinite(state.leads) & (leads > state.leads), leads, state.leads),
            strongest=strongest,
            strongest_rank=rank,
        )
        ended = run.step >= self.steps
        return select(ended, self._next_run(objective.key, task, state), state), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.runs_done >= self._first_runs(task) + self.revisits

    def result(self, task: Task, state: _State) -> Array:
        return state.strongest
