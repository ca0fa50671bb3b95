"""Layers that use BatchNorm while training and have it folded away afterwards."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.compiler.kernels import machine

Variables = dict[str, Any]
Activations = dict[str, Array]

_EPSILON, _MOMENTUM = 1e-5, 0.9
# What is added to the patches' variances, and how many images of a batch measure them.
_WHITENING_FLOOR, _WHITENING_IMAGES = 0.02, 8


def conv(features: int, size: int = 3, stride: int = 1, **options: Any) -> nn.Conv:
    # Padding is explicit because XLA's SAME is lopsided at stride 2, unlike PyTorch's.
    return nn.Conv(features, (size, size), stride, padding=size // 2, **options)


def window_pool(x: Array) -> Array:
    """2×2 max-pooling that passes a single pixel through."""
    return nn.max_pool(x, (2, 2), (2, 2)) if min(x.shape[1:3]) > 1 else x


def max_pool(x: Array, train: bool = False) -> Array:
    """The same. On a CPU, its gradient beats XLA's own, though not the kernels'."""
    count, height, width, channels = x.shape
    if min(height, width) < 2 or (train and machine.host()):
        return window_pool(x)
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(count, height // 2, 2, width // 2, 2, channels)
    rows = jnp.maximum(x[:, :, 0], x[:, :, 1])
    return jnp.maximum(rows[:, :, :, 0], rows[:, :, :, 1])


def flatten(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _statistics(x: Array) -> tuple[Array, Array]:
    pixels = tuple(range(x.ndim - 1))
    mean = x.mean(pixels)
    return mean, jnp.maximum(jnp.square(x).mean(pixels) - jnp.square(mean), 0)


def _standardise_forward(x: Array, scale: Array, bias: Array) -> tuple[Any, Any]:
    mean, variance = _statistics(x)
    inverse = jax.lax.rsqrt(variance + _EPSILON)
    return ((x - mean) * (inverse * scale) + bias, mean, variance), (x, mean, inverse, scale)


def _standardise_backward(kept: Any, gradients: Any) -> tuple[Array, Array, Array]:
    (x, mean, inverse, scale), gradient = kept, gradients[0]
    pixels, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
    for_bias, for_scale = gradient.sum(pixels), (gradient * (x - mean)).sum(pixels) * inverse
    slope = for_scale * inverse / count
    explained = x * slope + (for_bias / count - mean * slope)
    return (gradient - explained) * (inverse * scale), for_scale, for_bias


# Automatic differentiation would keep two more arrays of the input's size.
@jax.custom_vjp
def _standardise(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    """BatchNorm's output, and the batch's mean and variance, which pass on no gradient."""
    return _standardise_forward(x, scale, bias)[0]


_standardise.defvjp(_standardise_forward, _standardise_backward)


class _BatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        y, *found = _standardise(x, scale, self.param("bias", nn.initializers.zeros, shape))
        for name, start, value in zip(("mean", "var"), (jnp.zeros, jnp.ones), found, strict=True):
            kept = self.variable("batch_stats", name, start, shape)
            kept.value = _MOMENTUM * kept.value + (1 - _MOMENTUM) * value
        return y


class Norm(nn.Module):
    """BatchNorm that follows no convolution; it folds to a scale and a shift."""

    train: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.train:
            return _BatchNorm(name="bn")(x)
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return x * scale + self.param("bias", nn.initializers.zeros, x.shape[-1:])


class ConvNorm(nn.Module):
    """A convolution and BatchNorm; it folds to the convolution alone."""

    train: bool
    features: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = conv(self.features, self.size, self.stride, use_bias=not self.train, name="conv")(x)
        return _BatchNorm(name="bn")(x) if self.train else x


def _whitened(kernel: Array, covariance: Array) -> Array:
    """The kernel that does to patches what this one does to their ZCA-whitened form."""
    variances, axes = jnp.linalg.eigh(covariance)
    whitening = axes * jax.lax.rsqrt(jnp.maximum(variances, 0) + _WHITENING_FLOOR) @ axes.T
    return (whitening @ kernel.reshape(len(whitening), -1)).reshape(kernel.shape)


class WhitenedConv(nn.Module):
    """A 3×3 convolution that learns on whitened patches; it folds to a plain one."""

    train: bool
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape, (height, width) = (3, 3, x.shape[-1], self.features), x.shape[1:3]
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        if self.train:
            size = 9 * x.shape[-1]
            total = self.variable("batch_stats", "products", jnp.zeros, (size, size))
            steps = self.variable("batch_stats", "steps", jnp.zeros, ())
            kernel = _whitened(kernel, _covariance(total.value, steps.value))
            few = jnp.pad(x[:_WHITENING_IMAGES], ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
            taps = [few[:, i : i + height, j : j + width] for i, j in np.ndindex(3, 3)]
            patches = jax.lax.stop_gradient(jnp.concatenate(taps, -1)).reshape(-1, size)
            total.value += patches.T @ patches / len(patches)
            steps.value += 1
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _covariance(products: Array, steps: Array) -> Array:
    """Of all the batches so far. Before the first, nothing is whitened."""
    return jnp.where(steps > 0, products / jnp.maximum(steps, 1), jnp.eye(len(products)))


def fold(params: Variables, batch_stats: Variables) -> Variables:
    """Turn the variables of a module with `train=True` into the params of `train=False`."""
    if "products" in batch_stats:
        return {"kernel": _whitened(params["kernel"], _covariance(**batch_stats))}
    if "bn" not in params:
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
    """He's initialisation, drawn on the host: compiling Flax's own takes seconds a network."""
    generator = np.random.default_rng(seed)

    def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key != "kernel":
            return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)
        gain = 0.1 if path[-2].key == "head" else 2.0  # Outputs start near zero.
        deviation = np.sqrt(gain / np.prod(leaf.shape[:-1]))
        kernel = generator.normal(0, deviation, leaf.shape).astype(np.float32)
        if getattr(module, "starts_as_identity", False) and path[-2].key not in ("stem", "head"):
            kept = min(leaf.shape[2:])
            kernel[..., :kept] = 0
            kernel[1, 1, range(kept), range(kept)] = 1
        return kernel

    shapes = jax.eval_shape(module.init, jax.random.key(0), *example_inputs)
    return {"batch_stats": {}, **jax.tree.map_with_path(draw, shapes)}


class Architecture(nn.Module):
    """Maps images to named activations, from the input side to `features` and `logits`."""

    num_classes: int
    train: bool
    starts_as_identity: ClassVar[bool] = False
    """Whether each hidden convolution at first hands its inputs on."""
