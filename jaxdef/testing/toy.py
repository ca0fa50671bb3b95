"""The small linear model that attacks are checked on."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import Defense, Verdict


class Toy(Defense):
    """A linear model with faults that can be switched on.

    The switches are pytree leaves, so all variants share one compiled program.
    """

    weights: Any
    """(pixels, classes)"""
    bias: Any
    levels: float = 0.0
    """If positive, pixels are first rounded to this many levels."""
    error_rate: float = 0.0
    """The chance that a call shifts the logits by one class."""
    softmax: bool = False
    """Whether it returns probabilities."""
    only_class: int = -1
    """If set, it abstains on every other class."""
    centres_batch: bool = False
    """Like BatchNorm left in training mode, it mixes in the rest of the batch."""

    traces: ClassVar[list[None]] = []
    """One entry for each time that any `Toy` has been traced."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        self.traces.append(None)
        pixels = images.reshape(len(images), -1)
        rounded = jnp.round(pixels * self.levels) / jnp.maximum(self.levels, 1)
        logits = (jnp.where(self.levels > 0, rounded, pixels) - 0.5) @ self.weights + self.bias
        logits = jnp.where(self.centres_batch, logits.mean(0), logits)
        errs = jax.random.uniform(key, (len(images), 1)) < self.error_rate
        logits = jnp.where(errs, jnp.roll(logits, 1, -1), logits)
        verdict = Verdict.from_logits(jnp.where(self.softmax, jax.nn.softmax(logits), logits))
        return verdict.gate(
            jnp.where(self.only_class < 0, 1, 0.5 - abs(verdict.label - self.only_class))
        )


def toy_problem(
    count: int = 4, shape: tuple[int, ...] = (4, 4, 3), classes: int = 4
) -> tuple[Toy, np.ndarray, np.ndarray]:
    """A model, 8-bit images well inside the pixel range, and the labels that it gives them."""
    generator = np.random.default_rng(0)
    weights = generator.normal(size=(np.prod(shape), classes)).astype(np.float32)
    images = generator.integers(100, 156, (count, *shape)) / np.float32(255)
    labels = ((images.reshape(count, -1) - 0.5) @ weights).argmax(-1)
    return Toy(weights, np.zeros(classes, np.float32)), images.astype(np.float32), labels
