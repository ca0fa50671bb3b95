import jax
import numpy as np
import pytest

import jaxdef
from jaxdef.defenses import SecretTransform, train_buzz
from jaxdef.defenses.buzz import bicubic_matrix

KEY = jax.random.key(0)


def test_bicubic_weights_are_those_of_keys_kernel():
    matrix = bicubic_matrix(5, 9)
    np.testing.assert_allclose(matrix[::2], np.eye(5), atol=1e-6)
    np.testing.assert_allclose(matrix[3], np.array([-3, 19, 19, -3, 0]) / 32)
    np.testing.assert_allclose(matrix.sum(1), 1)


def test_the_affine_secret_multiplies_on_the_right_then_resizes():
    secret = SecretTransform.draw((28, 28, 1), 48, seed=0)
    image = np.random.default_rng(0).random((28, 28), np.float32)
    resize, mixed = bicubic_matrix(28, 48), (image - 0.5) @ secret._matrix + secret._offset[..., 0]
    found = secret(KEY, image[None, ..., None])[0, ..., 0]
    np.testing.assert_allclose(found - 0.5, resize @ mixed @ resize.T, atol=1e-5)
    for part in (secret._matrix, secret._offset):
        assert (part.mean(), part.std()) == pytest.approx((0, 0.1), abs=0.012)


def test_the_offset_secret_moves_35_percent_of_positions_in_all_channels():
    secret = SecretTransform.draw((32, 32, 3), 64, seed=0)
    change = np.asarray(secret(KEY, np.full((1, 32, 32, 3), 0.5, np.float32))[0] - 0.5)
    np.testing.assert_array_equal(
        change, change[::2, ::2, :1].repeat(2, 0).repeat(2, 1).repeat(3, 2)
    )
    assert (change != 0).mean() == pytest.approx(0.35, abs=0.001)
    assert -0.5 <= change.min() < -0.45 and 0.45 < change.max() <= 0.5


def test_secrets_are_fresh_without_a_seed_and_never_printed():
    one, other = (SecretTransform.draw((28, 28, 1), 32) for _ in range(2))
    assert (one._matrix != other._matrix).all()
    assert repr(one) == repr(other)


@pytest.mark.slow
def test_buzz_resists_a_transfer_that_breaks_a_plain_network(sample):
    train, recipe = sample.train[:2000], jaxdef.Recipe(3, 64, "muon", 0.03, weight_decay=0.5)
    buzz = train_buzz(train.pixels, train.labels, 2, recipe=recipe, secret_seed=0)
    network, source = (
        jaxdef.train(train.pixels, train.labels, recipe=recipe, seed=s) for s in (1, 2)
    )
    test = sample.test[:200]
    problem = test.pixels, test.labels
    examples = jaxdef.craft(jaxdef.attacks.FGSM(), source, *problem, jaxdef.Linf(0.15))
    plain, guarded = (
        jaxdef.judge(x, *problem, examples, jaxdef.Linf(0.15)) for x in (network, buzz)
    )
    assert (guarded.clean_prediction == test.labels).mean() > 0.65
    assert guarded.abstained.any()
    broken = [x.success[x.clean_prediction == test.labels].mean() for x in (plain, guarded)]
    assert broken[1] < broken[0] - 0.1
