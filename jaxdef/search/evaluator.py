"""The evaluator's own questions to a defense, which no attack sees or pays for."""

import dataclasses

import jax
import numpy as np

from jaxdef.adapters.access import gives_scores
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.goals import Goal
from jaxdef.core.images import to_float
from jaxdef.search.predict import Stream, map_images, stream_key
from jaxdef.search.settings import Settings

_REPEATS, _TRIAL_DRAWS = 16, 16
# In a mean over the draws, one success outweighs any number of abstentions.
CORRECT, OTHER, BROKEN = 0.0, 0.5 / _TRIAL_DRAWS, 1.0
# This leaves a point within a little noise of the boundary, and far from rounding errors.
_BOUNDARY_POINTS, _HALVINGS = 4, 12


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of the rows below `count`, evenly spaced, since data may be sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _agree(first: Verdict, second: Verdict) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.allclose(a, b, 1e-4, 1e-4, equal_nan=True) for a, b in pairs)


def _rows(verdict: Verdict, numbers: np.ndarray) -> Verdict:
    return jax.tree.map(lambda leaf: leaf[numbers], verdict)


@dataclasses.dataclass
class Evaluator:
    defense: Defense
    images: np.ndarray
    goals: Goal
    seed: int
    batch_size: int | None
    first: int = dataclasses.field(default=0, kw_only=True)
    """The number of the first image, if these are one chunk of many. Keys follow from it."""
    total: int | None = dataclasses.field(default=None, kw_only=True)
    """The images in all of those chunks."""

    settings = property(lambda self: Settings(seed=self.seed, batch_size=self.batch_size))

    def verdicts(
        self, images: np.ndarray, stream: Stream, numbers: np.ndarray | None = None, draw: int = 0
    ) -> Verdict:
        """The defense's answers in float32, always from the one compiled program."""
        key = stream_key(self.seed, stream)
        key = jax.random.fold_in(key, draw) if draw else key
        return map_images(
            self.defense, images, key, self.batch_size, numbers, like=self.images, first=self.first
        )

    def _near_boundary(self, labels: np.ndarray) -> np.ndarray:
        """Points between the first image and some that got another label."""
        far = to_float(self.images[np.flatnonzero(labels != labels[0])[:_BOUNDARY_POINTS]])
        near = to_float(self.images[np.zeros(len(far), int)])
        for draw in range(1, _HALVINGS + 1):
            middle = (near + far) / 2
            same = self.verdicts(middle, Stream.REPEAT, draw=draw).label == labels[0]
            near[same], far[~same] = middle[same], middle[~same]
        return near

    def is_random(self, clean: Verdict) -> bool:
        """Whether other keys change any label, score or margin."""
        labels, numbers = np.asarray(clean.label), np.arange(_REPEATS) % len(clean.label)
        if not _agree(self.verdicts(self.images[numbers], Stream.REPEAT), _rows(clean, numbers)):
            return True
        # Labels and counts of votes hide noise, except next to the boundary.
        scores = np.asarray(clean.scores[:_REPEATS])
        coarse = not gives_scores(self.defense) or 2 * len(np.unique(scores)) < scores.size
        if not coarse or (labels == labels[0]).all():
            return False
        points = self._near_boundary(labels)
        numbers = np.arange(_REPEATS) % len(points)
        repeated = self.verdicts(points[numbers], Stream.REPEAT)
        return not _agree(repeated, _rows(repeated, numbers))

    def harm(self, prediction: np.ndarray) -> np.ndarray:
        other = np.where(prediction == self.goals.label, CORRECT, OTHER)
        return np.where(self.goals.achieved(prediction), BROKEN, other)

    def mean_harm(self, examples: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """For a random defense, over draws that are neither the attack's nor the judge's.

        Choosing among examples by the judge's draw would count luck as success.
        """
        total, prediction = np.zeros(len(numbers)), np.array(self.goals.label)
        for draw in range(1, _TRIAL_DRAWS + 1):
            prediction[numbers] = self.verdicts(examples, Stream.REPEAT, numbers, draw).label
            total += self.harm(prediction)[numbers]
        return total / _TRIAL_DRAWS
