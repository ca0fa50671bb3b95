"""`networks.ResNet` as a Flax user would write it, with BatchNorm as a layer of its own."""

from collections.abc import Mapping
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

import jaxdef


class ResNet(nn.Module):
    stem: int
    widths: tuple[int, ...]
    depth: int
    pre_activation: bool
    activation: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        activate = getattr(nn, self.activation)

        def conv(name: str, x: Array, width: int, size: int = 3, stride: int = 1) -> Array:
            return nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=name)(x)

        def norm(name: str, x: Array) -> Array:
            return nn.BatchNorm(use_running_average=True, name=name)(x)

        def block(at: str, x: Array, width: int, stride: int) -> Array:
            y = activate(norm(at + "bn1", conv(at + "conv1", x, width, 3, stride)))
            y = norm(at + "bn2", conv(at + "conv2", y, width))
            if x.shape[-1] != width:
                x = norm(at + "skip_bn", conv(at + "skip", x, width, 1, stride))
            return activate(y + x)

        def pre_activation_block(at: str, x: Array, width: int, stride: int) -> Array:
            active = activate(norm(at + "bn1", x))
            y = activate(norm(at + "bn2", conv(at + "conv1", active, width, 3, stride)))
            if x.shape[-1] != width:
                x = conv(at + "skip", active, width, 1, stride)
            return conv(at + "conv2", y, width) + x

        x = conv("stem", (x - 0.5) / 0.25, self.stem)
        if not self.pre_activation:
            x = activate(norm("bn", x))
        for stage, width in enumerate(self.widths):
            for index in range(self.depth):
                at, stride = (
                    f"blocks.{stage * self.depth + index}.",
                    2 if stage and not index else 1,
                )
                x = (pre_activation_block if self.pre_activation else block)(at, x, width, stride)
        if self.pre_activation:
            x = activate(norm("bn", x))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


def write_flax_copy(path: Path, settings: tuple, state: Mapping[str, np.ndarray]) -> None:
    """From a PyTorch state dict, so that the copy's own process needs no PyTorch."""
    variables = {}
    for name, array in state.items():
        layer, _, kind = name.rpartition(".")
        if kind.startswith("running_"):
            variables["batch_stats", layer, kind.removeprefix("running_")] = array
        elif array.ndim > 1:
            variables["params", layer, "kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif array.ndim == 1:
            variables["params", layer, "scale" if kind == "weight" else kind] = array
    _write(path, settings, unflatten_dict(variables))


def _write(path: Path, settings: tuple, variables: Mapping) -> None:
    stem, widths, *others = settings
    flax_copy = {"settings": [stem, list(widths), *others], "variables": variables}
    path.write_bytes(serialization.msgpack_serialize(flax_copy))


def write_seeded_resnet18(path: Path, images: np.ndarray) -> None:
    """With no PyTorch. NumPy draws the weights, since JAX would compile for each shape."""
    network = ResNet(*(settings := (64, (64, 128, 256, 512), 2, False, "relu")))
    generator, variables = np.random.default_rng(0), {}
    for name, x in flatten_dict(jax.eval_shape(network.init, jax.random.key(0), images)).items():
        if name[-1] == "kernel":
            variables[name] = np.float32(
                generator.normal(0, np.prod(x.shape[:-1]) ** -0.5, x.shape)
            )
        else:
            variables[name] = np.full(x.shape, name[-1] in ("scale", "var"), np.float32)
    # Otherwise one class would win everywhere.
    logits = jax.jit(network.apply)(unflatten_dict(variables), images)
    variables["params", "head", "bias"] -= np.asarray(logits).mean(0)
    _write(path, settings, unflatten_dict(variables))


def flax_logits(path: Path, images: np.ndarray) -> np.ndarray:
    """By Flax alone, in full float32."""
    flax_copy = read_flax_copy(path)
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(flax_copy.apply)(flax_copy.params, images))


def read_flax_copy(path: Path) -> jaxdef.Classifier:
    flax_copy = serialization.msgpack_restore(path.read_bytes())
    stem, widths, *others = flax_copy["settings"]
    network = ResNet(stem, tuple(widths), *others)
    return jaxdef.Classifier(network.apply, jax.device_put(flax_copy["variables"]))
