"""Runs a model on probe images as repeatably as possible, so that its answers can identify it."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdef.compiler import optimised
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.runtime.backend import deterministic


def call_model(model: Any, key: jax.Array, images: jax.Array) -> Any:
    """One function for calling any model, so that JAX's caches are keyed by the model alone."""
    return model(key, images)


@contextlib.contextmanager
def _seeding_global_generators(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's generators, and restore their states afterwards."""
    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def answers(model: Defense, images: np.ndarray, seed: int = 0) -> Verdict:
    """The model's verdict on a batch, with deterministic kernels and every generator seeded."""
    with deterministic(), _seeding_global_generators(seed):
        verdict = optimised(call_model, rewrite=False)(model, jax.random.key(seed), images)
        return jax.device_get(verdict)
