import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from jaxdef import InputError, auc, detection_rate, proportion
from jaxdef.core.metrics import delta_estimate


def test_wilson_interval_matches_its_closed_form():
    p, n, z = 0.3, 50, 1.959964
    centre, reach = p + z**2 / (2 * n), z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    expected = p, (centre - reach) / (1 + z**2 / n), (centre + reach) / (1 + z**2 / n), n
    assert proportion(np.arange(n) < 15) == pytest.approx(expected)


def test_the_delta_interval_covers_the_truth():
    generator, truth = np.random.default_rng(0), 0.9 - 0.8 * 0.7
    estimates = [
        delta_estimate(
            *(proportion(generator.random(n) < p) for p, n in ((0.9, 500), (0.8, 500), (0.7, 50)))
        )
        for _ in range(300)
    ]
    assert 0.92 < np.mean([x.low <= truth <= x.high for x in estimates]) < 0.99


def test_auc_matches_scikit_learn_with_ties():
    generator = np.random.default_rng(0)
    normal, attacked = generator.integers(0, 8, (40, 2)), generator.integers(3, 10, 40)
    expected = roc_auc_score(np.repeat([0, 1], [80, 40]), np.append(normal, attacked))
    found = auc(normal, attacked)
    assert found.value == pytest.approx(expected)
    assert found.low < found.value < found.high and found.n == 40


def test_unequal_samples_match_scikit_learn():
    generator = np.random.default_rng(1)
    normal, attacked = generator.normal(size=200), generator.normal(1.5, size=37)
    truth, scores = np.repeat([0, 1], [200, 37]), np.append(normal, attacked)
    assert auc(normal, attacked).value == pytest.approx(roc_auc_score(truth, scores))
    alarms, caught, _ = roc_curve(truth, scores, drop_intermediate=False)
    at_the_rate = caught[np.isclose(alarms, 0.1)]
    found = detection_rate(normal, attacked, 0.1)
    assert at_the_rate.min() <= found.value <= at_the_rate.max() and found.n == 37


@pytest.mark.parametrize("figure", [auc, detection_rate])
def test_perfect_separation_is_as_uncertain_as_a_perfect_share(figure):
    found = figure(np.arange(100), np.full(100, np.inf))
    assert found == pytest.approx(proportion(np.ones(100, bool)))


def test_a_detector_that_cannot_tell_catches_nothing():
    assert auc(np.ones(9), np.ones(5)).value == 0.5
    assert detection_rate(np.ones(9), np.ones(5)).value == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("normals", "attacked", "shift", "shared"),
    [(100, 100, 1, 0.8), (100, 1000, 2, 0), (300, 20, 1.5, 0), (40, 40, 3.5, 0)],
)
def test_intervals_cover_the_truth(normals, attacked, shift, shared):
    """With 1,000 examples and 100 normal images, most uncertainty is the threshold's."""
    generator, found = np.random.default_rng(0), []
    truths = norm.cdf(shift / 2**0.5), norm.sf(norm.isf(0.05) - shift)
    for _ in range(200):
        normal, noise = generator.normal(size=normals), generator.normal(size=attacked)
        scores = shift + (shared * normal if shared else 0) + (1 - shared**2) ** 0.5 * noise
        found.append([auc(normal, scores), detection_rate(normal, scores)])
    value, low, high, _ = np.moveaxis(found, -1, 0)
    assert (((low <= truths) & (truths <= high)).mean(0) >= 0.91).all()
    if normals >= 100:  # Nor are they needlessly wide: the ideal is 3.9 deviations.
        assert ((high - low).mean(0) < 7 * value.std(0)).all()


@pytest.mark.parametrize("figure", [auc, detection_rate])
@pytest.mark.parametrize(
    ("scores", "cause"),
    [([], "at least one"), ([0.1, np.nan], "NaN"), (["a"], "number"), (np.ones((2,) * 4), "shape")],
)
def test_bad_scores_are_refused(figure, scores, cause):
    for pair in (scores, [1.0]), ([1.0], scores):
        with pytest.raises(InputError, match=cause):
            figure(*pair)


def test_bad_shares_are_refused():
    with pytest.raises(InputError, match="false_alarms is 5"):
        detection_rate([0.0], [1.0], 5)
    for hits in [0.2, 0.9], [np.nan], [3]:
        with pytest.raises(InputError, match="booleans"):
            proportion(hits)
