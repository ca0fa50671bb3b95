"""timm and Hugging Face models, opened with their own libraries as a peer's user would."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn


class _Normalised(nn.Module):
    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model((pixels - self.mean) / self.std)
        return getattr(output, "logits", output)


def _from_timm(name: str) -> nn.Module:
    import timm

    source = "local-dir:" if Path(name).is_dir() else "hf-hub:" if "/" in name else ""
    model = timm.create_model(source + name, pretrained=True)
    settings = timm.data.resolve_model_data_config(model)
    return _Normalised(model, settings["mean"], settings["std"])


def _from_transformers(name: str) -> nn.Module:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
    )
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if not getattr(processor, "do_normalize", False):
        return _Normalised(model, [0.0], [1.0])
    return _Normalised(model, processor.image_mean, processor.image_std)


def open_published(model: str) -> nn.Module:
    """`timm:NAME`, `hf:NAME` or such a model's folder, from NCHW pixels in [0, 1] to logits."""
    library, _, name = model.partition(":")
    if library not in ("timm", "hf"):
        config, name = json.loads(Path(model, "config.json").read_bytes()), model
        library = "hf" if "model_type" in config else "timm"
    return _from_timm(name) if library == "timm" else _from_transformers(name)
