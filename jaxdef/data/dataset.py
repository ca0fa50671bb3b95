"""`Dataset` and `Split`, which every reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float


@dataclass(frozen=True, eq=False)
class Split:
    """Images and their labels. A slice, a mask or a list of rows gives another `Split`.

    Args:
        pixels: NHWC: uint8 from 8-bit files, and otherwise float32 in [0, 1]. Loaded with
            `lazy=True`, they may still be in their files, and `np.asarray` reads them.
        labels: One int32 class number an image.
        indices: Each image's place in the whole split as it was loaded.
        files: Each image's file, within the data's folder. None for arrays.

    Example:
        >>> few = train[train.labels == 3][:5]
        >>> few.images.shape, few.labels.tolist()
        ((5, 28, 28, 1), [3, 3, 3, 3, 3])
    """

    pixels: np.ndarray = field(repr=False)
    labels: np.ndarray
    indices: np.ndarray | None = field(default=None, repr=False)
    files: np.ndarray | None = field(default=None, repr=False)

    @property
    def images(self) -> np.ndarray:
        """The pixels as float32 in [0, 1]. Each use converts anew, so slice a large split first."""
        return to_float(np.asarray(self.pixels))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | ArrayLike) -> "Split":
        # A lone integer keeps the batch axis.
        rows = index if isinstance(index, slice) else np.atleast_1d(index)
        sources = (None if x is None else x[rows] for x in (self.indices, self.files))
        return Split(self.pixels[rows], self.labels[rows], *sources)


def split_of_files(pixels: Any, labels: ArrayLike, files: Sequence[str]) -> Split:
    """A split whose images each came from a file of their own."""
    return Split(pixels, np.asarray(labels, np.int32), np.arange(len(files)), np.array(files))


def in_memory(split: Split) -> Split:
    """The split with its pixels read from their files."""
    return replace(split, pixels=np.asarray(split.pixels))


@dataclass(frozen=True, eq=False)
class Dataset:
    """A test split, the names of its classes and, where the source has one, a training split.

    `load_data` returns one.

    Args:
        name: The name given to `load_data`, or the last part of the path.
        class_names: The name of each class number.
        test: The images to evaluate on.

    Example:
        >>> data = jaxdef.load_data("sample")
        >>> len(data.train), len(data.test), data.image_shape, data.class_names[1]
        (9000, 2000, (28, 28, 1), 'Trouser')
    """

    name: str
    class_names: tuple[str, ...]
    test: Split
    # It may be a function, so that training images are decoded only if they are used.
    _train: Split | Callable[[], Split] | None = field(default=None, repr=False)
    # True if the labels index `class_names`, which must still be matched to a model's outputs.
    # False if they are output numbers already.
    _by_name: bool = field(default=False, repr=False)
    # Sentences about what loading converted or left out.
    _warnings: tuple[str, ...] = field(default=(), repr=False)
    # The classes that are only empty folders. The model's outputs decide if they count.
    _empty_classes: tuple[str, ...] = field(default=(), repr=False)
    # All class folders, including those with files but no images, in case the model counts those.
    _folders: tuple[str, ...] = field(default=(), repr=False)

    def _mapped(self, change: Callable[[Split], Split]) -> "Dataset":
        """Apply `change` to both splits. The training split is changed when it is first used."""
        train = None if self._train is None else lambda: change(self.train)
        return replace(self, test=change(self.test), _train=train)

    @cached_property
    def train(self) -> Split:
        """The images to train on. Raises `InputError` if the source has none."""
        if self._train is None:
            raise InputError(
                f"{self.name}: there is no training split; add x_train and y_train to an .npz, "
                "a train/ folder beside test/, or the official training files"
            )
        return self._train() if callable(self._train) else self._train

    @property
    def num_classes(self) -> int:
        """The length of `class_names`."""
        return len(self.class_names)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        _, height, width, channels = self.test.pixels.shape
        return height, width, channels
