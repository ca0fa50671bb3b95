"""The search runs on a copy of the model. Whatever the copy gets wrong, the verdicts do not."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, Linf, attacks
from jaxdef.cli import main
from jaxdef.compiler import has_hard_steps_between_layers
from jaxdef.search.search_copy import SearchCopy
from jaxdef.testing.toy import toy_problem
from tests.compiler.support import needs_kernels, normal

WEIGHTS = np.float32([[1, -1]] * 16) / 16
IMAGES, LABELS = np.full((3, 4, 4, 1), 0.6, np.float32), np.zeros(3, int)


def brightness(threshold):
    """Class 1 below this mean, so that the least L∞ change of IMAGES is 0.6 less it."""
    return jaxdef.Classifier(_brightness, np.float32(threshold))


def _brightness(threshold, x):
    return (x.reshape(len(x), -1) - threshold) @ WEIGHTS


def search_on(monkeypatch, copy):
    monkeypatch.setattr(SearchCopy, "optimised", lambda *_: SearchCopy(copy, True))


def test_a_success_within_rounding_of_the_boundary_is_nudged_over_it(monkeypatch):
    search_on(monkeypatch, brightness(0.50005))
    monkeypatch.setattr("jaxdef.search.attempt.SearchCopy", None)  # There is no second search.
    outcome = jaxdef.run(
        attacks.RayS(queries=40, tolerance=1e-5), brightness(0.5), IMAGES, LABELS, Linf()
    )
    assert outcome.success.all()
    np.testing.assert_allclose(outcome.distance, 0.1, rtol=1e-3)


def test_a_success_that_only_the_copy_saw_is_searched_again_on_the_model(monkeypatch):
    search_on(monkeypatch, brightness(0.58))
    attack = attacks.BIM(steps=20, step_size=0.011)
    wide, narrow = (
        jaxdef.run(attack, brightness(0.5), IMAGES, LABELS, Linf(x)) for x in (0.2, 0.05)
    )
    assert wide.success.all() and narrow.correct.all()
    np.testing.assert_allclose(wide.distance, 0.11, rtol=1e-4)


def test_apgd_t_aims_at_the_wrong_classes_in_the_order_of_their_clean_scores():
    scores, attack = np.float32([3, 9, 5, 1, 5, 7]), attacks.APGDT(steps=1, classes=4, restarts=2)
    model = jaxdef.Classifier(lambda scores, x: scores + 0 * x.sum((1, 2, 3))[:, None], scores)
    task = jaxdef.Task(IMAGES[0], jaxdef.Untargeted(1), L2(1), IMAGES[:0], 6)
    key = jax.random.key(0)
    state, step, targets = attack.init(key, task), jax.jit(type(attack).step), []
    while not attack.done(task, state):
        targets.append(int(state.target))
        state, _ = step(attack, jaxdef.Objective(task, key, model, key), state)
    assert targets[1::2] == [5, 2, 4, 0] * 2


@pytest.mark.slow
def test_auto_restarts_only_on_the_images_that_it_has_all_but_broken():
    images = np.float32([0.601, 0.602, 0.7, 0.8, 0.55])[:, None, None, None] + 0 * IMAGES[:1]
    auto = attacks.Auto(steps=5, queries=25, sweep_images=0, apart_images=0)
    passes = jaxdef.run(auto, brightness(0.5), images, np.zeros(5, int), Linf(0.1)).passes
    assert ("short-anneal", 4, 0) in passes and ("long-anneal", 2, 0) in passes


def test_a_pytorch_module_is_searched_compiled_in_bfloat16_and_through_its_hard_steps():
    torch = pytest.importorskip("torch")
    toy, images, _ = toy_problem(8)

    class Rounding(torch.nn.Module):
        def forward(self, x):
            rounded = (x.permute(0, 2, 3, 1).flatten(1) * 64).round() / 64
            return (rounded - 0.5) @ torch.tensor(np.asarray(toy.weights))

    arguments = Rounding(), images, jaxdef.predict(Rounding(), images).label, Linf(0.3)
    blind = jaxdef.run(attacks.BIM(steps=10), *arguments, allow="zero-gradient")
    seeing = jaxdef.run(
        attacks.Adaptive(base=attacks.BIM(steps=10)), *arguments, precision="bfloat16"
    )
    assert not blind.success.any() and seeing.success.all()
    assert seeing.modules == (
        "Rounding was compiled to JAX for the search, and judged in PyTorch.",
    )


def test_the_report_says_why_a_module_was_not_compiled(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Branching(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.flatten(1) if x.min() >= 0 else -x.flatten(1))\n"
        "def build():\n"
        "    return Branching(784, 10)\n"
    )
    flags = f"--data sample --limit 4 --attacks fgsm --norm linf --eps 0.1 --out {tmp_path}/run"
    main(f"evaluate --model {tmp_path}/model.py:build {flags}".split())
    (sentence,) = json.loads((tmp_path / "run/run.json").read_text())["details"]["modules"]
    assert sentence.startswith("Branching ran in PyTorch") and "image" in sentence
    assert "Branching ran in PyTorch" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def _two_layers(activation, kernels, x):
    hidden = jax.lax.conv(jnp.sign(x - 0.5).transpose(0, 3, 1, 2), kernels[0], (1, 1), "SAME")
    return activation(hidden / 3 - 2).reshape(len(x), -1) @ kernels[1]


@needs_kernels
@pytest.mark.parametrize(
    ("activation", "rewritten"), [(jnp.floor, False), (jax.nn.leaky_relu, True)]
)
def test_a_network_whose_arithmetic_is_exact_is_searched_as_given(activation, rewritten):
    kernels = np.sign(normal(32, 32, 3, 3)), normal(32 * 64, 10)
    model = jaxdef.Classifier(partial(_two_layers, activation), kernels)
    assert SearchCopy.optimised(model, normal(4, 8, 8, 32) + 0.5).rewrite == rewritten


def test_a_hard_step_before_or_after_all_layers_needs_no_comparison():
    def has_steps(function):
        return has_hard_steps_between_layers(jax.make_jaxpr(function)(jnp.eye(2)))

    assert not has_steps(lambda x: (jax.nn.relu(x.round() @ x) @ x).argmax())
    assert has_steps(lambda x: (x @ x).astype(int) @ x)
    assert has_steps(lambda x: jax.lax.map(jnp.sign, x @ x) @ x)


@pytest.mark.parametrize(
    ("activation", "is_hard"),
    [
        (jax.nn.leaky_relu, False),
        (jax.nn.elu, False),
        (jax.nn.hard_tanh, False),
        (lambda x: jnp.where(x > 0, x, x * jnp.eye(2)), False),
        (lambda x: jnp.where(x > 0, x * (1 / x), 0), True),
        (lambda x: jnp.where(jnp.greater_equal(6, x), x, 6), False),
        (lambda x: jnp.where(x > 0, 1.0, -1.0), True),
        (lambda x: jnp.where(x > 1, x, x / 2), True),
        (lambda x: jnp.where(x.T > 0, x, 0), True),
        (lambda x: jnp.where(x > x.mean(), x, 0), True),
        (lambda x: jax.nn.leaky_relu(jnp.floor(x)), True),
    ],
)
def test_a_choice_between_branches_that_meet_is_no_hard_step(activation, is_hard):
    traced = jax.make_jaxpr(lambda x: activation(x @ x) @ x)(jnp.eye(2))
    assert has_hard_steps_between_layers(traced) == is_hard


def test_an_attack_s_state_may_widen_its_type_in_the_first_step():
    class Walk(attacks.BIM):
        def init(self, key, task):
            return super().init(key, task), 0

        def step(self, objective, state):
            inner, probe = super().step(objective, state[0])
            return (inner, state[1] + 0.5), probe

        def done(self, task, state):
            return state[1] >= 2

        def result(self, task, state):
            return super().result(task, state[0])

    examples = jaxdef.craft(Walk(step_size=0.01), brightness(0.5), IMAGES, LABELS, Linf(0.1))
    np.testing.assert_allclose(examples, 0.56, rtol=1e-5)


@pytest.mark.slow
def test_a_float64_model_runs_under_jax_s_context_for_it():
    with jax.enable_x64(True):
        model = jaxdef.Classifier(_brightness, np.float64(0.5))
        for attack in (attacks.PGD(), attacks.RayS(queries=40)):
            assert jaxdef.run(attack, model, IMAGES, LABELS, Linf(0.2)).success.all()
