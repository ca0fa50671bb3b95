"""The error for input that cannot be used, and the warning for a figure that may mislead."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any


class InputError(ValueError):
    """A file, array or setting cannot be used. The message names the cause and the remedy.

    It is a `ValueError`.

    Example:
        >>> try:
        ...     jaxdef.predict(model, images * 255)
        ... except jaxdef.InputError as error:
        ...     print(error)
        pixels range from 0 to 255; scale them to [0, 1] and leave any normalisation to the model
    """


class EvaluationWarning(UserWarning):
    """A figure may mislead: most often the attack could not work, so the defense looks too strong.

    The message names the cause and the remedy. To stop at the first, make them errors.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=jaxdef.EvaluationWarning):
        ...     try:
        ...         jaxdef.detectors.Activations(jaxdef.defenses.Ensemble([model]))
        ...     except jaxdef.EvaluationWarning as warning:
        ...         print(warning)
        The detector sees only the model's scores, and so is weaker than it could be: ...
    """


def cause_of(error: BaseException) -> str:
    """An exception's type and first line, to quote in a message of ours."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextlib.contextmanager
def collecting_warnings(
    listener: Callable[[list[str]], None] = lambda texts: None,
) -> Iterator[list[str]]:
    """Collect the distinct texts of the block's `EvaluationWarning`s, in place of showing them.

    Other warnings are shown as usual. `listener` is given each new text as it comes, in a list.
    """
    texts: list[str] = []

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if not issubclass(category, EvaluationWarning):
            usual(message, category, *where)
        elif str(message) not in texts:
            texts.append(str(message))
            listener(texts[-1:])

    with warnings.catch_warnings(action="always", category=EvaluationWarning):
        usual, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
        yield texts
