"""Whether a model has a gradient for an attack to follow, and how useful it is."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.adapters.access import why_no_gradient
from jaxdef.core.attack import Attack, finite
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic, RefusalError
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Untargeted
from jaxdef.core.images import to_float
from jaxdef.core.interpreter import interpret
from jaxdef.core.pytree import Pytree
from jaxdef.search.judge import spread
from jaxdef.search.predict import map_images

_WITHOUT_DERIVATIVE = {"stop_gradient", "round", "floor", "ceil", "sign"}
_PROBED_IMAGES = 4
_TRIAL_STEP = 2 / 255


class GradientHealth(Pytree):
    """For each image, whether the gradient is finite, and whether any of it is non-zero.

    The gradient is that of a weighted sum of the differences between the scores.
    """

    defense: Defense

    def __call__(self, key: Array, images: Array) -> tuple[Array, Array]:
        def contrast(x: Array) -> Array:
            scores = self.defense(key, x).scores
            # Unequal weights, so that no two classes' gradients cancel.
            weights = np.sqrt(np.arange(scores.shape[1], dtype=np.float32))
            return ((scores - scores[:, :1]) * weights).sum()

        gradient = jax.grad(contrast)(images).reshape(len(images), -1)
        return jnp.isfinite(gradient).all(-1), (jnp.abs(gradient) > 0).any(-1)


class _StepGain(Pytree):
    """How far one small step along the gradient's signs lowers the leading class's lead."""

    defense: Defense

    def __call__(self, key: Array, images: Array) -> Array:
        def leads(x: Array, leaders: Array) -> Array:
            scores = self.defense(key, x).scores
            return jax.vmap(Untargeted.margin)(Untargeted(leaders), scores)

        leaders = self.defense(key, images).scores.argmax(1)
        gradient = jax.grad(lambda x: leads(x, leaders).sum())(images)
        stepped = jnp.clip(images - _TRIAL_STEP * jnp.sign(finite(gradient)), 0, 1)
        return leads(images, leaders) - leads(stepped, leaders)


def step_gain(defense: Defense, images: np.ndarray, batch_size: int | None) -> float:
    """A measure of how useful the defense's gradient is to an attack, on a few of the images."""
    few = images[spread(len(images), _PROBED_IMAGES)]
    return float(np.nansum(map_images(_StepGain(defense), few, jax.random.key(0), batch_size)))


def check_gradient(defense: Defense, image_shape: tuple[int, ...]) -> None:
    """Refuse a model that cannot be differentiated, and say why it cannot."""
    if cause := why_no_gradient(defense, image_shape):
        raise RefusalError(Diagnostic("no-gradient", {}, {"cause": cause}))


@contextlib.contextmanager
def explaining_missing_gradient(
    attacks: Sequence[Attack], defense: Defense, image_shape: tuple[int, ...]
) -> Iterator[None]:
    """If these attacks fail on a model that has no gradient, say that in place of JAX's error.

    Checking beforehand would cost every healthy run another trace of the model.
    """
    try:
        yield
    except InputError:
        raise
    except Exception:
        if any(attack.traits().differentiates_model for attack in attacks):
            check_gradient(defense, image_shape)
        raise


def has_gradient_path(traced: ClosedJaxpr) -> bool:
    """Whether derivatives can flow from the scores to the images, which are the last input.

    It reads the trace and runs nothing. Loops, callbacks and custom derivatives count as paths.
    """

    def step(operation: JaxprEqn, reached: list[bool]) -> list[bool]:
        passes = any(reached) and operation.primitive.name not in _WITHOUT_DERIVATIVE
        outputs: list[Any] = operation.outvars
        types = (getattr(x.aval, "dtype", bool) for x in outputs)
        return [passes and jnp.issubdtype(x, jnp.inexact) for x in types]

    inputs = [False] * (len(traced.jaxpr.invars) - 1) + [True]
    _, scores, _ = interpret(traced, inputs, step, lambda _: False)
    return scores


def is_flat_everywhere(defense: Defense, images: np.ndarray, batch_size: int | None) -> bool:
    """Whether the gradient is zero at a few images, and at noisy blends of them.

    A healthy network's ReLUs may all be off at a clean image, but not at the blends too.
    """
    clean = to_float(images[spread(len(images), _PROBED_IMAGES)])
    noise = np.random.default_rng(0).random((_PROBED_IMAGES, *clean.shape[1:]), np.float32)
    shares = np.linspace(0.25, 1, _PROBED_IMAGES, dtype=np.float32).reshape(-1, 1, 1, 1)
    points = np.concatenate([clean, shares * noise + (1 - shares) * np.resize(clean, noise.shape)])
    _, present = map_images(GradientHealth(defense), points, jax.random.key(0), batch_size)
    return not present.any()
