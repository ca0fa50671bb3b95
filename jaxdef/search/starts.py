"""Images from which a boundary attack can begin."""

import functools
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal, Targeted
from jaxdef.core.images import check_images, check_labels, to_float
from jaxdef.data.rows import Rows
from jaxdef.data.sampling import across_classes
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.predict import Stream, map_images, stream_key

# The model is asked about this many images of a target's class, and if it takes none for that
# class, about this many of any.
_OF_THE_CLASS, _OF_ANY_CLASS = 32, 2000
_KEPT_IN_MEMORY = 64


def _wanted(goal: Goal) -> int:
    return int(goal.target if isinstance(goal, Targeted) else goal.label)


class Starts:
    """A start must meet the goal by the model's answer, which need not be its true class."""

    def __init__(
        self, pool: Any, labels: ArrayLike, image_shape: tuple[int, ...], classes: int
    ) -> None:
        self._pool = pool if isinstance(pool, Rows) else check_images(pool)
        self._labels = check_labels(labels, len(self._pool), classes, "starts")
        if self._pool.shape[1:] != image_shape:
            raise InputError(
                f"starts have shape {self._pool.shape[1:]} and images {image_shape}; "
                "take both from the same data"
            )
        few = _KEPT_IN_MEMORY if isinstance(pool, Rows) else len(self._labels)
        self._at_hand = across_classes(self._labels, few)
        self._image = functools.lru_cache(2 * _KEPT_IN_MEMORY)(self._pool.__getitem__)
        self._suitable: dict[int, np.ndarray] = {}
        self._any_class: tuple[np.ndarray, np.ndarray] | None = None

    def _answers(self, evaluator: Evaluator, rows: np.ndarray) -> np.ndarray:
        key, answers = stream_key(evaluator.seed, Stream.CLEAN), [np.zeros(0, np.int32)]
        for start in range(0, len(rows), _KEPT_IN_MEMORY):
            images = np.asarray(self._pool[rows[start : start + _KEPT_IN_MEMORY]])
            options: dict[str, Any] = {"like": evaluator.images, "first": start}
            found = map_images(evaluator.defense, images, key, evaluator.batch_size, **options)
            answers.append(found.label)
        return np.concatenate(answers)

    def _find(self, evaluator: Evaluator, goal: Goal) -> np.ndarray:
        if isinstance(goal, Targeted):
            by_label = np.flatnonzero(self._labels == goal.target)[:_OF_THE_CLASS]
            found = by_label[goal.achieved(self._answers(evaluator, by_label))]
        else:  # Nearly any image of another class will do, and the attack tries several.
            found = by_label = self._at_hand[goal.achieved(self._labels[self._at_hand])]
        if len(found) or len(self._pool) == 1:
            return found
        if self._any_class is None:
            rows = across_classes(self._labels, _OF_ANY_CLASS)
            self._any_class = rows, self._answers(evaluator, rows)
        rows, answers = self._any_class
        # A random defense may answer otherwise next time.
        return found if len(found := rows[goal.achieved(answers)][:_OF_THE_CLASS]) else by_label

    def prepare(self, evaluator: Evaluator, numbers: np.ndarray) -> None:
        """Every process must ask the same questions, so this comes before the work is shared."""
        for number in numbers:
            goal = jax.tree.map(lambda leaf, number=number: leaf[number], evaluator.goals)
            if _wanted(goal) not in self._suitable:
                self._suitable[_wanted(goal)] = self._find(evaluator, goal)

    def draw(self, evaluator: Evaluator, number: int, count: int) -> np.ndarray:
        goal = jax.tree.map(lambda leaf: leaf[number], evaluator.goals)
        if not len(suitable := self._suitable[_wanted(goal)]):
            return to_float(evaluator.images[np.full(count, number)])
        generator = np.random.default_rng([evaluator.seed, evaluator.first + number])
        chosen = generator.choice(suitable, min(count, len(suitable)), replace=False)
        return to_float(np.stack([self._image(row) for row in np.resize(chosen, count).tolist()]))
