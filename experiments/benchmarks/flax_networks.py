"""`networks.ResNet` as a Flax user would write it, with BatchNorm as a layer of its own."""

from collections.abc import Mapping
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax import serialization
from flax.traverse_util import unflatten_dict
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


def write_twin(path: Path, settings: tuple, state: Mapping[str, np.ndarray]) -> None:
    """From a PyTorch state dict, so that the twin's own process needs no PyTorch."""
    variables = {}
    for name, array in state.items():
        layer, _, kind = name.rpartition(".")
        if kind.startswith("running_"):
            variables["batch_stats", layer, kind.removeprefix("running_")] = array
        elif array.ndim > 1:
            variables["params", layer, "kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif array.ndim == 1:
            variables["params", layer, "scale" if kind == "weight" else kind] = array
    stem, widths, *others = settings
    twin = {"settings": [stem, list(widths), *others], "variables": unflatten_dict(variables)}
    path.write_bytes(serialization.msgpack_serialize(twin))


def read_twin(path: Path) -> jaxdef.Classifier:
    twin = serialization.msgpack_restore(path.read_bytes())
    stem, widths, *others = twin["settings"]
    network = ResNet(stem, tuple(widths), *others)
    return jaxdef.Classifier(network.apply, jax.device_put(twin["variables"]))
