"""The binarisation test, on tiny models whose gradients are known to be sound or useless."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom

import jaxdef
from jaxdef.auto.planted import run_attack_test
from jaxdef.auto.planted.in_jax import JaxLayers
from jaxdef.auto.planted.readout import can_separate, fit_readout
from jaxdef.engine.run import _problem
from jaxdef.search.attempt import attempt
from jaxdef.search.conclusive import AttackTest, LateBreaks
from jaxdef.search.settings import Settings

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.random((4, 4, 4, 3), np.float32)
FIRST, LAST, BIAS = (GENERATOR.normal(size=x).astype(np.float32) for x in [(48, 32), (32, 3), 3])
THREAT, PGD = jaxdef.Linf(0.03), jaxdef.attacks.PGD(steps=10)


def features(images):
    return jnp.tanh((images.reshape(len(images), -1) - 0.5) @ FIRST / 2)


def network(images):
    return features(images) @ LAST + 50 * BIAS


def rounded(images):
    return network(jnp.round(255 * images) / 255)


def attack_test_of(model, attack=lambda problem: attempt(problem, problem.judge.open), **options):
    labels = jaxdef.predict(model, IMAGES).label
    settings = Settings(allow=["zero-gradient", "one-draw"])
    problem = _problem(PGD, model, IMAGES, labels, THREAT, None, None, settings)
    unbroken = attempt(problem, np.zeros(0, int))
    return run_attack_test(problem, unbroken, attack, **{"has_cut": True, "steps": 0} | options)


def test_an_attack_fails_only_if_its_misses_are_significant():
    for planted in (1, 2, 3, 4, 8, 40, 2000):
        for found in range(0, planted + 1, 1 + planted // 50):
            chance = binom.sf(planted - found - 1, planted, 0.1)
            failed = chance < 0.002 and found < 7 / 8 * planted
            assert (AttackTest(planted, found).result == "failed") == failed
    assert AttackTest(skipped="x") + AttackTest(4, 2) + AttackTest(4, 1) == AttackTest(8, 3)


@pytest.mark.parametrize(
    ("broken_at", "left", "arriving"),
    [
        ([0, 10, 51, 190], 18, True),
        ([0, 10, 50, 190], 2, False),  # One late break may be chance.
        ([51, 190], 19, False),  # They are under a tenth of the images at stake.
        ([150, 190], 0, False),
    ],
)
def test_late_breaks(broken_at, left, arriving):
    queries = np.array(broken_at + [200] * left)
    success = np.arange(len(queries)) < len(broken_at)
    assert LateBreaks.among(queries * success, queries, success).still_arriving == arriving


def test_queries_alone_need_a_budget_in_which_breaks_can_begin():
    lull = LateBreaks(late=0, left=12, budget=200)
    assert lull.check(pixel_values=3072, queries_alone=True)
    assert not lull.check(pixel_values=3072, queries_alone=False)
    assert not lull.check(pixel_values=64, queries_alone=True)
    assert not lull._replace(budget=1000).check(pixel_values=3072, queries_alone=True)


def test_one_readout_separates_each_image_from_its_planted_point():
    centres = 20 * GENERATOR.normal(size=(5, 1, 16))
    inner = centres + GENERATOR.normal(size=(5, 30, 16))
    planted = centres[:, 0] + 2 * GENERATOR.normal(size=(5, 16))
    planted[4] = inner[4].mean(0)  # No hyperplane separates a point from those around it.
    assert can_separate(inner, planted).tolist() == [True] * 4 + [False]
    readout = fit_readout(inner[:4], planted[:4], np.array([[1.0, 8, 3]]), random=False)
    logits = readout.logits(inner[:4], np.amax)
    assert not logits.argmax(-1).any()
    assert (readout.logits(planted[:4], np.amax).argmax(-1) == 1).all()
    np.testing.assert_allclose(logits[:, 0, 0] - logits[:, 0, 1], 8 - 3, rtol=1e-3)


def test_the_last_layers_of_a_jax_model_are_those_that_give_its_scores():
    def purified(images):
        return network(images + 0 * jax.grad(lambda x: network(x).sum())(images))

    def pooled(images):
        return images.mean((1, 2))

    for model, expected in [
        (purified, [features(IMAGES)]),
        (lambda x: network(x) + network(1 - x), [features(IMAGES), features(1 - IMAGES)]),
        (pooled, [pooled(IMAGES)]),
    ]:
        found = JaxLayers(jaxdef.adapters.as_defense(model), Settings()).read(IMAGES)
        np.testing.assert_allclose([x.features for x in found], expected, atol=1e-5)


def test_pgd_passes_on_a_smooth_model_and_fails_behind_rounding():
    assert attack_test_of(network) == AttackTest(4, 4)
    assert attack_test_of(rounded) == AttackTest(4, 0)


def test_the_test_is_skipped_with_a_reason():
    assert "short" in attack_test_of(network, has_cut=False).skipped
    assert "planted in fewer" in attack_test_of(lambda x: network(0 * x)).skipped


@pytest.mark.parametrize(("kind", "found"), [("purifier", 4), ("vote", 0)])
def test_a_pytorch_module_is_changed_only_while_it_is_tested(kind, found):
    torch = pytest.importorskip("torch")

    class Defended(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.nn.Linear(32, 3)
            self.last.load_state_dict({"weight": torch.tensor(LAST.T), "bias": torch.tensor(BIAS)})

        def network(self, x):
            return self.last(torch.tanh((x.flatten(1) - 0.5) @ torch.tensor(FIRST) / 2))

        def forward(self, x):
            if kind == "vote":
                votes = torch.stack([self.network(x * gain).argmax(1) for gain in (0.99, 1, 1.01)])
                return torch.nn.functional.one_hot(votes, 3).float().mean(0)
            # If the first call's logits were replaced too, this shift would spoil the features.
            shift = self.network(torch.full_like(x, 0.5)).detach().numpy() - BIAS
            return self.network(x + float(np.abs(shift).max()))

    module = Defended().eval()
    assert attack_test_of(module) == AttackTest(4, found)
    assert not module.last._forward_hooks
