"""A score-based attack for defenses whose scores point the wrong way, as AAA's do.

It runs two copies of its base: a *descent*, which lowers the margin that the defense shows, and a
*climb*, which raises it. A base can only lower a loss, so each copy is told made-up scores whose
margin falls whenever that copy makes progress.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.scores import score_loss
from jaxdef.attacks.query.square import Square
from jaxdef.attacks.wrapper import QueryWrapper
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select

# The two searches take turns of this many queries. The descent's turn runs only while it is
# stalled, and a query that jumps upward counts as `_JUMP_COST` of them.
_CLIMB_TURN, _DESCENT_TURN, _JUMP_COST = 80, 160, 16
# A gain below this share of `jump` does not end a stall.
_LEAST_GAIN = 0.05


class _Search(NamedTuple):
    """One copy of the base attack: the descent or the climb."""

    state: Any
    gap: Array
    """The margin that the defense showed for this search's best point."""
    told: Array
    """The made-up margin that the base was told for that point."""
    told_at_gain: Array
    """`told` at the last gain that was large enough to count."""
    age: Array
    """Queries since this search began or restarted."""
    idle: Array
    """Queries since the last gain that counted."""

    def stalled(self) -> Array:
        return 2 * self.idle > self.age

    def restarted(self) -> "_Search":
        """The same search, with its counters reset."""
        zero = jnp.zeros_like(self.age)
        return self._replace(told_at_gain=self.told, age=zero, idle=zero)


class _State(NamedTuple):
    down: _Search
    up: _Search
    climbing: Array
    spent: Array
    """The queries of the present turn."""
    achieved: Array


def _scores_with(task: Task, gap: Array, shown: Array) -> Array:
    """Logits whose margin is `gap`, and whose log-odds of success are its negative.

    The leading wrong class stays that of the `shown` scores, since a base may aim at it.
    """
    goal, classes = task.goal, jnp.arange(task.num_classes)
    others = jnp.where(classes == goal.label, -jnp.inf, jnp.nan_to_num(shown))
    rival = goal.target if isinstance(goal, Targeted) else others.argmax()
    return jnp.where(classes == goal.label, 0, jnp.where(classes == rival, -gap, -gap - 1e4))


class Bidirectional(QueryWrapper, saved_as="bidirectional"):
    """Runs a score-based attack down the margin that it is shown, and up it when that stalls.

    A defense such as `AAA` keeps the label, so it can reverse the margin's slope only piece by
    piece, with jumps between the pieces that reveal the true direction. So the climb refuses jumps
    upward, and both searches go on from any jump down to a new low. It is told nothing of the
    defense. On honest scores it acts as its base does, until that has gained nothing for half of
    its queries.

    AAA's sine form has no jumps. This attack is not made for it, and a figure from that pair may
    flatter the defense.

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

    def init(self, key: Array, task: Task) -> _State:
        level, zero, no = jnp.array(0.0), jnp.array(0), jnp.array(False)
        search = _Search(self._inner().init(key, task), level + jnp.inf, level, level, zero, zero)
        return _State(search, search, no, zero, no)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        return self._inner().ask(key, task, select(state.climbing, state.up, state.down).state)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        scores, climbing = answer.scores, state.climbing
        assert scores is not None
        gap = score_loss(task.goal, scores)
        search = select(climbing, state.up, state.down)
        rise = jnp.nan_to_num(gap - search.gap, nan=1e3, posinf=1e3, neginf=-1)
        # A jump down to a new low is true progress, whichever search found it.
        new_low = gap < state.down.gap - self.jump
        new_low = jnp.where(answer.achieved == state.achieved, new_low, answer.achieved)

        # Make up the change in margin that the base is told. The climb is rewarded for a small
        # rise, but not for a jump upward, which leads into a worse piece.
        climbed = jnp.where(rise > self.jump, rise, -rise)
        change = jnp.where(climbing, climbed, rise)
        change = jnp.where(new_low & (climbing | (change >= 0)), -self.jump, change)
        told = search.told + change
        answer = answer._replace(scores=_scores_with(task, told, scores))
        gained = new_low | ((change < 0) & (answer.achieved == state.achieved))
        counts = gained & (told < search.told_at_gain - _LEAST_GAIN * self.jump)
        search = _Search(
            state=self._inner().tell(task, search.state, point, answer),
            gap=jnp.where(gained, gap, search.gap),
            told=jnp.where(gained, told, search.told),
            told_at_gain=jnp.where(counts, told, search.told_at_gain),
            age=search.age + 1,
            idle=jnp.where(counts, 0, search.idle + 1),
        )

        # After a new low, both searches go on from it.
        down = select(climbing, select(new_low, search.restarted(), state.down), search)
        # Also restart a stalled climb, since a long step may have carried it into a worse piece.
        lost = climbing & search.stalled() & (search.idle > _CLIMB_TURN)
        up = select(new_low | lost, down.restarted(), select(climbing, search, state.up))

        # Count the turn's queries, and hand over to the other search at its end.
        cost = jnp.where(climbing | (rise <= self.jump), 1, _JUMP_COST)
        spent = jnp.where(~new_low & (climbing | down.stalled()), state.spent + cost, 0)
        turn_ends = spent >= jnp.where(climbing, _CLIMB_TURN, _DESCENT_TURN)
        achieved = state.achieved | answer.achieved
        climbing = (climbing ^ turn_ends) & ~achieved
        return _State(down, up, climbing, jnp.where(turn_ends, 0, spent), achieved)

    def done(self, task: Task, state: _State) -> Array:
        return self._inner().done(task, state.down.state)

    def result(self, task: Task, state: _State) -> Array:
        return self._inner().result(task, state.down.state)
