"""Data brought to a model: its size, and its numbering of the classes."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from jaxdef.adapters.channels import with_models_channels
from jaxdef.adapters.named import is_named, open_named
from jaxdef.adapters.named.card import Card
from jaxdef.adapters.saved import load_with_class_names
from jaxdef.core.errors import EvaluationWarning
from jaxdef.data.classes import Classes, match_classes
from jaxdef.data.dataset import Dataset, in_memory
from jaxdef.data.fitting import Interpolation, ResizeAndCrop
from jaxdef.data.load import read_data
from jaxdef.data.photos import Wanted
from jaxdef.data.sampling import limited


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The settings that go with `--data`."""

    resize: int | None = None
    crop: int | None = None
    interpolation: Interpolation | None = None
    classes: Classes | None = None
    labels: str | os.PathLike[str] | None = None

    def _wanted(self, card: Card | None) -> Wanted:
        resize, crop, interpolation = self.resize, self.crop, self.interpolation
        if card is None:
            fit = ResizeAndCrop(
                resize, crop, "bilinear" if interpolation is None else interpolation
            )
            return Wanted(fit if resize or crop else None)
        channels = card.shape[2]
        if resize is not None or crop is not None:
            return Wanted(card.changed(resize, crop, interpolation), channels)
        if interpolation in (None, card.interpolation):
            return Wanted(card.fit_in_own_type, channels)
        changed = card.changed(None, None, interpolation)
        return Wanted(lambda x: x if x.shape == card.shape else changed(x), channels)

    def read(self, source: str | os.PathLike[str], card: Card | None, lazy: bool) -> Dataset:
        labels = None if self.labels is None else Path(self.labels).expanduser()
        return read_data(source, labels, self._wanted(card)._replace(lazy=lazy))


def load_data(
    source: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    interpolation: Interpolation | None = None,
    classes: Classes | None = None,
    labels: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    lazy: bool = False,
) -> Dataset:
    """Load labelled images, in the size and with the class numbers that a model takes.

    Args:
        source: `sample`, `fashion_mnist`, `cifar10` or `cifar100`; or the path of a folder of
            images, of an .npz, .npy or .parquet file, or of IDX or CIFAR files.
        model: What `jaxdef.load` takes. Classes are matched to its own by name, and images get its
            number of channels. A timm or Hugging Face model also brings its resizing and cropping.
        resize: The shorter side, as in torchvision's `Resize`.
        crop: The side of the square that is then cut from the centre.
        interpolation: For `resize`; by default the model's, or bilinear.
        classes: The names of the model's outputs in order, or a file with one a line; `numeric`
            if the data's class names are output numbers; or `imagenet`.
        labels: A table of file names and classes for a folder, or the labels of an .npy file.
        limit: Keep this many test images: the first, or a fair sample if the data are grouped by
            class or stack several versions of one set.
        lazy: Leave photos and large arrays in their files. Slices of a split are then free, and
            `images` reads them.

    Returns:
        The test split, its class names and any training split.

    Raises:
        InputError: The source is missing, damaged, ambiguous or past the limits.

    Example:
        >>> jaxdef.load_data("sample", resize=32, limit=10).test.images.shape
        (10, 32, 32, 1)
    """
    options = DataOptions(resize, crop, interpolation, classes, labels)
    known: Sequence[str] = ()
    if model is None:
        data = options.read(source, None, lazy)
    elif is_named(model):
        card = open_named(model).card
        data, known = options.read(source, card, lazy), card.class_names
    else:
        defense, known = load_with_class_names(model)
        data = with_models_channels(options.read(source, None, lazy), defense)
    data = limited(match_classes(data, classes, known, len(known) or None), limit)
    for note in data._warnings:
        warnings.warn(note, EvaluationWarning, stacklevel=2)
    return data if lazy else data._mapped(in_memory)
