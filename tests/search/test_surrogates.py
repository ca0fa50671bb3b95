"""`Auto` on a defense's surrogates: their order, their budgets, and who gives the verdict."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks, defenses
from jaxdef.adapters import as_defense
from jaxdef.auto.costs import SideBudget, within_budget
from jaxdef.auto.draws import noise_to_signal
from jaxdef.auto.surrogate_passes import _Candidate, _turns
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream
from jaxdef.search.problem import make_goals
from jaxdef.search.settings import Settings

QUICK = attacks.Auto(effort="quick", steps=50, queries=25, sweep_images=0, apart_images=0)
WEIGHTS = np.random.default_rng(0).standard_normal((48, 2), np.float32)
IMAGES = np.random.default_rng(1).uniform(0.3, 0.7, (16, 4, 4, 3)).astype(np.float32)


def linear(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


SCORES = linear(WEIGHTS, IMAGES)
LABELS = SCORES.argmax(1)
# The L∞ distance to the boundary, and a radius that is far from every image's.
DISTANCES = np.ptp(SCORES, 1) / np.ptp(WEIGHTS, 1).sum()
RADIUS = float(np.sort(DISTANCES)[12:14].mean())


def behind(step):
    """The linear model in PyTorch, behind a step in NumPy."""
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(48, 2)
    layer.weight.data = torch.tensor(WEIGHTS.reshape(4, 4, 3, 2)).permute(3, 2, 0, 1).flatten(1)
    layer.bias.data = -0.5 * layer.weight.data.sum(1)

    class Defended(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = torch.nn.Sequential(torch.nn.Flatten(), layer)

        def forward(self, x):
            return self.network(torch.tensor(step(x.detach().numpy())))

    return Defended()


def test_a_module_that_leaves_pytorch_loses_exactly_the_images_that_its_network_would():
    module = behind(lambda x: np.round(x * 4096) / 4096)
    outcome = jaxdef.run(QUICK.replace(sweep_images=16), module, IMAGES, LABELS, Linf(RADIUS))
    assert (outcome.success == (DISTANCES < RADIUS)).all()
    assert (
        outcome.passes[0] == ("short-mim-on-inner", 16, 13)
        and not outcome.queries[outcome.success].any()
    )
    assert (
        "NumPy" in outcome.findings[0] and "alone" in dict(outcome.remedies)["short-mim-on-inner"]
    )
    assert outcome.naive == (16, 16) and outcome.threat_model == "adaptive"
    radii, correct = outcome.sweep.T[:2]
    np.testing.assert_allclose(correct, (radii[:, None] < DISTANCES).mean(1), atol=1 / 16)


def test_fooling_a_surrogate_breaks_nothing():
    binary = IMAGES[:2].round()
    labels = linear(WEIGHTS, binary).argmax(1)
    outcome = jaxdef.run(QUICK, behind(np.round), binary, labels, Linf(0.4))
    assert outcome.passes[0][0].endswith("-on-inner") and outcome.correct.all()
    assert not outcome.vanished.any()


def test_the_classifier_inside_a_jax_defense_is_attacked_where_the_defense_misleads():
    class Contrary(jaxdef.Transform):
        def __call__(self, key, images):
            return jax.lax.stop_gradient(2 * images) - images

    defense = defenses.Preprocess(Contrary(), jaxdef.Classifier(linear, WEIGHTS))
    task = IMAGES[:2], LABELS[:2], Linf(0.2)
    outcome = jaxdef.run(QUICK, defense, *task, allow=["zero-gradient"])
    assert outcome.passes[0][2] == 0 and outcome.passes[-1] == ("short-mim-on-inner", 2, 2)


def test_the_budget_goes_to_the_surrogate_that_breaks_most_for_its_cost():
    left, order = set(range(200)), []
    breaks = {"poor": lambda x: False, "good": lambda x: x % 10, "costly": lambda x: False}
    costs = {"poor": 1, "good": 2, "costly": 50}
    candidates = [_Candidate(SimpleNamespace(name=x, cost=costs[x]), None, None) for x in costs]
    for candidate in candidates:
        candidate.search_copy = True
    best = SimpleNamespace(unbroken=lambda: np.array(sorted(left)))
    for candidate, numbers in _turns(candidates, best):
        broken = set(filter(breaks[candidate.surrogate.name], numbers))
        left -= broken
        candidate.tried += len(numbers)
        candidate.broken += len(broken)
        order.append((candidate.surrogate.name, len(numbers)))
    assert order[:3] == [("poor", 32), ("good", 16), ("good", 184)]
    assert sum(count for name, count in order if name == "costly") == 20


def test_the_noise_of_a_gradient_is_measured_against_its_mean():
    noise = np.random.default_rng(0).standard_normal((8, 20_000))
    assert noise_to_signal(1 + 3 * noise) == pytest.approx(9, rel=0.1)
    assert noise_to_signal(np.ones((8, 4))) == 0 and noise_to_signal(noise) > 100


def test_a_costly_model_gets_fewer_steps_and_queries_and_less_side_work():
    cheap, costly = (within_budget(attacks.Auto(), cost) for cost in (0.5, 60))
    assert (cheap.steps, cheap.queries, costly.steps, costly.queries) == (100, 10_000, 25, 200)
    budget = SideBudget(100)
    assert [budget.take(10, 4, 2), budget.take(10, 8, 7), budget.take(10, 8, 2)] == [4, 0, 6]


def judge_of(model, count):
    images = np.zeros((count, 4, 4, 3), np.float32)
    return Judge(model, images, make_goals(np.zeros(count, int), None, count, 2), Settings())


def test_ten_submissions_are_ten_independent_chances():
    generator = np.random.default_rng(0)
    judge = judge_of(jaxdef.BlackBox(lambda x: (generator.random(len(x)) < 0.1) * 1, 2), 1000)
    first = judge.verdicts(judge.images, Stream.JUDGE).label == 1
    share = judge.resubmitted(judge.images, first, 10).mean()
    assert share == pytest.approx(1 - 0.9**10, abs=0.04)


def test_a_module_is_shown_little_padding_and_no_example_twice():
    shown = []
    judge = judge_of(as_defense(behind(lambda x: shown.append(len(x)) or x)), 64)
    first = judge.mean_severity(judge.images, np.arange(4))
    assert max(shown) == 4
    shown.clear()
    assert (judge.mean_severity(judge.images, np.arange(4)) == first).all() and not shown
