"""Which images a limit keeps."""

import dataclasses
import math

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.dataset import Dataset, Split

# CIFAR-10-C's 19 files, joined, make 95.
_MOST_BLOCKS = 128
_COMPARED_IMAGES = 12


def _order_across_classes(labels: np.ndarray) -> np.ndarray:
    """All rows: an image of each class first, and then each class in its proportion."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.empty(len(labels), int)
    ranks[np.argsort(classes, kind="stable")] = np.concatenate([np.arange(n) for n in sizes])
    # Neighbouring classes are alike: ImageNet's first hundred are fish, birds and reptiles.
    turns = np.arange(len(sizes)) * (5**0.5 - 1) / 2 % 1
    return np.lexsort((turns[classes], ranks / sizes[classes]))


def across_classes(labels: np.ndarray, count: int) -> np.ndarray:
    """Rising rows: an image of each class first, and then each class in its proportion.

    A larger count keeps the images of a smaller one.
    """
    return np.sort(_order_across_classes(labels)[:count])


def _is_grouped(labels: np.ndarray) -> bool:
    """Whether the class changes from one row to the next far less often than in a random order."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    changes, expected = np.count_nonzero(np.diff(labels)), len(labels) * (1 - shares @ shares)
    return bool(0 < changes == len(shares) - 1 or changes < expected / 2)


def _fair_order(split: Split) -> np.ndarray:
    """All rows, in an order of which every prefix stands for the whole."""
    rows = np.arange(len(split))
    folders = set() if split.files is None else {x.rpartition("/")[0] for x in split.files.tolist()}
    is_nested = len(folders) > len(np.unique(split.labels))
    if not is_nested and not _is_grouped(split.labels):
        return rows
    if is_nested or split.files is None:
        # A class's first images would all come from one site, patient or severity.
        rows = np.random.default_rng(0).permutation(rows)
    return rows[_order_across_classes(split.labels[rows])]


def _shows_the_same_pictures(split: Split, size: int) -> bool:
    """Whether images of the first block each resemble their own counterpart in the second most."""
    rows = np.flatnonzero(split.labels[:size] == split.labels[0])[:_COMPARED_IMAGES]
    if len(rows) < 4:  # Too few to tell. A long block, as of one image a class, may well be one.
        return size >= 100
    images = split[np.concatenate([rows, rows + size])].images.reshape(2 * len(rows), -1)
    images = images - images.mean(1, keepdims=True)
    first, second = np.split(images / (np.linalg.norm(images, axis=1, keepdims=True) + 1e-9), 2)
    return np.mean((second @ first.T).argmax(1) == np.arange(len(rows))) >= 0.75


def _count_blocks(split: Split) -> int:
    """How many versions of one set are stacked here, as CIFAR-10-C stacks five severities."""
    labels = split.labels

    def labels_repeat_after(size: int) -> bool:
        return len(labels) % size == 0 and np.array_equal(labels[size:], labels[:-size])

    # If the classes take turns, the labels repeat too. Only the pixels then tell a stack apart.
    short = max(math.isqrt(len(labels)), len(np.unique(labels)))
    take_turns = any(map(labels_repeat_after, range(1, short + 1)))
    for blocks in range(min(_MOST_BLOCKS, len(labels) // 4), 1, -1):
        size, rest = divmod(len(labels), blocks)
        if rest or not labels_repeat_after(size):
            continue
        if not take_turns or _shows_the_same_pictures(split, size):
            return blocks
    return 1


def _across_blocks(order: np.ndarray, blocks: int, count: int) -> np.ndarray:
    """The pictures in their `order`, each from one block, with equally many from all blocks.

    A picture is taken in a second version only once all pictures have been taken.
    """
    size = len(order)
    # Shuffled within each round, so that no class is tied to a block.
    rounds = np.tile(np.arange(blocks), (size // blocks + 1, 1))
    first_block = np.random.default_rng(0).permuted(rounds, axis=1).ravel()
    version, place = np.divmod(np.arange(count), size)
    return (first_block[place] + version) % blocks * size + order[place]


def limited(data: Dataset, limit: int | None) -> Dataset:
    """Keep `limit` test images: the first, unless those would not stand for the whole."""
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}; it must be at least 1")
    test, notes = data.test, data._warnings
    if limit is None or limit >= len(test):
        return data
    if (blocks := _count_blocks(test)) > 1:
        size = len(test) // blocks
        rows = _across_blocks(_fair_order(test[:size]), blocks, limit)
        notes += (
            f"The data stack {blocks} blocks of {size:,} images with the same labels, as "
            "CIFAR-10-C stacks its severities. --limit took an equal share from each block.",
        )
    else:
        rows = _fair_order(test)[:limit]
    return dataclasses.replace(data, test=test[np.sort(rows)], _warnings=notes)


def unsorted(split: Split) -> Split:
    """Shuffled if sorted by class, where the first or last images would all be of one."""
    if (np.diff(split.labels) < 0).any():
        return split
    return split[np.random.default_rng(0).permutation(len(split))]
