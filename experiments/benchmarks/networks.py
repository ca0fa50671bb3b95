"""Architectures that robustness research uses, in PyTorch, with seeded random weights.

They take NCHW pixels in [0, 1]: the ResNets at 32×32, and RegNetY at 224×224. Speed does not depend
on training, so none is needed.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activate: Activation) -> None:
        super().__init__()
        self.activate, self.projects = activate, inputs != outputs
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        if self.projects:
            self.skip, self.skip_bn = _conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.activate(self.bn1(self.conv1(x)))))
        return self.activate(y + (self.skip_bn(self.skip(x)) if self.projects else x))


class _PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activate: Activation) -> None:
        super().__init__()
        self.activate, self.projects = activate, inputs != outputs
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs, 3)
        if self.projects:
            self.skip = _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        active = self.activate(self.bn1(x))
        y = self.conv2(self.activate(self.bn2(self.conv1(active))))
        return y + (self.skip(active) if self.projects else x)


class ResNet(nn.Module):
    def __init__(
        self, stem: int, widths: tuple[int, ...], depth: int, pre_activation: bool, activation: str
    ) -> None:
        super().__init__()
        self.settings = stem, widths, depth, pre_activation, activation
        self.pre_activation, self.activate = pre_activation, getattr(functional, activation)
        self.stem, self.blocks = _conv(3, stem, 3), nn.Sequential()
        self.bn = nn.BatchNorm2d(widths[-1] if pre_activation else stem)
        block, inputs = _PreActivationBlock if pre_activation else _Block, stem
        for stage, width in enumerate(widths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                self.blocks.append(block(inputs, width, stride, self.activate))
                inputs = width
        self.head = nn.Linear(inputs, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem((x - 0.5) / 0.25)
        if self.pre_activation:
            x = self.activate(self.bn(self.blocks(x)))
        else:
            x = self.blocks(self.activate(self.bn(x)))
        return self.head(x.mean((2, 3)))


@torch.no_grad()
def _with_statistics(build: Callable[[], nn.Module], side: int) -> nn.Module:
    """Statistics come from a pass over blurred noise, so activations keep a trained scale."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = build()
        for norm in network.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.weight.uniform_(0.5, 1.0)
                norm.bias.normal_(0.2, 0.2)
        noise = functional.interpolate(torch.rand(4, 3, 6, 6), side, mode="bilinear")
    *_, head = (x for x in network.modules() if isinstance(x, nn.Linear))
    head.bias -= network(noise).mean(0)  # Otherwise one class would win everywhere.
    return network.eval()


def _seeded(*settings: object) -> ResNet:
    return _with_statistics(lambda: ResNet(*settings), 32)


def wideresnet28_10() -> ResNet:
    return _seeded(16, (160, 320, 640), 4, True, "relu")


def resnet18() -> ResNet:
    return _seeded(64, (64, 128, 256, 512), 2, False, "relu")


def preact_resnet18_silu() -> ResNet:
    return _seeded(64, (64, 128, 256, 512), 2, True, "silu")


def regnety_016() -> nn.Module:
    import timm

    return _with_statistics(lambda: timm.create_model("regnety_016"), 224)
