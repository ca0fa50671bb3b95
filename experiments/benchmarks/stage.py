"""Writes one case's images, and the model's copy in Flax, where every contestant can read them."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.benchmarks.cases import Case
from experiments.benchmarks.models import ARCHITECTURES, is_published, logits_of, open_module
from experiments.benchmarks.rates import count_operations

DATA, FLAX_COPY = "data.npz", "flax-copy.msgpack"
_FEWEST_IMAGES = 4


class Staged(NamedTuple):
    images: int
    side: int
    forward: int
    """Floating-point operations an image."""
    with_gradient: int


def _affordable(case: Case, with_gradient: int) -> int:
    if math.isinf(case.budget):
        return case.images
    power_of_two = 2 ** round(math.log2(case.budget / with_gradient / case.steps))
    return min(case.images, max(power_of_two, _FEWEST_IMAGES))


def stage(
    model: str, data: str, case: Case, own_labels: bool, flax_copy: bool, folder: Path
) -> Staged:
    import jaxdef
    from experiments.benchmarks.flax_networks import read_flax_copy, write_flax_copy

    module, test = open_module(model), jaxdef.load_data(data).test
    forward, with_gradient = count_operations(module, test[:1].images[0])
    count = _affordable(case, with_gradient)
    own_labels = own_labels or model in ARCHITECTURES
    test = test[: 2 * count if case.only_correct and not own_labels else count]
    images, labels, logits = test.images, test.labels, logits_of(module, test.images)
    if own_labels:
        labels = logits.argmax(1)
    rows = np.flatnonzero((logits.argmax(1) == labels) | (not case.only_correct))[:count]
    if not len(rows):
        raise jaxdef.InputError(f"{model} gets none of these images right; pass --own-labels")
    np.savez(folder / DATA, x_test=images[rows], y_test=labels[rows])

    if is_published(model):  # The command opens it by name, and must get the peers' function.
        scores = jaxdef.predict(jaxdef.load(model), images[:2]).scores
        np.testing.assert_allclose(scores, logits[:2], rtol=1e-3, atol=1e-3)
    if flax_copy:
        state = {name: x.cpu().numpy() for name, x in module.state_dict().items()}
        write_flax_copy(folder / FLAX_COPY, module.settings, state)
        scores = jaxdef.predict(read_flax_copy(folder / FLAX_COPY), images[:2]).scores
        np.testing.assert_allclose(scores, logits[:2], rtol=1e-3, atol=1e-4)
    return Staged(len(rows), images.shape[1], forward, with_gradient)


def read_data(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / DATA) as arrays:
        return arrays["x_test"], arrays["y_test"]
