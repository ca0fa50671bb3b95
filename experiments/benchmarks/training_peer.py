"""`fast-cnn` and `Recipe.fast` in PyTorch, channels last, with the same quick form of Muon."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import jaxdef

WIDTHS = 32, 128, 128


class WhitenedConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, bias=False)
        self.register_buffer("products", torch.zeros(9 * inputs, 9 * inputs))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            seen = self.products / self.steps if self.steps else torch.eye(len(self.products))
            variances, axes = torch.linalg.eigh(seen)
            whitening = axes * (variances.clamp(min=0) + 0.02).rsqrt() @ axes.T
            kernel = (self.weight.flatten(1) @ whitening).reshape(self.weight.shape)
            if self.training:
                patches = F.unfold(F.pad(x[:8], (1, 1, 1, 1), "replicate"), 3).mT.flatten(0, 1)
                self.products += patches.T @ patches / len(patches)
                self.steps += 1
        return F.conv2d(x, kernel, padding=1)


class FastCNN(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, width in zip((None, *widths), widths, strict=False):
            first = self._conv(inputs, width) if inputs else WhitenedConv(channels, width)
            layers += [first, nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.SiLU()]
            layers += [self._conv(width, width), nn.BatchNorm2d(width), nn.SiLU()]
        self.blocks, self.head = nn.Sequential(*layers), nn.Linear(widths[-1], classes)
        nn.init.kaiming_normal_(layers[0].weight)
        nn.init.normal_(self.head.weight, std=(0.1 / widths[-1]) ** 0.5)

    @staticmethod
    def _conv(inputs: int, outputs: int) -> nn.Conv2d:
        layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(layer.weight)
        nn.init.dirac_(layer.weight[: min(inputs, outputs)])
        return layer

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        images = (pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
        return self.head(self.blocks(images).amax((2, 3)) * 0.125)


def _orthogonalised(update: torch.Tensor) -> torch.Tensor:
    matrix = update.flatten(1)
    outputs, inputs = matrix.shape
    wide = matrix.T if inputs < outputs else matrix
    wide = wide / (wide.norm() + 1e-8)
    gram, total = wide @ wide.T, (identity := torch.eye(len(wide)))
    for _ in range(5):
        factor = 3.4445 * identity - 4.7750 * gram + 2.0315 * gram @ gram
        total, gram = factor @ total, factor @ gram @ factor
    result = total @ wide
    result = result.T * (outputs / inputs) ** 0.5 if inputs < outputs else result
    return result.reshape(update.shape)


@torch.no_grad()
def _muon_step(velocities: dict[torch.Tensor, torch.Tensor], rate: float) -> None:
    for kernel, velocity in velocities.items():
        velocity.mul_(0.6).add_(kernel.grad)
        kernel -= rate * _orthogonalised(kernel.grad + 0.6 * velocity)
        if kernel.ndim > 2:
            kernel *= len(kernel) ** 0.5 / kernel.norm()


def _train(
    precision: str, images: np.ndarray, labels: np.ndarray, recipe: jaxdef.Recipe
) -> Callable[[np.ndarray], np.ndarray]:
    torch.manual_seed(0)
    classes, generator, shift = int(labels.max()) + 1, np.random.default_rng(0), recipe.shift
    network = FastCNN(images.shape[-1], WIDTHS, classes)
    network = network.to(memory_format=torch.channels_last)
    velocities = {x: torch.zeros_like(x) for x in network.parameters() if x.ndim > 1}
    adam = torch.optim.NAdam([x for x in network.parameters() if x.ndim == 1])
    fast = [x for x in network.state_dict().values() if x.is_floating_point()]
    slow, phases = [x.clone() for x in fast], generator.integers(2, size=len(images))
    padded = np.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)), "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:], (1, 2, 3))
    steps = len(images) // recipe.batch_size
    for epoch in range(recipe.epochs):
        order = generator.permutation(len(images))[: steps * recipe.batch_size]
        for step, chosen in enumerate(order.reshape(steps, -1), epoch * steps):
            batch = windows[chosen, *generator.integers(2 * shift + 1, size=(2, len(chosen))), 0]
            mirrored = phases[chosen] == epoch % 2
            batch[mirrored] = batch[mirrored, :, ::-1]
            with torch.autocast("cpu", torch.bfloat16, precision == "bfloat16"):
                logits = network(torch.from_numpy(batch))
            network.zero_grad()
            F.cross_entropy(logits.float(), torch.from_numpy(labels[chosen]).long()).backward()
            done = step / (recipe.epochs * steps)
            rate = adam.param_groups[0]["lr"] = recipe.learning_rate * (1 - done)
            _muon_step(velocities, rate)
            adam.step()
            if (step + 1) % 5 == 0 or step + 1 == recipe.epochs * steps:
                for average, current in zip(slow, fast, strict=True):
                    current.copy_(average.lerp_(current, 1 - 0.95**5 * done**3))

    @torch.no_grad()
    def predict(pixels: np.ndarray) -> np.ndarray:
        batches = torch.tensor(pixels).split(100)
        return torch.cat([network.eval()(x).argmax(1) for x in batches]).numpy()

    return predict


def trainer_in(precision: str) -> Callable:
    return functools.partial(_train, precision)
