"""The flag that goes with `--model` or `--victim`, in every command that takes a user's model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import arg

from jaxdef.cli.settings import parse_number
from jaxdef.core.errors import InputError

if TYPE_CHECKING:
    from jaxdef.adapters.normalisation import Normalisation

Normalise = Annotated[
    tuple[str, ...],
    arg(
        metavar="imagenet|MEAN STD",
        help="For a model that does not normalise its own input: imagenet, caffe, or a mean and a "
        "deviation of pixels in [0, 1], or all the channels' means and then their deviations. "
        "bgr, inverted, transposed or channels-first may come before those, or alone.",
    ),
]


def with_normalise(
    specs: Sequence[str], models: Sequence[Any], step: "Normalisation | None"
) -> list[Any]:
    """The models that `specs` name, with --normalise in front of those that it is meant for."""
    from jaxdef.adapters.normalisation import is_meant_for, with_normalisation

    return [
        with_normalisation(model, step) if step and is_meant_for(spec, specs) else model
        for spec, model in zip(specs, models, strict=True)
    ]


def parse_normalisation(given: Sequence[str]) -> "Normalisation | None":
    """It may also be written as in code: `mean=[0.5, 0.5, 0.5], std=[0.2, 0.2, 0.2]`."""
    from jaxdef.adapters.normalisation import LAYOUTS, NAMED, Normalisation

    text = given if isinstance(given, str) else " ".join(given)
    words = text.lower().translate(str.maketrans(",()[]=", "      ")).split()
    if words[:1] == ["mean"] and words[len(words) // 2] == "std":
        del words[len(words) // 2], words[0]
    if not words:
        return None
    layout = words.pop(0) if words[0] in LAYOUTS else None
    if not words:
        return Normalisation.of(0, 1, layout)  # type: ignore[arg-type]
    if len(words) == 1 and words[0] in NAMED:
        return Normalisation.of(words[0], layout=layout)  # type: ignore[arg-type]
    if len(words) % 2:
        raise InputError(
            f"--normalise is {text!r}; write {' or '.join(NAMED)}, or as many deviations as means, "
            "as in --normalise 0.5 0.25"
        )
    numbers, half = [parse_number(x, "--normalise") for x in words], len(words) // 2
    return Normalisation.of(numbers[:half], numbers[half:], layout)  # type: ignore[arg-type]
