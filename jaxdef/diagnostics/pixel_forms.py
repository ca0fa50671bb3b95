"""The forms in which networks commonly take their pixels, for `pixels.py` to try on a model."""

from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters.jax_models.keyed import KeyedClassifier
from jaxdef.adapters.normalisation import NAMED, Layout, Normalisation
from jaxdef.core.defense import Defense
from jaxdef.core.pytree import nodes_of


class Form(NamedTuple):
    """A form of the pixels, and how a user asks for it."""

    description: str
    """Words that follow "The model seems to want its pixels"."""
    normalisation: Normalisation
    flag: str
    """What to pass to `--normalise`."""
    arguments: str
    """What to pass to `jaxdef.normalised`."""

    @property
    def centres(self) -> bool:
        """Whether it subtracts a mean, which gives negative values that [0, 1] does not have."""
        return bool(self.normalisation.mean.min() > 0)


def _scaled(description: str, mean: Any, deviation: Any) -> Form:
    words = [f"{x:g}" for x in np.r_[mean, deviation]]
    arguments = f"{mean}, {deviation}"
    return Form(description, Normalisation.of(mean, deviation), " ".join(words), arguments)


def _named(description: str, name: str) -> Form:
    return Form(description, Normalisation.of(name), name, f'"{name}"')


def _rearranged(description: str, layout: Layout) -> Form:
    return Form(description, Normalisation.of(0, 1, layout), layout, f'0, 1, layout="{layout}"')


def _undoing(mean: Any, deviation: Any) -> Form:
    """The inverse of a standardisation, for a model whose wrapper and network both apply it."""
    mean, deviation = np.array(mean), np.array(deviation)
    inverse = (-mean / deviation).round(3).tolist(), (1 / deviation).round(3).tolist()
    return _scaled("with a standardisation undone, since it applies two", *inverse)


UNCHANGED = _scaled("in [0, 1]", 0, 1)


def forms_for(sample: np.ndarray) -> list[Form]:
    """The forms to try on images like `sample`.

    The customary ones come first, since they are preferred among forms that do about as well.
    """
    _, height, width, channels = sample.shape
    mean = sample.mean((0, 1, 2), np.float64).round(3).tolist()
    deviation = sample.std((0, 1, 2), np.float64).round(3).clip(0.001).tolist()
    forms = []
    if channels == 3:
        forms.append(_named("standardised by ImageNet's mean and deviation", "imagenet"))
    forms += [
        _scaled("standardised by the data's mean and deviation", mean, deviation),
        _scaled("scaled to [−1, 1]", 0.5, 0.5),
        Form("multiplied by 255", Normalisation.of(0, 1 / 255), "0 1/255", "0, 1 / 255"),
    ]
    if channels == 3:
        forms += [
            _rearranged("in BGR order", "bgr"),
            _named("in BGR order, in 0–255, less Caffe's mean", "caffe"),
            _rearranged("with their channels first", "channels-first"),
            _undoing(*NAMED["imagenet"][:2]),
        ]
    else:
        forms += [_rearranged("inverted", "inverted"), _undoing(mean, deviation)]
    if height == width:
        forms.append(_rearranged("with rows and columns swapped", "transposed"))
    return forms


def forms_against_custom(defense: Defense, channels: int) -> list[Form]:
    """The forms that undo what jaxdef gives a library's model, in case its author did otherwise."""
    parts = [x for x in nodes_of(defense) if isinstance(x, KeyedClassifier)]
    forms = []
    if channels > 1 and any(x.forms and x.forms[0].axes == "CHW" for x in parts):
        forms.append(_rearranged("with their channels last", "channels-last"))
    if any(x.white == 255 for x in parts):
        forms.append(_scaled("in [0, 1], though it scales them down as if they were bytes", 0, 255))
    return forms
