"""What query attacks that run another query attack share."""

from typing import Any

from jax import Array

from jaxdef.core.attack import QueryAttack, Task
from jaxdef.core.errors import InputError


class AroundQueries(QueryAttack):
    """It works wherever its base does. Its own `queries` are the budget, and not the base's."""

    base: QueryAttack  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.base, QueryAttack):
            raise InputError(
                f"{type(self).__name__}'s base is {self.base!r}; pass a query attack, such as "
                "attacks.Square()"
            )

    @property
    def norms(self) -> tuple[str, ...]:  # type: ignore[override]
        """Those of the base."""
        return self.base.norms

    @property
    def minimal(self) -> bool:  # type: ignore[override]
        """Whether the base is."""
        return self.base.minimal

    @property
    def num_starts(self) -> int:  # type: ignore[override]
        """As many as the base takes."""
        return self.base.num_starts

    @property
    def needs_scores(self) -> bool:  # type: ignore[override]
        """Whether the base does."""
        return self.base.needs_scores

    @property
    def _needs_start(self) -> bool:
        """Missing if the base's is, which is what the engine looks at."""
        return self.base._needs_start  # type: ignore[attr-defined]

    @property
    def _stretches(self) -> bool:
        """Whether its examples may be pushed out to a finite radius."""
        return getattr(self.base, "_stretches", False)

    def _inner(self) -> QueryAttack:
        return self.base.replace(queries=self.queries)

    def _base_state(self, state: Any) -> Any:
        raise NotImplementedError

    def done(self, task: Task, state: Any) -> Array:
        return self._inner().done(task, self._base_state(state))
