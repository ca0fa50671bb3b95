"""What the bridge does for a module on a GPU. Without one, the same code runs on the CPU."""

import functools

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.adapters import as_defense
from jaxdef.adapters.access import why_no_gradient
from jaxdef.search.predict import map_images
from jaxdef.testing.toy import toy_problem

torch = pytest.importorskip("torch")
from jaxdef.adapters.pytorch.bridge import callback, dlpack, memory, runner  # noqa: E402
from jaxdef.adapters.pytorch.bridge.flags import exact_arithmetic  # noqa: E402

IMAGES, KEYS = toy_problem(7, (4, 6, 3))[1], jax.random.split(jax.random.key(0), 7)
DEVICE = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else "cpu"
backends = torch.backends
PRODUCTS = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul


class Net(torch.nn.Module):
    """It runs out of memory above `room` images, or above `room_back` in its backward pass."""

    def __init__(self, room=99, room_back=99, noise=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Conv2d(3, 2, 3), torch.nn.Linear(16, 4)
        self.room, self.room_back, self.noise, self.sizes = room, room_back, noise, []

    def fit(self, x, room):
        if len(x) > room:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    def forward(self, x):
        self.sizes.append(len(x))
        self.fit(x, self.room)
        if x.requires_grad:
            x.register_hook(lambda x: self.fit(x, self.room_back))
        x = x + self.noise * torch.randn(x.shape).to(x) if self.noise else x
        return self.head(self.body(x).tanh().flatten(1))


def scores_and_jacobians(module):
    defense = as_defense(module)

    def scores(key, x):
        return defense(key, x[None]).scores[0]

    return jax.device_get([jax.vmap(f)(KEYS, IMAGES) for f in (scores, jax.jacrev(scores, 1))])


@functools.cache
def reference(noise):
    """The results for a module that never runs out of memory, passed through the host."""
    return scores_and_jacobians(Net(noise=noise))


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def older_flags():
    found = []
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("in conflict")
    return found


def flags():
    chosen = backends.cudnn.deterministic, backends.cudnn.benchmark
    strict = torch.are_deterministic_algorithms_enabled()
    return [x.fp32_precision for x in PRODUCTS], older_flags(), (*chosen, strict)


def flags_and_inheritance():
    with backends.flags(fp32_precision="ieee"):
        inherited = [x.fp32_precision for x in PRODUCTS]
    return flags(), inherited


@pytest.fixture
def own_flags(monkeypatch):
    """The test may set any of them."""
    monkeypatch.delenv("JAXDEF_DETERMINISTIC", raising=False)
    for name in ("deterministic", "benchmark"):
        monkeypatch.setattr(backends.cudnn, name, False)
    with exact_arithmetic():
        yield


def flags_in_forward():
    module, seen = Net(), []
    module.register_forward_pre_hook(lambda *_: seen.append(flags()))
    before = flags_and_inheritance()
    jaxdef.predict(module, IMAGES)
    assert flags_and_inheritance() == before and all(x == seen[0] for x in seen)
    return seen[0]


def test_pytorchs_defaults_are_left_as_they_were():
    assert flags_in_forward()[:2] == (["ieee"] * 4, ["highest", False])


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(backends.cudnn, "allow_tf32", True),
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(backends.cudnn.conv, "fp32_precision", "tf32"),
    ],
)
def test_a_module_is_judged_in_full_float32_whatever_the_user_has_set(own_flags, choose):
    choose()
    backends.cudnn.deterministic = True
    assert flags_in_forward() == (["ieee"] * 4, ["highest", False], (True, False, False))


def test_the_flags_come_back_on_a_pytorch_that_has_no_raw_values(own_flags, monkeypatch):
    read = torch._C._get_fp32_precision_getter
    monkeypatch.setattr(torch._C, "_get_fp32_precision_getter", lambda x, y: read(x, y))
    backends.cudnn.allow_tf32, backends.mkldnn.matmul.fp32_precision = True, "none"
    before = flags()
    with exact_arithmetic():
        assert flags() != before
    assert flags() == before


def test_determinism_reaches_the_module(own_flags, monkeypatch):
    backends.cudnn.benchmark = True
    assert flags_in_forward()[2] == (False, True, False)
    monkeypatch.setenv("JAXDEF_DETERMINISTIC", "1")
    assert flags_in_forward()[2] == (True, False, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_frozen_module_gets_inputs_like_its_constants():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.Flatten()).double().eval()
    frozen = torch.jit._freeze.freeze(torch.jit._script.script(module))
    assert not list(frozen.parameters())
    assert_same(scores_and_jacobians(frozen), scores_and_jacobians(module))


@pytest.mark.parametrize("rooms", [(2, 99), (99, 3), (4, 1)])
def test_a_batch_is_halved_until_it_fits(rooms):
    module = Net(*rooms)
    assert_same(scores_and_jacobians(module), reference(0))
    assert module.sizes[-1] <= min(rooms)


def test_a_batch_that_did_not_fit_is_not_tried_again():
    defense = as_defense(module := Net(room=2))
    jax.block_until_ready(defense(KEYS[0], IMAGES))
    assert module.sizes[-6:] == [7, 4, 2, 2, 2, 1]
    assert defense._bridge.traits((4, 6, 3)).channels_last
    module.sizes.clear()
    jax.block_until_ready(defense(KEYS[0], IMAGES))
    assert module.sizes == [2, 2, 2, 1]


def test_a_host_module_gets_small_batches_from_an_accelerator_and_keeps_its_draws(monkeypatch):
    expected = reference(0.3)
    monkeypatch.setattr(memory, "on_cpu", lambda: False)
    monkeypatch.setattr(memory, "_CPU_IMAGES", 3)
    assert_same(scores_and_jacobians(Net(noise=0.3)), expected)
    jaxdef.predict(module := Net(), IMAGES)
    assert max(module.sizes) == 3


@pytest.mark.parametrize("rooms", [(0, 99), (99, 0)])
def test_running_out_of_memory_is_not_taken_for_a_lack_of_gradients(rooms):
    defense = as_defense(module := Net(*rooms))
    with pytest.raises(jaxdef.InputError, match=r"^the module runs out of memory on cpu"):
        jaxdef.run(attacks.Auto(), defense, IMAGES, np.zeros(7, int), Linf(0.1))
    module.room = module.room_back = 99
    assert why_no_gradient(defense, IMAGES.shape[1:]) is None


def test_dlpack_gives_what_the_host_gives(monkeypatch):
    builds = Net, lambda: Net(noise=0.3), lambda: Net(2, 1)
    expected, given = [reference(0), reference(0.3), reference(0)], set()
    assert not dlpack.shares_memory(torch.device("cpu"))
    monkeypatch.setattr(callback, "shares_memory", dlpack.passes_trial)
    monkeypatch.setattr(runner, "as_tensor", lambda x: given.add(type(x)) or torch.as_tensor(x))
    for build, theirs in zip(builds, expected, strict=True):
        assert_same(scores_and_jacobians(build().to(DEVICE)), theirs)
    defense = as_defense(module := Net().to(DEVICE))
    jaxdef.predict(defense, IMAGES)
    given.clear()
    module.room = 0
    with pytest.raises(jaxdef.InputError, match="out of memory"):
        map_images(defense, IMAGES, KEYS[0])  # `predict` would try the module first, on the host.
    assert given == {torch.Tensor}


def test_dlpack_is_not_used_for_another_device_or_if_it_fails(monkeypatch):
    assert not dlpack.passes_trial(torch.device("cuda", 7))
    monkeypatch.delattr(torch, "from_dlpack")
    assert not dlpack.passes_trial.__wrapped__(torch.device("cpu"))
