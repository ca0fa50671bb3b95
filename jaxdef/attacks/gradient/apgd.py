"""Auto-PGD (Croce and Hein, 2020): PGD with momentum, which halves its own step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient import apgd_l1
from jaxdef.attacks.gradient.ranking import next_class, strength
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import L1
from jaxdef.core.traits import Traits


class _Run(NamedTuple):
    """One run of the paper's Algorithm 1."""

    point: Array
    previous: Array
    step: Array
    step_size: Array
    last_loss: Array
    best: Array
    best_gradient: Array
    best_loss: Array
    gap: Array
    """The number of steps between the last checkpoint and the next."""
    since_check: Array
    rises: Array
    """The steps since the last checkpoint that raised the loss."""
    best_at_check: Array
    """`best_loss` at the last checkpoint."""
    halved: Array
    """Whether the last checkpoint halved the step size."""


class _State(NamedTuple):
    run: _Run | apgd_l1.RunInL1
    runs_done: Array
    strongest: Array
    """The best point of all runs, which is the result."""
    strongest_rank: Array
    clean_scores: Array
    """Only for `APGDT`, which ranks the classes by them."""
    target: Array
    """Only for `APGDT`: the class that the present run aims at."""


class APGDCE(GradientAttack, saved_as="apgd-ce"):
    """Auto-PGD on cross-entropy: PGD with momentum, which halves its own step.

    A run starts at a random point with a step of 2ε. At ever closer checkpoints it halves the step
    and returns to its best point, if the loss has stopped rising. It climbs the log-odds of
    success, whose gradient points the way of cross-entropy's and does not vanish.

    In L1 it is the authors' l1-APGD. A step has no momentum, and moves only the values with the
    largest gradients. Their number and the step size follow the sparsity of the best point.

    Args:
        steps: gradient steps in each run.
        restarts: runs in all.
        shrinks: in L1, take 30% of a run's steps within three times the radius and 30% within
            twice the radius, before the rest. Only a success within the radius itself counts.

    Example:
        >>> attack = jaxdef.attacks.APGDCE(steps=10)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
        Parameter-free Attacks", 2020, and "Mind the Box: l1-APGD for Sparse Adversarial Attacks on
        Image Classifiers", 2021.
    """

    norms = ("linf", "l2", "l1")

    steps: int = 100
    restarts: int = 1
    shrinks: bool = True

    def __post_init__(self) -> None:
        require_range(self, "steps", "restarts", low=1)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps)

    def estimate_steps(self) -> int:
        return int(self.restarts * self.steps)

    def _percent_of_steps(self, percent: int) -> Array:
        return jnp.maximum(jnp.asarray(self.steps) * percent // 100, 1)

    def _new_run(self, key: Array, task: Task) -> _Run:
        point, zero, lowest = task.threat.sample(key, task.image), jnp.array(0), jnp.array(-jnp.inf)
        return _Run(
            point=point,
            previous=point,
            step=zero,
            step_size=2 * jnp.asarray(task.threat.eps),
            last_loss=lowest,
            best=point,
            best_gradient=jnp.zeros_like(point),
            best_loss=lowest,
            gap=self._percent_of_steps(22),
            since_check=zero,
            rises=zero,
            best_at_check=lowest,
            halved=jnp.array(True),
        )

    def _climb(self, task: Task, run: _Run, probe: Probe) -> _Run:
        """One iteration: note the best point, halve the step at a checkpoint, and move."""
        first = run.step == 0
        best, best_gradient, best_loss = select(
            probe.loss > run.best_loss,
            (run.point, probe.gradient, probe.loss),
            (run.best, run.best_gradient, run.best_loss),
        )
        rises = run.rises + (~first & (probe.loss > run.last_loss))
        check = run.since_check >= run.gap
        # The paper's two conditions: at most 75% of the steps rose, or the best loss stood still
        # although the last checkpoint did not halve.
        stalled = ~run.halved & (best_loss <= run.best_at_check)
        halve = check & ((rises <= 0.75 * run.gap) | stalled)
        point, gradient = select(halve, (best, best_gradient), (run.point, probe.gradient))
        step_size = jnp.where(halve, run.step_size / 2, run.step_size)

        plain = task.project(point + step_size * task.threat.ascent(gradient))
        # Momentum: three quarters of the plain step, and a quarter of the last move.
        weight = jnp.where(first, 1, 0.75)
        ahead = point + weight * (plain - point) + (1 - weight) * (point - run.previous)
        return _Run(
            point=task.project(ahead),
            previous=point,
            step=run.step + 1,
            step_size=step_size,
            last_loss=probe.loss,
            best=best,
            best_gradient=best_gradient,
            best_loss=best_loss,
            gap=jnp.where(
                check,
                jnp.maximum(run.gap - self._percent_of_steps(3), self._percent_of_steps(6)),
                run.gap,
            ),
            since_check=jnp.where(check, 1, run.since_check + 1),
            rises=jnp.where(check, 0, rises),
            best_at_check=jnp.where(check | first, best_loss, run.best_at_check),
            halved=jnp.where(check, halve, run.halved),
        )

    def _loss(self, task: Task, state: _State) -> Callable[[Array], Array]:
        return task.goal.loss

    def _runs(self, task: Task) -> Array:
        return jnp.asarray(self.restarts)

    def init(self, key: Array, task: Task) -> _State:
        zero, lowest = jnp.array(0), jnp.array(-jnp.inf)
        in_l1 = isinstance(task.threat, L1)
        run = apgd_l1.new_run(key, task, self.shrinks) if in_l1 else self._new_run(key, task)
        return _State(run, zero, task.image, lowest, jnp.zeros(0), zero)

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, key, run = objective.task, objective.key, state.run
        probe = objective.probe(run.point, self._loss(task, state))
        rank = strength(task.goal.loss(probe.scores), probe.achieved)
        if isinstance(run, _Run):
            ended = run.step >= self.steps
            run = select(ended, self._new_run(key, task), self._climb(task, run, probe))
        else:
            rank = jnp.where(run.scale == 1, rank, -jnp.inf)  # The others lie beyond the radius.
            run, ended = apgd_l1.advance(key, task, run, probe, self.steps, self.shrinks)
        strongest, rank = select(
            rank > state.strongest_rank,
            (probe.point, rank),
            (state.strongest, state.strongest_rank),
        )
        runs_done = state.runs_done + ended
        return _State(run, runs_done, strongest, rank, state.clean_scores, state.target), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.runs_done >= self._runs(task)

    def result(self, task: Task, state: _State) -> Array:
        return state.strongest


class APGDT(APGDCE, saved_as="apgd-t"):
    """Auto-PGD on the targeted DLR loss, toward each of the likeliest wrong classes in turn.

    The loss is (Z_t − Z_y) / (Z₍₁₎ − ½(Z₍₃₎ + Z₍₄₎)). The paper does not cover two cases. With
    fewer than four classes, the loss is Z_t − Z_y. With a given target, that is the only class
    aimed at, and the numerator is its lead over all other classes.

    Args:
        steps: gradient steps in each run.
        restarts: runs at each class.
        shrinks: in L1, begin each run within larger radii, as `APGDCE` does.
        classes: how many wrong classes to aim at.

    Example:
        >>> attack = jaxdef.attacks.APGDT(steps=5, classes=2)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
        Parameter-free Attacks", 2020.
    """

    classes: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "classes", low=1)

    def estimate_steps(self) -> int:
        return int(self.classes) * super().estimate_steps()

    def _classes(self, task: Task) -> Array:
        return jnp.minimum(self.classes, task._rival_classes)

    def _runs(self, task: Task) -> Array:
        return self.restarts * self._classes(task)

    def _loss(self, task: Task, state: _State) -> Callable[[Array], Array]:
        def dlr(scores: Array) -> Array:
            if isinstance(task.goal, Targeted):  # Passing the true class is then not enough.
                lead = -task.goal.margin(scores)
            else:
                lead = scores[state.target] - scores[task.goal.label]
            if len(scores) < 4:
                return lead
            top = jax.lax.top_k(scores, 4)[0]
            return lead / (top[0] - (top[2] + top[3]) / 2 + 1e-12)

        return dlr

    def init(self, key: Array, task: Task) -> _State:
        # Run −1 starts at its last step, so it probes the clean image once, to rank the classes.
        state = super().init(key, task)
        look = state.run._replace(point=task.image, step=jnp.asarray(self.steps))
        if isinstance(look, apgd_l1.RunInL1):
            look = look._replace(scale=jnp.array(1))
        return state._replace(
            run=look, runs_done=jnp.array(-1), clean_scores=jnp.zeros(task.num_classes)
        )

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        stepped, probe = super().step(objective, state)
        task = objective.task
        scores = jnp.where(state.runs_done < 0, probe.scores, state.clean_scores)
        new_round = stepped.runs_done % self._classes(task) == 0
        following = next_class(task, scores, state.target, new_round)
        target = jnp.where(stepped.runs_done > state.runs_done, following, state.target)
        return stepped._replace(clean_scores=scores, target=target), probe


class APGDDLR(APGDCE):
    """Auto-PGD on the untargeted DLR loss, which AutoAttack runs on random models.

    The loss is minus the margin, divided by Z₍₁₎ − Z₍₃₎. With two classes it is not divided.
    """

    def _loss(self, task: Task, state: _State) -> Callable[[Array], Array]:
        def dlr(scores: Array) -> Array:
            if len(scores) < 3:
                return -task.goal.margin(scores)
            top = jax.lax.top_k(scores, 3)[0]
            return -task.goal.margin(scores) / (top[0] - top[2] + 1e-12)

        return dlr
