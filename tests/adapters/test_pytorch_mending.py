"""Cuts in a module's gradient are named, and mended to match a hand-written smooth module."""

import io
import random

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from jaxdef.adapters import as_defense
from jaxdef.adapters.pytorch import inspect_modules, inspection, with_cuts_mended, with_shared_draws
from jaxdef.core.errors import InputError

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
KEY, CLASSES = jax.random.key(0), 5
_NOISE = np.random.default_rng(0).random((4, 8, 8, 3), np.float32)
IMAGES = np.clip(3 * ndimage.gaussian_filter(_NOISE, (0, 1.5, 1.5, 0)) - 1, 0.02, 0.98)
WEIGHTS = np.random.default_rng(1).standard_normal((4, CLASSES), np.float32)


@pytest.fixture(autouse=True)
def errors_are_raised(monkeypatch):
    monkeypatch.setattr(inspection, "_or_none", lambda work: work())


def network(seed=0, classes=CLASSES):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, classes)).eval()


class Defended(nn.Module):
    def __init__(self, forward, inner=None):
        super().__init__()
        self.defended, self.inner = forward, network() if inner is None else inner

    def forward(self, x):
        return self.defended(self.inner, x)


def autograd(module):
    """PyTorch's own outputs and gradient."""
    x = torch.tensor(IMAGES).permute(0, 3, 1, 2).contiguous().requires_grad_()
    outputs = module(x)
    (gradient,) = torch.autograd.grad((outputs * torch.tensor(WEIGHTS)).sum(), x)
    return outputs.detach().numpy(), gradient.permute(0, 2, 3, 1).numpy()


def through_bridge(model):
    """The outputs and the gradient of a hosted model, without compiling a JAX program."""
    arguments = IMAGES.shape[1:], np.zeros(2, np.uint32), IMAGES
    return model._bridge.outputs(*arguments), model._bridge.gradient(*arguments, WEIGHTS)


@jax.jit
def through_jax(model):
    scores, pull_back = jax.vjp(lambda x: model(KEY, x).scores, IMAGES)
    return scores, *pull_back(WEIGHTS)


def inspected(module):
    found = inspect_modules(as_defense(module), IMAGES)
    return " / ".join(x.sentence for x in found.findings), {x.name: x for x in found.surrogates}


def assert_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def straight(x, step):
    return x + (step(x.detach()) - x).detach()


def rounded(x):
    return (x * 7).round() / 7


def under(mode):
    def forward(f, x):
        with mode():
            x = x.square()
            x.mul_(2)[:, 0].add_(x[:, 1])
            return f(x)

    return forward


def smooth_under(f, x):
    x = 2 * x.square()
    return f(torch.cat([x[:, :1] + x[:, 1:2], x[:, 1:]], 1))


def jpeg(x):
    def compress(image):
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=98, subsampling=0)
        return np.array(Image.open(file))

    pixels = (x.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.stack([torch.from_numpy(compress(x)) for x in pixels]).permute(0, 3, 1, 2) / 255


def rescaled_in_numpy(f, x):
    arrays = [np.asarray(image.detach()).transpose(1, 2, 0)[..., ::-1] for image in x]
    return f(torch.tensor(ndimage.shift(np.stack(arrays) * 3 - 1, 0)).permute(0, 3, 1, 2))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def purified(f, x, steps=2):
    change = torch.zeros_like(x)
    for _ in range(steps):
        with torch.enable_grad():
            loss = f(x.detach() + change.requires_grad_()).square().sum()
            change = (change - 0.01 * torch.autograd.grad(loss, change)[0].sign()).detach()
    return f(x + change)


def vote_in_python(f, x):
    votes = torch.zeros(len(x), CLASSES)
    for row, image in enumerate(x):
        for label in f(torch.stack([image, image.flip(2)])).argmax(1).tolist():
            votes[row, label] += 1
    return votes


def both_views(f, x):
    return (f(x) + f(x.flip(3))) / 2


def low_pass(x):
    return torch.fft.irfft2(torch.fft.rfft2(x) * torch.linspace(1, 0, 5)).unfold(3, 1, 1)[..., 0]


def checkpointed(f, x):
    return torch.utils.checkpoint.checkpoint(f, x, use_reentrant=True)


def nearest_colour(x):
    pixels = x.permute(0, 2, 3, 1)
    return (
        PALETTE[torch.cdist(pixels.reshape(-1, 3), PALETTE).argmin(1)].view_as(pixels).movedim(3, 1)
    )


def rebuilt(x):
    """One step of size 1 on half the squared error ends exactly at the image."""
    with torch.enable_grad():
        latent = torch.zeros_like(x, requires_grad=True)
        (0.5 * (latent - x.detach()).square().sum()).backward()
    return -latent.grad


def thermometer(x):
    return F.one_hot((8 * x + 1).long(), 10).cumsum(-1) * 1.25


def hooked(f, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return f(x)


def plain(f, x):
    return f(x)


LEVELS = torch.linspace(0, 1, 8)
PALETTE = torch.cartesian_prod(LEVELS, LEVELS, LEVELS)
CUTS = {
    "`no_grad` in `forward` (test_pytorch_mending.py:": (under(torch.no_grad), smooth_under),
    "`inference_mode`": (under(torch.inference_mode), smooth_under),
    "`.data`": (lambda f, x: f(low_pass(x.data)), lambda f, x: f(low_pass(x))),
    "a reentrant checkpoint": (checkpointed, plain),
    "`round` in `rounded`": (lambda f, x: f(rounded(x)), lambda f, x: f(straight(x, rounded))),
    "a cast to int64": (
        lambda f, x: f(LEVELS[(x * 7).long()]),
        lambda f, x: f(straight(x, lambda x: (x * 7).floor() / 7)),
    ),
    "a comparison": (
        lambda f, x: f((x < 0.5).float() + x * (x > 0.4)),
        lambda f, x: f(straight(-x, lambda x: (-x < 0.5).float()) + x * (x > 0.4)),
    ),
    "a codebook": (lambda f, x: f(nearest_colour(x)), lambda f, x: f(straight(x, nearest_colour))),
    "an image that is rebuilt": (lambda f, x: f(rebuilt(x)), plain),
    "a cast to int64 in `thermometer`": (
        lambda f, x: f(thermometer(x).mean(-1)),
        lambda f, x: f(straight(-x, lambda x: thermometer(-x).mean(-1))),
    ),
    "the backward pass that it sets up": (hooked, plain),
    "SciPy": (rescaled_in_numpy, lambda f, x: f(3 * x.flip(1) - 1)),
    "disagrees with finite differences": (lambda f, x: f(Reversed.apply(x)), plain),
    "gradient steps in `purified`": (purified, purified),
    "`argmax`": (lambda f, x: F.one_hot(f(x).argmax(1), CLASSES).float(), plain),
    "`argmin`": (lambda f, x: F.one_hot((-f(x)).argmin(1), CLASSES).float(), plain),
    "`sort`": (lambda f, x: f(x).argsort(1).argsort(1).float(), plain),
    "`argmax` in `vote_in_python`": (vote_in_python, both_views),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("cause", CUTS)
def test_a_cut_is_named_and_mended(cause):
    import torch.utils.checkpoint  # noqa: F401

    cut, smooth = CUTS[cause]
    sentences, surrogates = inspected(Defended(cut))
    assert cause in sentences
    assert_close(through_bridge(surrogates["mended"].build()), autograd(Defended(smooth)))


def test_real_jpeg_is_crossed_by_the_identity():
    sentences, surrogates = inspected(Defended(lambda f, x: f(jpeg(x))))
    assert sentences.startswith("the gradient is cut at Pillow's JPEG in `jpeg` (")
    expected = autograd(Defended(lambda f, x: f(straight(x, jpeg))))
    assert_close(through_bridge(surrogates["mended"].build()), expected, 0.05)
    assert_close(through_jax(surrogates["bpda"].build()), expected)


@pytest.mark.parametrize("forward", [plain, lambda f, x: f(Doubled.apply(x)).softmax(1)])
def test_a_healthy_module_has_no_findings(forward):
    assert inspected(Defended(forward)) == ("", {})
    assert with_cuts_mended(as_defense(Defended(forward)), IMAGES.shape[1:]) is None


def test_a_plain_attack_gets_through_no_grad_but_not_through_rounding():
    def forward(f, x):
        return f(x.detach().square() + rounded(x))

    mended = with_cuts_mended(as_defense(Defended(forward)), IMAGES.shape[1:], hard_steps=False)
    expected = autograd(Defended(lambda f, x: f(x.square() + rounded(x))))
    assert_close(through_bridge(mended), expected)
    expected = autograd(Defended(lambda f, x: f(x.square() + straight(x, rounded))))
    assert_close(through_bridge(with_cuts_mended(mended, IMAGES.shape[1:])), expected)


@pytest.mark.parametrize("angle, shift, flip", [(12, 0, 1), (0, 3, 1), (-8, 2, -1)])
def test_pixels_that_scipy_moves_are_followed(angle, shift, flip):
    noise = np.random.default_rng(0).random((3, 32, 32, 3), np.float32)
    images = sum(s * ndimage.gaussian_filter(noise - 0.5, (0, s, s, 0)) for s in (1, 2, 4)) + 0.5
    weights = ndimage.gaussian_filter(noise[::-1] - 0.5, (0, 2, 2, 0))

    def move(x):
        x = ndimage.rotate(x[:, :, ::flip], angle, (1, 2), reshape=False, order=1)
        return ndimage.shift(x, (0, shift, 0, 0), order=1)

    def forward(_, x):
        return torch.tensor(move(x.detach().permute(0, 2, 3, 1).numpy())).flatten(1)

    bridge = with_cuts_mended(as_defense(Defended(forward)), images.shape[1:])._bridge
    found = bridge.gradient(
        images.shape[1:], np.zeros(2, np.uint32), images, weights.reshape(3, -1)
    )
    # The move is linear, so moving each pixel alone gives its matrix.
    matrix = move(np.eye(1024, dtype=np.float32).reshape(-1, 32, 32, 1)).reshape(1024, 1024)
    assert_close([found.reshape(3, -1, 3)], [matrix @ weights.reshape(3, -1, 3)], 0.4)


def test_random_pruning_has_the_identitys_gradient_on_average():
    def forward(_, x):
        keep = x.flatten(1)
        return (keep * (torch.rand_like(keep) < keep).float() / keep)[:, :CLASSES]

    bridge = with_cuts_mended(as_defense(Defended(forward)), IMAGES.shape[1:])._bridge
    images, ones = np.full((400, 8, 8, 3), 0.5, np.float32), np.ones((400, CLASSES), np.float32)
    found = bridge.gradient(images.shape[1:], np.zeros(2, np.uint32), images, ones)
    assert found[:, 0, :CLASSES, 0].mean() == pytest.approx(1, abs=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_quantised_network_gets_the_gradient_of_its_float_weights(dynamic):
    from torch.ao import quantization

    torch.manual_seed(0)
    floats = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, CLASSES))
    if dynamic:
        module = quantization.quantize_dynamic(floats.eval())
    else:
        module = nn.Sequential(quantization.QuantStub(), floats, quantization.DeQuantStub()).eval()
        module.qconfig = quantization.default_qconfig
        module = quantization.prepare(quantization.fuse_modules(module, ["1.0", "1.1"]))
        module(torch.tensor(IMAGES).permute(0, 3, 1, 2))
        module = quantization.convert(module)
    sentences, surrogates = inspected(module)
    assert "quantised layers" in sentences
    assert_close(through_bridge(surrogates["mended"].build()), autograd(floats), 0.2)


def test_nearest_neighbours_get_scores_that_lead_to_another_class():
    inner = network(classes=7)
    references = inner(torch.rand(30, 3, 8, 8)).detach()
    labels = torch.arange(30) % CLASSES

    def forward(f, x):
        nearest = torch.cdist(f(x), references).topk(1, largest=False).indices
        return F.one_hot(labels[nearest], CLASSES).float().mean(1)

    sentences, surrogates = inspected(Defended(forward, inner))
    assert "`topk`" in sentences
    scores, gradient = through_bridge(surrogates["mended"].build())
    distances = torch.cdist(inner(torch.tensor(IMAGES).permute(0, 3, 1, 2)), references)
    by_class = -distances.detach().reshape(4, -1, CLASSES).amin(1).numpy()
    assert all(np.corrcoef(*pair)[0, 1] > 0.5 for pair in zip(scores, by_class, strict=True))
    assert gradient.any()


class Keeping(nn.Module):
    """Keeps its input in an attribute, for code that wants a network's features."""

    def forward(self, x):
        self.kept = x
        return x


@pytest.mark.parametrize(("route", "shift"), [("hook", 0), ("attribute", 0), ("attribute", 1)])
def test_a_network_is_attacked_alone_if_a_decision_on_its_features_agrees_with_it(route, shift):
    *body, head = network()
    keeping, hooked = Keeping(), {}
    if route == "hook":
        head.register_forward_pre_hook(lambda _, inputs: hooked.update(kept=inputs[0]))
    weight, bias = head.weight.detach().numpy(), head.bias.detach().numpy()

    def decide_in_numpy(inner, x):
        inner(x)
        features = hooked.get("kept", keeping.kept).detach().numpy()
        labels = (features @ weight.T + bias).argmax(1)
        return torch.tensor(np.eye(CLASSES, dtype=np.float32)[(labels + shift) % CLASSES])

    found, surrogates = inspected(Defended(decide_in_numpy, nn.Sequential(*body, keeping, head)))
    assert ("cut at NumPy" if route == "hook" else "do not come from the output") in found
    if shift:
        assert "inner" not in surrogates
    else:
        assert_close(through_jax(surrogates["inner"].build()), autograd(network()))


def test_inner_networks_are_found_in_a_list_behind_normalisation_and_a_class_subset():
    members = [network(seed, classes=8) for seed in range(2)]
    mean, chosen = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), [6, 0, 3, 4, 1]

    def forward(_, x, cut=torch.Tensor.detach):
        x = (F.interpolate(cut(x), 12, mode="bilinear").flip(1) - mean) / 0.2
        return sum(member.forward(x)[:, chosen] for member in members) / 3

    sentences, surrogates = inspected(Defended(forward))
    assert "it combines 2 networks" in sentences
    scores, gradient = through_jax(surrogates["inner"].build())
    centred = Defended(lambda f, x: (z := forward(f, x, lambda x: x)) - z.mean(1, keepdim=True))
    assert_close([scores - scores.mean(1, keepdims=True), gradient], autograd(centred), 1e-3)


def test_the_gradient_is_averaged_over_a_purifiers_iterates():
    _, surrogates = inspected(Defended(purified))
    each = [autograd(Defended(lambda f, x, n=n: purified(f, x, n))) for n in range(3)]
    expected = each[-1][0], np.mean([gradient for _, gradient in each], 0)
    assert_close(through_jax(surrogates["iterates"].build()), expected)


def test_a_convolution_is_fitted_where_the_identity_fits_badly():
    def shifted(x):
        return F.pad(x, (2, 0, 0, 0), "replicate")[..., :-2]

    _, surrogates = inspected(Defended(lambda f, x: f(shifted(x.detach()))))
    expected = autograd(Defended(lambda f, x: f(shifted(x))))
    assert_close(through_jax(surrogates["fitted"].build()), expected, 0.3)


def test_a_purifiers_loop_keeps_no_hidden_layer_and_is_differentiated_in_parts(monkeypatch):
    from jaxdef.adapters.pytorch.mending import submodules

    monkeypatch.setattr(submodules, "MOST_VALUES", 3000)
    denoiser = nn.Sequential(nn.Conv2d(3, 9, 1), nn.Tanh(), nn.Conv2d(9, 3, 1))
    differentiated = []

    def note(_, __, hidden):
        differentiated.append(len(hidden) if torch.is_grad_enabled() else 0)

    def forward(f, x):
        for _ in range(6):
            x = x + 0.3 * denoiser(x)
        return f(x)

    expected = autograd(Defended(forward))
    denoiser[1].register_forward_hook(note)
    sentences, surrogates = inspected(Defended(torch.no_grad()(forward)))
    assert "it passes the image 6 times through Sequential" in sentences
    differentiated.clear()
    assert_close(through_bridge(surrogates["mended"].build()), expected)
    assert [rows for rows in differentiated if rows] == [2] * 12


@pytest.mark.parametrize("source", ["NumPy", "Python"])
def test_global_generators_follow_the_key_and_a_search_shares_their_draws(source):
    batches, draw = [], np.random.rand if source == "NumPy" else random.random

    def forward(f, x):
        batches.append(len(x))
        return f(x) + draw()

    defense = as_defense(Defended(forward))
    before = random.getstate(), np.random.get_state()[1].tobytes()
    assert inspected(Defended(forward))[0] == f"it draws random numbers from {source}"
    keys = np.arange(24, dtype=np.uint32).reshape(12, 2)
    copies = IMAGES.repeat(3, 0)

    def outputs(model, keys):
        batches.clear()
        return model._bridge.outputs(IMAGES.shape[1:], keys, copies)[:, 0]

    first, again, other = (outputs(defense, x) for x in (keys, keys, keys + 1))
    assert (first == again).all() and (first != other).all() and batches == [1] * 12
    shared = outputs(with_shared_draws(defense), keys)
    assert batches == [4] * 3 and len(set(shared)) == 12
    assert before == (random.getstate(), np.random.get_state()[1].tobytes())


def test_the_module_is_left_as_it_was():
    generator = np.random.default_rng(0)
    module = Defended(lambda f, x: f(rounded(x) + 0.01 * generator.random())).train()
    before = generator.bit_generator.state, [set(vars(x)) for x in module.modules()]
    assert "from NumPy" in inspected(module)[0]
    assert before == (generator.bit_generator.state, [set(vars(x)) for x in module.modules()])
    assert all(x.training for x in module.modules())
    assert all(x.grad is None for x in module.parameters())


def votes(f, copies):
    return F.one_hot(f(copies + 0.3 * torch.randn_like(copies)).argmax(1), CLASSES).float()


DRAWS = {
    "noise": (
        lambda f, x: f(F.dropout(x, 0.2) + torch.empty_like(x).uniform_() + torch.randn(x.shape)),
        1,
    ),
    "repeat": (lambda f, x: votes(f, x.repeat(3, 1, 1, 1)).view(3, -1, CLASSES).mean(0), 1),
    "repeat_interleave": (
        lambda f, x: votes(f, x.repeat_interleave(3, 0)).view(-1, 3, CLASSES).mean(1),
        1,
    ),
    "one number": (lambda f, x: f(x + torch.rand(())), 12),
    "three numbers": (lambda f, x: f(x + torch.rand(3).view(3, 1, 1)), 12),
    "also NumPy": (lambda f, x: f(x + torch.rand_like(x) + 1e-9 * np.random.rand()), 12),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_a_verdict_is_batched_only_if_each_image_draws_what_it_would_alone(kind):
    (forward, expected_calls), calls = DRAWS[kind], []
    bridge = as_defense(Defended(lambda f, x: calls.append(1) or forward(f, x)))._bridge
    shape, images = IMAGES.shape[1:], IMAGES.repeat(3, 0)
    keys = np.arange(24, dtype=np.uint32).reshape(12, 2)
    alone = [bridge.outputs(shape, key, x)[0] for key, x in zip(keys, images, strict=True)]
    bridge.outputs(shape, keys, images)
    calls.clear()
    np.testing.assert_allclose(bridge.outputs(shape, keys, images), alone, atol=1e-5)
    assert len(calls) == expected_calls


def test_a_long_loop_is_refused_before_it_fills_the_memory(monkeypatch):
    from jaxdef.adapters.pytorch.bridge import memory
    from jaxdef.adapters.pytorch.recording import recorder

    def forward(f, x):
        for _ in range(100):
            x = x + 0.01 * f[0](x).mean((1, 2, 3), keepdim=True)
        return f(x)

    monkeypatch.setattr(recorder, "_MOST_NODES", 50)
    with pytest.raises(InputError, match="more than 50 operators"):
        as_defense(Defended(forward)).compiled(IMAGES.shape[1:])
    monkeypatch.setattr(memory, "_MOST_SAVED", 50_000)
    defense = as_defense(Defended(forward))
    assert "gigabytes" in defense._bridge.why_no_gradient(IMAGES.shape[1:])
