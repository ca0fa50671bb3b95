import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import ABSTAIN, defenses
from jaxdef.defenses import Ensemble, Guard, RandomMember, Threshold, Vote

KEY = jax.random.key(0)


def reads_row(row):
    """A member whose logits are one row of the image."""
    return lambda images: images[:, row, :, 0]


def ballots(*votes):
    return np.eye(3, dtype=np.float32)[np.array(votes)][..., None]


@pytest.mark.parametrize("threshold", [3, 4, None])
def test_the_vote_on_every_possible_ballot(threshold):
    votes = list(itertools.product(range(3), repeat=4))
    verdict = Vote([reads_row(i) for i in range(4)], threshold)(KEY, ballots(*votes))
    tallies = np.array([np.bincount(vote, minlength=3) for vote in votes])
    expected = np.where(tallies.max(1) >= (threshold or 4), tallies.argmax(1), ABSTAIN)
    np.testing.assert_array_equal(verdict.label, expected)
    np.testing.assert_array_equal(verdict.margins[:, 0] > 0, expected != ABSTAIN)


def test_a_detector_that_gives_nan_is_not_calibrated_into_rejecting_everything():
    class Logarithm(jaxdef.Detector):
        def __call__(self, key, images):
            return jnp.log(images.mean((1, 2, 3)) - 0.5)

    images = np.float32([0.25, 0.75, 1]).reshape(3, 1, 1, 1)
    with pytest.raises(jaxdef.InputError, match="NaN for 1 of the 3"):
        jaxdef.defenses.Guard.calibrated(
            lambda x: x.reshape(-1, 1) * jnp.ones(2), Logarithm(), images
        )


def test_an_abstaining_member_casts_no_vote():
    members = [Threshold(reads_row(0), 0.99), reads_row(1)]
    unanimous = Vote(members)(KEY, ballots((2, 2)))
    assert unanimous.label == ABSTAIN and unanimous.margins < 0
    assert Vote(members, threshold=1)(KEY, ballots((0, 2))).label == 2


def test_a_random_subset_misses_one_dissenter_at_the_right_rate():
    vote = Vote([reads_row(i) for i in range(8)], voters=4)
    labels = vote(KEY, ballots(*[(1,) * 7 + (0,)] * 2000)).label
    assert set(labels.tolist()) == {1, ABSTAIN}
    assert (labels == 1).mean() == pytest.approx(0.5, abs=0.04)


def test_a_random_member_is_drawn_for_each_image():
    labels = RandomMember([reads_row(i) for i in range(3)])(KEY, ballots(*[(0, 1, 2)] * 3000)).label
    np.testing.assert_allclose(np.bincount(labels) / 3000, 1 / 3, atol=0.03)


def test_the_threshold_is_on_the_top_probability():
    logits = jnp.log(jnp.array([[0.71, 0.29], [0.31, 0.69]]))
    assert Threshold(lambda x: x, 0.7)(KEY, logits).label.tolist() == [0, ABSTAIN]


def test_ensembles_average_logits_or_probabilities():
    images, members = jax.random.normal(KEY, (5, 2, 3, 1)), [reads_row(0), reads_row(1)]
    logits = images[..., 0]
    np.testing.assert_allclose(Ensemble(members)(KEY, images).scores, logits.mean(1), rtol=1e-5)
    found = np.exp(Ensemble(members, mean_probabilities=True)(KEY, images).scores)
    np.testing.assert_allclose(found, jax.nn.softmax(logits).mean(1), rtol=1e-5)


@pytest.mark.slow
def test_a_calibrated_guard_rejects_the_share_asked_for(network, sample):
    class Brightness(jaxdef.Detector):
        def __call__(self, key, images):
            return images.mean((1, 2, 3))

    guard = Guard.calibrated(network, Brightness(), sample.train.pixels[-2000:], 0.2)
    rejected = jaxdef.predict(guard, sample.test.pixels).label == ABSTAIN
    assert rejected.mean() == pytest.approx(0.2, abs=0.04)
    assert sample.test.pixels[rejected].mean() > sample.test.pixels.mean()


@pytest.mark.parametrize(
    "settings", [{"threshold": 3}, {"voters": 0}, {"voters": 1, "threshold": 2}]
)
def test_impossible_votes_are_refused(settings):
    with pytest.raises(jaxdef.InputError, match="must be from 1 to"):
        Vote([reads_row(0), reads_row(1)], **settings)


@pytest.mark.parametrize("kind", ["unanimous", "drawn voters", "random member", "guarded"])
@pytest.mark.cpu
def test_skipping_members_changes_no_label(kind, network, sample):
    noisy = [defenses.Preprocess(defenses.RandomNoise(0.3), network)] * 3
    members = [defenses.Threshold(network, 0.5), *noisy]
    odds = defenses.OddsDetector.fit(network, sample.train.pixels[:32], draws=1)
    committee = {
        "guarded": defenses.Guard(defenses.Vote(members), odds, 2.0),
        "unanimous": defenses.Vote(members),
        "drawn voters": defenses.Vote(members, voters=2),
        "random member": defenses.RandomMember(members),
    }[kind]
    inputs = jax.random.split(jax.random.key(0), 61), sample.test.images[:61]
    skipping = jax.jit(jax.vmap(committee._label_of)).trace(*inputs)
    whole = jax.jit(jax.vmap(lambda key, x: committee(key, x[None]).label[0]))(*inputs)
    assert "until_finished" in str(skipping.jaxpr) and 0 < (whole == jaxdef.ABSTAIN).mean() < 0.9
    np.testing.assert_array_equal(skipping.lower().compile()(*inputs), whole)
