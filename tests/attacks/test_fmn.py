"""FMN against the exact optima of linear models, with the pixel range binding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

import jaxdef
from jaxdef import L1
from jaxdef.attacks import FMN
from jaxdef.attacks.gradient.fmn_projection import onto_ball
from tests.attacks.linear_optima import ORDERS, THREATS, optima, problem


def assert_optimal(outcome, optimum):
    assert outcome.success.all()
    ratios = outcome.distance / optimum
    assert ratios.min() > 0.9999 and ratios.max() < 1.01, ratios


@THREATS
def test_it_finds_the_nearest_boundary_at_any_scale_of_the_logits(threat):
    toy, images, labels = problem()
    optimum = optima(threat.name, toy, images, labels).min(1)
    for scale in 1, 1e6, 1e-6:
        scaled = toy.replace(weights=np.float32(scale) * toy.weights)
        assert_optimal(jaxdef.run(FMN(), scaled, images, labels, threat), optimum)
    # The likeliest wrong class is not always the nearest, and hopeless classes cost little.
    assert (jaxdef.run(FMN(classes=1), toy, images, labels, threat).distance > 1.1 * optimum).any()
    assert jaxdef.run(FMN(), toy, images, labels, threat).queries.min() < 200
    radius = np.sort(optimum)[3:5].mean()
    within = jaxdef.run(FMN(), toy, images, labels, type(threat)(float(radius)))
    np.testing.assert_array_equal(within.success, optimum < radius)


@pytest.mark.slow
@THREATS
def test_it_reaches_a_target_at_its_exact_distance(threat):
    toy, images, _ = problem()
    toy = toy.replace(bias=np.float32([0, -1e3, -1e3, 0, -1e3]))  # Only one boundary is in play.
    labels = np.asarray(jaxdef.predict(toy, images).label)
    outcome = jaxdef.run(FMN(), toy, images, labels, threat, targets=3 - labels)
    assert_optimal(outcome, optima(threat.name, toy, images, labels).min(1))
    assert (outcome.queries == 100).all()


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_the_projection_is_the_nearest_point_of_ball_and_range(norm):
    generator = np.random.default_rng(0)
    image, change = np.clip(generator.normal(0.5, 0.5, 60), 0, 1), generator.normal(size=60)

    def shrunk(by):  # The Lagrangian's minimum.
        less = change / (1 + by) if norm == "l2" else change - np.clip(change, -by, by)
        return np.clip(image + less, 0, 1)

    radius = {"l2": 1.5, "l1": 6.0}[norm]
    by = brentq(lambda by: np.linalg.norm(shrunk(by) - image, ORDERS[norm]) - radius, 0, 100)
    project = jax.jit(onto_ball, static_argnums=0)
    np.testing.assert_allclose(project(norm, image, change, radius), shrunk(by), atol=1e-4)
    np.testing.assert_allclose(project(norm, image, change, 1e3), shrunk(0), atol=1e-4)
    np.testing.assert_allclose(project(norm, image, 0 * change, 0.0), image, atol=1e-7)


@pytest.mark.slow
def test_eight_bit_examples_are_whole_levels_and_near_the_optimum():
    toy, images, labels = problem()
    images = np.round(images * 255) / np.float32(255)
    examples = jaxdef.perturb(FMN(), toy, jax.random.key(0), images, labels, L1(), eight_bit=True)
    np.testing.assert_allclose(examples * 255, jnp.round(examples * 255), atol=1e-3)
    outcome = jaxdef.judge(toy, images, labels, examples, L1())
    assert outcome.success.all()
    assert (outcome.distance < 1.01 * optima("l1", toy, images, labels).min(1) + 2 / 255).all()


def test_a_radius_cannot_shrink_by_all_of_itself():
    with pytest.raises(jaxdef.InputError, match="radius_rate is 1"):
        FMN(radius_rate=1)
