"""PyTorch copies of two built-in networks, made from their folded weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Twin(nn.Module):
    """`resnet20` or `small-cnn`. It counts the images that it is shown."""

    def __init__(self, weights: Mapping[str, np.ndarray], folded: bool) -> None:
        super().__init__()
        self.seen, self.folded = 0, folded
        self.names = [name.replace("/", "_") for name in weights]
        for name, array in zip(self.names, weights.values(), strict=True):
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array
            self.register_buffer(name, torch.tensor(np.ascontiguousarray(array)))
        # Some peers find the device through a parameter.
        self.anchor = nn.Parameter(torch.zeros(()), requires_grad=False)

    def _layer(self, name: str) -> tuple[Tensor, Tensor]:
        return getattr(self, f"{name}_kernel"), getattr(self, f"{name}_bias")

    def _dense(self, name: str, x: Tensor) -> Tensor:
        kernel, bias = self._layer(name)
        return x @ kernel + bias

    def _conv_norm(self, number: int, x: Tensor, stride: int = 1) -> Tensor:
        kernel, bias = self._layer(f"ConvNorm_{number}_conv")
        if self.folded:
            return functional.conv2d(x, kernel, bias, stride, 1)
        # The same function at the cost of a separate BatchNorm, as PyTorch models are shipped.
        x = functional.conv2d(x, kernel, None, stride, 1)
        return functional.batch_norm(x, -bias, torch.full_like(bias, 1 - 1e-5))

    def _resnet20(self, x: Tensor) -> Tensor:
        x = self._conv_norm(0, x).relu_()
        for block in range(9):
            widens = block in (3, 6)
            y = self._conv_norm(2 * block + 1, x, 1 + widens).relu_()
            if widens:
                x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, *[x.shape[1] // 2] * 2))
            x = (x + self._conv_norm(2 * block + 2, y)).relu_()
        return x.mean((2, 3))

    def _small_cnn(self, x: Tensor) -> Tensor:
        for number in range(3):
            kernel, bias = self._layer(f"Conv_{number}")
            x = functional.conv2d(x, kernel, bias, 2, kernel.shape[-1] // 2).relu_()
        return self._dense("Dense_0", x.permute(0, 2, 3, 1).flatten(1)).relu_()

    def forward(self, x: Tensor) -> Tensor:
        self.seen += len(x)
        x = (x.float() - self.mean.view(-1, 1, 1)) / self.deviation.view(-1, 1, 1)
        body = self._small_cnn if "Conv_0_kernel" in self.names else self._resnet20
        return self._dense("head", body(x))
