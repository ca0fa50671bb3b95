"""Each image's best example so far, over several attacks on one problem."""

from typing import Any

import numpy as np

from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.images import to_float
from jaxdef.search.attempt import attempt
from jaxdef.search.judge import BROKEN, CORRECT
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import Problem


class BestExamples:
    """Keeps the example whose answer is worst for the defense, and adds up the attacks' queries.

    Examples are compared by `Judge.severity`. At first, each is the clean image.
    """

    def __init__(self, problem: Problem) -> None:
        count = len(problem.images)
        self.problem = problem
        self.radius = float(np.asarray(problem.threat.eps))
        self.x_adv = np.array(to_float(problem.images))
        clean_prediction = np.asarray(problem.judge.clean.label)
        self.prediction = np.array(clean_prediction)
        """The answer that each example got when it was kept."""
        self.severity = problem.judge.severity(clean_prediction)
        # Under a random defense, a clean mistake may be a chance draw.
        mistaken = np.flatnonzero(self.severity > CORRECT)
        self.severity[mistaken] = self._severity(self.x_adv, clean_prediction, mistaken)
        self.broken_at = np.zeros(count, np.int32)
        """The queries that each image had cost when it was broken."""
        self.queries = np.zeros(count, np.int32)
        self.abstained_queries = np.zeros(count, np.int32)
        self.vanished = np.zeros(count, bool)
        self._some_stalled = np.zeros(count, bool)
        self._some_progressed = np.zeros(count, bool)

    def _severity(
        self, x_adv: np.ndarray, prediction: np.ndarray, numbers: np.ndarray
    ) -> np.ndarray:
        judge = self.problem.judge
        if judge.is_random:
            return judge.mean_severity(x_adv, numbers)
        return judge.severity(prediction)[numbers]

    def unbroken(self) -> np.ndarray:
        """The numbers of the images whose goal is not yet met, or not on every random draw."""
        return np.flatnonzero(self.severity < BROKEN)

    def stalled(self) -> np.ndarray:
        """Where some attack stalled, and each of the others did too or found no start."""
        return self._some_stalled & ~self._some_progressed

    def attack(self, attack: Attack, numbers: np.ndarray, radius: float, **changes: Any) -> Outcome:
        """Attack the images `numbers` within `radius`, and return that attack's own outcome.

        Its better examples are kept, unless `radius` is beyond the problem's. `changes` replace
        fields of the problem for this attack, such as `turn` or `search_copy`.
        """
        threat = self.problem.threat.replace(eps=radius)
        problem = self.problem.replace(attack=attack, threat=threat, **changes)
        outcome = attempt(problem, numbers)
        if isinstance(attack, QueryAttack):
            self.queries += outcome.queries
            self.abstained_queries += np.asarray(outcome.abstained_queries)
        if radius == self.radius:
            stalled = np.asarray(outcome.stalled)
            self._some_stalled |= stalled
            self._some_progressed[numbers] |= ~(stalled | outcome.no_start)[numbers]
        if radius <= self.radius and len(numbers):
            if not problem.search_copy.is_surrogate:
                self.vanished |= np.asarray(outcome.vanished)
            self.keep_better(outcome.x_adv, outcome.prediction, numbers)
        return outcome

    def keep_better(self, x_adv: np.ndarray, prediction: np.ndarray, numbers: np.ndarray) -> None:
        """Keep those of the judged examples `x_adv[numbers]` that are worse for the defense."""
        severity = self._severity(x_adv, prediction, numbers)
        newly = numbers[(severity > BROKEN / 2) & (self.severity[numbers] <= BROKEN / 2)]
        self.broken_at[newly] = self.queries[newly]
        is_better = severity > self.severity[numbers]
        self.x_adv[numbers[is_better]] = x_adv[numbers[is_better]]
        self.prediction[numbers[is_better]] = prediction[numbers[is_better]]
        self.severity[numbers[is_better]] = severity[is_better]
