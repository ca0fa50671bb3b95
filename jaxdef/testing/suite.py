"""Named checks, and running a choice of them."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxdef.core.errors import EvaluationWarning, InputError


def expect(holds: Any, otherwise: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not holds:
        raise AssertionError(otherwise)


def known(names: str | Iterable[str], checks: Mapping[str, Any]) -> list[str]:
    """The names as a list. One that is not among the checks is refused."""
    names = [names] if isinstance(names, str) else list(names)
    unknown = [name for name in names if name not in checks]
    if unknown:
        raise InputError(f"no check is named {unknown[0]!r}; choose from {', '.join(checks)}")
    return names


def all_but(skip: str | Iterable[str], checks: Mapping[str, Any]) -> list[str]:
    """The names of the checks that are not skipped."""
    skipped = known(skip, checks)
    return [name for name in checks if name not in skipped]


def run_checks(
    tested: object, checks: Mapping[str, Callable[[Any], None]], names: Iterable[str], trial: Any
) -> None:
    """Run the named checks on `trial`, and raise the first failure with its check's name."""
    for name in names:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EvaluationWarning)
            try:
                checks[name](trial)
            except AssertionError as error:
                raise AssertionError(f"{type(tested).__name__} fails {name}: {error}") from error
