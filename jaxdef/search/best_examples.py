"""Each image's most harmful example so far, over several attacks."""

import dataclasses

import jax
import numpy as np

from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.images import to_float
from jaxdef.search.attempt import Baseline, attempt
from jaxdef.search.evaluator import BROKEN
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem

_margins = jax.jit(jax.vmap(lambda goal, scores: goal.margin(scores)))


class Survivors:
    def __init__(self, problem: Problem, baseline: Baseline, stop_early: bool) -> None:
        self.problem, self.baseline, self.stop_early = problem, baseline, stop_early
        self.radius, count = float(np.asarray(problem.threat.eps)), len(problem.images)
        self.x_adv = np.array(to_float(problem.images))
        self.harm = self._harm(self.x_adv, np.asarray(baseline.clean.label), np.arange(count))
        self.queries, self.vanished = np.zeros(count, np.int32), np.zeros(count, bool)
        self.abstained_queries = np.zeros(count, np.int32)
        self._stalled, self._searched = np.zeros(count, bool), np.zeros(count, bool)

    def _harm(self, x_adv: np.ndarray, prediction: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        if self.baseline.random:
            return self.problem.mean_harm(x_adv, numbers)
        return self.problem.harm(prediction)[numbers]

    def numbers(self) -> np.ndarray:
        return np.flatnonzero(self.harm < BROKEN)

    def stalled(self) -> np.ndarray:
        """Some attack stalled, and each of the others did too or found no start."""
        return self._stalled & ~self._searched

    def clean_gaps(self) -> np.ndarray:
        return np.asarray(_margins(self.problem.goals, self.baseline.clean.scores))

    def gaps(self, outcome: Outcome, numbers: np.ndarray) -> np.ndarray:
        """How far each example's scores are from its goal; infinite where that is unknown."""
        problem, gaps = self.problem, np.full(len(self.harm), np.inf)
        if len(numbers) and problem.has_scores and not self.baseline.random:
            scores = np.zeros((len(gaps), problem.num_classes), np.float32)
            scores[numbers] = problem.verdicts(outcome.x_adv, Stream.JUDGE, numbers).scores
            gaps[numbers] = np.asarray(_margins(problem.goals, scores))[numbers]
        return gaps

    def attack(
        self,
        attack: Attack,
        numbers: np.ndarray,
        radius: float,
        narrow: bool = False,
        turn: int = 0,
    ) -> Outcome:
        """Keep the examples that do more harm, if `radius` is within the problem's."""
        threat = self.problem.threat.replace(eps=radius)
        problem = dataclasses.replace(
            self.problem, attack=attack, threat=threat, narrow=narrow, turn=turn
        )
        outcome = attempt(problem, self.baseline, numbers, self.stop_early)
        if isinstance(attack, QueryAttack):
            self.queries += outcome.queries
            self.abstained_queries += np.asarray(outcome.abstained_queries)
        if radius == self.radius:
            self._stalled |= (stalled := np.asarray(outcome.stalled))
            self._searched[numbers] |= ~(stalled | outcome.no_start)[numbers]
        if radius <= self.radius and len(numbers):
            self.vanished |= np.asarray(outcome.vanished)
            harm = self._harm(outcome.x_adv, outcome.prediction, numbers)
            gains = harm > self.harm[numbers]
            better = numbers[gains]
            self.x_adv[better], self.harm[better] = outcome.x_adv[better], harm[gains]
        return outcome
