"""What query attacks that run another query attack share."""

from typing import Any

from jax import Array

from jaxdef.attacks.wrapper import Wrapper
from jaxdef.core.attack import QueryAttack, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import is_built_in
from jaxdef.core.traits import Traits


class AroundQueries(Wrapper, QueryAttack):
    """It works wherever its base does. Its own `queries` are the budget, and not the base's."""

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
        return self.base.replace(queries=self.queries)

    def _base_state(self, state: Any) -> Any:
        raise NotImplementedError

    def done(self, task: Task, state: Any) -> Array:
        return self._inner().done(task, self._base_state(state))
