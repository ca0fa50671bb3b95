"""Which modules are compiled, which stay on the bridge, and that neither changes the model."""

import gc
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef.adapters import adopt_modules, as_defense, misplaced_module
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.pytorch import compile_modules
from jaxdef.attacks.gradient.bpda import has_hard_steps, with_surrogate_gradients
from jaxdef.core.pytree import static
from jaxdef.core.runtime import disk_cache

torch = pytest.importorskip("torch")
nn = torch.nn
IMAGES, KEY = np.random.default_rng(0).random((3, 4, 6, 3), np.float32), jax.random.key(0)
PLANES = torch.tensor(IMAGES).permute(0, 3, 1, 2).contiguous()


class Net(nn.Module):
    def __init__(self, step=lambda self, x: x, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
        self.head, self.step = nn.Linear(16, 4), step
        vars(self).update(attributes)

    def forward(self, x):
        return self.head(self.body(self.step(self, x)).flatten(1))


def compiled(model):
    return compile_modules(as_defense(model), lambda tree, key, x: tree(key, x), IMAGES)


def gradient(function):
    return jax.jit(jax.grad(lambda x: jnp.sin(function(x)).sum()))(IMAGES)


def test_a_search_copy_gives_the_modules_logits_and_leaves_it_as_it_was():
    module, state = Net(), torch.get_rng_state()
    module.head.eval()
    copy, paths = compiled(module)
    assert [x[:3] for x in paths] == [("Net", True, "")] and not hosted_parts(copy)
    assert module.body[1].training and not module.head.training
    assert module.head.weight.grad is None and torch.equal(state, torch.get_rng_state())
    np.testing.assert_allclose(copy(KEY, IMAGES).scores, module.eval()(PLANES).detach(), atol=1e-5)


def test_a_search_copy_is_kept_until_the_module_changes_and_new_weights_keep_its_structure():
    module = Net(lambda self, x: x * self.gain, gain=torch.ones(()))
    first, again = compiled(module)[0], compiled(module)[0]
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (first, again)), strict=True))
    before = np.array(first(IMAGES))
    module.gain.mul_(2)
    module.head.weight.data.mul_(3)
    changed = compiled(module)[0]
    assert jax.tree.structure(changed) == jax.tree.structure(first)
    np.testing.assert_allclose(changed(IMAGES), module.eval()(PLANES).detach(), atol=1e-5)
    np.testing.assert_array_equal(first(IMAGES), before)
    module.gain = 2
    assert jax.tree.structure(compiled(module)[0]) != jax.tree.structure(first)


def test_a_search_copy_does_not_keep_its_module_alive():
    module = Net()
    copy, reference = as_defense(module).compiled(IMAGES.shape[1:]), weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None and copy(IMAGES).shape == (3, 4)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def counting(self, x):
    self.calls += 1
    return x if self.calls < 1000 else 1 - x


def averaging(self, x):
    return x - self.level.mul_(0.999)


def rounding_unseen(self, x):
    x.data.round_()
    return x


def assigning_data(self, x):
    x.data = x.data.round()
    return x


def hooking(self, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return x


def catching(self, x):
    try:
        return x * (x.max().item() < 2)
    except Exception:
        return x


def autocasting(self, x):
    with torch.autocast("cpu"):
        return (x @ torch.eye(6)).float()


def with_backward_hook():
    module = Net()
    module.head.register_full_backward_hook(lambda *_: None)
    return module


BRIDGED = [
    (lambda: Net(lambda _, x: x if x.max() < 2 else -x), "Python number"),
    (lambda: Net(catching), "Python number"),
    (lambda: Net(lambda _, x: x * (x.detach().numpy().max() < 2)), "out of PyTorch"),
    (lambda: Net(lambda _, x: x * (x.max().tolist() < 2)), "out of PyTorch"),
    (lambda: Net(lambda _, x: x + 0 * x[x > 2].sum()), "shape in it depends"),
    (lambda: Net(lambda _, x: x + 0 * len(x.nonzero())), "shape in it depends"),
    (lambda: Net(lambda _, x: x * (torch.rand(()) < 2)), "random numbers"),
    (lambda: Net(lambda _, x: nn.functional.dropout(x, 1e-9)), "random numbers"),
    (lambda: Net(lambda _, x: x * (random.random() < 2)), "Python's random"),
    (lambda: Net(lambda _, x: x * (np.random.rand() < 2)), "NumPy's random"),
    (lambda: Net(lambda s, x: x * (s.own.random() < 2), own=np.random.default_rng(0)), "Net.own"),
    (lambda: Net(lambda _, x: x * (np.random.default_rng().random() < 2)), "operating system"),
    (lambda: Net(counting, calls=0), "Net.calls changes"),
    (lambda: Net(averaging, level=torch.ones(())), "changes its own tensors"),
    (lambda: Net(lambda _, x: StraightThrough.apply(x)), "StraightThrough has a backward"),
    (lambda: Net(rounding_unseen), "autograd does not see"),
    (lambda: Net(assigning_data), ".data"),
    (lambda: Net(hooking), "backward hook"),
    (with_backward_hook, "backward hook"),
    (lambda: Net().double(), "float64"),
    (lambda: Net(autocasting), "bfloat16"),
    (lambda: Net(lambda _, x: torch.special.bessel_j0(x)), "has no rule"),
    (lambda: Net(lambda _, x: x if len(x) > 1 else 1 - x), "outputs differ"),
    (lambda: Net(lambda _, x: x if len(x) > 1 else x.detach()), "gradients differ"),
]


@pytest.mark.parametrize(("build", "reason"), BRIDGED)
def test_what_a_trace_would_change_stays_on_the_bridge(build, reason):
    tree, (path,) = compiled(build())
    assert hosted_parts(tree) and not path.compiled and reason in path.reason


def test_a_wrong_rule_is_caught(monkeypatch):
    from jaxdef.adapters.pytorch.conversion.operators import OPERATORS

    monkeypatch.setitem(OPERATORS, "asinh", jnp.sinh)
    with pytest.raises(jaxdef.InputError, match=r"cannot be compiled.*differ"):
        as_defense(Net(lambda _, x: x.asinh())).compiled(IMAGES.shape[1:])


def remembering(self, x):
    self.last = x
    return x * self.cache.setdefault("gain", torch.full((), 2.0))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(remembering, cache={}),
        lambda: Net(lambda self, x: x * StraightThrough.apply(self.head.bias[0] + 1)),
        lambda: Net(lambda self, x: x * self.head.bias.max().item()),
        lambda: Net(lambda _, x: x + torch.inference_mode()(torch.square)(x)),
        lambda: nn.Sequential(nn.Conv2d(3, 4, (4, 6)), Squeezing()),
        lambda: nn.DataParallel(Net()),
    ],
)
def test_what_only_looks_untraceable_is_compiled(build):
    module = build()
    copy, (path,) = compiled(module)
    assert path.reason == ""
    with torch.no_grad():
        np.testing.assert_allclose(copy(IMAGES[:1]), module.eval()(PLANES)[:1].cpu(), atol=1e-5)


class Squeezing(nn.Module):
    def forward(self, x):
        return x.squeeze()


def test_hard_steps_get_surrogate_gradients():
    smooth = compiled(Net())[0]
    assert not has_hard_steps(smooth, IMAGES.shape[1:])
    expected = gradient(smooth)
    for step in (lambda _, x: (x * 1e4).round() / 1e4, lambda _, x: (x * 1e4).long() / 1e4):
        copy = compiled(Net(step))[0]
        assert not gradient(copy).any()
        found = gradient(lambda x, copy=copy: with_surrogate_gradients(copy, KEY, x).scores)
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_layers_are_read_by_name_during_a_trace_and_before_a_later_write():
    module, names = Net().eval(), []

    @jax.jit
    def read(model, images):
        layers = model.compiled(images.shape[1:]).layer_outputs(images)
        names.extend(layers)
        return layers

    layers = read(as_defense(module), IMAGES)
    assert names == ["body.0", "body.1", "body.2", "body", "head"]
    expected = module.body[:2](PLANES).detach().permute(0, 2, 3, 1)
    assert expected.min() < 0 and layers["head"].shape == (3, 4)
    np.testing.assert_allclose(layers["body.1"], expected, atol=1e-5)


class Packed(Net):
    def forward(self, x):
        return self.pack(super().forward(x))


@pytest.mark.parametrize("pack", [lambda z: {"logits": z}, lambda z: SimpleNamespace(logits=z)])
def test_an_output_with_logits_is_read(pack):
    expected, module = Net().eval()(PLANES).detach(), Packed(pack=pack)
    for model in (as_defense(module), compiled(module)[0]):
        np.testing.assert_allclose(model(KEY, IMAGES).scores, expected, atol=1e-5)
    assert as_defense(lambda x: pack(x[:, 0, 0]))(KEY, IMAGES).scores.shape == (3, 3)


class Stored(Net):
    """As LeViT's attention, which keeps a tensor for evaluation."""

    def train(self, mode=True):
        self.ready = None if mode else self.head.bias.detach()[0].clone()
        return super().train(mode)


def test_evaluation_mode_is_the_modules_own():
    module = Stored(lambda self, x: x * self.ready).train()
    found = as_defense(module)(IMAGES), compiled(module)[0](IMAGES)
    assert module.training and module.ready is None
    np.testing.assert_allclose(found, [module.eval()(PLANES).detach()] * 2, atol=1e-5)


class Pipeline(jaxdef.Defense):
    parts: dict

    def __call__(self, key, images):
        (denoiser, detector), classifier = self.parts["helpers"], self.parts["classifier"]
        clean = denoiser(images[:, ::2])
        return classifier(key, clean).gate(9 - detector(classifier(images))[:, 0])


def test_modules_work_as_fields_with_any_inputs_and_outputs():
    denoiser, detector, classifier = nn.ConvTranspose2d(3, 3, (3, 1)), nn.Linear(4, 1), Net().eval()
    pipeline = Pipeline({"helpers": [denoiser, detector], "classifier": classifier})
    bridged = as_defense(pipeline)
    copies, paths = compiled(pipeline)
    assert pipeline.parts["classifier"] is classifier and [x.compiled for x in paths] == [True] * 3

    inputs = PLANES.clone().requires_grad_()
    scores, margins = classifier(denoiser(inputs[:, :, ::2])), 9 - detector(classifier(inputs))
    torch.cat([scores, margins], 1).sin().sum().backward()
    for tree in (bridged, copies):
        found = gradient(jax.vmap(lambda x, tree=tree: jnp.hstack(tree(KEY, x[None])[1:])))
        np.testing.assert_allclose(found, inputs.grad.permute(0, 2, 3, 1), atol=1e-5)
    assert jaxdef.predict(pipeline, IMAGES).label.tolist() == scores.argmax(1).tolist()


def test_a_tree_without_modules_is_returned_as_it_is():
    tree = Pipeline({"weights": np.ones(2)})
    assert adopt_modules(tree) is tree and compile_modules(tree, None, IMAGES) == (tree, [])


def test_a_random_module_needs_a_key():
    model = as_defense(Net(lambda _, x: x + torch.randn_like(x)))
    with pytest.raises(jaxdef.InputError, match="needs a key"):
        model(IMAGES)
    assert (model(KEY, IMAGES, raw=True) != model(jax.random.key(1), IMAGES, raw=True)).any()


def test_a_module_in_a_static_field_is_named():
    class Misplaced(jaxdef.Defense):
        net: nn.Module = static()

        def __call__(self, key, images):
            return jaxdef.Verdict.from_logits(self.net(images))

    with pytest.raises(TypeError) as caught:
        jax.eval_shape(Misplaced(Net()), KEY, IMAGES)
    assert "not static()" in str(misplaced_module(caught.value))
    assert misplaced_module(TypeError()) is None


def test_the_bridge_gives_channels_last_maps_only_to_modules_that_take_them():
    def viewing(self, x):
        self.layouts.append(x.is_contiguous())
        return x.view(len(x), -1).view_as(x) if self.views else x

    for views in (False, True):
        module = Net(viewing, layouts=[], views=views).eval()
        found = jax.block_until_ready(as_defense(module)(IMAGES))
        assert module.layouts[-1] == views
        np.testing.assert_allclose(found, module(PLANES).detach(), atol=1e-5)


IDENTITIES = """
import sys, numpy as np
import jaxdef.adapters.pytorch
assert "torch" not in sys.modules, "the entry point imports PyTorch"
import torch
from jaxdef.adapters import as_defense
from jaxdef.adapters.behaviour import Behaviour
from jaxdef.storage.fingerprints.objects import Identity

class Net(torch.nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.branches, self.gains, self.names = branches, [torch.ones(3), np.ones(3)], {"a", "b"}
        self.register_forward_hook(lambda module, inputs, logits: logits * limit[0])

    def forward(self, x):
        x = x if not self.branches or x.max() < 2 else -x
        return x.mean((2, 3)) * self.gains[0] * torch.tensor(self.gains[1]).float() * GAIN

def identity(module):
    return Identity().of(Behaviour(as_defense(module), np.ones((1, 2, 2, 3), np.float32)))

for branches in (False, True):
    GAIN, limit = 1, [1]
    module = Net(branches)
    found = [identity(module), identity(module)]
    for change in ("module.gains[0][1] = 2", "module.gains[1][1] = 2", "GAIN = 2", "limit[0] = 2"):
        exec(change)
        found.append(identity(module))
    assert found[0] == found[1] and len(set(found)) == 5, found
    print(found)
as_defense(Net(False)).compiled((2, 2, 3))
assert not {"torch._dynamo", "sympy"} & set(sys.modules), "a slow import"
"""


@pytest.mark.slow
def test_the_identity_covers_all_that_is_read_and_is_equal_between_processes():
    command = [sys.executable, "-c", IDENTITIES]
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(subprocess.check_output, [command, command])
    assert one == other


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.layer, self.gain = nn.Conv2d(3, 3, 1), gain

    def forward(self, x):
        return x + self.gain * self.layer(x).tanh()


def test_a_repeated_block_is_traced_once_and_keeps_its_own_weights(monkeypatch):
    from jaxdef.adapters.pytorch.conversion.operators import OPERATORS

    traced = []
    monkeypatch.setitem(OPERATORS, "tanh", lambda x: traced.append(x) or jnp.tanh(x))
    module = nn.Sequential(*map(Residual, (2, 2, 3, 2)), Net())
    copy, (path,) = compiled(module)
    assert path.compiled and len(traced) == 2
    np.testing.assert_allclose(copy(IMAGES), module.eval()(PLANES).detach(), atol=1e-5)


def test_a_run_records_a_module_once_and_the_next_run_sees_an_edit(monkeypatch):
    from jaxdef.adapters.pytorch.recording import tracing
    from jaxdef.adapters.refresh import refresh_model
    from jaxdef.search.search_copy import SearchCopy

    module, recordings, record = Net(), [], tracing._record
    defense = as_defense(module)
    SearchCopy.optimised(defense, IMAGES)
    monkeypatch.setattr(tracing, "_record", lambda *x: recordings.append(x) or record(*x))
    refresh_model(defense, IMAGES.shape[1:])
    for _ in range(3):
        SearchCopy.optimised(defense, IMAGES)
    assert len(recordings) == 1
    module.head.weight.data.mul_(3)
    refresh_model(defense, IMAGES.shape[1:])
    copy = SearchCopy.optimised(defense, IMAGES).defense
    np.testing.assert_allclose(copy(IMAGES), module.eval()(PLANES).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("edit", "trait"),
    [
        (lambda x: x if len(x) == 1 else x - x.mean(0), "mixes_batch"),
        (lambda x: x if len(x) == 1 else x + torch.rand_like(x), "draws"),
    ],
)
def test_a_known_module_is_probed_again_only_after_an_edit(monkeypatch, edit, trait):
    """The edits show only in a batch, and so leave the recording as it was."""
    from jaxdef.adapters.pytorch.bridge import runner
    from jaxdef.adapters.refresh import refresh_model

    module, shape, probes, probe = Net(), IMAGES.shape[1:], [], runner.probe
    compiled(module)
    monkeypatch.setattr(runner, "probe", lambda *x: probes.append(x) or probe(*x))
    refresh_model(defense := as_defense(module), shape)
    assert not getattr(defense._bridge.traits(shape), trait) and not probes
    module.step = lambda _, x: edit(x)
    refresh_model(defense, shape)
    assert getattr(defense._bridge.traits(shape), trait)


def test_recognising_a_module_computes_no_layer_in_its_recording():
    from jaxdef.adapters.refresh import refresh_model

    module, seen = Net(), []
    first = compiled(module)[0]
    with nn.modules.module.register_module_forward_hook(
        lambda part, _, y: seen.append(y.detach().clone()) if part is module.head else None
    ):
        refresh_model(as_defense(module), IMAGES.shape[1:])
    answers, recorded = seen
    assert not recorded.any() and answers.all()
    assert compiled(module)[0].weights[0] is first.weights[0]


class Prototypes(Net):
    """Its first call also embeds an image for each class, in the same batch, and keeps those."""

    centres = None

    def embed(self, x):
        mix = self.head.weight[:, :4]
        return super().forward(x) @ mix @ mix  # A recording skips a repeated layer.

    def forward(self, x):
        if self.centres is None:
            self.centres = self.embed(torch.cat([PLANES, x]))[: len(PLANES)].detach()
        return self.embed(x) @ self.centres.T


def test_a_known_module_fills_its_own_cache_with_true_values(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(disk_cache, "has_edited_source", lambda: False)
    first, second = Prototypes(), Prototypes()
    compiled(first)
    jaxdef.predict(second, IMAGES)
    np.testing.assert_allclose(second.centres, first.centres, atol=1e-5)


def test_a_module_that_fails_on_a_recordings_zeros_is_compiled():
    def looks_up(self, x):
        sizes = self.body[0](x).abs().flatten(1)
        levels = (3 * sizes[:, :1] / sizes.sum(1, keepdim=True)).long()
        return x * self.table[levels][..., None, None]

    (path,) = compiled(Net(looks_up, table=torch.arange(1.0, 5)))[1]
    assert path.reason == ""


def test_a_module_that_squeezes_its_output_is_judged_one_image_at_a_time():
    module = nn.Sequential(nn.Conv2d(3, 4, (4, 6)), Squeezing())
    verdict = jaxdef.predict(module, IMAGES, batch_size=1)
    np.testing.assert_allclose(verdict.scores, module(PLANES).detach(), atol=1e-5)
