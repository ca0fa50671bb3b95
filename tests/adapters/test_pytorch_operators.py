"""The table of operators against PyTorch itself: values, and gradients also at the kinks."""

import jax
import numpy as np
import pytest

from jaxdef.adapters import as_defense

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Each(nn.Module):
    """Many steps in one module, so that they share a compilation."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def parts(self, x):
        return [step(x.clone()).float().flatten(1) for step in self.steps]

    def forward(self, x):
        return torch.cat(self.parts(x), 1)


def assert_compiles_correctly(steps, exact_pixels=False):
    from jaxdef.adapters.pytorch.conversion.compiled_module import CompiledModule
    from jaxdef.adapters.pytorch.conversion.operators import OPERATORS
    from jaxdef.adapters.pytorch.recording.tracing import trace

    module, generator = Each(steps), np.random.default_rng(0)
    images = generator.random((2, 6, 8, 3), np.float32)
    images = np.round(images * 4) / 4 if exact_pixels else images
    graph, weights = trace(as_defense(module)._bridge, images, OPERATORS, {}, lambda found: found)
    inputs = torch.tensor(images, requires_grad=True)
    parts = module.parts(inputs.permute(0, 3, 1, 2).contiguous())
    ends = np.cumsum([part.shape[1] for part in parts])
    mixture = generator.standard_normal((2, ends[-1]), np.float32)
    owners = np.searchsorted(ends, np.arange(ends[-1]), "right")

    @jax.jit
    def run(copy, images, mixture):
        outputs, pull_back = jax.vjp(copy, images)
        return outputs, *pull_back(mixture)

    for number, part in enumerate(parts):
        own = owners == number
        outputs, gradient = run(CompiledModule((graph,), (tuple(weights),)), images, mixture * own)
        total = (part * torch.tensor(mixture[:, own])).sum() + 0 * inputs.sum()
        (expected,) = torch.autograd.grad(total, inputs, retain_graph=True)
        options = {"atol": 2e-4, "rtol": 1e-4, "err_msg": f"step {number}"}
        np.testing.assert_allclose(np.asarray(outputs)[:, own], part.detach(), **options)
        np.testing.assert_allclose(gradient, expected, **options)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_activations_also_at_their_kinks():
    activations = [
        *(nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(3), nn.ELU(0.7), nn.CELU(0.7)),
        *(nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(True), nn.Mish(), nn.Softplus(2, 8)),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-3, 3), nn.Sigmoid(), nn.Tanh()),
        *(nn.Softsign(), nn.LogSigmoid(), nn.Softshrink(3), nn.Hardshrink(3), nn.Threshold(3, 1)),
        *(nn.Softmax(1), nn.LogSoftmax(2), nn.GLU(), torch.abs),
    ]
    assert_compiles_correctly(
        [lambda x, f=f: f(x * 12 - 6) for f in activations], exact_pixels=True
    )


def test_bounds_and_ties_have_pytorchs_gradients():
    steps = [
        lambda x: x.clamp(0, 1),
        lambda x: x.clamp(min=0.25).clamp_max(0.75),
        lambda x: x.clamp(torch.tensor(0.25), torch.tensor(0.75)),
        lambda x: torch.maximum(x, x.flip(1)),
        lambda x: torch.min(x, 1 - x),
        lambda x: x.amax((2, 3)),
        lambda x: x.max(1).values,
        lambda x: x.min(2, keepdim=True)[0],
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.adaptive_max_pool2d(x, 1),
        lambda x: F.adaptive_max_pool2d(x, (4, 3)),
        lambda x: F.max_pool2d(x, 2, 1, dilation=2),
        lambda x: (x * 0).norm(dim=1),
    ]
    assert_compiles_correctly(steps, exact_pixels=True)


def test_arithmetic_rounding_and_reductions():
    steps = [
        lambda x: torch.add(1 - x, x**2, alpha=3) / (x + 1).sqrt() + 2**x + (x + 1) ** -0.5,
        lambda x: (x * 7).round() + (x * 7).floor() + (x * 7 - 3).trunc() + (x - 0.5).sign(),
        lambda x: x + (x.round(decimals=1) - x).detach(),
        lambda x: (
            (x * 7 - 3) % 2 + torch.fmod(x * 7 - 3, 2) + (x * 7).div(2, rounding_mode="floor")
        ),
        lambda x: ((x * 255).byte() >> 4 << 4) / 255 + ((x * 255).long() & 3),
        lambda x: torch.where((x > 0.3) & ~(x >= 0.8), x, -x).masked_fill(x < 0.1, 2),
        lambda x: torch.lerp(x, x.exp(), 0.3).addcmul(x, x.sin(), value=2).log1p().erf(),
        lambda x: x.var((2, 3)) + x.std((2, 3), unbiased=False) + x.mean((2, 3)),
        lambda x: torch.cat(torch.std_mean(x, 1), 1) + torch.cat(torch.var_mean(x, 1), 1),
        lambda x: F.normalize(x) + x.norm(1, 1, True) + x.cumsum(2) + x.logsumexp(1, True),
        lambda x: x.sort(-1, descending=True)[0][..., :2] + x.topk(2, largest=False)[0],
        lambda x: (x - 0.5).flatten(1).topk(40)[0] + (x - 0.9).flatten(1).topk(40, 1, False)[0],
        lambda x: x.median(-1)[0] + x.kthvalue(2)[0] + x.argmax(-1),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * torch.linspace(0, 1, 5)),
        lambda x: torch.fft.ifft2(torch.fft.fftshift(torch.fft.fft2(x, norm="ortho"), -1)).real,
        lambda x: torch.fft.fft2(x).abs(),
    ]
    assert_compiles_correctly(steps)


def test_layers():
    norm = nn.BatchNorm2d(3).eval()
    for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
        tensor.uniform_(0.5, 2)
    line, encoder = nn.Conv1d(3, 2, 3), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    steps = [
        *(nn.Conv2d(3, 6, (3, 2), (2, 1), (2, 1), 2, 3), nn.Conv2d(3, 2, 4, padding="same")),
        *(
            nn.ConvTranspose2d(3, 6, 3, 2, 1, 1, 3),
            nn.Conv2d(3, 2, 3, 1, 1, padding_mode="circular"),
        ),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 2, 1)),
        *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(2), nn.AvgPool2d((6, 8))),
        *(nn.AvgPool2d(3, 2, 1, True), nn.AvgPool2d(3, 2, 1, True, False)),
        *(
            nn.AdaptiveAvgPool2d((4, 3)),
            norm,
            nn.GroupNorm(1, 3),
            nn.InstanceNorm2d(3, affine=True),
        ),
        lambda x: F.group_norm(x.view(-1, 6, 4, 6), 2),
        *(nn.LayerNorm((6, 8)), nn.RMSNorm(8), nn.LocalResponseNorm(2, 1), nn.Linear(8, 2)),
        *(nn.Unfold(2, padding=1, stride=2), nn.PixelUnshuffle(2)),
        lambda x: F.pixel_shuffle(x.view(-1, 12, 3, 4), 2),
        lambda x: F.max_pool1d(line(x.flatten(2)), 2),
        lambda x: encoder(x[:, 0]),
        lambda x: F.scaled_dot_product_attention(x, x * 2, x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(6, 6).triu(1).bool()),
        lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    ]
    assert_compiles_correctly(steps)


def test_resizing_and_padding():
    options = [
        *({"mode": x} for x in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")),
        *({"mode": x, "align_corners": True} for x in ("bilinear", "bicubic")),
        *({"mode": x, "antialias": True} for x in ("bilinear", "bicubic")),
    ]
    steps = [
        *(lambda x, o=o: F.interpolate(x, (9, 5), **o) for o in options),
        *(lambda x, o=o: F.interpolate(x, scale_factor=(0.7, 1.3), **o) for o in options),
        *(lambda x, m=m: F.pad(x, (2, 1, 0, 3), m) for m in ("reflect", "replicate", "circular")),
        lambda x: F.pad(x, (1, -2, 0, 1, 1, 1), value=0.5),
    ]
    assert_compiles_correctly(steps)


def test_torchvisions_transforms():
    transforms = pytest.importorskip("torchvision.transforms")
    steps = [
        transforms.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)),
        *(transforms.Resize(4), transforms.CenterCrop(7), transforms.Grayscale(3)),
        lambda x: transforms.functional.gaussian_blur(x, 3, 0.8),
        lambda x: transforms.functional.adjust_contrast(x, 1.5),
        lambda x: transforms.functional.rotate(x, 20, transforms.InterpolationMode.BILINEAR),
    ]
    assert_compiles_correctly(steps)


def test_indexing():
    order, mask = torch.tensor([2, 0, 2]), torch.rand(6, 8) > 0.5
    steps = [
        lambda x: x[:, -1, 1::2, :-3],
        lambda x: x[:, order] + x.index_select(1, order) + x[:, [2, 1, 0]],
        lambda x: x[:, :, mask],
        lambda x: x[:, order, :, order].transpose(0, 1),
        lambda x: x.gather(1, x.argmax(1, keepdim=True)),
        lambda x: x.scatter(1, x.argmax(1, keepdim=True), 0.0),
        lambda x: torch.linspace(0, 1, 8).square()[(x * 7).long()],
        lambda x: torch.cat([*x.split(3, 3)[::-1], *x.chunk(2, -1)], 3),
        lambda x: torch.stack(x.unbind(1), -1).roll((1, 2), (1, 2)).repeat(1, 2, 1, 1),
        lambda x: x.unfold(2, 3, 2).unfold(3, 3, 1).mean(-1),
        lambda x: x.tril(1).diagonal(0, 2, 3),
    ]
    assert_compiles_correctly(steps)


def by_channel(x):
    for channel in range(3):
        x[:, channel] = (x[:, channel] - channel) / 2
    return x


def seen_through_an_earlier_view(x):
    corner, turned = x[:, :, :3, ::2], x.transpose(1, 3)
    x[:, 1:, 1::2].mul_(3)
    turned.add_(1)
    return corner


def into_fresh_memory(x):
    canvas = x.new_empty(len(x), 3, 8, 10).fill_(2)
    early, top = x + canvas[:, :, :6, :8], canvas[:, :, :2]
    canvas[:, :, 1:7, 1:9] = x
    canvas[:, 0] = 5
    return torch.cat([canvas.flatten(1), top.flatten(1), early.flatten(1)], 1)


def with_a_constant_that_changes(x):
    step = torch.ones(8)
    x = x - step
    step += 1
    return x * step


def by_mask(x):
    x[x < 0.5] = 0
    x[:, [0, 2], 1] = 3
    return x.unsqueeze_(1).transpose_(3, 4)


def partly_without_gradients(x):
    with torch.no_grad():
        scale = x.mean(1, keepdim=True)
    frozen = x.detach()
    x += 1
    return x * scale * frozen


def test_writes_in_place():
    steps = [by_channel, seen_through_an_earlier_view, into_fresh_memory, by_mask]
    assert_compiles_correctly([*steps, with_a_constant_that_changes, partly_without_gradients])


def test_an_operator_without_a_rule_is_decomposed():
    steps = [lambda x: torch.logit(x / 2 + 0.2), torch.sinc, lambda x: x.rot90(1, (2, 3))]
    assert_compiles_correctly([*steps, lambda x: (x / 2 + 0.2).logit_(), nn.ChannelShuffle(3)])
