"""Six defenses that were written only after `auto`'s handling of PyTorch modules was fixed.

As in development.py, each is a simplified version that wraps a trained network and does not retrain
it, and the modules are untidy on purpose.
"""

import copy
import random

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

from experiments.defenses.reference import Case, through_identity


class KWinners(nn.Module):
    def __init__(self, layer: nn.Module, share: float = 0.4) -> None:
        super().__init__()
        self.layer, self.share = layer, share

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(x.shape[0], -1)
        least = flat.topk(int(self.share * flat.shape[1]), dim=1)[0][:, -1]
        return self.layer((flat >= least.unsqueeze(1)).to(x).view_as(x) * x)


def k_winners(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Xiao et al., 2020: each convolution but the first sees only its largest inputs."""
    model = copy.deepcopy(network)
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]
    for name in names[1:]:
        model.set_submodule(name, KWinners(model.get_submodule(name)))
    return Case(model, network)


class NearestNeighbours(nn.Module):
    def __init__(self, net: nn.Module, x: Tensor, y: Tensor, k: int = 5) -> None:
        super().__init__()
        self.net, self.labels, self.k, self.activations = net, y.numpy(), k, {}
        last = [layer for layer in net.modules() if isinstance(layer, nn.Linear)][-1]
        last.register_forward_pre_hook(lambda _, inputs: self.activations.update(last=inputs[0]))
        with torch.no_grad():
            self.bank = self.features(x).numpy()

    def features(self, x: Tensor) -> Tensor:
        self.net(x)
        return F.normalize(self.activations["last"], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        similarity = self.features(x).detach().cpu().numpy() @ self.bank.T
        nearest = np.argsort(-similarity, axis=1)[:, : self.k]
        counts = [np.bincount(self.labels[row], minlength=10) for row in nearest]
        return torch.tensor(np.array(counts), dtype=torch.float32, device=x.device)


def nearest_neighbours(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Papernot and McDaniel, 2018: a vote of the nearest clean images, here in one layer only."""
    model = NearestNeighbours(copy.deepcopy(network), x, y)
    bank, members = torch.tensor(model.bank), F.one_hot(y, 10).float()

    def soft_vote(images: Tensor) -> Tensor:
        return (torch.exp(20 * model.features(images) @ bank.T) @ members + 1e-9).log()

    return Case(model, soft_vote)


class PixelDeflection(nn.Module):
    def __init__(self, net: nn.Module, deflections: int = 40, window: int = 2) -> None:
        super().__init__()
        self.net, self.deflections, self.window = net, deflections, window

    def deflect(self, x: Tensor) -> Tensor:
        x = x.detach().clone()
        for img in x:
            for _ in range(self.deflections):
                i, j = (random.randrange(self.window, n - self.window) for n in img.shape[1:])
                a, b = (random.randint(-self.window, self.window) for _ in range(2))
                img[:, i, j] = img[:, i + a, j + b]
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.deflect(x))


def pixel_deflection(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Prakash et al., 2018: replace random pixels by their neighbours. It omits their denoiser."""
    model = PixelDeflection(network)
    return Case(model, through_identity(network, model.deflect))


class RandomisingDetector(nn.Module):
    def __init__(self, net: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.net = net
        self.threshold = np.percentile(self.suspicion(x).numpy(), 90)

    def squeeze(self, x: Tensor) -> Tensor:
        return (x * 15 + 0.5).int().float() / 15

    @torch.no_grad()
    def suspicion(self, x: Tensor) -> Tensor:
        return (self.net(x).softmax(1) - self.net(self.squeeze(x)).softmax(1)).abs().sum(1)

    def forward(self, x: Tensor) -> Tensor:
        out = F.softmax(self.net(x), dim=1).data
        for i, score in enumerate(self.suspicion(x)):
            if score.item() > self.threshold:
                noise = torch.from_numpy(np.random.normal(0, 0.03, x[i].shape)).to(x)
                out[i] = F.softmax(self.net(self.squeeze(x[i] + noise)[None]), dim=1)[0].data
        return out


def randomising_detector(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """The detector of Xu et al., 2018. After an alarm, it answers for a randomly noised copy."""
    model = RandomisingDetector(network, x)
    squeezed = through_identity(network, model.squeeze)
    return Case(model, lambda images: network(images) + squeezed(images))


def _in_pillow(x: Tensor, change: object) -> Tensor:
    pixels = x.detach().mul(255).round().to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()
    changed = np.stack([np.array(change(Image.fromarray(img))) for img in pixels])
    return torch.from_numpy(changed).permute(0, 3, 1, 2).to(x) / 255


class TransformedEnsemble(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.members = nn.ModuleList(copy.deepcopy(net) for _ in range(3))
        self.transforms = [
            ImageOps.mirror,
            lambda img: ImageOps.posterize(img, 5),
            lambda img: img.transform(img.size, Image.AFFINE, (1, 0, 2, 0, 1, 1)),
        ]

    def forward(self, x: Tensor) -> Tensor:
        votes = torch.zeros(len(x), 10, device=x.device)
        for member, transform in zip(self.members, self.transforms, strict=True):
            votes[range(len(x)), member(_in_pillow(x, transform)).max(1)[1]] += 1
        return votes


def transformed_ensemble(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """After Meng et al., 2020: a vote of copies behind a mirror, fewer bits and a shift."""

    def summed(images: Tensor) -> Tensor:
        shifted = F.pad(images[:, :, 1:, 2:], (0, 2, 0, 1))
        return network(images.flip(3)) + network(images) + network(shifted)

    return Case(TransformedEnsemble(network), summed)


class Hedge(nn.Module):
    def __init__(self, net: nn.Module, eps: float = 2 / 255, steps: int = 3) -> None:
        super().__init__()
        self.net, self.eps, self.steps = net, eps, steps

    def hedge(self, x: Tensor) -> Tensor:
        delta = torch.empty_like(x).uniform_(-self.eps, self.eps).requires_grad_(True)
        for _ in range(self.steps):
            with torch.enable_grad():
                loss = -F.log_softmax(self.net(x.detach() + delta), dim=1).sum()
                loss.backward()
            delta.data = (delta.data + self.eps / 2 * delta.grad.sign()).clamp(-self.eps, self.eps)
            delta.grad.zero_()
        return (x + delta).clamp(0, 1).detach()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.hedge(x))


def hedge(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Wu et al., 2021: raise the loss of all classes at once, here in only 3 small steps."""
    model = Hedge(network)
    return Case(model, through_identity(network, model.hedge))


DEFENSES = (
    k_winners,
    nearest_neighbours,
    pixel_deflection,
    randomising_detector,
    transformed_ensemble,
    hedge,
)
