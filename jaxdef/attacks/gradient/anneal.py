"""Anneal: a gradient search with softened ReLUs, and restarts on one window of the image."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.attacks.gradient import anneal_l1
from jaxdef.attacks.gradient.ranking import linear_nearness, strength
from jaxdef.attacks.gradient.soft_relu import Softness, SoftReLUs
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import L1, TINY, Linf, unit
from jaxdef.core.traits import Traits

_KEPT_CLASSES = 3
# With more wrong classes than the first number, the second times `classes` of them are ranked.
_MANY_CLASSES, _RANKED_PER_CLASS = 20, 10
_MOMENTUM = 0.5
# The share of a run after which the softness has fallen to 0.
_EXACT_AFTER = 0.8
# Step sizes, as shares of the radius: a fresh run's first, a polishing run's first, and the last.
_FRESH_STEP, _POLISHING_STEP, _LAST_STEP = 1.5, 0.06, 0.002
# In a fresh run, ReLUs that lower the loss get this share of the softness of those that raise it.
_HINDERING = 0.3
# A revisit draws three numbers log-uniformly between these bounds: its first step, a factor for
# `softness`, and its own value of `_HINDERING`.
_LEAST, _MOST = (0.25, 0.1, 0.1), (1.5, 3.0, 1.0)
# As shares of the image's side: the range of a window's sides, and the widest border that may move.
_SIDES, _BORDER = (0.2, 0.8), 0.17
# In each cycle of ten revisits to a class, these are the turns that start from a random point, that
# may move every pixel, and that only polish the best point with small, exact steps.
_CYCLE, _AFRESH, _UNFROZEN, _POLISH = 10, 4, 7, 9


class _Best(NamedTuple):
    """The best point found for one wrong class."""

    point: Array
    loss: Array
    gap: Array
    """How far that class's score trails the true class's."""
    target: Array
    """The class."""


class _Run(NamedTuple):
    """One climb of `steps` steps."""

    point: Array
    momentum: Array
    step: Array
    first_step: Array
    """The size of its first step, as a share of the radius."""
    softness: Softness
    moving: Array
    """The rectangle of pixels that may change: its centre, and half its sides."""
    best: _Best
    place: Array
    """The row of `_State.kept` that its best point competes for."""


class _State(NamedTuple):
    run: _Run
    runs_done: Array
    kept: _Best
    """The best points of the most promising classes, stacked. Revisits start from these."""
    visits: Array
    """How often each row of `kept` has been revisited."""
    leads: Array
    """The most by which each class has led the true one; −∞ once it has had its run."""
    nearness: Array
    """With many classes, each ranked one's `linear_nearness`, which then replaces `leads`."""
    strongest: Array
    """The best point of all, which is the result."""
    strongest_rank: Array


def _inside(rectangle: Array, image: Array) -> Array:
    """A mask of the values in a rectangle, given as its centre and half-sides in [0, 1]."""
    places = np.indices(image.shape, np.float32)[:2] + 0.5
    rows, columns = (
        jnp.abs(place - centre * size) <= jnp.maximum(half * size, 0.5)
        for place, size, centre, half in zip(places, image.shape[:2], *rectangle, strict=True)
    )
    return rows & columns


def _in_l1(task: Task) -> bool:
    return isinstance(task.threat, L1) and task.threat._is_norm_ball


class Anneal(GradientAttack, saved_as="anneal"):
    """A gradient search for the images that APGD leaves unbroken. It is this library's own.

    It goes after two things that stop APGD:

    - A ReLU that is off has no gradient, however little would switch it on. Here the model keeps
      its values, but a ReLU's slope at z is ½ + ½·z / √(z² + w²). The width w starts at `softness`
      times the layer's root mean square, and reaches 0 four fifths into a run. Units that lower the
      loss get 0.3 of that width.
    - The margin has many local optima, which differ in small parts of the image. A *revisit*
      repaints a random window of the best point and climbs again, with a random softness and step
      size. In L∞ only the window and its surroundings move, so that small gains add up.

    The first run climbs the goal's loss. Then each of the `classes` that came nearest gets a run on
    its own margin. The revisits go to the best three classes, in inverse proportion to the margin
    that is left. Of each ten, one starts afresh, one moves all pixels, and one only polishes.

    With over 20 wrong classes, those that came nearest are often not the easiest to reach. Ten
    times `classes` of them then get one gradient each at the clean image. The runs go to the one
    that came nearest, and to those with the least margin for the norm of its gradient, as in MALT.

    In L1 a run begins within a larger radius, and a revisit erases its window.

    It softens `relu`, `relu6`, `maximum(z, 0)` and leaky ReLUs, in JAX and in compiled PyTorch
    modules. Other activations, and ReLUs inside loops or an uncompiled module, keep their gradient.

    Args:
        steps: gradient steps in each run.
        classes: how many wrong classes get a run of their own. With a target, only that class does.
        revisits: how many runs follow those.
        softness: a ReLU's first width, as a share of its layer's root mean square. 0 keeps the
            exact gradient.

    Example:
        >>> attack = jaxdef.attacks.Anneal(steps=5, classes=2, revisits=2)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        A margin for each class is from Gowal et al., "An Alternative Surrogate Loss for PGD-based
        Adversarial Testing", 2019. The windows follow Andriushchenko et al., "Square Attack", 2020.
        The ranking of many classes is from Melamed et al., "MALT Powers Up Adversarial Attacks",
        2024.
    """

    norms = ("linf", "l2", "l1")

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

    def _ranking_runs(self, task: Task) -> Array | int:
        """The runs of one step at the clean image, which follow the first and each rank a class."""
        if task._rival_classes <= _MANY_CLASSES:
            return 0
        ranked = jnp.minimum(_RANKED_PER_CLASS * self.classes, task._rival_classes)
        return jnp.where(self.classes < task._rival_classes, ranked, 0)

    def _first_runs(self, task: Task) -> Array:
        """The runs before the revisits: on the goal's loss, to rank classes, and for each class."""
        return 1 + self._ranking_runs(task) + jnp.minimum(self.classes, task._rival_classes)

    def _fresh(self, key: Array, task: Task, target: Array, place: Array) -> _Run:
        """A run from a random point of the threat, in which every pixel may move."""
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
        """A run from the kept `point`, of the kind that `turn` in the cycle calls for."""
        image, threat = task.image, task.threat
        draws = jax.random.uniform(key, (9 + image.shape[-1],))
        centre, sides, scales, (border, kind), colour = jnp.split(draws, [2, 4, 7, 9])
        half = (_SIDES[0] + sides * (_SIDES[1] - _SIDES[0])) / 2
        window = _inside(jnp.stack([centre, half]), image)
        # Paint the window in one random colour (half of the time), with the present change
        # reversed (a quarter), or with noise (a quarter).
        paint = jnp.where(kind < 0.75, image - point, fresh.point - image)
        paint = jnp.where(kind < 0.5, colour - 0.5, paint)
        painted = image + threat.eps * threat.ascent(jnp.where(window, paint, 0))
        painted = jnp.where(window, image if _in_l1(task) else painted, point)
        least, most = jnp.array(_LEAST), jnp.array(_MOST)
        first_step, soft, hindering = least * (most / least) ** scales
        # Only in L∞ can the other pixels stay still. Elsewhere all pixels share the radius.
        frozen = isinstance(threat, Linf) & (turn != _UNFROZEN)
        repainted = fresh._replace(
            point=painted if _in_l1(task) else task.project(painted),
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
        # Only the runs that climb a margin are kept, since their losses can be compared.
        has_climbed = state.runs_done > self._ranking_runs(task)
        gains = (places == run.place) & (run.best.loss > state.kept.loss) & has_climbed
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
        if task._rival_classes > _MANY_CLASSES:
            last_step = jnp.asarray(self.steps, fresh.step.dtype)
            ranking = fresh._replace(point=task.image, step=last_step)
            fresh = select(runs_done <= self._ranking_runs(task), ranking, fresh)
        return state._replace(
            run=select(revisits, again, fresh),
            runs_done=runs_done,
            kept=kept,
            visits=state.visits + (revisits & (places == place)),
            leads=jnp.where(jnp.arange(task.num_classes) == target, -jnp.inf, state.leads),
        )

    def _climb(self, task: Task, run: _Run, gradient: Array) -> _Run:
        """One step with momentum, whose size falls on a cubed cosine over the run."""
        momentum = _MOMENTUM * run.momentum + unit(gradient)
        size = _LAST_STEP + jnp.cos(jnp.pi / 2 * run.step / self.steps) ** 3 * run.first_step
        if _in_l1(task):
            point = run.point + size * anneal_l1.ascent(task, momentum)
        else:
            # Drop pixels that push against an end of the range. In L2 they would use up the step.
            blocked = jnp.where(momentum > 0, run.point >= 1, run.point <= 0)
            move = task.threat.eps * size * task.threat.ascent(jnp.where(blocked, 0, momentum))
            point = task.project(run.point + jnp.where(_inside(run.moving, task.image), move, 0))
        return run._replace(point=point, momentum=momentum, step=run.step + 1)

    def _projected(self, task: Task, run: _Run) -> _Run:
        """The run, ready for its next probe. Only in L1 is its point not projected already."""
        if not _in_l1(task):
            return run
        progress = run.step / self.steps
        return run._replace(point=anneal_l1.projected(task, run.point, run.first_step, progress))

    def _with_leads(self, task: Task, state: _State, probe: Probe) -> _State:
        """Update the order in which the classes get their runs."""
        leads = probe.scores - probe.scores[task.goal.label]
        leads = jnp.where(jnp.isfinite(state.leads) & (leads > state.leads), leads, state.leads)
        if task._rival_classes <= _MANY_CLASSES:
            return state._replace(leads=leads)
        turn, last = state.runs_done, self._ranking_runs(task)
        # The class that came nearest in the first run is ranked first, and keeps that place.
        found = jnp.where(turn == 1, jnp.finfo(jnp.float32).max, linear_nearness(task, probe))
        is_ranked = (jnp.arange(task.num_classes) == state.run.best.target) & (turn > 0)
        nearness = jnp.where(is_ranked, found, state.nearness)
        leads = jnp.where(turn == 0, leads, jnp.where(turn == last, nearness, state.leads))
        return state._replace(leads=leads, nearness=nearness)

    def init(self, key: Array, task: Task) -> _State:
        zero, least = jnp.array(0), jnp.finfo(jnp.float32).min
        run = self._projected(task, self._fresh(key, task, zero, zero))
        return _State(
            run=run,
            runs_done=zero,
            kept=jax.tree.map(lambda x: jnp.stack([x] * _KEPT_CLASSES), run.best),
            visits=jnp.zeros(_KEPT_CLASSES, int),
            leads=jnp.where(jnp.arange(task.num_classes) == task.goal.label, -jnp.inf, least),
            nearness=jnp.full(task.num_classes, -jnp.inf),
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

        soft_share = jnp.maximum(1 - run.step / (_EXACT_AFTER * self.steps), 0)
        soft = SoftReLUs(objective._defense, Softness(*(soft_share * x for x in run.softness)))
        probe = objective.replace(_defense=soft).probe(run.point, loss)

        here = _Best(run.point, probe.loss, gap(probe.scores), run.best.target)
        counts = task.threat.allows(task.distance(run.point)) if _in_l1(task) else True
        run = run._replace(best=select(counts & (here.loss > run.best.loss), here, run.best))
        rank = strength(-goal.margin(probe.scores), probe.achieved)
        strongest, rank = select(
            counts & (rank > state.strongest_rank),
            (probe.point, rank),
            (state.strongest, state.strongest_rank),
        )
        state = self._with_leads(task, state, probe)._replace(
            run=self._climb(task, run, probe.gradient), strongest=strongest, strongest_rank=rank
        )
        state = select(run.step >= self.steps, self._next_run(objective.key, task, state), state)
        return state._replace(run=self._projected(task, state.run)), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.runs_done >= self._first_runs(task) + self.revisits

    def result(self, task: Task, state: _State) -> Array:
        return state.strongest
