import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdef import ABSTAIN, Targeted, Untargeted, Verdict


def test_abstention_achieves_no_goal():
    predictions = jnp.array([ABSTAIN, 0, 1, 2])
    assert Untargeted(1).achieved(predictions).tolist() == [False, True, False, True]
    assert Targeted(1, 0).achieved(predictions).tolist() == [False, True, False, False]


def test_the_loss_points_the_way_of_cross_entropy():
    scores = jnp.array([2.0, 0.5, -1.0])
    ours = jax.grad(Untargeted(0).loss)(scores)
    theirs = jax.grad(optax.softmax_cross_entropy_with_integer_labels)(scores, jnp.array(0))
    np.testing.assert_allclose(ours / abs(ours).sum(), theirs / abs(theirs).sum(), rtol=1e-5)


def test_the_loss_keeps_its_gradient_on_a_confident_model():
    gradient = jax.grad(Untargeted(0).loss)(jnp.array([500.0, 0.0, 0.0]))
    np.testing.assert_allclose(gradient, [-1, 0.5, 0.5])


def test_nan_logits_are_not_a_class():
    assert Verdict.from_logits(jnp.array([[0, jnp.nan], [0, 1]])).label.tolist() == [ABSTAIN, 1]
