"""A score-based attack for scores that may point the wrong way, as AAA's do."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.square import Square
from jaxdef.attacks.query.wrapper import AroundQueries
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select

# In queries: a turn of the climb, and of a stalled descent, where a jump counts for many.
_CLIMB, _DESCENT, _A_JUMP = 80, 160, 16
# As a share of `jump`. Smaller gains do not end a stall.
_LEAST_GAIN = 0.05


class _Search(NamedTuple):
    state: Any
    gap: Array
    """As the defense showed it for this search's best point."""
    told: Array
    """What the base was told of that point."""
    mark: Array
    """`told` at the last gain that counted."""
    age: Array
    idle: Array
    """Queries since that gain."""

    def stalled(self) -> Array:
        return 2 * self.idle > self.age

    def anew(self) -> "_Search":
        return self._replace(mark=self.told, age=0 * self.age, idle=0 * self.idle)


class _State(NamedTuple):
    down: _Search
    up: _Search
    climbing: Array
    spent: Array
    """Of the present turn."""
    achieved: Array


def _scores_with(task: Task, gap: Array, shown: Array) -> Array:
    """Logits whose margin is `gap`, and whose log-odds of success are its negative.

    The leading wrong class stays that of the `shown` scores, since a base may aim at it.
    """
    goal, classes = task.goal, jnp.arange(task.num_classes)
    others = jnp.where(classes == goal.label, -jnp.inf, jnp.nan_to_num(shown))
    rival = goal.target if isinstance(goal, Targeted) else others.argmax()
    return jnp.where(classes == goal.label, 0, jnp.where(classes == rival, -gap, -gap - 1e4))


class Bidirectional(AroundQueries, saved_as="bidirectional"):
    """Runs a score-based attack down the margin that it is shown, and up it when that stalls.

    A defense that keeps the label can reverse the margin's slope only piece by piece, with jumps
    between the pieces that reveal the true direction. So the climb refuses jumps upward, and both
    searches start again from any jump downward to a new low. It is told nothing of the defense. On
    honest scores it is its base, until that has gained nothing for half of its queries.

    Args:
        queries: the most for each image, both searches together. The base's own are ignored.
        base: any score-based attack.
        jump: a larger change of the margin, in logits, is taken for a jump. Keep it below the
            length of the defense's pieces.

    Example:
        >>> attack, guarded = jaxdef.attacks.Bidirectional(queries=300), jaxdef.defenses.AAA(model)
        >>> outcome = jaxdef.run(attack, guarded, images, labels, jaxdef.Linf(0.2))
        >>> bool(outcome.success.mean() > 0.5)
        True

    Reference:
        It extends the bidirectional Square of Chen, Huang, Tao, Wu, Xie and Huang, "Adversarial
        Attack on Attackers: Post-Process to Mitigate Black-Box Score-Based Query Attacks", 2022.
    """

    base: QueryAttack = dataclasses.field(default_factory=Square)
    jump: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.base.needs_scores:
            raise InputError(
                f"{type(self.base).__name__} reads no scores, so they cannot mislead it; run it "
                "by itself, or pass a base such as attacks.Square()"
            )
        require_range(self, "jump", low=1e-6, high=1e6)

    def _base_state(self, state: _State) -> Any:
        return state.down.state

    def init(self, key: Array, task: Task) -> _State:
        level, zero, no = jnp.array(0.0), jnp.array(0), jnp.array(False)
        search = _Search(self._inner().init(key, task), level + jnp.inf, level, level, zero, zero)
        return _State(search, search, no, zero, no)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        return self._inner().ask(key, task, select(state.climbing, state.up, state.down).state)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        goal, scores, climbing = task.goal, answer.scores, state.climbing
        assert scores is not None
        gap = -goal.loss(scores) if isinstance(goal, Targeted) else goal.margin(scores)
        search = select(climbing, state.up, state.down)
        rise = jnp.nan_to_num(gap - search.gap, nan=1e3, posinf=1e3, neginf=-1)
        landed = gap < state.down.gap - self.jump
        landed = jnp.where(answer.achieved == state.achieved, landed, answer.achieved)

        climbed = jnp.where(rise > self.jump, rise, -rise)
        change = jnp.where(climbing, climbed, rise)
        change = jnp.where(landed & (climbing | (change >= 0)), -self.jump, change)
        told = search.told + change
        answer = answer._replace(scores=_scores_with(task, told, scores))
        gained = landed | ((change < 0) & (answer.achieved == state.achieved))
        counts = gained & (told < search.mark - _LEAST_GAIN * self.jump)
        search = _Search(
            self._inner().tell(task, search.state, point, answer),
            *select(gained, (gap, told), (search.gap, search.told)),
            *select(
                counts,
                (told, search.age + 1, 0 * search.idle),
                (search.mark, search.age + 1, search.idle + 1),
            ),
        )
        down = select(climbing, select(landed, search.anew(), state.down), search)
        # A long step can carry the climb into a worse piece, where it stalls.
        lost = climbing & search.stalled() & (search.idle > _CLIMB)
        up = select(landed | lost, down.anew(), select(climbing, search, state.up))

        cost = jnp.where(climbing | (rise <= self.jump), 1, _A_JUMP)
        spent = (state.spent + cost) * (~landed & (climbing | down.stalled()))
        turns = spent >= jnp.where(climbing, _CLIMB, _DESCENT)
        achieved = state.achieved | answer.achieved
        return _State(down, up, (climbing ^ turns) & ~achieved, spent * ~turns, achieved)

    def result(self, task: Task, state: _State) -> Array:
        return self._inner().result(task, state.down.state)
