import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, Linf
from jaxdef.attacks import Bidirectional, PriorGuided
from jaxdef.testing import check_attack
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem()
NOISE = np.random.default_rng(0).normal(size=TOY.weights.shape).astype(np.float32)
ALIKE = TOY.replace(weights=TOY.weights + 0.5 * TOY.weights.std() * NOISE)


def run(surrogate):
    attack = PriorGuided(surrogate=surrogate, queries=300, step=0.1)
    return jaxdef.run(attack, TOY, IMAGES, LABELS, Linf(0.2))


def test_a_like_surrogate_saves_queries_and_a_flat_one_still_searches():
    guided, blind = run(ALIKE), run(TOY.replace(weights=0 * TOY.weights))
    assert guided.success.all()
    assert blind.success.all()
    assert 2 * guided.queries.sum() < blind.queries.sum()


def test_a_direction_that_fails_is_tried_the_other_way():
    backward = run(TOY.replace(weights=-TOY.weights))
    np.testing.assert_array_equal(backward.queries - 1, 2 * (run(TOY).queries - 1))


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_first_move_follows_the_surrogate_toward_the_models_own_runner_up(wrapped):
    attack = PriorGuided(surrogate=ALIKE, queries=2)
    attack = Bidirectional(base=attack, queries=2) if wrapped else attack
    found = jaxdef.craft(attack, TOY, IMAGES, LABELS, L2(0.1))
    rivals = np.argsort(jaxdef.predict(TOY, IMAGES).scores)[:, -2]
    toward = np.asarray(ALIKE.weights[:, rivals] - ALIKE.weights[:, LABELS]).T
    expected = 0.07 * toward / np.linalg.norm(toward, axis=1, keepdims=True)
    np.testing.assert_allclose((found - IMAGES).reshape(len(IMAGES), -1), expected, atol=1e-5)


def test_a_missing_or_unlike_surrogate_is_refused():
    with pytest.raises(jaxdef.InputError, match="no surrogate"):
        run(None)
    with pytest.raises(jaxdef.InputError, match="has 3 classes and the model has 4"):
        run(lambda x: jnp.zeros((len(x), 3)))


@pytest.mark.slow
def test_it_keeps_the_contract():
    checks = "targets", "eight_bit", "abstention", "query_budget"
    check_attack(PriorGuided(surrogate=ALIKE, queries=300), *checks)
