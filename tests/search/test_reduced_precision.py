"""When a search runs in bfloat16 or TF32, and that it then loses no break."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import attacks, defenses
from jaxdef.engine.run import _problem
from jaxdef.search import reduced_precision
from jaxdef.search.problem import Problem
from jaxdef.search.settings import Settings
from tests.compiler.support import needs_kernels, normal

IMAGES = np.random.default_rng(0).uniform(0.2, 0.8, (32, 4, 4, 3)).astype(np.float32)
LAYERS = normal(48, 48) / 7, normal(48, 48, seed=1) / 7, normal(48, 2)
THREAT, ATTACK = jaxdef.Linf(0.1), attacks.BIM(steps=5)


def linear(weights, x):
    """A linear model, whose second layer reads its features with an offset that later cancels."""
    (first, second, head), offset = weights
    features = (x.reshape(len(x), -1) - 0.5) @ first + offset
    return (features @ second - offset * second.sum(0)) @ head


def model(offset=0.0, apply=linear):
    return jaxdef.Classifier(apply, (LAYERS, np.float32(offset)))


def near_the_limit():
    """Images whose margins lie within 0.2% of what the threat can remove, and which can fall."""
    slope = (np.float64(LAYERS[0]) @ LAYERS[1] @ LAYERS[2]) @ [1, -1]
    shares = np.linspace(0.998, 1.002, len(IMAGES))
    rows = IMAGES.reshape(len(IMAGES), -1) / 4 - 0.125
    wanted = shares * THREAT.eps * np.abs(slope).sum()
    rows = rows + np.outer(wanted - rows @ slope, np.sign(slope)) / np.abs(slope).sum()
    return np.float32(rows + 0.5).reshape(IMAGES.shape), np.zeros(len(IMAGES), int), shares < 1


@pytest.fixture(autouse=True)
def bfloat16_pays(monkeypatch):
    monkeypatch.setattr(reduced_precision, "has_bfloat16_kernels", lambda: True)
    monkeypatch.setattr(reduced_precision, "has_tensorfloat32", lambda: False)
    monkeypatch.setattr(reduced_precision, "LEAST_ROUNDED_FLOPS", 0)


@pytest.fixture
def searches(monkeypatch):
    """Each search's precision and number of images."""
    made, search = [], Problem.search

    def recorded(problem, numbers, *more, **options):
        if len(numbers):
            made.append((problem.settings.precision == "bfloat16", len(numbers)))
        return search(problem, numbers, *more, **options)

    monkeypatch.setattr(Problem, "search", recorded)
    return made


@pytest.mark.parametrize(("offset", "precision"), [(0, "bfloat16"), (3000, "float32")])
def test_exactly_the_images_within_reach_are_broken(offset, precision):
    images, labels, can_fall = near_the_limit()
    arguments = ATTACK, model(offset), images, labels, THREAT
    outcome = jaxdef.run(*arguments)
    assert outcome.precision == precision
    if offset:  # Even float32 then rounds some margins across zero.
        can_fall = jaxdef.run(*arguments, precision="float32").success
    assert 8 < can_fall.sum() < 24
    np.testing.assert_array_equal(outcome.success, can_fall)


@pytest.mark.parametrize("offset", [0, 30_000])
def test_tensorfloat32_is_a_gpus_default_and_loses_no_break(monkeypatch, offset):
    monkeypatch.setattr(reduced_precision, "has_tensorfloat32", lambda: True)
    arguments = ATTACK, model(offset), *near_the_limit()[:2], THREAT
    outcome, exact = (jaxdef.run(*arguments, precision=x) for x in ("auto", "float32"))
    assert exact.success.any() and not exact.success.all()
    np.testing.assert_array_equal(outcome.success, exact.success)
    assert offset or outcome.precision == "tensorfloat32"


def test_after_tensorfloat32_only_images_within_its_error_are_searched_again():
    images, labels, _ = near_the_limit()
    problem = _problem(ATTACK, model(), images, labels, THREAT, None, None, Settings())
    seen = reduced_precision.SeenScores(reduced_precision.in_precision(problem, "tensorfloat32"))
    seen._scores[:, 0], seen._searched[:] = (np.arange(len(images)) + 0.5) / 1000, True
    seen._error = lambda _: 0.001
    rounds = seen.near_misses(np.ones(len(images), bool), seen)
    assert [x.tolist() for x in rounds] == [[0, 1, 2]]


class Gated(jaxdef.Defense):
    """It rejects images far along one direction. Its gate has an offset, and its scores do not."""

    weights: tuple
    direction: np.ndarray

    def __call__(self, key, images):
        (first, second, _), offset = self.weights
        along = linear(((first, second, self.direction), offset), images)
        return model()(key, images).gate(1 - along[:, 0] ** 2)


def test_a_gate_that_bfloat16_would_blur_costs_no_break():
    defense = Gated((LAYERS, np.float32(3000)), normal(48, 2, seed=2) / 2)
    attack = attacks.Adaptive(base=attacks.BIM(), gates="orthogonal")
    labels = jaxdef.predict(model(), IMAGES).label
    exact, by_default = (
        jaxdef.run(attack, defense, IMAGES, labels, jaxdef.Linf(0.03), precision=x).success
        for x in ("float32", "auto")
    )
    assert exact.any()
    np.testing.assert_array_equal(by_default, exact)


def test_clear_failures_are_not_searched_again(searches):
    images, labels, _ = near_the_limit()
    assert not jaxdef.run(ATTACK, model(), images, labels, jaxdef.Linf(0.05)).success.any()
    assert searches == [(True, len(images))]


def test_more_images_are_searched_again_while_float32_does_better():
    images, labels, _ = near_the_limit()
    problem = _problem(ATTACK, model(), images, labels, THREAT, None, None, Settings())
    clean = np.asarray(problem.judge.clean.scores) @ [1, -1]

    def seen(shares):
        scores = reduced_precision.SeenScores(problem)
        scores._scores[:, 0], scores._searched[:] = clean * shares / (1 + shares), True
        scores._error = lambda _: 0
        return scores

    def rounds(gain):
        shares = np.arange(len(images)) / 100 + 0.005
        found = seen(shares).near_misses(np.ones(len(images), bool), seen(shares * (1 - gain)))
        return [len(x) for x in found]

    assert rounds(gain=0) == [2]
    assert rounds(gain=1) == [2, 1, 2, 4, 8, 15]


@pytest.mark.parametrize(("offset", "expected"), [(0, [True]), (3000, [True, False])])
def test_craft_starts_again_if_bfloat16_is_too_coarse(searches, offset, expected):
    images, labels, _ = near_the_limit()
    jaxdef.craft(ATTACK, model(offset), images, labels, jaxdef.Linf(0.05))
    assert searches == [(x, len(images)) for x in expected]


def test_craft_spends_only_its_first_batch_on_a_precision_that_is_too_coarse(monkeypatch):
    images, labels, _ = near_the_limit()
    arguments, rounded, search = (ATTACK, model(3000), images, labels, THREAT), [], Problem.search

    def recorded(problem, numbers):
        for done, found in search(problem, numbers):
            rounded.extend(done if problem.settings.precision == "bfloat16" else [])
            yield done, found

    monkeypatch.setattr(Problem, "search", recorded)
    examples = jaxdef.craft(*arguments, batch_size=8)
    assert rounded == list(range(8))
    expected = jaxdef.craft(*arguments, batch_size=8, precision="float32")
    np.testing.assert_array_equal(examples, expected)


class Noisy(jaxdef.Transform):
    def __call__(self, key, images):
        return images + jax.random.normal(key, images.shape) / 100


def starts_in_bfloat16(attack=ATTACK, defense=None, threat=THREAT, precision="auto", **changes):
    settings, labels = Settings(precision=precision), np.zeros(len(IMAGES), int)
    problem = _problem(attack, defense or model(), IMAGES, labels, threat, None, None, settings)
    return reduced_precision.first_precision(problem.replace(**changes), len(IMAGES)) == "bfloat16"


def test_the_default_is_bfloat16_only_where_it_is_safe(monkeypatch):
    def quantised(weights, x):
        return jnp.round(x.reshape(len(x), -1) @ weights[0][0] * 8) @ weights[0][2]

    def probabilities(weights, x):
        return jax.nn.softmax(linear(weights, x))

    def leaky(weights, x):
        return jax.nn.leaky_relu(x.reshape(len(x), -1) @ weights[0][0]) @ weights[0][2]

    assert starts_in_bfloat16()
    assert starts_in_bfloat16(defense=model(apply=leaky))
    assert starts_in_bfloat16(attacks.FMN(), precision="bfloat16")
    assert not starts_in_bfloat16(precision="float32")
    assert not starts_in_bfloat16(narrow=True)
    assert not starts_in_bfloat16(attacks.FMN())
    assert not starts_in_bfloat16(attacks.Square(), precision="bfloat16")
    assert not starts_in_bfloat16(threat=jaxdef.Linf(0.1 / 255))
    assert not starts_in_bfloat16(threat=jaxdef.L2(1 / 255))
    assert not starts_in_bfloat16(defense=model(apply=quantised))
    assert not starts_in_bfloat16(defense=model(apply=probabilities))
    assert not starts_in_bfloat16(defense=defenses.Preprocess(Noisy(), model()))
    monkeypatch.setattr(reduced_precision, "LEAST_ROUNDED_FLOPS", 1e6)
    assert not starts_in_bfloat16()


def test_a_cached_result_is_keyed_by_what_the_default_means_on_this_machine(monkeypatch):
    names = "auto", "float32", "bfloat16"
    assert len({reduced_precision.on_this_machine(x) for x in names}) == 3
    with_kernels = reduced_precision.on_this_machine("auto")
    monkeypatch.setattr(reduced_precision, "has_bfloat16_kernels", lambda: False)
    assert reduced_precision.on_this_machine("auto") == "float32" != with_kernels


def test_perturb_rounds_only_if_asked():
    def examples(**options):
        arguments = model(), jax.random.key(0), IMAGES, np.zeros(len(IMAGES), int), jaxdef.L2(0.1)
        return jaxdef.perturb(attacks.FGSM(), *arguments, **options)

    assert 1e-6 < np.abs(examples(precision="bfloat16") - examples()).max() < 1e-3


@pytest.mark.parametrize("gain", [1, 1e4])
@needs_kernels
def test_a_module_whose_gradient_bytes_would_ruin_is_searched_in_float32(
    monkeypatch, searches, gain
):
    """One channel has a huge gradient, which leads only to a dead unit and so is lost."""
    torch = pytest.importorskip("torch")
    from jaxdef.adapters.pytorch import verification

    monkeypatch.setattr(verification, "has_bfloat16_kernels", lambda: True)
    monkeypatch.setattr(verification, "LEAST_ROUNDED_FLOPS", 0)
    torch.manual_seed(0)
    nn = torch.nn
    first, second, head = nn.Linear(48, 64), nn.Linear(64, 64), nn.Linear(64, 2)
    module = nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.Tanh(), head)
    with torch.no_grad():
        first.bias[0], second.bias[0], second.weight[0, 1:] = -100, 0, 0
        second.weight[0, 0] = 4
        head.weight[:, 0] *= gain
    planes = torch.tensor(IMAGES).permute(0, 3, 1, 2).requires_grad_()
    (gradient,) = torch.autograd.grad((module(planes) @ torch.tensor([-1.0, 1])).sum(), planes)

    def right_signs(**options):
        labels = np.zeros(len(IMAGES), int)
        examples = jaxdef.craft(attacks.FGSM(), module, IMAGES, labels, THREAT, **options)
        return (np.sign(examples - IMAGES) == gradient.permute(0, 2, 3, 1).sign().numpy()).mean()

    assert right_signs() > 0.95 and searches == [(gain == 1, len(IMAGES))]
    if gain > 1:
        assert right_signs(precision="bfloat16") < 0.7


@pytest.mark.parametrize("gain", [1, 1e4])
@needs_kernels
def test_a_long_search_tests_a_jax_models_gradient_too(monkeypatch, searches, gain):
    def network(weights, x):
        first, second, head = weights
        features = (x.reshape(len(x), -1) @ first).at[:, 0].multiply(0)
        return jnp.tanh(features @ second) @ head

    first, second, head = map(np.copy, LAYERS)
    second[:, 0], second[0, 0] = 0, 4
    head[0] *= gain
    monkeypatch.setattr(reduced_precision, "_WORTH_TESTING", 0)
    classifier = jaxdef.Classifier(network, (first, second, head))
    jaxdef.craft(attacks.FGSM(), classifier, IMAGES, np.zeros(len(IMAGES), int), THREAT)
    assert searches == [(gain == 1, len(IMAGES))]
