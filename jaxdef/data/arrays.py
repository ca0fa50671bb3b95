"""Checks arrays of images and labels in any usual layout, and makes a `Dataset` of them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, check_labels, to_float
from jaxdef.data.dataset import Dataset, Split
from jaxdef.data.rows import Rows
from jaxdef.data.safe_reading import MAX_CLASSES, check_side, naming
from jaxdef.data.text import as_seen

_CHANNELS = (1, 3)
# These mean "no value" if all other classes are numbers.
_MISSING = "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"
# What spreadsheets and pandas write for a missing value. These are refused even among names.
_ERROR_CELL = re.compile(r"#[A-Z/0]+[!?]|#N/A|N/A|n/a|<NA>|NaN|nan")


def from_arrays(
    name: str,
    splits: Mapping[str, tuple[Any, np.ndarray]],
    class_names: Sequence[str] = (),
) -> Dataset:
    """Build a data set from the (images, labels) under "test" and, optionally, "train"."""
    checked = {}
    classes = len(class_names)
    for part, (images, labels) in splits.items():
        with naming(f"{part} split"):
            pixels: Any = images if isinstance(images, Rows) else as_pixels(images)
            numbers, needed = _class_numbers(labels, len(pixels))
            if class_names and needed > len(class_names):
                raise InputError(
                    f"the labels need {needed} classes, but {len(class_names)} are named; "
                    "number the labels from 0 and name every class"
                )
            classes = max(classes, needed)
            checked[part] = Split(
                pixels, check_labels(numbers, len(pixels), classes), np.arange(len(pixels))
            )
    test, train = checked["test"], checked.get("train")
    if train is not None and train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise InputError(
            f"training images are {train.pixels.shape[1:]}, but test images are "
            f"{test.pixels.shape[1:]}; give both one size and one number of channels"
        )
    numbered = tuple(map(str, range(classes)))
    names = tuple(class_names) or numbered
    return Dataset(name, names, test, train, _by_name=names != numbered)


def _refuse_mistyped_classes(texts: Sequence[str], words: set[str]) -> None:
    """Refuse a missing value, or a rare word among numbers. `words` are the texts with no number.

    Such a cell would become a class of its own, and shift the numbers of the others.
    """
    counts = Counter(texts)
    among_numbers = len(words) < len(counts)
    all_missing = among_numbers and all(word.lower() in _MISSING for word in words)
    missing = [word for word in words if all_missing or _ERROR_CELL.fullmatch(word)]
    if missing:
        raise InputError(
            f"some images have the class {min(missing)}; give them one, or remove them"
        )
    are_rare = all(counts[word] == 1 for word in words) and len(words) <= len(texts) / 10
    if words and are_rare:
        raise InputError(
            f"an image has the class {min(words)!r} and the others have numbers; give it a number, "
            "or remove it"
        )


def labels_from_text(
    texts: Sequence[str], names: Sequence[str] = ()
) -> tuple[np.ndarray, tuple[str, ...], bool]:
    """Turn each image's class, given as text, into a label.

    If all texts are whole numbers, they are the labels. Otherwise a label is the text's place in
    `names`, or by default among the sorted texts. Returns the labels, the class names, and whether
    those are real names as opposed to mere numbers.
    """
    seen = {text: as_seen(text) for text in set(texts)}
    texts = [seen[text] for text in texts]
    words = {text for text in set(texts) if not re.fullmatch(r"-?\d+", text)}
    _refuse_mistyped_classes(texts, words)
    if not words:
        labels, count = _class_numbers(np.array([float(text) for text in texts]), len(texts))
        if names and count > len(names):
            raise InputError(f"the labels need {count} classes, but {len(names)} are named")
        numbered = tuple(map(str, range(len(names) or count)))
        return labels, tuple(names) or numbered, bool(names) and tuple(names) != numbered
    places = {name: place for place, name in enumerate(names or sorted(set(texts)))}
    unknown = set(texts) - places.keys()
    if unknown:
        raise InputError(f"class {min(unknown)!r} is not in the test split; spell it the same")
    return np.array([places[text] for text in texts], np.int32), tuple(places), True


def as_pixels(images: np.ndarray) -> np.ndarray:
    """Check a batch of images, and return it as contiguous NHWC, in uint8 or float32.

    A shape that fits both NHWC and NCHW is taken as NHWC.
    """
    if images.size == 0:
        raise InputError(f"there are no images (shape {images.shape}); pass at least one")
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in _CHANNELS:
        raise InputError(
            f"images have shape {images.shape}; pass (N, H, W), or (N, H, W, C) or (N, C, H, W) "
            "with 1 or 3 channels"
        )
    check_side(*images.shape[1:3])
    images = check_images(images)
    return np.ascontiguousarray(images if images.dtype == np.uint8 else to_float(images))


def _class_numbers(labels: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    """Check `count` numeric or one-hot labels. Return class numbers, and the number of classes."""
    if labels.dtype.kind not in "biuf":
        raise InputError(f"labels have type {labels.dtype}; pass class numbers from 0")
    if labels.ndim not in (1, 2) or len(labels) != count or labels.size == 0:
        raise InputError(
            f"labels have shape {labels.shape}, but there are {count} images; "
            f"pass ({count},), ({count}, 1) or one-hot rows"
        )
    width = labels.size // count
    if width > 1:
        ones = labels == 1
        if not ((ones | (labels == 0)).all() and (ones.sum(axis=1) == 1).all()):
            raise InputError(f"labels of shape {labels.shape} are not one-hot; pass class numbers")
        labels = ones.argmax(axis=1)
    numbers = labels.reshape(count).astype(np.float64)
    valid = (numbers >= 0) & (numbers < MAX_CLASSES) & (numbers == np.floor(numbers))
    if not valid.all():
        row = valid.argmin()
        raise InputError(
            f"image {row} has label {numbers[row]:g}; pass whole numbers from 0 to "
            f"{MAX_CLASSES - 1}"
        )
    return numbers.astype(np.int32), max(width, int(numbers.max()) + 1)
