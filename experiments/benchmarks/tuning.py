"""What an expert would do to a PyTorch module before attacking it."""

import copy
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from experiments.benchmarks.models import in_full_float32


def _count_readers(output: Tensor) -> Counter:
    """How many operations read each node of the autograd graph."""
    readers, waiting = Counter(), [output.grad_fn]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            readers[node] += 1
            if node is not None and readers[node] == 1:
                waiting.append(node)
    return readers


def _foldable(module: nn.Module, example: Tensor) -> list[tuple[str, str]]:
    """Each convolution whose only reader is a BatchNorm, with that BatchNorm."""
    names = {part: name for name, part in module.named_modules()}
    made_by, read_by = {}, {}

    def record(part: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(part, nn.Conv2d):
            made_by[output.grad_fn] = names[part]
        else:
            read_by[inputs[0].grad_fn] = names[part]

    layers = [x for x in names if type(x) is nn.Conv2d or isinstance(x, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    readers = _count_readers(module(example.clone().requires_grad_()))
    for hook in hooks:
        hook.remove()
    return [(made_by[x], read_by[x]) for x in made_by if x in read_by and readers[x] == 1]


class _ChannelsLast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.contiguous(memory_format=torch.channels_last))


def tuned(original: nn.Module, example: Tensor) -> nn.Module:
    """Channels-last, with frozen weights, and BatchNorm folded where it follows a convolution."""
    module = copy.deepcopy(original)
    for conv, norm in _foldable(module, example):
        folded = fuse_conv_bn_eval(module.get_submodule(conv), module.get_submodule(norm))
        module.set_submodule(conv, folded)
        # timm puts the activation inside its BatchNorm layers.
        module.set_submodule(norm, getattr(module.get_submodule(norm), "act", nn.Identity()))
    module = _ChannelsLast(module).requires_grad_(False).eval()
    with torch.no_grad(), in_full_float32():
        torch.testing.assert_close(module(example), original(example), rtol=1e-3, atol=1e-3)
    return module


def compiled(original: nn.Module, example: Tensor) -> nn.Module:
    """Inductor freezes weights only in passes that need no gradient."""
    return torch.compile(tuned(original, example), options={"freezing": True})


class _Autocast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.module(x).float()


def autocast(original: nn.Module, example: Tensor) -> nn.Module:
    """`tuned`, under bfloat16 autocast. The weights are cast once, and not in every call."""
    module = tuned(original, example)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.bfloat16()
    return _Autocast(module)


def compiled_autocast(original: nn.Module, example: Tensor) -> nn.Module:
    return torch.compile(autocast(original, example), options={"freezing": True})
