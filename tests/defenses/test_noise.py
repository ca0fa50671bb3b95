"""RND and randomised smoothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdef
from jaxdef import ABSTAIN, InputError, attacks
from jaxdef.defenses import Preprocess, Threshold, smoothing
from jaxdef.defenses.rnd import RandomNoise
from jaxdef.defenses.smoothing import Smoothing
from jaxdef.testing.toy import toy_problem

KEY = jax.random.key(0)


def first_pixel(images):
    lead = 1e3 * (images[:, 0, 0, 0] - 0.5)
    return jnp.stack([-lead, lead], 1)


class Ballot(jaxdef.Defense):
    """Copy number i of an image votes as entry i of `votes` says."""

    votes: np.ndarray

    def __call__(self, key, images):
        return jaxdef.Verdict.from_logits(jax.nn.one_hot(self.votes, 3))


def test_rnd_adds_noise_of_its_sigma_within_the_pixel_range():
    noisy = RandomNoise()(KEY, jnp.full((8, 32, 32, 3), 0.5).at[0].set(1))
    assert stats.kstest(np.ravel(noisy[1:]), stats.norm(0.5, 0.02).cdf).pvalue > 0.01
    assert noisy.max() == 1 and 0.45 < (noisy[0] == 1).mean() < 0.55


@pytest.mark.parametrize("alpha", [0.001, 0.05])
def test_smoothing_abstains_exactly_where_scipys_test_fails(alpha):
    tallies = [(b, a, 24 - a - b) for a in range(25) for b in range(25 - a)]
    ballots = np.array([np.repeat(np.arange(3), x) for x in tallies])

    def answer(votes):
        return Smoothing(Ballot(votes), 0.1, 24, alpha)(KEY, jnp.zeros((1, 2, 2, 1)))

    verdict = jax.jit(jax.vmap(answer))(ballots)
    tops = np.sort(tallies)[:, :0:-1]
    passes = np.array([stats.binomtest(a, a + b).pvalue <= alpha for a, b in tops])
    assert verdict.label[:, 0].tolist() == np.where(passes, np.argmax(tallies, 1), ABSTAIN).tolist()
    assert (verdict.margins.ravel() >= 0).tolist() == passes.tolist()


def test_the_test_is_exact_for_the_papers_largest_count():
    for total, needed in list(enumerate(smoothing._votes_needed(100_000, 0.001)))[5000::19_000]:
        passed, failed = (stats.binomtest(x, total).pvalue for x in (needed, needed - 1))
        assert passed <= 0.001 < failed


def test_votes_in_several_rounds_follow_the_normal_distribution(monkeypatch):
    monkeypatch.setattr(smoothing, "_VALUES_AT_ONCE", 300)
    pixels = np.float32([0.3, 0.45, 0.5, 0.6, 1.0])
    smooth = Smoothing(first_pixel, sigma=0.25, draws=4001)
    verdict = jax.jit(smooth.__call__)(KEY, pixels.reshape(-1, 1, 1, 1))
    shares = np.exp(verdict.scores)
    np.testing.assert_allclose(shares[:, 1], stats.norm.cdf(pixels, 0.5, 0.25), atol=0.025)
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-4)
    assert verdict.label.tolist() == [0, 0, ABSTAIN, 1, 1]


def test_more_draws_take_no_more_memory_even_for_a_gradient():
    toy, images, _ = toy_problem(1, (64, 64, 3))

    def held(draws):
        slope = jax.grad(lambda x: Smoothing(toy, draws=draws)(KEY, x).margins.sum())
        return jax.jit(slope).lower(images).compile().memory_analysis().temp_size_in_bytes

    assert held(2000) < 1.2 * held(20)


def test_a_copy_that_is_refused_casts_no_vote():
    toy, images, _ = toy_problem()
    verdict = jaxdef.predict(Smoothing(Threshold(toy, 1.0), 0.05, 16), images)
    assert (verdict.label == ABSTAIN).all() and (verdict.margins < 0).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomNoise(5), "from 0 to 1"),
        (lambda: Smoothing(first_pixel, sigma=-1), "at least 0"),
        (lambda: Smoothing(first_pixel, alpha=0), "between 0 and 1"),
        (lambda: Smoothing(first_pixel, draws=1e3), "whole number"),
        (lambda: Smoothing(first_pixel, draws=10), "always abstain; use 11 draws"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.slow
def test_both_are_saved_and_loaded(tmp_path, network, sample):
    defense, images = Smoothing(Preprocess(RandomNoise(0.03), network), 0.1, 12), sample.test[:2]
    jaxdef.save(tmp_path / "model", defense)
    loaded = jaxdef.load(tmp_path / "model")
    assert (loaded.sigma, loaded.draws, loaded.defense.transform.sigma) == (0.1, 12, 0.03)
    np.testing.assert_array_equal(
        *(jaxdef.predict(x, images.images).scores for x in (defense, loaded))
    )


@pytest.mark.slow
def test_smoothing_passes_the_checks_and_adaptive_gets_past_its_gate():
    toy, images, labels = toy_problem(16)
    smooth = Smoothing(toy, 0.1, 32, 0.01)
    jaxdef.testing.check_defense(smooth, images)
    attack = attacks.Adaptive(base=attacks.PGD(steps=20))

    def successes(attack):
        """Over several seeds, since each image's verdict is one random draw."""
        task = smooth, images, labels, jaxdef.Linf(0.1)
        return sum(jaxdef.run(attack, *task, seed=seed).success.sum() for seed in range(6))

    aimed, blind = successes(attack), successes(attack.replace(gates="ignore"))
    assert aimed >= 0.8 * 6 * 16 and aimed >= blind + 10
