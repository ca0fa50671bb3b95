"""Reading `--normalise`, and putting it in front of a user's models."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxdef.cli.settings import parse_number
from jaxdef.core.errors import InputError

if TYPE_CHECKING:
    from jaxdef.adapters.normalisation import Normalisation


def parse_normalisation(given: Sequence[str]) -> "Normalisation | None":
    """The normalisation that the flag's words describe, or None if there are none.

    They are an optional layout such as `bgr`, and then a name such as `imagenet`, or the means and
    the deviations. Those may be copied from code, as `mean=[0.5, 0.5, 0.5], std=[0.2, 0.2, 0.2]`.
    """
    from jaxdef.adapters.normalisation import LAYOUTS, NAMED, Normalisation

    text = " ".join(given)
    words = text.lower().translate(str.maketrans(",()[]=", "      ")).split()
    if words[:1] == ["mean"] and words[len(words) // 2] == "std":
        del words[len(words) // 2], words[0]
    if not words:
        return None
    layout: Any = words.pop(0) if words[0] in LAYOUTS else None
    if not words:
        return Normalisation.of(0, 1, layout)
    if len(words) == 1 and words[0] in NAMED:
        return Normalisation.of(words[0], layout=layout)
    if len(words) % 2:
        raise InputError(
            f"--normalise is {text!r}; write {' or '.join(NAMED)}, or as many deviations as means, "
            "as in --normalise 0.5 0.25"
        )
    numbers = [parse_number(word, "--normalise") for word in words]
    half = len(numbers) // 2
    return Normalisation.of(numbers[:half], numbers[half:], layout)


def with_normalise(
    specs: Sequence[str], models: Sequence[Any], step: "Normalisation | None"
) -> list[Any]:
    """The `models` that `specs` name, with `step` in front of those that it is meant for."""
    from jaxdef.adapters.normalisation import with_normalisation
    from jaxdef.loading.specs import is_meant_for

    return [
        with_normalisation(model, step) if step and is_meant_for(spec, specs) else model
        for spec, model in zip(specs, models, strict=True)
    ]
