"""Compares a compiled module's outputs and input gradients with the module's own.

The compiled form is run through `jaxdef.compiler`, as in the search, but with its forward pass in
float32, and without Winograd's method, which a few images would not repay.

Where a search may use bfloat16, the backward pass is first tried as that search would run it,
mostly in 8-bit integers. If that agrees with the module, one program has shown both that the
conversion is right and that this rounding does no harm. If not, float32 tells which is at fault.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdef.adapters.hosted import ModelMemoryError
from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.conversion.compiled_module import CompiledModule
from jaxdef.adapters.pytorch.graph import UntraceableError
from jaxdef.compiler import estimate_flops, has_bfloat16_kernels, optimised, remembered
from jaxdef.core.errors import cause_of
from jaxdef.core.precision import LEAST_ROUNDED_FLOPS, MOST_GRADIENT_ERROR

# The relative errors that are allowed on the closest image, and on the farthest. A wrong operator
# shows on every image. Rounding flips a ReLU or a pooling tie on only some, and that moves the
# gradients far more than the outputs.
_TOLERANCES = {"outputs": (2e-3, 2e-2), "input gradients": (5e-2, 0.3)}
# The same for the outputs on 8-bit images, on the farthest. It is not zero because after a blur or
# a resize, any two libraries round a few pixels to neighbouring levels.
_EIGHT_BIT_TOLERANCE = 2e-2
# The share of noise in a trial input.
_NOISE = 0.02


class Comparison(NamedTuple):
    """What comparing a compiled form with its module has shown."""

    mismatch: str | None = None
    """How the two differ, or None if they do not."""
    has_fragile_gradient: bool = False
    """Whether the rounding in a bfloat16 search's backward pass would turn the gradient."""


class _Results(NamedTuple):
    """What a module or its compiled form gives for the trial inputs."""

    outputs: np.ndarray
    gradients: np.ndarray
    eight_bit_outputs: np.ndarray


def trial_inputs(shape: tuple[int, ...], images: np.ndarray | None = None) -> np.ndarray:
    """Two to four inputs of this shape: `images` resized, with a little noise, or pure noise."""
    count = 2 if math.prod(shape) > 20_000 else 4
    noise = np.random.default_rng(0).random((count, *shape), np.float32)
    if images is None or not len(images) or images.ndim != noise.ndim:
        return noise
    sizes = zip(images.shape, noise.shape, strict=True)
    nearest = images[np.ix_(*(np.arange(new) * old // new for old, new in sizes))]
    # The noise breaks ties in pooling windows, and moves 8-bit pixels off the edges of rounding.
    return ((1 - _NOISE) * nearest + _NOISE * noise).astype(np.float32)


def _in_eight_bits(inputs: np.ndarray) -> np.ndarray:
    """Trial inputs rounded to multiples of 1/255, with black and white restored to 0 and 1."""
    stretched = np.clip((inputs - _NOISE) / (1 - 2 * _NOISE), 0, 1)
    return np.round(stretched * 255) / np.float32(255)


def _outputs_and_gradient(compiled: CompiledModule, inputs: Array, cotangent: Array) -> list[Array]:
    with jax.default_matmul_precision("highest"):
        outputs, pull_back = jax.vjp(compiled, inputs)
        return [outputs, *pull_back(cotangent)]


_brief = partial(optimised, _outputs_and_gradient, effort="brief", winograd=False)
_EXACT, _ROUNDED = _brief(), _brief(bfloat16=True, exact_forward=True)


@remembered
def _flops(compiled: CompiledModule, one_input: np.ndarray) -> float:
    with jax.default_matmul_precision("highest"):  # So that the programs reuse this trace.
        return estimate_flops(jax.make_jaxpr(lambda f, x: f(x))(compiled, one_input).jaxpr)


def _run_compiled(
    run: Any, compiled: CompiledModule, inputs: np.ndarray, cotangent: np.ndarray
) -> _Results:
    """The images go one at a time, as in a search's lanes, so that it reuses the traces."""
    calls = [
        (x[None], y[None])
        for images in (inputs, _in_eight_bits(inputs))
        for x, y in zip(images, cotangent, strict=True)
    ]
    rows = jax.device_get(run.each(compiled, calls))
    outputs, gradients = (np.split(np.concatenate(x), 2) for x in zip(*rows, strict=True))
    return _Results(outputs[0], gradients[0], outputs[1])


def _relative_errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each image, the L2 error relative to the typical size of what is expected."""
    ours, theirs = (np.asarray(x, np.float64).reshape(len(found), -1) for x in (found, expected))
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(invalid="ignore"):
        gaps = np.linalg.norm(np.where(agree, 0, ours - theirs), axis=1)
    # Average the size over all the images, since one image's only score may be close to zero.
    size = np.linalg.norm(theirs[np.isfinite(theirs)]) / math.sqrt(len(theirs))
    return np.nan_to_num(gaps / (size + 1e-30), nan=np.inf, posinf=np.inf)


def _run_module(bridge: Bridge, inputs: np.ndarray, cotangent: np.ndarray) -> _Results:
    shape, key_data = inputs.shape[1:], np.zeros(2, np.uint32)
    outputs = bridge.outputs(shape, key_data, inputs, keep_graph=True)
    try:
        gradient = bridge.gradient(shape, key_data, inputs, cotangent.reshape(len(inputs), -1))
    except ModelMemoryError:
        raise
    except Exception as error:
        first_line, _, _ = str(error).partition("\n")
        raise UntraceableError(f"its backward pass fails ({first_line})") from error
    return _Results(outputs, gradient, bridge.outputs(shape, key_data, _in_eight_bits(inputs)))


def _mismatch(found: _Results, expected: _Results) -> str | None:
    for name, ours, theirs in zip(_TOLERANCES, found, expected, strict=False):
        errors = _relative_errors(ours, theirs)
        closest, farthest = _TOLERANCES[name]
        if errors.min() > closest or errors.max() > farthest:
            return f"its compiled {name} differ from its own by {errors.max():.1%}"
    # On 8-bit images compare only the outputs: a tie may send a gradient to either of two pixels.
    farthest = _relative_errors(found.eight_bit_outputs, expected.eight_bit_outputs).max()
    if farthest > _EIGHT_BIT_TOLERANCE:
        return f"its compiled outputs on 8-bit images differ from its own by {farthest:.1%}"
    return None


def compare(
    compiled: CompiledModule,
    bridge: Bridge,
    inputs: np.ndarray,
    on_traced: Callable[[CompiledModule], None] | None = None,
) -> Comparison:
    """Compare the compiled form with the module on `inputs`.

    `on_traced` gets the compiled form as soon as JAX has traced it, which is early in the work.
    """
    shape = len(inputs), *bridge.traits(inputs.shape[1:]).output
    cotangent = np.random.default_rng(0).standard_normal(shape, np.float32)
    try:
        # Not beside the tracing: PyTorch's threads would spin while each operator waits for Python.
        expected = _run_module(bridge, inputs, cotangent)
    except UntraceableError as error:
        return Comparison(str(error))
    try:
        rounds = has_bfloat16_kernels() and _flops(compiled, inputs[:1]) >= LEAST_ROUNDED_FLOPS
        run: Any = _ROUNDED if rounds else _EXACT
        if on_traced:
            run.program(compiled, inputs[:1], cotangent[:1])
            on_traced(compiled)
        found = _run_compiled(run, compiled, inputs, cotangent)
        mismatch = _mismatch(found, expected)
        if not (mismatch and rounds):
            return Comparison(mismatch)
        exact = _run_compiled(_EXACT, compiled, inputs, cotangent)
    except UntraceableError as error:
        return Comparison(str(error))
    except Exception as error:  # Whatever failed, the bridge still gives the right answer.
        return Comparison(f"its compiled form fails ({cause_of(error)})")
    rounding = _relative_errors(found.gradients, exact.gradients).max()
    return Comparison(_mismatch(exact, expected), bool(rounding > MOST_GRADIENT_ERROR))


def agree_within_rounding(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two outputs of a module differ no more than a batch size or a GPU can make them."""
    rounding = 1e-4 * np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)


def is_judged_as_recorded(bridge: Bridge, inputs: np.ndarray) -> bool:
    """Whether the module gives the same answers when it is judged as when it is recorded.

    It is recorded on single images with gradients on, and judged in batches with them off.
    """
    shape, key_data = inputs.shape[1:], np.zeros(2, np.uint32)
    recorded = np.concatenate(
        [bridge.outputs(shape, key_data, x[None], keep_graph=True) for x in inputs]
    )
    return agree_within_rounding(recorded, bridge.outputs(shape, key_data, inputs))
