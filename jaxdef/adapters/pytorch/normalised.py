"""`jaxdef.normalised` for a PyTorch module, so that the step is compiled with the rest."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn


class Normalisation(Protocol):
    """What is read here of `jaxdef.adapters.normalisation.Normalisation`."""

    mean: np.ndarray
    deviation: np.ndarray
    layout: str | None

    def check_channels(self, channels: int) -> None: ...


class NormalisedModule(nn.Module):
    """Normalises its input, and then calls `model`."""

    def __init__(self, model: nn.Module, normalisation: Normalisation) -> None:
        super().__init__()
        self.model, self.normalisation = model, normalisation
        # Copy the mode: a wrapper in training mode would be switched to `eval()` at every call.
        self.training = getattr(model, "training", False)

    def forward(self, pixels: Tensor) -> Any:
        """The same steps as `Normalisation.__call__`, on NCHW images."""
        step = self.normalisation
        step.check_channels(pixels.shape[1])
        if step.layout == "bgr":
            pixels = pixels.flip(1)
        elif step.layout == "inverted":
            pixels = 1 - pixels
        elif step.layout == "transposed":
            pixels = pixels.transpose(2, 3)
        mean, deviation = (
            torch.tensor(x.tolist(), dtype=pixels.dtype, device=pixels.device).view(-1, 1, 1)
            for x in (step.mean, step.deviation)
        )
        pixels = (pixels - mean) / deviation
        if step.layout == "channels-first":
            count, channels, height, width = pixels.shape
            pixels = pixels.reshape(count, height, width, channels).permute(0, 3, 1, 2)
        elif step.layout == "channels-last":
            pixels = pixels.permute(0, 2, 3, 1).reshape(pixels.shape)
        return self.model(pixels.contiguous() if step.layout else pixels)

    def _get_name(self) -> str:
        return self.model._get_name()
