"""The base classes of attacks that run another attack, and declare what that one declares."""

from collections.abc import Callable
from typing import Any, Self

from jax import Array

from jaxdef.core.attack import Attack, GradientAttack, QueryAttack, Task
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import is_built_in
from jaxdef.core.traits import Traits


class Wrapper(Attack):
    """Forwards every declaration to `base`. A subclass overrides those that it changes."""

    base: Attack

    @property
    def norms(self) -> tuple[str, ...]:  # type: ignore[override]
        """The norms that the base supports."""
        return self.base.norms

    @property
    def minimal(self) -> bool:  # type: ignore[override]
        """Whether the base seeks the closest example."""
        return self.base.minimal

    @property
    def num_starts(self) -> int:  # type: ignore[override]
        """How many start images the base takes."""
        return self.base.num_starts

    @property
    def needs_scores(self) -> bool:  # type: ignore[override]
        """Whether the base reads scores."""
        return self.base.needs_scores

    @property
    def threat_model(self) -> str:
        return self.base.threat_model

    def traits(self) -> Traits:
        return self.base.traits()

    def estimate_steps(self) -> int:
        return self.base.estimate_steps()

    def map_surrogate(self, change: Callable[[Defense], Defense]) -> Self:
        base = self.base.map_surrogate(change)
        return self if base is self.base else self.replace(base=base)


class GradientWrapper(Wrapper, GradientAttack):
    """Runs a gradient attack on other gradients. A subclass defines `step`, to supply them."""

    base: GradientAttack

    def __post_init__(self) -> None:
        if not isinstance(self.base, GradientAttack) or self.base.minimal:
            raise InputError(
                f"{type(self).__name__}'s base is a {type(self.base).__name__}; pass a gradient "
                "attack that works within a radius, such as attacks.PGD()"
            )

    def traits(self) -> Traits:
        # Its steps cost more than the base's, so it never counts as a short attack.
        return self.base.traits().replace(run_steps=None)

    def init(self, key: Array, task: Task) -> Any:
        return self.base.init(key, task)

    def done(self, task: Task, state: Any) -> Array:
        return self.base.done(task, state)

    def result(self, task: Task, state: Any) -> Array:
        return self.base.result(task, state)


class QueryWrapper(Wrapper, QueryAttack):
    """Stands between a query attack and the defense. Its own `queries` replace the base's."""

    base: QueryAttack  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.base, QueryAttack):
            raise InputError(
                f"{type(self).__name__}'s base is {self.base!r}; pass a query attack, such as "
                "attacks.Square()"
            )

    def traits(self) -> Traits:
        inner = self.base.traits()
        return inner.replace(
            queries=self.queries,
            trusts_single_answers=inner.trusts_single_answers and is_built_in(type(self)),
        )

    def estimate_steps(self) -> int:
        return int(self.queries)

    def _inner(self) -> QueryAttack:
        """The base with the wrapper's budget, since some attacks pace themselves by it."""
        return self.base.replace(queries=self.queries)


def innermost(attack: Attack) -> Attack:
    """The attack inside any wrappers, which is the one that a message should name."""
    while isinstance(attack, Wrapper):
        attack = attack.base
    return attack
