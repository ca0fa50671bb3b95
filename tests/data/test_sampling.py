"""A limit keeps images that stand for the whole, and the first ones where those do."""

import numpy as np
import pytest

from jaxdef.data import Dataset, Split, load_data
from jaxdef.data.sampling import limited

SAMPLE = load_data("sample").test[:200]
ORDERS = {
    "in turns": np.arange(200),
    "shuffled": np.random.default_rng(0).permutation(200),
    "sorted": np.argsort(SAMPLE.labels, kind="stable"),
}


def kept(images, labels, limit, files=None):
    data = Dataset("", (), Split(images, labels, np.arange(len(labels)), files))
    return limited(data, limit).test.indices


@pytest.mark.parametrize("blocks", [5, 6])
@pytest.mark.parametrize("order", ORDERS)
def test_stacked_severities_get_equal_shares(order, blocks):
    clean, generator = SAMPLE[ORDERS[order]], np.random.default_rng(0)
    noise = generator.normal(size=(blocks, *clean.pixels.shape)).T * np.linspace(0.1, 0.4, blocks)
    images = np.concatenate((clean.images + noise.T).clip(0, 1), dtype=np.float32)
    labels = np.tile(clean.labels, blocks)
    few, more = (kept(images, labels, limit) for limit in (120, 500))
    block, picture = np.divmod(few, 200)
    assert np.bincount(block).tolist() == [120 // blocks] * blocks
    assert len(set(picture)) == 120
    assert all(len(set(labels[few][block == x])) > 5 for x in range(blocks))
    assert set(few) < set(more) and len(set(more)) == 500


@pytest.mark.parametrize("order", ["in turns", "shuffled"])
def test_mixed_data_give_their_first_images(order):
    split = SAMPLE[ORDERS[order]]
    assert kept(split.pixels, split.labels, 30).tolist() == [*range(30)]
    assert kept(split.pixels, (split.labels == 0).astype(int), 30).tolist() == [*range(30)]


def test_arrays_sorted_by_class_are_sampled_across_the_classes():
    split = SAMPLE[ORDERS["sorted"]]
    assert np.bincount(split.labels[kept(split.pixels, split.labels, 30)]).tolist() == [3] * 10


def test_a_class_with_subfolders_is_sampled_across_them():
    labels = np.arange(200) // 100
    files = np.array([f"{x // 100}/site {x % 100 // 50}/{x}.png" for x in range(200)])
    rows = kept(SAMPLE.pixels, labels, 80, files)
    assert np.bincount(labels[rows]).tolist() == [40, 40]
    assert np.bincount(rows // 50).min() >= 12
