"""Detectors' scores as AUCs and rates. Intervals come from one bootstrap of the test sources."""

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
from jaxdef.studies.detection.fitting import GATE, Fit, Fitted
from jaxdef.studies.detection.protocol import Measured, Protocol

Tests = dict[str, Measured]
"""One method's features of the test triples, by setting."""
Cells = dict[str, dict[str, Any]]
"""By setting, and then by detector."""


def _over_attacks(figure: Callable[[Measured], np.ndarray], scores: Measured) -> np.ndarray:
    """The paper's mean. A draw may hold no example of an attack that seldom succeeds."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean([figure(x) for x in scores.counted().values()], 0)


def _each(cells: Cells, figure: Callable[[str, Measured], np.ndarray]) -> Cells:
    return {s: {x: figure(x, y) for x, y in row.items()} for s, row in cells.items()}


def _scored(heads: dict[str, Fit], tests: Tests) -> Cells:
    return {s: {x: test.through(y.scores) for x, y in heads.items()} for s, test in tests.items()}


class Scorer:
    def __init__(self, protocol: Protocol) -> None:
        self.protocol, self.results = protocol, Results()
        self.settings: list[str] = []
        """The threat models in which some example fooled the victim."""
        self.fitted: dict[str, Fitted] = {}
        """The main comparison's detectors."""
        self._draws = resample(len(protocol.splits["test"]), protocol.seed)
        self.means: dict[str, dict[str, np.ndarray]] = {}
        """Each subject's mean AUC in each setting and in `all`, under each draw."""

    def _pooled(self, scores: Measured) -> np.ndarray:
        normal = np.stack([scores.clean, scores.noisy], 1)
        return resampled_auc(normal, scores.adversarial, self._draws[:, scores.source])

    def _caught(self, threshold: float, scores: Measured) -> np.ndarray:
        weights = self._draws[:, scores.source]
        with np.errstate(invalid="ignore"):
            return weights @ (scores.adversarial > threshold) / weights.sum(1)

    def _add(self, key: tuple[str, str, str, str], draws: Any, sources: np.ndarray) -> None:
        count = len(np.unique(sources))
        self.results.add(*key, allowing_for_unseen(from_draws(np.asarray(draws), count), count))

    def _table(
        self, subject: str, metric: str, draws: Cells, tests: Tests, apart: bool = False
    ) -> dict[str, np.ndarray]:
        """A row for each setting and detector, and for the means over each and both."""
        sources = {setting: test.source for setting, test in tests.items()}
        sources["all"] = np.concatenate([*sources.values()])
        for row in draws.values():
            row["all"] = np.mean([*row.values()], 0)
        if not apart:
            names = next(iter(draws.values()))
            draws["all"] = {x: np.mean([row[x] for row in draws.values()], 0) for x in names}
        for setting, row in draws.items():
            for name, values in row.items():
                self._add((subject, setting, name, metric), values, sources[setting])
        return {setting: row["all"] for setting, row in draws.items()}

    def areas(
        self, subject: str, metric: str, heads: dict[str, Fit], tests: Tests, apart: bool = False
    ) -> dict[str, np.ndarray]:
        """Settings that are `apart` get no mean."""
        draws = _each(_scored(heads, tests), lambda _, x: _over_attacks(self._pooled, x))
        return self._table(subject, metric, draws, tests, apart)

    def in_full(
        self, subject: str, fitted: Fitted, tests: Tests, calibration: Table, clean: Table
    ) -> None:
        """`calibration` and `clean` are features of unfiltered held-out and test images."""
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

    def one(self, key: tuple[str, str, str], fit: Fit, test: Measured, calibration: Table) -> None:
        scores = test.through(fit.scores)
        self._add((*key, "auc"), self._pooled(scores), test.source)
        limit = fit.threshold(calibration, self.protocol.preset.false_alarms)
        self._add((*key, "detection_rate"), self._caught(limit, scores), test.source)

    def difference(self, key: tuple[str, str, str, str], draws: np.ndarray) -> None:
        """Of figures on the same draws, so that the interval is a paired one."""
        self.results.add(*key, from_draws(draws, self._draws.shape[1]))
