"""Turning detectors' scores into AUCs and rates, with intervals.

Every figure is computed under one shared set of bootstrap draws of the test sources, as an array
with an entry for each draw; the first is the sample itself. Differences between figures are
therefore paired.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxdef.core.metrics import (
    allowing_for_unseen,
    from_draws,
    mean_of,
    proportion,
    resample,
    resampled_auc,
)
from jaxdef.detectors.learned import Table
from jaxdef.report.results import Results
from jaxdef.studies.detection.fitting import GATE, Fit, Fitted, Needed
from jaxdef.studies.detection.protocol import Measured, Protocol

Tests = dict[str, Measured]
"""One method's features of the test triples, by setting."""
Cells = dict[str, dict[str, Any]]
"""Scores or figures by setting, and then by the detector's training attack."""


def _over_attacks(figure: Callable[[Measured], np.ndarray], scores: Measured) -> np.ndarray:
    """The paper's mean of a figure over test attacks.

    A draw may hold no example of an attack that seldom succeeds, so NaNs are skipped.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean([figure(x) for x in scores.counted().values()], 0)


def _each(cells: Cells, figure: Callable[[str, Measured], np.ndarray]) -> Cells:
    """Apply `figure` to the scores in every cell."""
    return {
        setting: {name: figure(name, scores) for name, scores in row.items()}
        for setting, row in cells.items()
    }


def _scored(heads: dict[str, Fit], tests: Tests) -> Cells:
    """Each detector's scores of each setting's test triples."""
    return {
        setting: {name: test.through(fit.scores) for name, fit in heads.items()}
        for setting, test in tests.items()
    }


class Scorer:
    """Adds the rows of one comparison to `results`, and holds what its analyses share."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self.results = Results()
        self.settings: list[str] = []
        """The threat models in which some example fooled the victim."""
        self.fitted: dict[str, Fitted] = {}
        """The main comparison's detectors."""
        self._draws = resample(len(protocol.splits["test"]), protocol.seed)
        self.means: dict[str, dict[str, np.ndarray]] = {}
        """Each subject's mean AUC in each setting and in `all`, under each draw."""

    def chosen_features(self) -> dict[str, Needed]:
        """The bank `main-chosen`: the main methods, cut down to what their detectors read."""
        return {name: detectors.features for name, detectors in self.fitted.items()}

    def _pooled(self, scores: Measured) -> np.ndarray:
        """One AUC over all of these triples, under each draw."""
        normal = np.stack([scores.clean, scores.noisy], 1)
        return resampled_auc(normal, scores.adversarial, self._draws[:, scores.source])

    def _caught(self, threshold: float, scores: Measured) -> np.ndarray:
        """The share of adversarial images above a threshold, under each draw."""
        weights = self._draws[:, scores.source]
        with np.errstate(invalid="ignore"):
            return weights @ (scores.adversarial > threshold) / weights.sum(1)

    def _add(self, key: tuple[str, str, str, str], draws: Any, sources: np.ndarray) -> None:
        """Add one row from a figure's draws. Its `n` is the number of distinct source images."""
        count = len(np.unique(sources))
        self.results.add(*key, allowing_for_unseen(from_draws(np.asarray(draws), count), count))

    def _table(
        self, subject: str, metric: str, draws: Cells, tests: Tests, with_mean: bool = True
    ) -> dict[str, np.ndarray]:
        """Add a row for each cell and for its means, and return each setting's mean.

        The means are over the detectors and, if `with_mean`, over the settings.
        """
        sources = {setting: test.source for setting, test in tests.items()}
        sources["all"] = np.concatenate([*sources.values()])
        for row in draws.values():
            row["all"] = np.mean([*row.values()], 0)
        if with_mean:
            names = next(iter(draws.values()))
            draws["all"] = {x: np.mean([row[x] for row in draws.values()], 0) for x in names}
        for setting, row in draws.items():
            for name, values in row.items():
                self._add((subject, setting, name, metric), values, sources[setting])
        return {setting: row["all"] for setting, row in draws.items()}

    def add_areas(
        self, subject: str, metric: str, heads: dict[str, Fit], tests: Tests, with_mean: bool = True
    ) -> dict[str, np.ndarray]:
        """Add one method's AUCs under `metric`, and return each setting's mean."""
        draws = _each(_scored(heads, tests), lambda _, x: _over_attacks(self._pooled, x))
        return self._table(subject, metric, draws, tests, with_mean)

    def add_detectors(
        self, subject: str, fitted: Fitted, tests: Tests, calibration: Table, clean: Table
    ) -> None:
        """Add every figure of one method in the main comparison.

        `calibration` and `clean` are its features of the unfiltered held-out and test images.
        """
        heads, share = fitted.heads, self.protocol.preset.false_alarms
        scores = _scored(heads, tests)
        limits = {name: fit.threshold(calibration, share) for name, fit in heads.items()}
        noisy_limits = {name: fit.noisy_threshold for name, fit in heads.items()}

        def table(metric: str, figure: Callable[[str, Measured], np.ndarray]) -> dict[str, Any]:
            return self._table(subject, metric, _each(scores, figure), tests)

        def caught(limits: dict[str, float], name: str, scores: Measured) -> np.ndarray:
            return _over_attacks(partial(self._caught, limits[name]), scores)

        self.means[subject] = table("auc", lambda _, x: _over_attacks(self._pooled, x))
        table("pooled_auc", lambda _, x: self._pooled(x))
        table("detection_rate", partial(caught, limits))
        table("detection_rate_in_noise", partial(caught, noisy_limits))

        alarms = {name: fit.scores(clean) > limits[name] for name, fit in heads.items()}
        for name, raised in alarms.items():
            self.results.add(subject, "clean", name, "false_alarm_rate", proportion(raised))
        raised = np.mean([*alarms.values()], 0)
        rate = allowing_for_unseen(mean_of(raised), len(raised))
        self.results.add(subject, "clean", "all", "false_alarm_rate", rate)
        self.protocol.study._check_alarms(subject, rate)
        for setting, test in tests.items():
            # A detector that rejects all noise catches many examples, whatever its AUC.
            row = scores[setting]
            noise = [caught(limits, x, y._replace(adversarial=y.noisy)) for x, y in row.items()]
            self._add((subject, setting, "all", "noise_alarm_rate"), np.mean(noise, 0), test.source)
            for attack in dict.fromkeys(test.attack.tolist()):
                rows = test.attack == attack
                draws = np.mean([self._pooled(x.rows(rows)) for x in row.values()], 0)
                self._add((subject, setting, attack, "auc_on_attack"), draws, test.source[rows])
        if "white-box" in tests:
            self._gate(subject, fitted, tests["white-box"])

    def _gate(self, subject: str, fitted: Fitted, test: Measured) -> None:
        """Test LID or Mahalanobis on its own training attack, and warn if it is below `GATE`."""
        for attack, rows in test.by_attack().items():
            if attack in fitted.gates:
                draws = self._pooled(rows.through(fitted.gates[attack].scores))
                self._add((subject, "white-box", attack, "gate_auc"), draws, rows.source)
                if draws[0] < GATE[attack]:
                    self.results.warnings.append(
                        f"Fitted to white-box {attack} and tested on it, {subject} has an AUC of "
                        f"{draws[0]:.2f}, where published ones reach {GATE[attack]:.2f}. A gain "
                        "over it may say more about this setup than about the methods."
                    )

    def add_one(
        self, key: tuple[str, str, str], fit: Fit, test: Measured, calibration: Table
    ) -> None:
        """Add one detector's AUC and detection rate on one set of triples."""
        scores = test.through(fit.scores)
        self._add((*key, "auc"), self._pooled(scores), test.source)
        limit = fit.threshold(calibration, self.protocol.preset.false_alarms)
        self._add((*key, "detection_rate"), self._caught(limit, scores), test.source)

    def add_difference(self, key: tuple[str, str, str, str], draws: np.ndarray) -> None:
        """Add a difference of figures under the same draws, so that its interval is paired."""
        self.results.add(*key, from_draws(draws, self._draws.shape[1]))


class NoScorer(Scorer):
    """For a dry run, whose features are placeholders. Scoring has no stages, so it is skipped."""

    def add_areas(self, *arguments: Any, **options: Any) -> dict[str, np.ndarray]:
        return {}

    def add_detectors(self, *arguments: Any, **options: Any) -> None:
        pass

    def add_one(self, *arguments: Any, **options: Any) -> None:
        pass
