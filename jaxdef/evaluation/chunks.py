"""The test images in chunks, so that memory does not grow with their number."""

import dataclasses
import gc
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from jaxdef.data.dataset import Split, in_memory
from jaxdef.search.attempt import Baseline
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.predict import Stream

# A search holds a few float32 copies of a chunk. Data up to twice this size, as CIFAR's whole
# test set is, have no next chunk to decode meanwhile, and stay whole.
_VALUES = 1 << 24
# Lanes idle at the end of each chunk, so they should be filled many times before that.
_FILLS = 8


def chunk_size(shape: tuple[int, ...], lanes: int) -> int:
    if math.prod(shape) <= 2 * _VALUES:
        return shape[0]
    return lanes * max(_VALUES // math.prod(shape[1:]) // lanes, _FILLS)


def read_ahead(split: Split, size: int) -> Iterator[tuple[int, Split]]:
    """Each chunk's first number and images. The next is decoded while this one is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(in_memory, split[:size])
        for first in range(0, len(split), size):
            chunk = coming.result()
            if first + size < len(split):
                coming = pool.submit(in_memory, split[first + size : first + 2 * size])
            yield first, chunk
            if len(split) > size:  # Python counts objects and not bytes, so cycles would pile up.
                gc.collect()


@dataclasses.dataclass
class Chunk:
    """What all attacks on these images share. The model is asked only if a stage needs it."""

    evaluator: Evaluator

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline.of(self.evaluator)

    def harm(self, examples: np.ndarray) -> np.ndarray:
        return self.evaluator.mean_harm(examples, np.arange(len(examples)))

    @cached_property
    def left_alone(self) -> tuple[np.ndarray, np.ndarray]:
        """Under a random defense: the judge's answer for each unchanged image, and its harm."""
        images = self.evaluator.images
        return np.asarray(self.evaluator.verdicts(images, Stream.JUDGE).label), self.harm(images)
