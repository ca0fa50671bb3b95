"""How much arithmetic a model needs, and how much this machine can do."""

import timeit
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from experiments.benchmarks.models import as_tensor, device

if TYPE_CHECKING:
    import torch


def count_operations(module: "torch.nn.Module", image: np.ndarray) -> tuple[int, int]:
    """Of a forward pass, and of that with its input gradient, as direct convolutions."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    module.requires_grad_(False)
    # The counter does not see inside the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = module(as_tensor(image[None]).requires_grad_())
        forward = counter.get_total_flops()
        logits.sum().backward()
    return forward, counter.get_total_flops()


def matrix_product_rates() -> dict[str, float]:
    """In GFLOP/s: in float32 by the quickest of NumPy, PyTorch and JAX, and PyTorch's bfloat16."""
    import jax
    import torch

    size = 1536 if jax.default_backend() == "cpu" else 8192
    array = np.random.default_rng(0).random((size, size), np.float32)
    tensor, ours = torch.tensor(array, device=device()), jax.device_put(array)
    halves = tensor.bfloat16()

    def rate(product: Callable[[], object]) -> float:
        return 2 * size**3 / min(timeit.repeat(product, number=1, repeat=3)) / 1e9

    in_float32 = (
        lambda: (tensor @ tensor)[0, 0].item(),
        lambda: jax.numpy.matmul(ours, ours, precision="highest").block_until_ready(),
        lambda: array @ array,
    )
    return {
        "matmul_gflops": max(map(rate, in_float32)),
        "bfloat16_gflops": rate(lambda: (halves @ halves)[0, 0].item()),
    }
