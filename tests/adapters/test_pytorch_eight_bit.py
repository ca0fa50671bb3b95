"""Compiled modules against PyTorch on all 256 levels, which lie on the edges of hard steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef.adapters import as_defense
from jaxdef.adapters.pytorch.conversion.rounding import nearest_quotient
from jaxdef.attacks.gradient.bpda import with_surrogate_gradients
from jaxdef.compiler import optimised

torch = pytest.importorskip("torch")
LEVELS = np.random.default_rng(0).permuted(np.tile(np.arange(768) % 256, (2, 1)), axis=1)
IMAGES = np.float32(LEVELS.reshape(2, 16, 16, 3)) / np.float32(255)
STEPS = torch.tensor([0.2, 0.1, 0.3]).view(1, 3, 1, 1)


class Each(torch.nn.Module):
    def __init__(self, *steps):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        return torch.cat([step(x).float().expand_as(x).flatten(1) for step in self.steps], 1)


def as_bytes(x):
    return (x * 255).round().to(torch.uint8)


HARD_STEPS = {
    "floor division": lambda x: torch.div(x, 0.2, rounding_mode="floor"),
    "floor division by a tensor": lambda x: torch.div(x, -STEPS, rounding_mode="floor"),
    "a divisor's reciprocal": lambda x: (x / (1 / 255)).floor(),
    "two factors": lambda x: (x * 255 / 6).round(),
    "a product and a sum": lambda x: ((x - 0.5) / 0.5 * 127.5 + 127.5).floor(),
    "normalising and back": lambda x: (((x - STEPS) / STEPS * STEPS + STEPS) * 255).long(),
    "a threshold": lambda x: x * 5 - 1 > 0,
    "a mean": lambda x: (x.mean(1, keepdim=True) * 255).floor(),
    "rounding to tens": lambda x: (x * 255).round(decimals=-1),
    "the sign of NaN": lambda x: (x / x).detach().sign(),
    "a cast that wraps": lambda x: (x * 600 - 200).to(torch.uint8),
    "a running sum of bytes": lambda x: as_bytes(x).cumsum(2),
    "a bound that wraps": lambda x: as_bytes(x) > torch.tensor(300),
    "large integers": lambda x: (as_bytes(x).long() * 195075).div(3, rounding_mode="trunc") % 2,
}


def test_hard_steps_on_the_pixels_give_exactly_pytorchs_levels():
    module = Each(*HARD_STEPS.values())
    copy = as_defense(module).compiled(IMAGES.shape[1:])
    expected = module(torch.tensor(IMAGES).permute(0, 3, 1, 2).contiguous()).numpy()
    for found in (copy(IMAGES), optimised(lambda copy, x: copy(x))(copy, IMAGES)):
        differs = (np.asarray(found) != expected).reshape(2, len(HARD_STEPS), -1).any((0, 2))
        assert [name for name, wrong in zip(HARD_STEPS, differs, strict=True) if wrong] == []


def test_exact_rounding_keeps_the_surrogate_gradient():
    copy = as_defense(Each(HARD_STEPS["floor division"], HARD_STEPS["two factors"])).compiled(
        (2, 2, 3)
    )

    def total(x):
        return with_surrogate_gradients(copy, jax.random.key(0), x).scores.sum()

    np.testing.assert_allclose(jax.jit(jax.grad(total))(IMAGES[:1, :2, :2]), 5 + 255 / 6, 1e-6)


def test_a_rule_that_is_wrong_only_on_8_bit_images_is_caught(monkeypatch):
    from jaxdef.adapters.pytorch.conversion.operators import OPERATORS

    monkeypatch.setitem(OPERATORS, "ceil", lambda x: jnp.floor(x) + 1)
    module = Each(lambda x: (x * 255).ceil() % 2)
    with pytest.raises(jaxdef.InputError, match="outputs on 8-bit images differ"):
        as_defense(module).compiled((4, 4, 3))


@pytest.mark.parametrize("bits_off", [-2, -1, 0, 1, 2])
def test_an_approximate_quotient_is_corrected_to_the_nearest(bits_off):
    dividends = np.float32([*IMAGES.ravel(), 0, 1, np.inf])[:, None]
    divisors = np.float32([1 / 255, 255, 3, 0.2, -0.3, 0.229, 0])
    with np.errstate(all="ignore"):
        exact = dividends / divisors
    is_ordinary = np.isfinite(exact) & (exact != 0)
    estimate = (exact.view(np.int32) + np.int32(bits_off) * is_ordinary).view(np.float32)
    np.testing.assert_array_equal(jax.jit(nearest_quotient)(estimate, dividends, divisors), exact)
