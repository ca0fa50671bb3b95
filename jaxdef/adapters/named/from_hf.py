"""Loads a Hugging Face image classifier from its folder, with `transformers`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.utils import logging

from jaxdef.adapters.named.card import Card
from jaxdef.adapters.named.files import CONFIG, PREPROCESSOR, PROCESSOR, read_json
from jaxdef.adapters.named.normalised import Normalised
from jaxdef.core.errors import InputError

_LOCAL = {"trust_remote_code": False, "local_files_only": True}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' progress bars and its table of missing weights, which we report."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _has_image_processor(folder: Path) -> bool:
    processor = folder / PROCESSOR
    is_nested = processor.is_file() and "image_processor" in read_json(processor)
    return is_nested or (folder / PREPROCESSOR).is_file()


def _read_config(folder: Path) -> Any:
    """Read the config of an image classifier that transformers can run without remote code."""
    kind = read_json(folder / CONFIG)["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model type {kind!r}, and a model's own code is never run; "
            "upgrade transformers, or pass a file.py:function that loads it"
        )
    config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"a {kind} model is no image classifier; name one that is")
    # A wrapped timm model keeps its preprocessing in its config.
    if kind != "timm_wrapper" and not _has_image_processor(folder):
        raise InputError(f"{PREPROCESSOR} is missing; save the image processor beside the model")
    config._attn_implementation = None  # A config may name a kernel to be downloaded and run.
    return config


def _read_network(folder: Path, config: Any) -> tuple[torch.nn.Module, bool]:
    """Return the network, and whether it has a trained head.

    transformers fills missing weights with random ones. A missing head is replaced by the identity
    instead, and any other missing layer is an error.
    """
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        folder,
        config=config,
        use_safetensors=True,
        dtype=torch.float32,
        output_loading_info=True,
        **_LOCAL,
    )
    layers = {
        name.rpartition(".")[0]
        for name in report["missing_keys"]
        if not name.endswith(("num_batches_tracked", "mask_token"))  # Only training reads these.
    }
    for name in sorted(layers):
        if name.startswith(f"{model.base_model_prefix}."):
            raise InputError(f"its weights lack {name}; save or download the model again")
        model.set_submodule(name, torch.nn.Identity())
    return model, not layers and config.num_labels > 0


def _geometry(processor: Any, height: int) -> tuple[float, bool]:
    """The processor's crop fraction, and whether it keeps a photo's aspect ratio."""
    size = getattr(processor, "size", None) or {}
    shortest, fraction = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    if shortest and type(processor).__name__.startswith("Levit"):
        return 224 / 256, True
    if fraction and not getattr(processor, "do_center_crop", False):
        return (fraction, True) if height < 384 else (1.0, False)  # ConvNeXt's and ResNet's rule.
    return fraction or height / (shortest or size.get("height") or height), bool(shortest)


def load(folder: Path) -> tuple[Normalised, Card, bool]:
    """The module, its card, and whether it has a trained head."""
    with _quiet():
        config = _read_config(folder)
        model, has_head = _read_network(folder, config)
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **_LOCAL)

    num_classes = config.num_labels if has_head else 0
    names = tuple(str(config.id2label.get(i, i)) for i in range(num_classes))
    settings = getattr(processor, "data_config", None)
    if settings:  # Only a wrapped timm model has these.
        from jaxdef.adapters.named.from_timm import card_of

        module = Normalised(model, settings["mean"], settings["std"])
        return module, card_of(settings, names), has_head

    def process(photo: Image.Image | np.ndarray) -> np.ndarray:
        # A processor takes floats on the scale of bytes, and does not round them.
        image = (
            torch.tensor(255 * photo).permute(2, 0, 1) if isinstance(photo, np.ndarray) else photo
        )
        options = {"return_tensors": "pt", "input_data_format": "channels_first"}
        return processor(image, **options)["pixel_values"][0].permute(1, 2, 0).numpy()

    # Processors differ in how they scale, shift and order channels. Measure that on plain images.
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
    side = getattr(config, "image_size", None)
    side = side if isinstance(side, int) else 224
    flat = [process(Image.new(mode, (side, side), x)) for x in ("black", "white", "red")]
    height, width, channels = flat[0].shape
    black, white, red = (image[height // 2, width // 2] for image in flat)
    bgr = channels == 3 and bool(red[0] == black[0])
    deviation = 1 / (white - black)
    mean = -black * deviation

    def resize(photo: Image.Image | np.ndarray) -> np.ndarray:
        """The processor's resizing and cropping, with its normalisation undone."""
        pixels = process(photo) * deviation + mean
        return pixels[..., ::-1] if bgr else pixels

    card = Card(
        (height, width, channels),
        *_geometry(processor, height),
        Image.Resampling(getattr(processor, "resample", None) or 0).name.lower(),
        names,
        resize,
    )
    return Normalised(model, mean.tolist(), deviation.tolist(), bgr), card, has_head
