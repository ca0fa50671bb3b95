"""Splits the test images into chunks, so that memory does not grow with their number.

Chunks change no random draw, since an image's keys follow from its number in the whole split.
"""

import dataclasses
import gc
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from jaxdef.data.dataset import Split, in_memory
from jaxdef.search.judge import BROKEN, CORRECT, Judge
from jaxdef.search.predict import Stream

# The pixel values in a chunk, of which a search holds a few float32 copies. Data of up to twice
# this size, such as CIFAR's test set, stay whole, since no next chunk is decoded beside them.
_VALUES = 1 << 24
# A chunk fills the lanes at least this many times, since they stand idle at its end.
_FILLS = 8


def chunk_size(shape: tuple[int, ...], lanes: int) -> int:
    """The number of images in each chunk, for data of this shape."""
    if math.prod(shape) <= 2 * _VALUES:
        return shape[0]
    return lanes * max(_VALUES // math.prod(shape[1:]) // lanes, _FILLS)


def read_ahead(split: Split, size: int) -> Iterator[tuple[int, Split]]:
    """Yield each chunk's first number and images, while a thread decodes the next chunk."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(in_memory, split[:size])
        for first in range(0, len(split), size):
            chunk = coming.result()
            if first + size < len(split):
                coming = pool.submit(in_memory, split[first + size : first + 2 * size])
            yield first, chunk
            # Free earlier chunks that reference cycles hold. Python's collector counts objects and
            # not bytes, so it would let them pile up.
            if len(split) > size:
                gc.collect()


@dataclasses.dataclass
class Chunk:
    """What all attacks on some images share. The model is asked only if a stage needs it."""

    judge: Judge

    def severity(self, examples: np.ndarray) -> np.ndarray:
        """Under a random defense, how bad each example is for it, on average over fresh draws."""
        return self.judge.mean_severity(examples, np.arange(len(examples)))

    @cached_property
    def _clean_answers(self) -> np.ndarray:
        return np.asarray(self.judge.verdicts(self.judge.images, Stream.JUDGE).label)

    def unattacked(self, to_beat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Under a random defense, the final answer and the severity of each unchanged image.

        `to_beat` has the severities of an attack's examples. Where one broke on every draw, the
        unchanged image cannot be worse, so its severity is not measured and is left at the lowest.
        """
        severity, numbers = np.full(len(to_beat), CORRECT, float), np.flatnonzero(to_beat < BROKEN)
        severity[numbers] = self.judge.mean_severity(self.judge.images, numbers)
        return self._clean_answers, severity
