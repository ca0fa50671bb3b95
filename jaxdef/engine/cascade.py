"""Carrying out `Auto`: attack after attack on the survivors, and then the checks on the result."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters.black_box import NoGradientError
from jaxdef.attacks.auto import Access, Auto, Pass
from jaxdef.attacks.gradient.bpda import has_hard_steps, with_surrogate_gradients
from jaxdef.core.attack import QueryAttack
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.images import to_float
from jaxdef.core.progress import say
from jaxdef.core.pytree import Pytree, static
from jaxdef.engine import warnings
from jaxdef.engine.attempt import Baseline, attempt
from jaxdef.engine.judge import distances
from jaxdef.engine.outcome import Outcome
from jaxdef.engine.predict import Stream, map_images, stream_key
from jaxdef.engine.problem import Problem

_SWEEP = (0.25, 0.5, 2.0)
_CHECKED_IMAGES = 8
_TRIAL_DRAWS = 16


class _GradientHealth(Pytree):
    """Whether the gradient of the leading class's lead is finite, and anywhere other than zero."""

    defense: Defense
    bpda: bool = static()

    def __call__(self, key: Array, images: Array) -> tuple[Array, Array]:
        def lead(x: Array) -> Array:
            call = with_surrogate_gradients if self.bpda else type(self.defense).__call__
            scores = call(self.defense, key, x).scores
            return (scores.max(-1) - scores.min(-1)).sum()

        gradient = jax.grad(lead)(images).reshape(len(images), -1)
        return jnp.isfinite(gradient).all(-1), (jnp.abs(gradient) > 0).any(-1)


def _access(problem: Problem, baseline: Baseline) -> tuple[Access, list[str]]:
    defense, images = problem.defense, problem.images[:_CHECKED_IMAGES]

    def health(bpda: bool) -> tuple[np.ndarray, np.ndarray] | None:
        probe, key = _GradientHealth(defense, bpda), stream_key(problem.seed, Stream.CLEAN)
        try:
            jax.eval_shape(probe, key, to_float(images[:1]))
        except (NoGradientError, ValueError, NotImplementedError):  # A callback, or a while loop.
            return None
        return map_images(probe, images, key, problem.batch_size)

    true = health(bpda=False)
    softened = health(bpda=True) if has_hard_steps(defense, images.shape[1:]) else None
    gradients, hard_steps = (x is not None and bool(x[1].any()) for x in (true, softened))
    gates = baseline.clean.margins.shape[1] > 0
    access = Access(gradients, hard_steps, problem.has_scores, baseline.random, gates)
    notes = warnings.about_gradients(*true, hard_steps) if true else []
    return access, notes + warnings.about_noisy_queries(baseline.random, gradients or hard_steps)


def _alike(one: Pass, other: Pass) -> bool:
    """Whether they can share a compiled program."""
    return jax.tree.structure(one.attack) == jax.tree.structure(other.attack)  # type: ignore[operator]


class _Cascade:
    """Keeps each image's most harmful example so far."""

    def __init__(self, problem: Problem, baseline: Baseline, stop_early: bool) -> None:
        self.problem, self.baseline, self.stop_early = problem, baseline, stop_early
        count = len(problem.images)
        self.x_adv = np.array(to_float(problem.images))
        self.harm = self._harm(self.x_adv, np.asarray(baseline.clean.label), np.arange(count))
        self.queries, self.no_start = np.zeros(count, np.int32), np.zeros(count, bool)

    def _harm_of(self, prediction: np.ndarray) -> np.ndarray:
        """2 for a success, 1 for another answer than the label, and 0 for the label."""
        goals = self.problem.goals
        return np.where(goals.achieved(prediction), 2.0, prediction != goals.label)  # type: ignore[arg-type]

    def _harm(self, x_adv: np.ndarray, prediction: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Under a random defense, a mean over draws that are neither the attack's nor the judge's.

        Choosing among examples by the judge's draw would count luck as success.
        """
        if not self.baseline.random:
            return self._harm_of(prediction)[numbers]
        total, prediction = np.zeros(len(numbers)), prediction.copy()
        for draw in range(1, _TRIAL_DRAWS + 1):
            prediction[numbers] = self.problem.verdicts(x_adv, Stream.REPEAT, numbers, draw).label
            total += self._harm_of(prediction)[numbers]
        return total / _TRIAL_DRAWS

    def survivors(self) -> np.ndarray:
        return np.flatnonzero(self.harm < 2)

    def attack(self, step: Pass, numbers: np.ndarray, radius: float, narrow: bool) -> Outcome:
        threat = self.problem.threat.replace(eps=radius)
        problem = dataclasses.replace(
            self.problem, attack=step.attack, threat=threat, narrow=narrow
        )
        outcome = attempt(problem, self.baseline, numbers, self.stop_early)
        if isinstance(step.attack, QueryAttack):
            self.queries += outcome.queries
        if radius <= float(self.problem.threat.eps) and len(numbers):  # type: ignore[arg-type]
            harm = self._harm(outcome.x_adv, outcome.prediction, numbers)
            gains = harm > self.harm[numbers]
            better = numbers[gains]
            self.x_adv[better], self.harm[better] = outcome.x_adv[better], harm[gains]
        return outcome

    def run(self, passes: list[Pass]) -> tuple[list[tuple[str, int, int]], Outcome, list[str]]:
        """Return each pass's name and counts, the first pass's outcome, and warnings."""
        radius, record, outcomes, masked = float(self.problem.threat.eps), [], [], 0  # type: ignore[arg-type]
        after_gradients = not isinstance(passes[0].attack, QueryAttack)
        for step in passes:
            numbers, before = self.survivors(), self.harm.copy()
            if (outcomes and not len(numbers)) or (step.if_masked and not masked):
                continue
            outcome = self.attack(step, numbers, radius, narrow=not _alike(step, passes[0]))
            outcomes = outcomes or [outcome]
            broken = len(numbers) - len(self.survivors())
            record.append((step.name, len(numbers), broken))
            say(f"  {step.name}: broke {broken} of {len(numbers)}")
            if isinstance(step.attack, QueryAttack) and after_gradients:
                # Under a random defense, a little more harm may be luck.
                masked += int(((self.harm == 2) & (before <= 1)).sum())
            elif step.attack.minimal:
                self.no_start = outcome.no_start & (self.no_start | (len(record) == 1))
        return record, outcomes[0], warnings.about_query_gain(masked)

    def judged(self) -> np.ndarray:
        return np.asarray(self.problem.verdicts(self.x_adv, Stream.JUDGE).label)


def _shares(answers: list[np.ndarray], labels: np.ndarray) -> list[float]:
    """Correct, wrong and abstained, in the worst of these answers for each image."""
    abstained = np.equal(answers, ABSTAIN)
    wrong = (~abstained & np.not_equal(answers, labels)).any(0)
    return [(~wrong & ~abstained.any(0)).mean(), wrong.mean(), (~wrong & abstained.any(0)).mean()]


def cascade(auto: Auto, problem: Problem, baseline: Baseline, stop_early: bool) -> Outcome:
    access, notes = _access(problem, baseline)
    passes, state = (
        auto._passes(access, problem.threat.name),
        _Cascade(problem, baseline, stop_early),
    )
    open_at_first = state.survivors()
    record, first, masked = state.run(passes)
    notes += masked

    radius, count = float(problem.threat.eps), min(int(auto.sweep_images), len(problem.images))  # type: ignore[arg-type]
    widest = float(np.linalg.norm(np.ones(problem.images[0].size), problem.threat._order))
    swept: dict[float, np.ndarray] = {}
    if count and 0 < radius < widest:
        numbers, successes = open_at_first[open_at_first < count], {}
        for other in sorted({radius, *(min(radius * factor, widest) for factor in _SWEEP)}):
            found = first if other == radius else state.attack(passes[0], numbers, other, False)
            swept[other], successes[other] = found.prediction[:count], found.success[numbers].sum()
        notes += warnings.about_radii(successes, len(numbers), baseline.random)
        if len(left := state.survivors()[:_CHECKED_IMAGES]):
            unbounded = state.attack(passes[0], left, widest, narrow=False)
            notes += warnings.about_unbounded(unbounded.success[left], baseline.random)

    prediction, labels = state.judged(), np.asarray(problem.goals.label)
    success, sweep = np.asarray(problem.goals.achieved(prediction)), None
    if swept:
        swept = {0.0: np.asarray(baseline.clean.label)[:count], **swept, radius: prediction[:count]}
        answers, rows = list(swept.values()), []
        for place, other in enumerate(swept):
            # An example within a smaller radius counts too, unless it may have been luck.
            within = answers[place if baseline.random else 0 : place + 1]
            rows.append([other, *_shares(within, labels[:count]), count])
        sweep = np.array(rows)
    no_start = state.no_start & ~success
    notes += warnings.about_search(np.zeros(0, bool), no_start)
    return first.replace(
        x_adv=state.x_adv,
        prediction=prediction,
        success=success,
        distance=distances(problem.threat, problem.images, state.x_adv),
        queries=state.queries,
        no_start=no_start,
        curve_queries=np.zeros(0, np.int32),
        curve=np.zeros((len(labels), 0), np.float32),
        warnings=tuple(notes),
        passes=tuple(record),
        sweep=sweep,
    )
