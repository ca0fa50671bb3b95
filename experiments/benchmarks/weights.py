"""Reads a CIFAR ResNet-20 that was saved from PyTorch, as an `.npz` of its state dict."""

from pathlib import Path

import numpy as np

from jaxdef.models.network import Blueprint, Network

_MEAN, _DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def resnet20_from_pytorch(path: Path) -> Network:
    state = dict(np.load(path))
    blocks = [f"layer{stage}.{block}." for stage in (1, 2, 3) for block in range(3)]
    layers = [("", 1), *((block, number) for block in blocks for number in (1, 2))]
    params = {"head": {"kernel": state["linear.weight"].T, "bias": state["linear.bias"]}}
    batch_stats = {}
    for index, (block, number) in enumerate(layers):
        norm = f"{block}bn{number}."
        params[f"ConvNorm_{index}"] = {
            "conv": {"kernel": state[f"{block}conv{number}.weight"].transpose(2, 3, 1, 0)},
            "bn": {"scale": state[norm + "weight"], "bias": state[norm + "bias"]},
        }
        batch_stats[f"ConvNorm_{index}"] = {
            "bn": {"mean": state[norm + "running_mean"], "var": state[norm + "running_var"]}
        }
    blueprint = Blueprint("resnet20", (32, 32, 3), 10, _MEAN, _DEVIATION)
    return blueprint.fold({"params": params, "batch_stats": batch_stats})
