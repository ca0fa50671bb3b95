"""Comparing a twin's outputs and input gradients with the module's own."""

import math

import jax
import numpy as np
from jax import Array

from jaxdef.adapters.hosted import ModelMemoryError
from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.compiled import CompiledModule
from jaxdef.adapters.pytorch.graph import UntraceableError
from jaxdef.compiler import optimised
from jaxdef.core.errors import cause_of

# Relative errors, on the closest image and on the farthest. A wrong operator shows on every image;
# rounding flips a ReLU or a pooling tie on some, which moves gradients far more than outputs.
_TOLERANCES = {"outputs": (2e-3, 2e-2), "input gradients": (5e-2, 0.3)}
# On 8-bit images, for the farthest. After a blur or a resize, any two libraries round some pixels
# to neighbouring levels, and the twin is still the better model to search on.
_EIGHT_BIT_TOLERANCE = 2e-2
_NOISE = 0.02


def trial_inputs(shape: tuple[int, ...], images: np.ndarray | None = None) -> np.ndarray:
    """A few inputs of this shape, as like the images as it allows."""
    count = 2 if math.prod(shape) > 20_000 else 4
    noise = np.random.default_rng(0).random((count, *shape), np.float32)
    if images is None or not len(images) or images.ndim != noise.ndim:
        return noise
    sizes = zip(images.shape, noise.shape, strict=True)
    nearest = images[np.ix_(*(np.arange(new) * old // new for old, new in sizes))]
    # Flat regions tie in every pooling window, and 8-bit pixels lie on the edges of rounding.
    return ((1 - _NOISE) * nearest + _NOISE * noise).astype(np.float32)


def _in_eight_bits(inputs: np.ndarray) -> np.ndarray:
    """Trial inputs on multiples of 1/255, with their black and white pixels at 0 and 1 again."""
    stretched = np.clip((inputs - _NOISE) / (1 - 2 * _NOISE), 0, 1)
    return np.round(stretched * 255) / np.float32(255)


def _outputs_and_gradient(twin: CompiledModule, inputs: Array, weights: Array) -> list[Array]:
    with jax.default_matmul_precision("highest"):
        outputs, pull_back = jax.vjp(twin, inputs)
        return [outputs, *pull_back(weights)]


_run_twin = optimised(_outputs_and_gradient)


def _errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    ours, theirs = (np.asarray(x, np.float64).reshape(len(found), -1) for x in (found, expected))
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(invalid="ignore"):
        gaps = np.linalg.norm(np.where(agree, 0, ours - theirs), axis=1)
    # Over all the images, since one image's single score may lie next to zero.
    size = np.linalg.norm(theirs[np.isfinite(theirs)]) / math.sqrt(len(theirs))
    return np.nan_to_num(gaps / (size + 1e-30), nan=np.inf, posinf=np.inf)


def fault_of(twin: CompiledModule, bridge: Bridge, inputs: np.ndarray) -> str | None:
    """How the twin differs from the module, if it does."""
    shape, key_data = inputs.shape[1:], np.zeros(2, np.uint32)
    outputs = bridge.outputs(shape, key_data, inputs, keep=True)
    weights = np.random.default_rng(0).standard_normal(outputs.shape, np.float32)
    try:
        gradient = bridge.gradient(shape, key_data, inputs, weights.reshape(len(inputs), -1))
    except ModelMemoryError:
        raise
    except Exception as error:
        return f"its backward pass fails ({str(error).partition(chr(10))[0]})"
    try:
        found = jax.device_get(_run_twin(twin, inputs, weights))
    except UntraceableError as error:
        return str(error)
    except Exception as error:  # The bridge still gives the right answer.
        return f"its twin fails ({cause_of(error)})"
    for name, ours, theirs in zip(_TOLERANCES, found, (outputs, gradient), strict=True):
        errors, (closest, farthest) = _errors(ours, theirs), _TOLERANCES[name]
        if errors.min() > closest or errors.max() > farthest:
            return f"its twin's {name} differ from its own by {errors.max():.1%}"
    # Gradients are left out here, since a tie may send one to either of two pixels.
    pixels = _in_eight_bits(inputs)
    ours = jax.device_get(_run_twin(twin, pixels, weights)[0])
    farthest = _errors(ours, bridge.outputs(shape, key_data, pixels)).max()
    if farthest > _EIGHT_BIT_TOLERANCE:
        return f"its twin's outputs on 8-bit images differ from its own by {farthest:.1%}"
    return None
