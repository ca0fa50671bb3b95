"""The checks that defenses and detectors share, as functions of a key and a batch of images."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters.access import NO_GRADIENT, counts_queries
from jaxdef.attacks.gradient.bpda import with_surrogate_gradients
from jaxdef.core.errors import InputError, cause_of
from jaxdef.core.images import check_images, to_float
from jaxdef.core.pytree import as_arrays
from jaxdef.testing.suite import expect

_MOST_IMAGES = 8
_STEP_SIZES = 1e-3, 1e-2, 3e-2


def _call(function: Any, key: Array, images: Array) -> Any:
    return function(key, images)


def _as_in_the_engine(function: Any, key: Array, images: Array) -> Any:
    """Call the function as attacks do: on each image as a batch of one, under `vmap`."""
    outputs = jax.vmap(function, (None, 0))(key, images[:, None])
    return jax.tree.map(lambda leaf: leaf[:, 0], outputs)


def _newly_jitted(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call` with a trace of its own, at full precision so that all batch sizes round alike."""
    jitted = jax.jit(partial(call))

    def run(*arguments: Any) -> Any:
        with jax.default_matmul_precision("float32"):
            return jax.device_get(jitted(*arguments))

    return run


def _same_rows(one: Any, other: Any) -> np.ndarray:
    """For each image, whether two outputs agree to 0.1% of their largest value."""

    def close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        scale = np.abs(a[np.isfinite(a)].astype(float)).max(initial=0)
        return np.isclose(a, b, 0, 1e-3 * scale, equal_nan=True).reshape(len(a), -1).all(1)

    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return np.all([close(a, b) for a, b in pairs if a.size], 0)


class Trial:
    """The defense or detector under test, with a few images. Calling the trial calls it."""

    def __init__(self, function: Any, images: ArrayLike) -> None:
        self.images = to_float(check_images(images)[:_MOST_IMAGES])
        if len(np.unique(self.images, axis=0)) < 2:
            raise InputError("the checks compare images; pass at least two that differ")
        self.function, self.key, self._call = (
            as_arrays(function),
            jax.random.key(0),
            _newly_jitted(_call),
        )

    def __call__(self, images: np.ndarray, key: Array | None = None) -> Any:
        return self._call(self.function, self.key if key is None else key, images)

    def traced(self, count: int) -> Any:
        """The shapes of the outputs for a batch of `count`."""
        batch = jax.ShapeDtypeStruct((count, *self.images.shape[1:]), np.float32)
        try:
            return jax.eval_shape(partial(_call), self.function, self.key, batch)
        except Exception as error:
            message = f"it fails on a batch of shape {batch.shape} ({cause_of(error)})"
            if isinstance(error, jax.errors.JAXTypeError):
                message += "; it is traced, so use jax.numpy, and jnp.where for if"
            raise AssertionError(message) from error

    @cached_property
    def outputs(self) -> dict[str, Any]:
        """Its outputs on the kinds of image that attacks show. Blends lie near boundaries."""
        noise = np.random.default_rng(0).random(self.images.shape, np.float32)
        others = np.roll(self.images, 1, 0)
        return {
            "clean images": self(self.images),
            "noisy images": self(np.clip(self.images + np.sign(noise - 0.5) / 10, 0, 1)),
            "pure noise": self(noise),
            **{
                f"blends of {x:.0%}": self(self.images + x * (others - self.images))
                for x in (0.3, 0.5, 0.7)
            },
        }


def purity(trial: Trial) -> None:
    """The same key and images give the same answer, in a second call and a second trace."""
    first, arguments = trial(trial.images), (trial.function, trial.key, trial.images)
    expect(
        _same_rows(first, trial(trial.images)).all(),
        "two calls with one key differ, so it keeps state or draws outside JAX; draw from the key",
    )
    expect(
        _same_rows(first, _newly_jitted(_call)(*arguments)).all(),
        "it computes something else each time that it is traced, as with NumPy's generator or a "
        "counter, so the attack and the judge would see different models; draw from the key",
    )


def batch_independence(trial: Trial) -> None:
    """An image's answer depends neither on the other images nor on its place in the batch."""
    images, first = trial.images, trial(trial.images)
    for kept in (0, -1):
        changed = 1 - images
        changed[kept] = images[kept]
        expect(
            _same_rows(first, trial(changed))[kept],
            "an image's answer depends on the others in its batch, as with BatchNorm in training "
            "mode or a sum with no axis; attacks show it one image at a time",
        )
    try:
        alone = _newly_jitted(_as_in_the_engine)(trial.function, trial.key, images)
    except Exception as error:
        raise AssertionError(f"it cannot run under jax.vmap ({cause_of(error)})") from error
    # Only a deterministic function can be compared, since a random one draws for the whole batch.
    if all(_same_rows(first, trial(images, jax.random.key(x))).all() for x in (1, 2, 3)):
        expect(  # A hard step may flip on the rounding of one image.
            _same_rows(first, alone).mean() >= 0.75,
            "an image's answer depends on its place in the batch or on the batch's size, as when "
            "noise is drawn from a fixed seed and not from the key",
        )


def check_gradients(trial: Trial, parts: Callable[[Any], dict[str, Array]]) -> None:
    """Check that gradients are finite, point uphill and, with BPDA if need be, are not zero.

    `parts` takes the function's output, and returns by name the numbers that an attack would
    differentiate, one for each image.
    """
    if counts_queries(trial.function):
        return

    def gradients(call: Any, function: Any, key: Array, images: Array) -> dict[str, Array]:
        def totals(x: Array) -> dict[str, Array]:
            return {name: value.sum() for name, value in parts(call(function, key, x)).items()}

        return jax.jacrev(totals)(images)

    def by(call: Any) -> dict[str, np.ndarray]:
        return _newly_jitted(partial(gradients, call))(trial.function, trial.key, trial.images)

    cause = None
    try:
        true = by(_call)
    except NO_GRADIENT as error:
        true, cause = {}, cause_of(error)
    for name, gradient in true.items():
        expect(
            np.isfinite(gradient).all(),
            f"the gradient of {name} is not finite at clean images; look for a square root, norm, "
            "logarithm or division at zero",
        )
        expect(_rises(trial, parts, name, gradient), f"{name} falls along its own gradient")
    if true and all(_mostly_present(x) for x in true.values()):
        return
    try:
        softened = by(with_surrogate_gradients)
    except NO_GRADIENT as error:
        raise AssertionError(f"it cannot be differentiated ({cause or cause_of(error)})") from error
    for name, gradient in softened.items():
        expect(
            _mostly_present(gradient) or (name in true and _mostly_present(true[name])),
            f"the gradient of {name} is zero at most images, even with surrogates for hard steps, "
            "so attacks have nothing to follow; look for stop_gradient or saturation",
        )


def _mostly_present(gradient: np.ndarray) -> bool:
    """Whether at least half of the images have a gradient that is not all zero."""
    return bool((np.abs(gradient) > 0).any((1, 2, 3)).mean() >= 0.5)


def _rises(trial: Trial, parts: Any, name: str, gradient: np.ndarray) -> bool:
    """Whether, at one of a few step sizes, a step uphill lowers at most half of the images."""
    for size in _STEP_SIZES:
        ahead, behind = (np.clip(trial.images + x * np.sign(gradient), 0, 1) for x in (size, -size))
        change = np.asarray(parts(trial(ahead))[name] - parts(trial(behind))[name])
        if (change < 0).mean() <= 0.5:
            return True
    return False
