"""The attacks that answer AAA and Blacklight break a linear model where the naive ones fail."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import InputError, Linf, attacks, defenses

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")

GENERATOR = np.random.default_rng(0)
IMAGES, LABELS = GENERATOR.uniform(0.3, 0.7, (4, 12, 12, 3)).astype("f"), np.zeros(4, int)
THREAT = Linf(8 / 255)
NORMAL = np.kron(GENERATOR.choice([-1, 1], (3, 3, 3)), np.ones((4, 4, 1))).astype("f")
IMAGES -= NORMAL * ((IMAGES - 0.5) * NORMAL).mean((1, 2, 3), keepdims=True)


def logits(weights, images):
    margin, reach = weights
    lead = margin + reach / THREAT.eps * ((images - 0.5) * NORMAL).mean((1, 2, 3))
    return lead[:, None] * np.float32([0.5, -0.5])


def linear(margin=15.0, reach=25.0):
    """Each image has this `margin`, and the best change within the radius takes `reach` off."""
    return jaxdef.Classifier(logits, np.float32([margin, reach]))


def run(attack, model):
    return jaxdef.run(attack, model, IMAGES, LABELS, THREAT)


@pytest.mark.slow
def test_bidirectional_passes_aaa_whatever_its_interval():
    for interval in (4.0, 10.0):
        guarded = defenses.AAA(linear(), interval)
        assert not run(attacks.Square(queries=1500), guarded).success.any()
        assert run(attacks.Bidirectional(queries=1500), guarded).success.all()


@pytest.mark.slow
def test_on_honest_scores_bidirectional_is_its_base_until_that_stalls():
    key = jax.random.key(0)
    plain, both = (
        jaxdef.perturb(kind(queries=10), linear(), key, IMAGES, LABELS, THREAT, targets=1 - LABELS)
        for kind in (attacks.Square, attacks.Bidirectional)
    )
    np.testing.assert_array_equal(both, plain)


@pytest.mark.parametrize(
    ("naive", "adapted"),
    [
        (attacks.Square, partial(attacks.OARS, initial_area=0.3)),
        pytest.param(attacks.ADBA, attacks.Blinded, marks=pytest.mark.slow),
    ],
)
def test_the_adapted_attack_passes_blacklight_at_its_share_of_rejections(naive, adapted):
    guarded = defenses.Blacklight(linear(9), history=400)
    stopped, passed = (run(kind(queries=400), guarded) for kind in (naive, adapted))
    assert stopped.success.sum() <= 1 and stopped.abstained_queries.max() > 360
    assert passed.success.sum() >= 3
    hopeless = run(adapted(queries=400, rejections=0.4), guarded.replace(defense=linear(500)))
    np.testing.assert_allclose(hopeless.abstained_queries / 400, 0.4, atol=0.1)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: attacks.Bidirectional(base=attacks.RayS()), "RayS reads no scores"),
        (lambda: attacks.Blinded(base=attacks.PGD()), "pass a query attack"),
        (lambda: attacks.OARS(rejections=1), "rejections is 1"),
    ],
)
def test_bad_settings_are_named(build, cause):
    with pytest.raises(InputError, match=cause):
        build()
