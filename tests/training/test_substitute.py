import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef.adapters import as_defense
from jaxdef.defenses import Threshold
from jaxdef.testing.toy import toy_problem
from jaxdef.training.pretraining import pretrain
from jaxdef.training.substitute import _count_transfers, jacobian_points, refine_substitute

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


def refined(defense, sample, **options):
    start = pretrain(
        sample.train.pixels[:300], sample.train.labels[:300], "small-cnn", RECIPE, 10, 1
    )
    images, held_out = sample.train.pixels[-600:], sample.train.pixels[300:364]
    tests = [(jaxdef.attacks.FGSM(), jaxdef.Linf(0.1))]
    options |= {"round_images": 300, "step": -0.1, "seed": 0}
    return refine_substitute(defense, start, images, held_out, tests, RECIPE, **options), start


def test_refining_keeps_the_best_round_and_ends_two_rounds_after_it(network, sample, monkeypatch):
    counts, tested = iter([3, 2, 5, 5, 4, 9]), []

    def count(oracle, copy, *_):
        tested.append(copy)
        return next(counts)

    monkeypatch.setattr("jaxdef.training.substitute._count_transfers", count)
    found, _ = refined(network, sample, most_rounds=9)
    assert len(tested) == 5 and found.network is tested[2]


def test_refining_counts_its_tests_queries_and_learns_the_defenses_labels(network, sample):
    def shifted(images):
        return jnp.roll(network(None, images).scores, 1, -1)

    found, start = refined(as_defense(shifted), sample, most_rounds=2)
    assert found.queries == 64 + 2 * (300 + 300 + 64)
    images = sample.test.pixels[:300]
    theirs, ours, before = (
        jaxdef.predict(x, images).label
        for x in (shifted, found.network, start.fold(start.variables))
    )
    assert (theirs == before).mean() < 0.2 < 0.5 < (theirs == ours).mean()


def test_an_abstention_is_no_transfer():
    toy, images, labels = toy_problem(4)
    answers = np.array([labels[0], jaxdef.ABSTAIN, labels[2] + 1, labels[3] + 1])
    attacks = [(jaxdef.attacks.FGSM(), jaxdef.Linf(0.1))] * 3
    assert _count_transfers(lambda _: answers, toy, images, labels, attacks) == 6


def test_the_step_grows_against_a_defense_whose_label_it_does_not_change(sample, monkeypatch):
    steps = []

    def points(copy, images, labels, step):
        steps.append(step)
        return images

    monkeypatch.setattr("jaxdef.training.substitute.jacobian_points", points)
    monkeypatch.setattr("jaxdef.training.substitute._count_transfers", lambda *_: len(steps))
    refined(as_defense(lambda x: x.mean((1, 3))[:, :10]), sample, most_rounds=4)
    assert steps == [-0.025, -0.05, -0.1, -0.1]
