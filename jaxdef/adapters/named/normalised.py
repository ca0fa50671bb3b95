"""The PyTorch module that wraps a published network, with its normalisation in front."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalised(nn.Module):
    """From NCHW pixels in [0, 1] to logits."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, model: nn.Module, mean: Sequence[float], deviation: Sequence[float], bgr: bool = False
    ) -> None:
        super().__init__()
        self.model, self.bgr = model, bgr
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        # Refuse a mismatch, since one gray channel would silently broadcast to three.
        if len(self.mean) not in (1, pixels.shape[1]):
            raise ValueError(f"it takes {len(self.mean)} channels")
        if self.bgr:
            pixels = pixels.flip(1)
        output = self.model((pixels - self.mean) / self.deviation)
        return getattr(output, "logits", output)

    def _get_name(self) -> str:
        """PyTorch's hook for a module's name. Messages should name the network inside."""
        return type(self.model).__name__
