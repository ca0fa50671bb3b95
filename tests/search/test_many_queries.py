"""A step that asks about many points gives the results of one point a step."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, Linf
from jaxdef.attacks import HopSkipJump, RayS
from jaxdef.core.runtime.policy import ACCELERATOR
from jaxdef.search.step import Job, Search, start_one, step_one
from jaxdef.testing.toy import toy_problem
from tests.search.support import retraced, under

MANY = dataclasses.replace(ACCELERATOR, probes_at_once=8)
MODEL, IMAGES, LABELS = toy_problem(6)
ATTACK = HopSkipJump(queries=157, initial_probes=20, memory=0.5)
KEY = jax.random.key(0)


class Service:
    """Decides each image by itself and in float64, so that no batch rounds differently."""

    def __init__(self, weights):
        self.weights, self.batches = weights, []

    def __call__(self, images):
        self.batches.append(images.reshape(len(images), -1).astype(float))
        return ((self.batches[-1] - 0.5) @ self.weights).argmax(-1)


def both_ways(function, model):
    one = function(model)
    with under(MANY):
        return one, function(retraced(model))


def assert_equal_outcomes(one, many):
    for name in ("queries", "abstained_queries", "success", "prediction"):
        np.testing.assert_array_equal(getattr(many, name), getattr(one, name))
    for name in ("x_adv", "curve"):
        np.testing.assert_allclose(getattr(many, name), getattr(one, name), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "threat", "eight_bit"),
    [(MODEL, L2(), False), (MODEL.replace(error_rate=0.1), Linf(0.05), True)],
    ids=["plain", "random, in 8 bits"],
)
def test_the_results_are_those_of_one_point_a_step(model, threat, eight_bit):
    one, many = both_ways(
        lambda x: jaxdef.run(ATTACK, x, IMAGES, LABELS, threat, eight_bit=eight_bit), model
    )
    assert one.queries.max() == 157 and np.isfinite(one.curve[:, -1]).any()
    assert_equal_outcomes(one, many)


@pytest.mark.slow
def test_an_early_stop_amid_an_estimate_counts_the_same_queries():
    # With few pixels, long probes land inside the radius.
    attack, (model, images, labels) = ATTACK.replace(precision=0.5), toy_problem(16, (1, 3, 1))
    one, many = both_ways(lambda x: jaxdef.run(attack, x, images, labels, L2(0.03)), model)
    assert_equal_outcomes(one, many)
    assert 0 < one.success.sum() < len(images)


@pytest.mark.slow
def test_a_black_box_gets_no_more_than_the_batch_size():
    box = jaxdef.BlackBox(service := Service(MODEL.weights), 4)
    with under(MANY):
        jaxdef.craft(ATTACK, box, IMAGES, LABELS, L2(), batch_size=2)
    assert max(map(len, service.batches)) == 2


@pytest.mark.slow
def test_perturb_gives_the_same_examples_under_a_users_vmap():
    def examples(model, eps):
        return jaxdef.perturb(ATTACK, model, KEY, IMAGES, LABELS, L2(eps))

    sweep = jax.jit(jax.vmap(examples, (None, 0)))
    one, many = both_ways(lambda x: sweep(x, np.float32([0.1, 1])), MODEL)
    assert (one != IMAGES).any()
    np.testing.assert_allclose(many, one, atol=1e-5)


class Mine(HopSkipJump):
    pass


@pytest.mark.parametrize(
    ("attack", "lanes", "points"),
    [(ATTACK, 2, 16), (ATTACK, 64, 256), (ATTACK, 512, 512), (Mine(), 2, 2), (RayS(), 2, 2)],
)
def test_only_independent_queries_in_few_lanes_are_asked_together(attack, lanes, points):
    search = Search(attack, MODEL, L2(), KEY, False, False, np.arange(2), 4, False, None, False)

    def step(image):
        job = Job(0, image, jaxdef.Untargeted(0), image + np.zeros((8, 1, 1, 1), "f"))
        return step_one(search, job, start_one(search, job, KEY))

    with under(MANY):
        traced = jax.make_jaxpr(jax.vmap(step))(IMAGES[:1].repeat(lanes, 0))
    (product,) = (x for x in traced.eqns if x.primitive.name == "dot_general")
    assert product.outvars[0].aval.size == 4 * points
