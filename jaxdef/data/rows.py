"""Lazy arrays of images, which stay in their files until they are needed."""

import copy
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np

from jaxdef.core.images import to_float
from jaxdef.data.safe_reading import check_bytes, naming

_MOST_THREADS = 8


class Rows:
    """Base of lazy NHWC arrays. Slicing reads nothing, and `np.asarray` reads the chosen rows.

    `source` is what error messages call the data.
    """

    ndim = 4

    def __init__(self, source: object, shape: tuple[int, ...], dtype: Any = np.uint8) -> None:
        self.source, self.dtype = source, np.dtype(dtype)
        # The source's row number for each row of this view.
        self._numbers = np.arange(shape[0])
        self._image_shape = tuple(shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._image_shape

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return np.asarray(self[[index]])[0]
        chosen = copy.copy(self)
        chosen._numbers = self._numbers[index]
        return chosen

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with naming(self.source):
            check_bytes(self.shape, self.dtype.itemsize)
            pixels = np.empty(self.shape, self.dtype)
        # Read in the source's order, since seeking backwards in a compressed file is slow.
        order = np.argsort(self._numbers, kind="stable")
        for place, image in zip(order, self._read(self._numbers[order].tolist()), strict=True):
            if image.dtype != pixels.dtype:  # Files of 8 and of 16 bits may be mixed.
                with naming(self.source):
                    check_bytes(self.shape, np.float32().itemsize)
                    pixels, image = to_float(pixels), to_float(image)
            pixels[place] = image
        return np.asarray(pixels, dtype)

    def _read(self, numbers: list[int]) -> Iterable[np.ndarray]:
        """The images with these row numbers, which are in rising order."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise now any error that can be found without reading all the pixels."""


def in_threads(function: Callable[[Any], Any], items: Iterable[Any], ahead: int = 64) -> Any:
    """A threaded `map`, which holds at most `ahead` results in memory.

    Threads help because Pillow releases the GIL. `Executor.map` would submit every item at once.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        waiting = []
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > ahead:
                yield waiting.pop(0).result()
        yield from (x.result() for x in waiting)


class ArrayRows(Rows):
    """The rows of a C-ordered array in an open file, which may be a member of an archive."""

    def __init__(
        self,
        source: object,
        file: IO[bytes],
        stored: tuple[tuple[int, ...], np.dtype],
        convert: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """`file` is positioned at the first row of an array whose shape and dtype are `stored`.

        `convert` turns stored rows into NHWC pixels.
        """
        self._file = file
        self._start = file.tell()
        self._lock = threading.Lock()
        self._stored, self._convert = stored, convert
        (first,) = self._read([0], source)
        super().__init__(source, (stored[0][0], *first.shape), first.dtype)

    def _read(self, numbers: list[int], source: object = None) -> Iterable[np.ndarray]:
        shape, dtype = self._stored
        size = math.prod(shape[1:]) * dtype.itemsize
        with self._lock, naming(source or self.source):
            for number in numbers:
                self._file.seek(self._start + number * size)
                row = np.frombuffer(self._file.read(size), dtype).reshape(1, *shape[1:])
                yield self._convert(row)[0]
