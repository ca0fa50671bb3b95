"""Loads a timm model from its folder."""

import difflib
from pathlib import Path
from typing import Any

import numpy as np
import timm
import timm.data
import torch
from PIL.Image import Image

from jaxdef.adapters.named.card import Card
from jaxdef.adapters.named.normalised import Normalised
from jaxdef.core.errors import InputError


def repository_of(name: str) -> str:
    """The Hub repository of a timm model. A name without a tag gets the default weights."""
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # An unknown tag.
        config = None
    if config is None or not config.hf_hub_id:
        near = difflib.get_close_matches(name, timm.list_pretrained(), 3)
        remedy = f"try {', '.join(near)}" if near else "timm.list_pretrained() gives the names"
        raise InputError(f"timm has no pretrained model {name!r} on the Hub; {remedy}")
    return config.hf_hub_id


def _class_names(model: Any) -> tuple[str, ...]:
    """The model's own class names, or else ImageNet's if it has that many classes."""
    names = model.pretrained_cfg.get("label_names")
    if names:
        if isinstance(names, dict):
            return tuple(str(names.get(str(i), i)) for i in range(model.num_classes))
        return tuple(map(str, names))
    subset = timm.data.infer_imagenet_subset(model)
    if subset:
        return tuple(timm.data.ImageNetInfo(subset).label_descriptions())
    return ()


def card_of(settings: dict[str, Any], class_names: tuple[str, ...]) -> Card:
    """The card for timm's data configuration, `settings`."""
    to_pixels = timm.data.create_transform(**settings, normalize=False)

    def resize(photo: Image | np.ndarray) -> np.ndarray:
        if isinstance(photo, np.ndarray):
            return to_pixels(torch.tensor(photo).permute(2, 0, 1)).permute(1, 2, 0).numpy()
        return to_pixels(photo).permute(1, 2, 0).numpy() / 255

    channels, height, width = settings["input_size"]
    return Card(
        (height, width, channels),
        settings["crop_pct"],
        settings["crop_mode"] != "squash",
        settings["interpolation"],
        class_names,
        resize,
    )


def load(folder: Path) -> tuple[Normalised, Card, bool]:
    """The module, its card, and whether it has a trained head."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    settings = timm.data.resolve_model_data_config(model)
    card = card_of(settings, _class_names(model))
    return Normalised(model, settings["mean"], settings["std"]), card, bool(model.num_classes)
