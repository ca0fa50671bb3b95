"""The layers of the built-in networks, with their initialisation and BatchNorm folding.

Each layer has two forms. With `train=True` it uses BatchNorm. With `train=False` it is a plain
affine layer, whose weights `fold` computes from the trained ones and the running statistics. A
trained network is therefore quicker, and an image's logits do not depend on the rest of its batch.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.compiler import has_cpu_kernels

Variables = dict[str, Any]
Activations = dict[str, Array]

_EPSILON, _MOMENTUM = 1e-5, 0.9
# Added to the patches' variances, so that whitening does not magnify noise without limit.
_WHITENING_EPSILON = 0.02
# How many images of each batch update the patches' covariance.
_WHITENING_IMAGES = 8


def conv(features: int, size: int = 3, stride: int = 1, **options: Any) -> nn.Conv:
    """A square convolution, padded equally on all sides as in PyTorch.

    XLA's "SAME" would pad one side more than the other at stride 2.
    """
    return nn.Conv(features, (size, size), stride, padding=size // 2, **options)


def window_pool(x: Array) -> Array:
    """2×2 max-pooling by `reduce_window`. A map only one pixel high or wide is left unchanged."""
    return nn.max_pool(x, (2, 2), (2, 2)) if min(x.shape[1:3]) > 1 else x


def max_pool(x: Array, train: bool = False) -> Array:
    """The same pooling as `window_pool`, in whichever form has the quicker gradient.

    A maximum of slices avoids XLA's slow gradient of `reduce_window` on a CPU. But in training,
    jaxdef's own CPU kernels are quicker still, and they need the `reduce_window` form.
    """
    count, height, width, channels = x.shape
    if min(height, width) < 2 or (train and has_cpu_kernels()):
        return window_pool(x)
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(count, height // 2, 2, width // 2, 2, channels)
    rows = jnp.maximum(x[:, :, 0], x[:, :, 1])
    return jnp.maximum(rows[:, :, :, 0], rows[:, :, :, 1])


def flatten(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _mean_and_variance(x: Array) -> tuple[Array, Array]:
    """Of each channel, over the batch and all positions."""
    axes = tuple(range(x.ndim - 1))
    mean = x.mean(axes)
    return mean, jnp.maximum(jnp.square(x).mean(axes) - jnp.square(mean), 0)


def _standardise_forward(x: Array, scale: Array, bias: Array) -> tuple[Any, Any]:
    mean, variance = _mean_and_variance(x)
    inverse_std = jax.lax.rsqrt(variance + _EPSILON)
    y = (x - mean) * (inverse_std * scale) + bias
    return (y, mean, variance), (x, mean, inverse_std, scale)


def _standardise_backward(residuals: Any, gradients: Any) -> tuple[Array, Array, Array]:
    x, mean, inverse_std, scale = residuals
    d_y = gradients[0]
    axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
    d_bias = d_y.sum(axes)
    d_scale = (d_y * (x - mean)).sum(axes) * inverse_std
    # The part of the gradient that the batch's own mean and variance cancel is affine in x.
    slope = d_scale * inverse_std / count
    cancelled = x * slope + (d_bias / count - mean * slope)
    return (d_y - cancelled) * (inverse_std * scale), d_scale, d_bias


@jax.custom_vjp
def _standardise(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    """BatchNorm's output, and the batch's mean and variance. No gradient flows from those two.

    The gradient is written by hand, since autodiff would store two more arrays of the input's size.
    """
    return _standardise_forward(x, scale, bias)[0]


_standardise.defvjp(_standardise_forward, _standardise_backward)


class _BatchNorm(nn.Module):
    """BatchNorm in training mode: it uses the batch's statistics, and updates the running ones."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        y, mean, variance = _standardise(x, scale, bias)
        for name, initial, value in (("mean", jnp.zeros, mean), ("var", jnp.ones, variance)):
            running = self.variable("batch_stats", name, initial, shape)
            running.value = _MOMENTUM * running.value + (1 - _MOMENTUM) * value
        return y


class Norm(nn.Module):
    """BatchNorm with no convolution directly before it. It folds to a scale and a bias."""

    train: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.train:
            return _BatchNorm(name="bn")(x)
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return x * scale + self.param("bias", nn.initializers.zeros, x.shape[-1:])


class ConvNorm(nn.Module):
    """A convolution followed by BatchNorm. It folds to a convolution with a bias."""

    train: bool
    features: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = conv(self.features, self.size, self.stride, use_bias=not self.train, name="conv")(x)
        return _BatchNorm(name="bn")(x) if self.train else x


def _whitened(kernel: Array, covariance: Array) -> Array:
    """Fold ZCA whitening of the input patches, which have this covariance, into a kernel."""
    variances, axes = jnp.linalg.eigh(covariance)
    whitening = axes * jax.lax.rsqrt(jnp.maximum(variances, 0) + _WHITENING_EPSILON) @ axes.T
    return (whitening @ kernel.reshape(len(whitening), -1)).reshape(kernel.shape)


class WhitenedConv(nn.Module):
    """A 3×3 convolution that is trained on whitened patches. It folds to a plain convolution."""

    train: bool
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        _, height, width, channels = x.shape
        kernel = self.param("kernel", nn.initializers.he_normal(), (3, 3, channels, self.features))
        if self.train:
            size = 9 * channels
            products = self.variable("batch_stats", "products", jnp.zeros, (size, size))
            steps = self.variable("batch_stats", "steps", jnp.zeros, ())
            kernel = _whitened(kernel, _covariance(products.value, steps.value))
            # Add the patches of a few images to the running covariance.
            sample = jnp.pad(x[:_WHITENING_IMAGES], ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
            shifted = [sample[:, i : i + height, j : j + width] for i, j in np.ndindex(3, 3)]
            patches = jax.lax.stop_gradient(jnp.concatenate(shifted, -1)).reshape(-1, size)
            products.value += patches.T @ patches / len(patches)
            steps.value += 1
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _covariance(products: Array, steps: Array) -> Array:
    """The patches' mean outer product over the steps so far, or the identity before the first."""
    return jnp.where(steps > 0, products / jnp.maximum(steps, 1), jnp.eye(len(products)))


def fold(params: Variables, batch_stats: Variables) -> Variables:
    """Turn the variables of a module with `train=True` into the params of `train=False`."""
    if "products" in batch_stats:  # A WhitenedConv.
        return {"kernel": _whitened(params["kernel"], _covariance(**batch_stats))}
    if "bn" not in params:  # Neither a Norm nor a ConvNorm, but it may contain some.
        return {
            name: fold(child, batch_stats[name]) if name in batch_stats else child
            for name, child in params.items()
        }
    scale = params["bn"]["scale"] / jnp.sqrt(batch_stats["bn"]["var"] + _EPSILON)
    bias = params["bn"]["bias"] - batch_stats["bn"]["mean"] * scale
    if "conv" in params:
        return {"conv": {"kernel": params["conv"]["kernel"] * scale, "bias": bias}}
    return {"scale": scale, "bias": bias}


def initialise(module: nn.Module, seed: int, *example_inputs: Any) -> Variables:
    """A module's initial variables, with He's initialisation for its kernels.

    They are drawn with NumPy, because compiling Flax's initialisers takes seconds for each network.
    """
    generator = np.random.default_rng(seed)
    starts_as_identity = getattr(module, "starts_as_identity", False)

    def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = path[-1].key
        if name != "kernel":
            return np.full(leaf.shape, 1 if name in ("scale", "var") else 0, np.float32)
        layer = path[-2].key
        gain = 0.1 if layer == "head" else 2.0  # A small last layer starts the outputs near zero.
        deviation = np.sqrt(gain / np.prod(leaf.shape[:-1]))
        kernel = generator.normal(0, deviation, leaf.shape).astype(np.float32)
        if starts_as_identity and layer not in ("stem", "head"):
            copied = min(leaf.shape[2:])  # Any further output channels stay random.
            kernel[..., :copied] = 0
            kernel[1, 1, range(copied), range(copied)] = 1
        return kernel

    shapes = jax.eval_shape(module.init, jax.random.key(0), *example_inputs)
    return {"batch_stats": {}, **jax.tree.map_with_path(draw, shapes)}


class ImageClassifier(nn.Module):
    """The base of the built-in classifiers, which map normalised images to named activations.

    Those are `stage1`, `stage2` and so on, from the input side; then `features`, the last hidden
    layer; and `logits`. Detectors read them by name.
    """

    num_classes: int
    train: bool
    starts_as_identity: ClassVar[bool] = False
    """Whether `initialise` makes each hidden convolution copy its input channels."""

    @nn.nowrap
    def with_head(self, activations: Activations, features: Array) -> Activations:
        """Apply the last dense layer, and add the features and logits to the activations."""
        logits = nn.Dense(self.num_classes, name="head")(features)
        return {**activations, "features": features, "logits": logits}
