"""Chooses the test images that `--limit` keeps.

The first images would often be unrepresentative: data may be sorted by class, or stack several
versions of one set. Any choice made here is fixed, and a larger limit keeps a smaller one's images.
"""

import dataclasses
import math

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.dataset import Dataset, Split

# Enough for all of CIFAR-10-C: 19 corruptions at 5 severities make 95 blocks.
_MOST_BLOCKS = 128
_COMPARED_IMAGES = 12


def _order_across_classes(labels: np.ndarray) -> np.ndarray:
    """Order all rows: one image of each class first, and then each class in its proportion."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.empty(len(labels), int)
    ranks[np.argsort(classes, kind="stable")] = np.concatenate([np.arange(n) for n in sizes])
    # Scatter the classes by the golden ratio, since neighbouring ones are alike: ImageNet's first
    # hundred are fish, birds and reptiles.
    class_order = np.arange(len(sizes)) * (5**0.5 - 1) / 2 % 1
    return np.lexsort((class_order[classes], ranks / sizes[classes]))


def across_classes(labels: np.ndarray, count: int) -> np.ndarray:
    """Choose `count` rows, sorted: one image of each class, and then each class in proportion.

    A larger count keeps the images of a smaller one.
    """
    return np.sort(_order_across_classes(labels)[:count])


def _is_grouped(labels: np.ndarray) -> bool:
    """Whether the class changes from one row to the next far less often than in a random order."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    changes, expected = np.count_nonzero(np.diff(labels)), len(labels) * (1 - shares @ shares)
    return bool(0 < changes == len(shares) - 1 or changes < expected / 2)


def _fair_order(split: Split) -> np.ndarray:
    """Order all rows so that every prefix is representative of the whole."""
    rows = np.arange(len(split))
    folders = set() if split.files is None else {x.rpartition("/")[0] for x in split.files.tolist()}
    is_nested = len(folders) > len(np.unique(split.labels))
    if not is_nested and not _is_grouped(split.labels):
        return rows
    if is_nested or split.files is None:
        # Shuffle, since a class's first images may all come from one site, patient or severity.
        rows = np.random.default_rng(0).permutation(rows)
    return rows[_order_across_classes(split.labels[rows])]


def _shows_the_same_pictures(split: Split, size: int) -> bool:
    """Whether the first two blocks of `size` rows are versions of the same pictures.

    They are if, within one class, most images correlate best with their counterpart in the other
    block.
    """
    rows = np.flatnonzero(split.labels[:size] == split.labels[0])[:_COMPARED_IMAGES]
    # With too few to compare, accept only a long block, such as one image of each of many classes.
    if len(rows) < 4:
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

    # Labels that cycle through the classes repeat too. Then only the pixels can reveal a stack.
    short = max(math.isqrt(len(labels)), len(np.unique(labels)))
    classes_alternate = any(map(labels_repeat_after, range(1, short + 1)))
    for blocks in range(min(_MOST_BLOCKS, len(labels) // 4), 1, -1):
        size, rest = divmod(len(labels), blocks)
        if rest or not labels_repeat_after(size):
            continue
        if not classes_alternate or _shows_the_same_pictures(split, size):
            return blocks
    return 1


def _across_blocks(order: np.ndarray, blocks: int, count: int) -> np.ndarray:
    """Choose `count` rows of a stack, equally many from each block.

    Pictures are taken in their `order` within a block. None is taken in a second version until all
    have been taken once.
    """
    size = len(order)
    # Shuffled within each round, so that no class is tied to a block.
    rounds = np.tile(np.arange(blocks), (size // blocks + 1, 1))
    first_block = np.random.default_rng(0).permuted(rounds, axis=1).ravel()
    version, place = np.divmod(np.arange(count), size)
    return (first_block[place] + version) % blocks * size + order[place]


def limited(data: Dataset, limit: int | None) -> Dataset:
    """Keep `limit` test images: the first ones, unless those would be unrepresentative."""
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}; it must be at least 1")
    test, notes = data.test, data._warnings
    if limit is None or limit >= len(test):
        return data
    blocks = _count_blocks(test)
    if blocks > 1:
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
    """Shuffle a split if it is sorted by class, so that a slice of it holds every class."""
    if (np.diff(split.labels) < 0).any():
        return split
    return split[np.random.default_rng(0).permutation(len(split))]
