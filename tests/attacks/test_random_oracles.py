"""The attacks that cope with a random defense, on a linear model whose optimum is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdef
from jaxdef import InputError, Linf, attacks, defenses
from jaxdef.attacks.query.drift import Drift, ScoreDrift
from jaxdef.attacks.query.repeated import Repeated
from jaxdef.attacks.query.sequential_test import is_reliable, update_evidence
from jaxdef.testing.toy import Toy

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")

NORMAL = np.random.default_rng(0).normal(size=36).astype(np.float32)
IMAGES, LABELS = np.full((16, 6, 6, 1), 0.5, np.float32), np.zeros(16, int)
EPS, SIGMA = 0.05, 0.04
# Only a change that gains three quarters of the best one's crosses the boundary.
MARGIN = 0.75 * EPS * np.abs(NORMAL).sum()
MODEL = Toy(np.stack([0 * NORMAL, NORMAL], 1), np.float32([MARGIN, 0]))


def run(attack, sigma=SIGMA, copies=1, **options):
    """With a sigma of 0 the defense is deterministic, and shares the program."""
    defense = defenses.Preprocess(defenses.RandomNoise(sigma), MODEL)
    images, labels = IMAGES.repeat(copies, 0), LABELS.repeat(copies)
    return jaxdef.run(attack, defense, images, labels, Linf(EPS), **options)


def chance(examples, sigma=SIGMA):
    """That a fresh draw is fooled, in closed form."""
    lead = (examples.reshape(len(examples), -1) - 0.5) @ NORMAL - MARGIN
    return stats.norm.cdf(lead / (sigma * np.linalg.norm(NORMAL))).mean()


BEST = chance(0.5 + EPS * np.sign(NORMAL)[None])


@pytest.mark.parametrize("kind", [Drift, ScoreDrift])
def test_drift_nears_the_best_chance_under_noise(kind):
    assert chance(run(kind(queries=4000)).x_adv) > BEST - 0.15


@pytest.mark.parametrize("kind", [Drift, ScoreDrift])
def test_drift_ends_early_with_an_example_that_holds(kind):
    outcome = run(kind(queries=4000), sigma=0.005)
    assert chance(outcome.x_adv, 0.005) > 0.96 and outcome.queries.max() < 4000


@pytest.mark.slow
@pytest.mark.parametrize("base", [attacks.RayS, attacks.Square])
def test_repeating_helps_under_noise_and_costs_little_without(base):
    naive, repeated = base(queries=4000), Repeated(base=base(), queries=4000)
    assert chance(run(repeated).x_adv) > chance(run(naive).x_adv) + 0.2
    # The two take different random walks, so their mean lengths need a large sample.
    alone, wrapped = (run(attack, sigma=0.0, copies=16) for attack in (naive, repeated))
    assert alone.success.all() and wrapped.success.all()
    assert wrapped.queries.mean() <= 1.1 * alone.queries.mean() + 15


def test_a_refusal_does_not_flatter_an_incumbent_that_has_just_won():
    attack, goal = Repeated(base=attacks.Square()), jaxdef.Untargeted(jnp.array(0))
    task = jaxdef.Task(IMAGES[0], goal, Linf(EPS), IMAGES[:0], 2)
    state = attack.init(jax.random.key(0), task)._replace(random=jnp.array(True))
    for margin in 20.0, np.nan:
        answer = jaxdef.Answer(jnp.array(False), jnp.array([margin, 0.0]))
        state = jax.jit(Repeated.tell)(attack, task, state, task.image, answer)
    assert state.record.incumbent.mean == -21


@pytest.mark.parametrize(("rate", "low", "high"), [(0.94, 0, 0.015), (0.99, 0.5, 1)])
def test_the_sequential_test_tells_a_reliable_point_from_a_chance_success(rate, low, high):
    def answer(evidence, achieved):
        running = (evidence > 0) & ~is_reliable(evidence)
        return jnp.where(running, update_evidence(evidence, achieved), evidence), None

    draws = np.random.default_rng(0).random((400, 4000)) < rate
    evidence = jax.lax.scan(answer, update_evidence(jnp.zeros(4000, int), draws[0]), draws[1:])[0]
    assert low <= is_reliable(evidence).mean() <= high


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Repeated(base=attacks.PGD()), "pass a query attack"),
        (lambda: Repeated(repeats=0), "at least 1"),
        (lambda: Drift(step_size=0), "step_size is 0"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()
