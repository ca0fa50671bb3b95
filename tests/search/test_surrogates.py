"""`Auto` on a defense's surrogates: their order, their budgets, and who gives the verdict."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks, defenses
from jaxdef.adapters import as_defense
from jaxdef.adapters.pytorch import Surrogate
from jaxdef.auto.costs import within_budget
from jaxdef.auto.draws import noise_to_signal
from jaxdef.auto.surrogate_passes import _Candidate, _turns, attack_surrogates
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


@pytest.mark.slow
def test_a_network_behind_a_secret_shuffle_is_attacked_on_the_shuffled_image():
    order = np.random.default_rng(0).permutation(48)

    def shuffle(x):
        return x.reshape(len(x), -1)[:, order].reshape(x.shape)

    scores = linear(WEIGHTS, shuffle(IMAGES.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1))
    distances = np.ptp(scores, 1) / np.ptp(WEIGHTS, 1).sum()
    radius = float(np.sort(distances)[12:14].mean())
    outcome = jaxdef.run(QUICK, behind(shuffle), IMAGES, scores.argmax(1), Linf(radius))
    assert outcome.passes[0] == ("short-apgd-ce-on-bpda", 16, 13)
    assert "short-apgd-ce-on-views" in dict(outcome.remedies)
    assert (outcome.success == (distances < radius)).all()


def test_surrogates_serve_l2_and_targets():
    distances = np.ptp(SCORES, 1) / np.linalg.norm(np.ptp(WEIGHTS, 1))
    radius = float(np.sort(distances)[12:14].mean())
    module = behind(lambda x: np.round(x * 4096) / 4096)
    outcome = jaxdef.run(QUICK, module, IMAGES, LABELS, jaxdef.L2(radius), targets=1 - LABELS)
    assert outcome.passes[0] == ("short-mim-on-inner", 16, 13)
    assert (outcome.success == (distances < radius)).all()


def test_an_unbuilt_surrogate_is_reported_and_auto_in_a_cascade_is_tested(monkeypatch):
    def fail(*_):
        raise NotImplementedError("no rule")

    module = behind(lambda x: np.round(x * 4096) / 4096)
    monkeypatch.setattr("jaxdef.adapters.pytorch.mending.fitted_network.compile_unverified", fail)
    cascade = attacks.Cascade({"auto": QUICK})
    outcome = jaxdef.run(cascade, module, IMAGES, LABELS, Linf(RADIUS))
    assert "the surrogate `inner` could not be built (NotImplementedError" in outcome.findings[1]
    assert (outcome.success == (DISTANCES < RADIUS)).all()
    assert outcome.attack_test.result == "passed"


def test_a_break_that_only_the_naive_attack_finds_is_counted(monkeypatch):
    def do_nothing(passes, queries_follow=False):
        passes.cascade.run_pass("none", attacks.BIM(steps=10), np.zeros(0, int), 0)
        passes.remedies["none"] = "nothing"

    monkeypatch.setattr("jaxdef.auto.passes.Passes.run_gradients", do_nothing)
    monkeypatch.setattr("jaxdef.auto.passes.Passes.run_queries", lambda _: None)
    model, auto = jaxdef.Classifier(linear, WEIGHTS), QUICK.replace(side_work="all")
    outcome = jaxdef.run(auto, model, IMAGES, LABELS, Linf(RADIUS))
    assert outcome.naive == (3, 16) and outcome.passes[-1] == ("naive", 16, 13)
    assert (outcome.success == (DISTANCES < RADIUS)).all()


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


@pytest.mark.parametrize(("costly_breaks", "later_steps"), [(0, []), (1, [30]), (4, [90])])
def test_a_costly_surrogate_comes_last_and_earns_its_longer_attack(
    monkeypatch, costly_breaks, later_steps
):
    monkeypatch.setattr(_Candidate, "search_copy", True)
    judge = judge_of(as_defense(lambda x: linear(WEIGHTS, x)), 100)
    problem = SimpleNamespace(
        judge=judge, images=judge.images, settings=Settings(), threat=jaxdef.Linf(0.1)
    )
    severity, log = np.zeros(100), []
    best = SimpleNamespace(
        problem=problem, severity=severity, unbroken=lambda: np.flatnonzero(severity == 0)
    )
    breaks = {"short-mim-on-inner": 80, "short-apgd-ce-on-mended": costly_breaks}

    def run(step, numbers):
        log.append((step.name, step.attack.base.steps))
        severity[numbers[: breaks.get(step.name, 0)]] = 1
        return SimpleNamespace(vanished=False)

    surrogates = [
        Surrogate(x, "", cost, False, None) for x, cost in (("inner", 1), ("mended", 100))
    ]
    attack_surrogates(attacks.Auto(), best, surrogates, run, rounds=2)
    assert [name for name, _ in log[:3]] == [
        *("short-mim-on-inner", "apgd-ce-on-inner", "short-apgd-ce-on-mended")
    ]
    assert [steps for _, steps in log[3:]] == later_steps


def test_the_noise_of_a_gradient_is_measured_against_its_mean():
    noise = np.random.default_rng(0).standard_normal((8, 20_000))
    assert noise_to_signal(1 + 3 * noise) == pytest.approx(9, rel=0.1)
    assert noise_to_signal(np.ones((8, 4))) == 0 and noise_to_signal(noise) > 100


def test_a_costly_model_gets_fewer_steps_and_queries():
    cheap, costly = (within_budget(attacks.Auto(), cost) for cost in (0.5, 60))
    assert (cheap.steps, cheap.queries, costly.steps, costly.queries) == (100, 10_000, 25, 200)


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
