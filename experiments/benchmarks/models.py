"""The one PyTorch module that every contestant gets. Nothing here imports JAX."""

import runpy
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

ARCHITECTURES = "wideresnet28_10", "resnet18", "preact_resnet18_silu"
FLAX_ONLY = "flax-resnet18"
"""Stands in for resnet18 where there is no PyTorch."""
_JUDGED_PIXELS = 1 << 18


def full_name(model: str) -> str:
    """As `jaxdef evaluate --model` takes it."""
    return f"{Path(__file__).with_name('networks.py')}:{model}" if model in ARCHITECTURES else model


def is_published(model: str) -> bool:
    return not full_name(model).rpartition(":")[0].endswith(".py")


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def in_full_float32() -> AbstractContextManager:
    """Turn off TF32, for judging. The peers attack with PyTorch's default, which has it on."""
    import torch

    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def open_module(model: str) -> "torch.nn.Module":
    if not is_published(model):
        file, _, function = full_name(model).rpartition(":")
        sys.path.insert(0, str(Path(file).resolve().parent))
        module = runpy.run_path(file)[function]()
    else:
        from experiments.benchmarks.published import open_published

        module = open_published(model)
    return module.to(device()).eval()


def as_tensor(images: np.ndarray) -> "torch.Tensor":
    import torch

    return torch.tensor(np.ascontiguousarray(images.transpose(0, 3, 1, 2)), device=device())


def logits_of(module: "torch.nn.Module", images: np.ndarray) -> np.ndarray:
    import torch

    batches = as_tensor(images).split(max(1, _JUDGED_PIXELS // images[0].size))
    with torch.no_grad(), in_full_float32():
        return torch.cat([module(batch) for batch in batches]).cpu().numpy()
