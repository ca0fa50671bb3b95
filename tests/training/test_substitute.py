import numpy as np
import pytest

import jaxdef
from jaxdef.defenses import Threshold
from jaxdef.testing.toy import toy_problem
from jaxdef.training.substitute import jacobian_points

RECIPE = jaxdef.Recipe(epochs=2)


@pytest.mark.parametrize("step", [0.1, -0.1])
def test_three_seeds_give_three_new_points_and_stay_intact(step):
    toy, seeds, labels = toy_problem(3)
    before = seeds.copy()
    expected = seeds + step * np.sign(toy.weights.T[labels]).reshape(seeds.shape)
    np.testing.assert_allclose(jacobian_points(toy, seeds, labels, step), expected, atol=1e-6)
    np.testing.assert_array_equal(seeds, before)


def test_a_substitute_copies_its_oracle_from_counted_labels(network, sample):
    substitute = jaxdef.train_substitute(
        network, sample.train.pixels[-300:], recipe=RECIPE, rounds=3
    )
    assert substitute.queries == 300 + 300 + 600
    theirs, ours = (
        jaxdef.predict(x, sample.test.pixels[:300]) for x in (network, substitute.network)
    )
    assert (theirs.label == ours.label).mean() > 0.7


def test_abstentions_are_neither_learnt_nor_augmented(network, sample):
    images, defense = sample.train.pixels[-300:], Threshold(network, 0.9)
    answered = (jaxdef.predict(defense, images).label != jaxdef.ABSTAIN).sum()
    assert 64 < answered < 280
    assert (
        jaxdef.train_substitute(defense, images, recipe=RECIPE, rounds=2).queries == 300 + answered
    )
    with pytest.raises(jaxdef.InputError, match="abstains on every image"):
        jaxdef.train_substitute(Threshold(lambda x: 0 * x[:, 0, :, 0], 0.9), images[:32])
