"""Any query attack, with its queries repeated until a sequential test decides each answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.rays import RayS
from jaxdef.attacks.query.sequential_test import is_reliable, update_evidence
from jaxdef.attacks.wrapper import QueryWrapper
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.traits import Traits

# A change of loss below this share of it may be a device's rounding.
_ROUNDING = 1e-4
# The lead, in standard errors, by which a candidate wins at once, and after its last repeat.
_CLEAR_LEAD, _LAST_LEAD = 2.0, 1.0


class _Trial(NamedTuple):
    """The answers about one point."""

    point: Array
    asked: Array
    total: Array
    """The sum of the losses; with labels only, the successes less twice the failures."""

    @property
    def mean(self) -> Array:
        return self.total / jnp.maximum(self.asked, 1)

    def add(self, point: Array, value: Array) -> "_Trial":
        return _Trial(point, self.asked + 1, self.total + value)

    def cleared(self) -> "_Trial":
        return _Trial(self.point, 0 * self.asked, 0 * self.total)


class _Race(NamedTuple):
    """With scores: the base's best point so far, which each new candidate is compared with."""

    incumbent: _Trial
    due: Array
    """Whether the next query measures the incumbent."""
    age: Array
    """How many candidates the incumbent has beaten."""
    told: Array
    """The made-up scores that the base was given for the incumbent."""
    squared_errors: Array
    degrees_of_freedom: Array
    """With `squared_errors`, the variance of the loss at one point, pooled over all points."""
    evidence: Array
    """That of the sequential test of the incumbent."""
    latest: Array
    """The last finite loss, which stands in for an incumbent that is not yet measured."""


class _State(NamedTuple):
    base: Any
    key_data: Array
    """The key of `init`, for starting the base again."""
    trial: _Trial
    """The query that is being repeated, if its `asked` is above 0."""
    random: Array
    """Whether two answers about one point have differed."""
    checks: Array
    """Until then, how many repeats have agreed."""
    unchecked: Array
    """The answers that were passed on without a repeat since the last one."""
    record: Any
    """A `_Race`, or with labels only the distance of the closest success that passed its test."""


class Repeated(QueryWrapper, saved_as="repeated"):
    """Runs a query attack against a random defense, by repeating queries that could mislead it.

    At first it passes answers straight on, and repeats an ever smaller share of them, so it costs
    little on a deterministic model. Once two answers about one point differ, it starts `base`
    again, and from then on tests sequentially:

    - With labels only, a failure is believed at once. A success that would be the closest yet is
      asked again until the successes outweigh twice the failures by `repeats`, or fall behind.
    - With scores, a candidate is asked again while it seems better than the best point so far, but
      not clearly so. That best point is measured afresh, so that one favourable draw cannot freeze
      the search. The search ends once a test shows that it succeeds on nearly every draw.

    Repeats cost queries, so on a short budget and under slight noise this can be weaker than its
    base. Try `Drift` or `ScoreDrift` first.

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
            record = _Race(trial, no, zero, jnp.zeros(task.num_classes), none, zero, zero, none)
        base = self._inner().init(key, task)
        return _State(base, jax.random.key_data(key), trial, no, zero, zero, record)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        new = self._inner().ask(key, task, state.base)
        point = jnp.where(state.trial.asked > 0, state.trial.point, new)
        if self.needs_scores:
            return jnp.where(state.record.due, state.record.incumbent.point, point)
        return point

    def _value(self, task: Task, answer: Answer) -> Array:
        """What one answer adds to a `_Trial`'s total."""
        if answer.scores is None:
            return jnp.where(answer.achieved, 1.0, -2.0)
        return task.goal.loss(answer.scores)

    def _pass_on(self, state: _State, point: Array, value: Array) -> tuple[_State, Array, Array]:
        """Handle an answer while no randomness has been seen, repeating a query now and then.

        Returns the state, whether to tell the base now, and whether a repeat's answer differed.
        """
        repeat, total = state.trial.asked > 0, state.trial.total
        differs = repeat & (jnp.abs(value - total) > _ROUNDING * (1 + jnp.abs(total)))
        # With labels only successes are checked, since only a chance success misleads the base.
        # With scores any repeat shows the randomness, so checks can thin out faster.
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
        """Add a label to the trial. Returns the state, whether it is decided, and as what."""
        trial, distance = state.trial.add(point, self._value(task, answer)), task.distance(point)
        # Only a new closest point gets the full test. Others are probes, whose errors average out.
        matters = distance <= state.record * (1 + _ROUNDING)
        passed = trial.total >= jnp.where(matters, self.repeats, 1)
        decided = passed | (trial.total <= 0)
        state = state._replace(
            trial=select(decided, trial.cleared(), trial),
            record=jnp.where(passed, jnp.minimum(distance, state.record), state.record),
        )
        return state, decided, answer._replace(achieved=passed)

    def _test_scores(
        self, task: Task, state: _State, point: Array, answer: Answer
    ) -> tuple[_State, Array, Answer]:
        """Add scores to the candidate or to the incumbent, whichever was asked about.

        Returns the state, whether the candidate has won or lost, and the answer to give the base.
        """
        old: _Race = state.record
        value = self._value(task, answer)
        measured = select(old.due, old.incumbent, state.trial)
        # A refusal without scores counts a little below the incumbent.
        usual = jnp.where(old.incumbent.asked > 0, old.incumbent.mean, old.latest)
        value, latest = select(jnp.isfinite(value), (value, value), (usual - 1, old.latest))
        # Welford's update of the pooled variance.
        weight = measured.asked / (measured.asked + 1)
        record = old._replace(
            squared_errors=old.squared_errors + weight * (value - measured.mean) ** 2,
            degrees_of_freedom=old.degrees_of_freedom + (measured.asked > 0),
            evidence=jnp.where(old.due, update_evidence(old.evidence, answer.achieved), 0),
            latest=latest,
        )
        measured = measured.add(point, value)
        best = select(old.due, measured, old.incumbent)
        trial = select(old.due, state.trial, measured)

        # Compare the two means, in standard errors.
        gain, first = trial.mean - best.mean, best.asked == 0
        spread = record.squared_errors / jnp.maximum(record.degrees_of_freedom, 1)
        error = jnp.sqrt(spread * (1 / trial.asked + 1 / best.asked))
        needed = jnp.where(trial.asked < self.repeats, _CLEAR_LEAD, _LAST_LEAD) * error
        wins = first | ((gain > needed) & (record.degrees_of_freedom > 0))
        # With each repeat, a candidate needs a larger lead to stay in the race.
        loses = gain <= _LAST_LEAD * error * trial.asked / self.repeats
        decided = (trial.asked > 0) & (wins | loses)
        wins &= decided

        # Make up scores for the base: those it was told for the incumbent, with the goal's class
        # moved by the measured gain. Whatever loss the base uses then orders the two as we do.
        goal = task.goal
        own, sign = (goal.target, 1) if isinstance(goal, Targeted) else (goal.label, -1)
        told = old.told + sign * jnp.where(first, 0, gain) * jax.nn.one_hot(own, len(old.told))
        # Forget the draws that made a point win, since they are biased in its favour.
        best, age = select(wins, trial.cleared(), best), jnp.where(wins, 0, old.age + decided)
        # Measure the incumbent about √(2·age) times, as often as an undecided candidate, and for
        # as long as its sequential test runs.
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
        state = state._replace(trial=select(decided, trial.cleared(), trial), record=record)
        told = jnp.where(wins | (gain <= 0), told, old.told)
        return state, decided, answer._replace(achieved=jnp.array(False), scores=told)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        value = self._value(task, answer)
        trusting, passes_on, differs = self._pass_on(state, point, value)
        test = self._test_scores if self.needs_scores else self._test_label
        new, decided, answer = select(
            state.random, test(task, state, point, answer), (trusting, passes_on, answer)
        )
        # Tell the base about its own query, even if the last one measured the incumbent.
        asked = jnp.where(state.trial.asked > 0, state.trial.point, point)
        base = self._inner().tell(task, state.base, asked, answer)
        new = new._replace(base=select(decided, base, state.base))
        # On first seeing randomness, start again: a chance success may have misled the base.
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
