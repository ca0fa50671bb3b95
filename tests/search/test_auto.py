"""`Auto`, on models whose weaknesses are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, Linf, attacks, defenses
from jaxdef.attacks.gradient.bpda import with_gradient_of
from jaxdef.auto.honest_scores import labels_follow_scores
from jaxdef.search.judge import Judge
from jaxdef.search.problem import make_goals
from jaxdef.search.settings import Settings
from jaxdef.search.warning_signs import check_radii
from jaxdef.testing.toy import toy_problem

# The weaker attackers have tests of their own.
QUICK = attacks.Auto(steps=20, draws=4, queries=500, sweep_images=0, apart_images=0)
TOY, IMAGES, LABELS = toy_problem(32)


class Noise(jaxdef.Transform):
    def __call__(self, key, images):
        return images + 0.1 * jax.random.normal(key, images.shape)


def names(outcome):
    return [name for name, *_ in outcome.passes]


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        ("bare", "brief-anneal"),
        ("rounding", "short-apgd-ce+bpda"),
        ("noise", "short-apgd-ce+eot"),
        ("threshold", "short-apgd-ce+weighted"),
    ],
)
def test_a_weak_network_falls_behind_each_disguise(network, right, kind, first):
    model = {
        "bare": network,
        "rounding": lambda x: network(None, jnp.round(x * 15) / 15).scores,
        "noise": defenses.Preprocess(Noise(), network),
        "threshold": defenses.Threshold(network, 0.9),
    }[kind]
    outcome = jaxdef.run(QUICK, model, right.pixels, right.labels, Linf(0.25))
    assert names(outcome)[0] == first and outcome.wrong.mean() >= 0.95
    assert any("masked" in note for note in outcome.warnings) == (kind == "rounding")


@pytest.mark.slow
@pytest.mark.parametrize(("threat", "dual"), [(Linf(0.006), 1), (L2(0.035), 2)])
def test_it_breaks_exactly_the_images_that_a_linear_model_allows(threat, dual):
    scores = jaxdef.predict(TOY, IMAGES).scores
    gaps = scores.max(1, keepdims=True) - scores
    norms = np.linalg.norm(TOY.weights.T[LABELS, None] - TOY.weights.T, dual, axis=2)
    nearest = np.where(gaps > 0, gaps / (norms + 1e-9), np.inf).min(1)
    outcome = jaxdef.run(QUICK.replace(sweep_images=32), TOY, IMAGES, LABELS, threat)
    assert 4 < outcome.success.sum() < 28 and (outcome.success == (nearest < threat.eps)).all()
    assert outcome.warnings == () and outcome.distance.max() <= threat.eps * 1.0001
    assert sum(broken for *_, broken in outcome.passes) == outcome.success.sum()
    radii, correct, wrong = outcome.sweep.T[:3]
    np.testing.assert_allclose(radii, np.array([0, 0.25, 0.5, 1, 2]) * threat.eps)
    np.testing.assert_allclose(wrong, (nearest < radii[:, None]).mean(1), atol=2 / 32)
    np.testing.assert_allclose(correct + wrong, 1)


@pytest.mark.slow
def test_many_attacks_do_not_turn_chance_draws_into_successes():
    toy, images, labels = toy_problem(256)
    few = QUICK.replace(steps=5, queries=25, apart_images=None)
    outcome = jaxdef.run(few, toy.replace(error_rate=0.3), images, labels, Linf(1e-6))
    assert len(outcome.passes) > 4 and outcome.wrong.mean() == pytest.approx(0.3, abs=0.09)


def test_an_example_that_often_succeeds_outranks_one_that_is_always_rejected():
    def oracle(images):
        by_chance = generator.random(len(images)) < 0.4
        return np.where(images[:, 0, 0, 0] > 0.5, jaxdef.ABSTAIN, by_chance)

    generator, dark = np.random.default_rng(0), np.zeros((8, 4, 4, 3), np.float32)
    goals, numbers = make_goals(np.zeros(8, int), None, 8, 2), np.arange(8)
    judge = Judge(jaxdef.BlackBox(oracle, 2), dark, goals, Settings())
    assert (judge.mean_severity(dark, numbers) > judge.mean_severity(dark + 1, numbers)).all()


@pytest.mark.slow
def test_a_break_that_only_a_smaller_radius_finds_is_in_the_record():
    def blind_when_far(images):
        far = jnp.abs(images - 0.5).max((1, 2, 3)) > 0.06
        return jnp.where(far[:, None], jnp.float32([9, 0]), near(images))

    def near(images):
        return jnp.stack([jnp.full(len(images), 0.001), (images - 0.5).mean((1, 2, 3))], 1)

    grey, auto = (
        np.full((4, 4, 4, 3), 0.5, np.float32),
        QUICK.replace(sweep_images=4, queries=25, effort="quick", steps=50),
    )
    outcome = jaxdef.run(auto, blind_when_far, grey, np.zeros(4, int), Linf(0.2))
    assert outcome.success.all() and outcome.passes[-1] == ("smaller radii", 4, 4)


def _linear(slope, images):
    """Its gradient is `slope` times the true one."""
    pixels = with_gradient_of(images, slope * images)
    return (pixels.reshape(len(images), -1) - 0.5) @ TOY.weights


HONEST, CONTRARY = (jaxdef.Classifier(_linear, slope) for slope in (1.0, -1.0))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "full"), [(HONEST, False), (CONTRARY, True)])
def test_a_query_attack_that_only_comes_nearer_is_given_its_full_budget(model, full):
    outcome = jaxdef.run(QUICK, model, IMAGES[:8], LABELS[:8], Linf(1e-4))
    assert ("square" in names(outcome)) == full and not outcome.success.any()


@pytest.mark.slow
def test_a_misleading_gradient_is_exposed_and_the_query_attacks_take_over():
    auto = QUICK.replace(queries=2000, sweep_images=32)
    outcome = jaxdef.run(auto, CONTRARY, IMAGES, LABELS, Linf(0.012))
    text = " ".join(outcome.warnings)
    assert {"square", "adba"} <= set(names(outcome)) and outcome.queries.max() <= 2000
    assert "Query attacks broke" in text


@pytest.mark.parametrize(
    ("lead_below", "change", "is_honest"),
    [
        (lambda excess: excess, 0.05, True),
        (lambda excess: -1 - excess, -0.05, False),
        # As under AAA, the margin rises toward the boundary, except where it jumps.
        (lambda excess: 0.08 * jnp.floor(excess / 0.04 + 0.4) - excess, 0.05, False),
    ],
)
def test_the_labels_show_whether_the_scores_lead_to_the_boundary(lead_below, change, is_honest):
    def scores(images):
        excess = images.mean((1, 2, 3)) - 0.7
        lead = jnp.where(excess < 0, jnp.minimum(lead_below(excess), -1e-3), excess)
        return jnp.stack([0 * lead, lead], 1)

    grey, goals = np.full((4, 2, 2, 1), 0.5, np.float32), make_goals(np.zeros(4, int), None, 4, 2)
    judge = Judge(jaxdef.adapters.as_defense(scores), grey, goals, Settings())
    assert labels_follow_scores(judge, grey + change, np.arange(1, 4)) == is_honest


@pytest.mark.slow
def test_scores_that_mislead_are_checked_by_labels():
    auto = QUICK.replace(queries=5000)
    honest, misled = (
        jaxdef.run(auto, model, IMAGES, LABELS, Linf(0.006)) for model in (HONEST, CONTRARY)
    )
    assert "short-adba" not in names(honest) and "short-adba" in names(misled)


@pytest.mark.slow
def test_the_attack_is_tested_on_a_plain_model_too(monkeypatch):
    monkeypatch.setattr("jaxdef.auto.planted.run._FEWEST_STEPS", 0)
    outcome = jaxdef.run(QUICK.replace(side_work="none"), HONEST, IMAGES, LABELS, Linf(0.006))
    assert outcome.attack_test.result == "passed"


@pytest.mark.slow
def test_relus_that_are_all_off_do_not_hide_the_gradient():
    def all_off(images):
        hidden = jax.nn.relu(images.mean((1, 2, 3)) - 0.59)
        return jnp.stack([jnp.full_like(hidden, 1e-3), hidden], 1)

    grey, auto = np.full((2, 4, 4, 3), 0.5, np.float32), QUICK.replace(effort="quick", steps=50)
    outcome = jaxdef.run(auto, all_off, grey, np.zeros(2, int), Linf(0.1))
    assert outcome.success.all() and outcome.threat_model == "white-box"


def test_a_gradient_that_is_not_finite_is_named():
    def rooted(images):
        dark = jnp.sqrt(images[:, 0, 0] * 0).sum(-1, keepdims=True)
        return (images.reshape(len(images), -1) - 0.5) @ TOY.weights * (1 + dark)

    outcome = jaxdef.run(QUICK, rooted, IMAGES, LABELS, Linf(0.1))
    assert "not finite at 8 of 8" in outcome.warnings[0]


@pytest.mark.slow
def test_an_unbounded_attack_that_fails_is_named():
    stubborn, chosen = TOY.replace(only_class=int(LABELS[0])), LABELS[0] == LABELS
    auto = QUICK.replace(sweep_images=8, effort="quick")
    outcome = jaxdef.run(auto, stubborn, IMAGES[chosen], LABELS[chosen], Linf(0.1))
    assert outcome.abstained.all() and "With no bound" in outcome.warnings[-1]
    assert outcome.sweep[[0, -1], 3].tolist() == [0, 1]


def test_success_that_falls_with_the_radius_is_named():
    assert not check_radii({0.1: 20, 0.2: 19, 0.4: 30}, 32, random=False)
    (note,) = check_radii({0.1: 2, 0.2: 20, 0.4: 3}, 32, random=False)
    assert "20 of 32 images at 0.2 and 3 at 0.4" in str(note)


def test_it_cannot_craft():
    with pytest.raises(jaxdef.InputError, match="to transfer"):
        jaxdef.craft(QUICK, TOY, IMAGES, LABELS, Linf(0.1))
