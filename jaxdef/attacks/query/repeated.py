"""Any query attack, with its queries repeated until a sequential test decides each answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.rays import RayS
from jaxdef.attacks.query.reliability import is_reliable, weigh
from jaxdef.attacks.query.wrapper import AroundQueries
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.traits import Traits

# A change of loss below this share of it may be a device's rounding.
_ROUNDING = 1e-4
# In standard errors: the lead that wins at once, and that which wins after the last repeat.
_CLEAR_LEAD, _LAST_LEAD = 2.0, 1.0


class _Trial(NamedTuple):
    """The answers about one point."""

    point: Array
    asked: Array
    total: Array
    """Of the losses; with labels only, the successes less twice the failures."""

    @property
    def mean(self) -> Array:
        return self.total / jnp.maximum(self.asked, 1)

    def add(self, point: Array, value: Array) -> "_Trial":
        return _Trial(point, self.asked + 1, self.total + value)

    def emptied(self) -> "_Trial":
        return _Trial(self.point, 0 * self.asked, 0 * self.total)


class _Scores(NamedTuple):
    incumbent: _Trial
    due: Array
    """Whether the next query measures the incumbent."""
    age: Array
    """Candidates that it has beaten."""
    told: Array
    """The scores that the base was given for it."""
    squares: Array
    freedom: Array
    """With `squares`, the pooled variance of the loss."""
    evidence: Array
    latest: Array
    """The last finite loss, which stands in for an incumbent that is not yet measured."""


class _State(NamedTuple):
    base: Any
    key_data: Array
    trial: _Trial
    random: Array
    checks: Array
    """Repeats that agreed, while no randomness has been seen."""
    unchecked: Array
    record: Any
    """`_Scores`, or with labels only the distance of the closest success that passed its test."""


class Repeated(AroundQueries, saved_as="repeated"):
    """Runs `base` against a random defense, by repeating the queries that would mislead it.

    It passes answers straight on, and repeats ever fewer of them, until two answers about one point
    differ. Then it starts `base` again, and tests sequentially:

    - With labels only, a failure is believed at once. A success that would be the closest yet is
      asked again until the successes outweigh twice the failures by `repeats`, or fall behind.
    - With scores, a candidate is asked again while it seems better than the incumbent but not
      clearly so. The incumbent is measured afresh, so that a lucky draw cannot freeze the search.
      The search ends once a test shows that the incumbent succeeds on nearly every draw.

    Args:
        queries: the most for each image, repeats included. The base's own is not used.
        base: any query attack.
        repeats: the length of a test, as above; with scores, the most for one candidate.

    Example:
        >>> noisy = jaxdef.defenses.Preprocess(jaxdef.defenses.RandomNoise(), model)
        >>> attack = jaxdef.attacks.Repeated(base=jaxdef.attacks.Square(), queries=100)
        >>> outcome = jaxdef.run(attack, noisy, images, labels, jaxdef.Linf(0.2))
        >>> bool(outcome.success.any()), outcome.threat_model
        (True, 'score-based')

    Reference:
        Wald, "Sequential Tests of Statistical Hypotheses", 1945.
    """

    base: QueryAttack = RayS()
    repeats: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "repeats", low=1)

    def traits(self) -> Traits:
        return super().traits().replace(trusts_single_answers=False)

    def init(self, key: Array, task: Task) -> _State:
        zero, none, no = jnp.array(0), jnp.array(0.0), jnp.array(False)
        trial = _Trial(task.image, zero, none)
        record: Any = jnp.array(jnp.inf)
        if self.needs_scores:
            record = _Scores(trial, no, zero, jnp.zeros(task.num_classes), none, zero, zero, none)
        base = self._inner().init(key, task)
        return _State(base, jax.random.key_data(key), trial, no, zero, zero, record)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        new = self._inner().ask(key, task, state.base)
        point = jnp.where(state.trial.asked > 0, state.trial.point, new)
        if self.needs_scores:
            return jnp.where(state.record.due, state.record.incumbent.point, point)
        return point

    def _value(self, task: Task, answer: Answer) -> Array:
        if answer.scores is None:
            return jnp.where(answer.achieved, 1.0, -2.0)
        return task.goal.loss(answer.scores)

    def _trust(self, state: _State, point: Array, value: Array) -> tuple[_State, Array, Array]:
        """The state, whether to tell the base, and whether a repeat differed."""
        repeat, total = state.trial.asked > 0, state.trial.total
        differs = repeat & (jnp.abs(value - total) > _ROUNDING * (1 + jnp.abs(total)))
        # Only a lucky success misleads, and one repeat of any query shows random scores.
        suspect = ~repeat & (jnp.isfinite(value) if self.needs_scores else value > 0)
        gap = 4 * state.checks if self.needs_scores else state.checks // 2
        checks = suspect & (state.unchecked >= gap)
        state = state._replace(
            trial=_Trial(point, checks.astype(jnp.int32), jnp.where(checks, value, 0)),
            checks=state.checks + repeat,
            unchecked=jnp.where(checks, 0, state.unchecked + suspect),
        )
        return state, ~checks, differs

    def _test_label(
        self, task: Task, state: _State, point: Array, answer: Answer
    ) -> tuple[_State, Array, Answer]:
        trial, distance = state.trial.add(point, self._value(task, answer)), task.distance(point)
        # Farther points are probes, whose errors average out.
        matters = distance <= state.record * (1 + _ROUNDING)
        passed = trial.total >= jnp.where(matters, self.repeats, 1)
        decided = passed | (trial.total <= 0)
        state = state._replace(
            trial=select(decided, trial.emptied(), trial),
            record=jnp.where(passed, jnp.minimum(distance, state.record), state.record),
        )
        return state, decided, answer._replace(achieved=passed)

    def _test_scores(
        self, task: Task, state: _State, point: Array, answer: Answer
    ) -> tuple[_State, Array, Answer]:
        old: _Scores = state.record
        value = self._value(task, answer)
        measured = select(old.due, old.incumbent, state.trial)
        # A refusal without scores counts a little below the incumbent.
        usual = jnp.where(old.incumbent.asked > 0, old.incumbent.mean, old.latest)
        value, latest = select(jnp.isfinite(value), (value, value), (usual - 1, old.latest))
        weight = measured.asked / (measured.asked + 1)
        record = old._replace(
            squares=old.squares + weight * (value - measured.mean) ** 2,
            freedom=old.freedom + (measured.asked > 0),
            evidence=jnp.where(old.due, weigh(old.evidence, answer.achieved), 0),
            latest=latest,
        )
        measured = measured.add(point, value)
        best = select(old.due, measured, old.incumbent)
        trial = select(old.due, state.trial, measured)

        gain, first = trial.mean - best.mean, best.asked == 0
        spread = record.squares / jnp.maximum(record.freedom, 1)
        error = jnp.sqrt(spread * (1 / trial.asked + 1 / best.asked))
        needed = jnp.where(trial.asked < self.repeats, _CLEAR_LEAD, _LAST_LEAD) * error
        wins = first | ((gain > needed) & (record.freedom > 0))
        # The lead that keeps a candidate in the race rises to the one that wins it.
        loses = gain <= _LAST_LEAD * error * trial.asked / self.repeats
        decided = (trial.asked > 0) & (wins | loses)
        wins &= decided

        # The base compares with what it was told before, so it is told only the difference. Moving
        # the goal's own score keeps the order of every loss.
        goal = task.goal
        own, sign = (goal.target, 1) if isinstance(goal, Targeted) else (goal.label, -1)
        told = old.told + sign * jnp.where(first, 0, gain) * jax.nn.one_hot(own, len(old.told))
        # The draws that made a point win are biased, so they are forgotten.
        best, age = select(wins, trial.emptied(), best), jnp.where(wins, 0, old.age + decided)
        lags = ~decided & (best.asked <= trial.asked)
        evidence = jnp.where(wins, 0, record.evidence)
        due = (best.asked**2 <= 2 * age) | lags | (evidence > 0)
        record = record._replace(
            incumbent=best,
            due=due,
            age=age,
            told=jnp.where(wins, told, old.told),
            evidence=evidence,
        )
        state = state._replace(trial=select(decided, trial.emptied(), trial), record=record)
        told = jnp.where(wins | (gain <= 0), told, old.told)
        return state, decided, answer._replace(achieved=jnp.array(False), scores=told)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        value = self._value(task, answer)
        trusting, passes_on, differs = self._trust(state, point, value)
        test = self._test_scores if self.needs_scores else self._test_label
        new, decided, answer = select(
            state.random, test(task, state, point, answer), (trusting, passes_on, answer)
        )
        # A race may end on a query about the incumbent.
        asked = jnp.where(state.trial.asked > 0, state.trial.point, point)
        base = self._inner().tell(task, state.base, asked, answer)
        new = new._replace(base=select(decided, base, state.base))
        # Luck may have led the base astray before it was noticed.
        again = self.init(jax.random.wrap_key_data(state.key_data), task)
        if self.needs_scores:
            again = again._replace(record=again.record._replace(latest=state.trial.total))
        return select(differs & ~state.random, again._replace(random=jnp.array(True)), new)

    def done(self, task: Task, state: _State) -> Array:
        over = self._inner().done(task, state.base)
        if not self.needs_scores:
            return over
        inside = task.threat.allows(task.distance(state.record.incumbent.point))
        return over | (is_reliable(state.record.evidence) & inside & (not self.minimal))

    def result(self, task: Task, state: _State) -> Array:
        return self._inner().result(task, state.base)
