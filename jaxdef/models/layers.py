"""Layers that use BatchNorm while training and have it folded away afterwards."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Variables = dict[str, Any]
Activations = dict[str, Array]

_EPSILON = 1e-5


def conv(features: int, size: int = 3, stride: int = 1, **options: Any) -> nn.Conv:
    # Padding is explicit because XLA's SAME is lopsided at stride 2, unlike PyTorch's.
    return nn.Conv(features, (size, size), stride, padding=size // 2, **options)


def max_pool(x: Array) -> Array:
    """2×2 pooling that passes a single pixel through. On a CPU, its gradient beats XLA's own."""
    count, height, width, channels = x.shape
    if min(height, width) < 2:
        return x
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(count, height // 2, 2, width // 2, 2, channels)
    rows = jnp.maximum(x[:, :, 0], x[:, :, 1])
    return jnp.maximum(rows[:, :, :, 0], rows[:, :, :, 1])


def flatten(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _batch_norm() -> nn.BatchNorm:
    return nn.BatchNorm(use_running_average=False, momentum=0.9, epsilon=_EPSILON, name="bn")


class Norm(nn.Module):
    """BatchNorm that follows no convolution; it folds to a scale and a shift."""

    train: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.train:
            return _batch_norm()(x)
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
        return _batch_norm()(x) if self.train else x


def fold(params: Variables, batch_stats: Variables) -> Variables:
    """Turn the variables of a module with `train=True` into the params of `train=False`."""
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
        return generator.normal(0, deviation, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(module.init, jax.random.key(0), *example_inputs)
    return {"batch_stats": {}, **jax.tree.map_with_path(draw, shapes)}


class Architecture(nn.Module):
    """Maps images to named activations, from the input side to `features` and `logits`."""

    num_classes: int
    train: bool
