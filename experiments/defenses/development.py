"""The six defenses that `auto` was tried on while its handling of PyTorch modules was written.

Each function puts a defense around a trained network, given some clean images `x` with labels `y`.
None retrains the network, so each is a simplified version of the published defense. The modules are
untidy on purpose, in the ways that research code is.
"""

import copy
import warnings

import numpy as np
import scipy.optimize
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from experiments.defenses.reference import Case, through_identity


class TotalVariation(nn.Module):
    def __init__(self, net: nn.Module, keep: float = 0.8, weight: float = 0.02) -> None:
        super().__init__()
        self.net, self.keep, self.weight = net, keep, weight

    def energy(self, z: np.ndarray, img: np.ndarray, mask: np.ndarray) -> tuple[float, np.ndarray]:
        z = z.reshape(img.shape)
        grad = mask * (z - img)
        value = 0.5 * (grad**2).sum()
        for axis in (1, 2):
            diff = np.diff(z, axis=axis)
            size = np.sqrt(diff**2 + 1e-4)
            value += self.weight * size.sum()
            grad -= self.weight * np.diff(diff / size, axis=axis, prepend=0, append=0)
        return value, grad.ravel()

    def reconstruct(self, x: Tensor) -> Tensor:
        out = []
        for img in x.detach().cpu().numpy().astype(np.float64):
            mask = np.random.rand(*img.shape[1:]) < self.keep
            result = scipy.optimize.minimize(
                self.energy, img.ravel(), (img, mask), "L-BFGS-B", True, options={"maxiter": 8}
            )
            out.append(result.x.reshape(img.shape))
        return torch.from_numpy(np.clip(out, 0, 1)).float().to(x.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.reconstruct(x))


def total_variation(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Guo et al., 2018: drop random pixels, and minimise total variation in SciPy."""
    model = TotalVariation(network)
    return Case(model, through_identity(network, model.reconstruct))


class Thermometer(nn.Module):
    def __init__(self, net: nn.Module, levels: int = 16) -> None:
        super().__init__()
        self.net, self.levels = net, levels
        self.stem = nn.Conv2d(3 * levels, 3, 1, groups=3)
        self.stem.weight.data.fill_(-1 / levels)
        self.stem.bias.data.fill_(1 + 0.5 / levels)

    def encode(self, x: Tensor) -> Tensor:
        n, c, h, w = x.size()
        index = (x.data * 0.99999 * self.levels).long().clamp(0, self.levels - 1).unsqueeze(2)
        onehot = torch.zeros(n, c, self.levels, h, w).to(x.device).scatter_(2, index, 1)
        return torch.cumsum(onehot, dim=2).view(n, -1, h, w)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.stem(self.encode(x)))


def thermometer(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Buckman et al., 2018: a code of 16 bits for each value. A fixed layer decodes it here."""
    model = Thermometer(network)
    return Case(model, through_identity(network, lambda x: model.stem(model.encode(x))))


def _prune(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    flat = inputs[0].reshape(inputs[0].size(0), -1)
    p = flat.abs() / (flat.abs().sum(dim=1, keepdim=True) + 1e-12)
    keep = 1 - torch.exp(-2 * flat.size(1) * p)
    mask = (torch.rand_like(keep) < keep).float()
    return (flat * mask / (keep + 1e-8)).view_as(inputs[0])


def activation_pruning(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Dhillon et al., 2018: drop activations at random, small ones most often, and rescale."""
    model = copy.deepcopy(network)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer in layers[1:]:
        layer.register_forward_pre_hook(_prune)
    return Case(model, network)


def _shrink(x: Tensor) -> Tensor:
    smooth = F.avg_pool2d(F.pad(x, (1, 1, 1, 1), mode="replicate"), 3, stride=1)
    return smooth + F.softshrink(x - smooth, 0.02)


class Denoise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return _shrink(x)

    @staticmethod
    def backward(ctx: object, grad_output: Tensor) -> Tensor:
        return F.avg_pool2d(grad_output, 7, stride=1, padding=3)


class Denoised(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(Denoise.apply(x))


def custom_backward(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """A denoiser, after Liao et al., 2018, as a fixed filter whose backward pass is only a blur."""
    return Case(Denoised(network), lambda x: network(_shrink(x)))


def quantised(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """After Lin et al., 2019: 8-bit weights and activations, by PyTorch's own quantisation."""
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # PyTorch has deprecated these functions.
        settings = get_default_qconfig_mapping(torch.backends.quantized.engine)
        observed = quantize_fx.prepare_fx(copy.deepcopy(network), settings, (x[:1],))
        observed(x[:64])
        return Case(quantize_fx.convert_fx(observed), network)


class DiffusionPurifier(nn.Module):
    def __init__(self, net: nn.Module, unet: nn.Module, timesteps: tuple[int, ...]) -> None:
        super().__init__()
        self.net, self.unet, self.timesteps = net, unet, timesteps
        self.alphas = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))

    def purify(self, x: Tensor) -> Tensor:
        x0, noise = 2 * x - 1, torch.randn_like(x)
        for t in self.timesteps:
            a = float(self.alphas[t])
            xt = a**0.5 * x0 + (1 - a) ** 0.5 * noise
            noise = self.unet(xt, torch.tensor([t] * len(x), device=x.device)).sample
            x0 = ((xt - (1 - a) ** 0.5 * noise) / a**0.5).clamp(-1, 1)
        return (x0 + 1) / 2

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            x = self.purify(x)
        return self.net(x)


def diffusion(network: nn.Module, x: Tensor, y: Tensor) -> Case:
    """Nie et al., 2022: add noise, and remove it with google/ddpm-cifar10-32. Needs `diffusers`.

    It takes 2 DDIM steps from timestep 20, where the paper takes 100 from timestep 100.
    """
    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32").requires_grad_(False)
    model = DiffusionPurifier(network, unet, timesteps=(20, 10))
    return Case(model, lambda x: network(model.purify(x)), steps=10)


DEFENSES = total_variation, thermometer, activation_pruning, custom_backward, quantised, diffusion
