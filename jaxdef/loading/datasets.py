"""`jaxdef.load_data`: reads a data set, and fits its images and class numbers to a model."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from jaxdef.adapters.channels import with_models_channels
from jaxdef.adapters.named import is_named, open_named
from jaxdef.adapters.named.card import Card
from jaxdef.core.errors import EvaluationWarning
from jaxdef.data.classes import Classes, match_classes
from jaxdef.data.dataset import Dataset, in_memory
from jaxdef.data.load import read_data
from jaxdef.data.photos import PixelOptions
from jaxdef.data.resizing import Interpolation, ResizeAndCrop
from jaxdef.data.sampling import limited


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The settings that go with `--data`."""

    resize: int | None = None
    crop: int | None = None
    interpolation: Interpolation | None = None
    classes: Classes | None = None
    labels: str | os.PathLike[str] | None = None

    def chosen_fit(self, card: Card | None) -> ResizeAndCrop | None:
        """The resizing and cropping that these settings ask for; None if they change nothing."""
        resize, crop, interpolation = self.resize, self.crop, self.interpolation
        if card is None:
            fit = ResizeAndCrop(
                resize, crop, "bilinear" if interpolation is None else interpolation
            )
            return fit if resize or crop else None
        if resize is None and crop is None and interpolation in (None, card.interpolation):
            return None
        return card.changed(resize, crop, interpolation)

    def pixel_options(self, card: Card | None) -> PixelOptions:
        """How to prepare each image, from these settings and the model's card."""
        fit = self.chosen_fit(card)
        if card is None:
            return PixelOptions(fit)
        channels = card.shape[2]
        if fit is None:
            return PixelOptions(card.fit_in_own_type, channels)
        if self.resize is not None or self.crop is not None:
            return PixelOptions(fit, channels)
        # Only the interpolation differs. As with the model's own, a photo of its size is kept.
        return PixelOptions(lambda x: x if x.shape == card.shape else fit(x), channels)

    def read(self, source: str | os.PathLike[str], card: Card | None, lazy: bool) -> Dataset:
        """Read and resize the data. Its classes are not yet matched to the model's."""
        labels = None if self.labels is None else Path(self.labels).expanduser()
        return read_data(source, labels, self.pixel_options(card)._replace(lazy=lazy))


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

    Pixels must be uint8, or floats in [0, 1], since a model normalises inside itself. Loading runs
    no code from a file and extracts nothing to disk. If the images are converted, or a part of the
    data is left out, an `EvaluationWarning` says so. docs/data.md describes each format.

    Args:
        source: `sample`, `fashion_mnist`, `cifar10` or `cifar100`; or the path of a folder of
            images, of an .npz, .npy or .parquet file, or of IDX or CIFAR files.
        model: A name or a path, as for `jaxdef.load`. The data's classes are matched to the
            model's by name, and the images get its number of channels. A timm or Hugging Face model
            also brings its resizing and cropping, and so does a guard's checkpoint.
        resize: The length of the shorter side, as in torchvision's `Resize`. Without `resize`,
            `crop` or a model by name, all images must have one size.
        crop: The side of the square that is then cut from the centre. A smaller image gets a black
            border.
        interpolation: For `resize`: `bilinear`, `bicubic`, `nearest`, `lanczos`, `box` or
            `hamming`. The default is the model's, or else `bilinear`.
        classes: The names of the model's outputs in order, or a file with one a line; `numeric`
            if the data's class names are output numbers; or `imagenet`.
        labels: A table of file names and classes for a folder, or the labels of an .npy file.
        limit: Keep this many test images: the first, or a fair sample if the data are grouped by
            class or stack several versions of one set. A larger limit keeps a smaller one's images.
        lazy: Leave photos, and arrays of over 64 MiB, in their files. Slicing a split then costs
            nothing, and its `images` reads them.

    Returns:
        A `Dataset`, with the test split, the class names and any training split.

    Raises:
        InputError: The source is missing, damaged, ambiguous or too large.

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
        from jaxdef.loading.saved import open_saved  # It imports every defense.

        defense, known, saved_card = open_saved(model)
        data = options.read(source, saved_card, lazy)
        data = data if saved_card else with_models_channels(data, defense)
    data = limited(match_classes(data, classes, known, len(known) or None), limit)
    for note in data._warnings:
        warnings.warn(note, EvaluationWarning, stacklevel=2)
    return data if lazy else data._mapped(in_memory)
