import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from jaxdef.core.metrics import auc, delta_estimate, proportion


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
