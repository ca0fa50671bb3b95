"""Images from which a boundary attack can begin: ones that already meet its goal."""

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
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream, map_images, stream_key

# The model is asked about this many images of a target's class, and if it takes none for that
# class, about this many of any.
_OF_THE_CLASS, _OF_ANY_CLASS = 32, 2000
# Of a pool that is still in its files, this many images are decoded at once.
_KEPT_IN_MEMORY = 64


def _class_of(goal: Goal) -> int:
    """Goals with the same target, or else the same label, share their starts."""
    return int(goal.target if isinstance(goal, Targeted) else goal.label)


class Starts:
    """A pool of labelled images, and for each goal the ones that suit it.

    A start must meet the goal by the model's answer, which need not be its true class. So one
    instance serves one model. The pool may be `Rows`, which are still in their files.
    """

    def __init__(
        self, pool: Any, labels: ArrayLike, image_shape: tuple[int, ...], classes: int
    ) -> None:
        self.num_classes = classes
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

    def _answers(self, judge: Judge, rows: np.ndarray) -> np.ndarray:
        """The model's labels for these rows of the pool."""
        key, answers = stream_key(judge.settings.seed, Stream.CLEAN), [np.zeros(0, np.int32)]
        for start in range(0, len(rows), _KEPT_IN_MEMORY):
            images = np.asarray(self._pool[rows[start : start + _KEPT_IN_MEMORY]])
            found = map_images(
                judge.defense,
                judge.compressed(images),
                key,
                judge.settings.batch_size,
                like=judge.images,
                first=start,
            )
            answers.append(found.label)
        return np.concatenate(answers)

    def _find(self, judge: Judge, goal: Goal) -> np.ndarray:
        """The rows that suit a goal: by their true class if possible, and else from any class."""
        if isinstance(goal, Targeted):
            by_label = np.flatnonzero(self._labels == goal.target)[:_OF_THE_CLASS]
            found = by_label[goal.achieved(self._answers(judge, by_label))]
        else:  # Nearly any image of another class will do, and the attack tries several.
            found = by_label = self._at_hand[goal.achieved(self._labels[self._at_hand])]
        if len(found) or len(self._pool) == 1:
            return found
        if self._any_class is None:
            rows = across_classes(self._labels, _OF_ANY_CLASS)
            self._any_class = rows, self._answers(judge, rows)
        rows, answers = self._any_class
        found = rows[goal.achieved(answers)][:_OF_THE_CLASS]
        # Failing that, go by the true class: a random defense may answer otherwise next time.
        return found if len(found) else by_label

    def prepare(self, judge: Judge, numbers: np.ndarray) -> None:
        """Find the suitable rows for these images' goals.

        Every process must ask the model the same questions, so call this before sharing out work.
        """
        for number in numbers:
            goal = jax.tree.map(lambda leaf, number=number: leaf[number], judge.goals)
            if _class_of(goal) not in self._suitable:
                self._suitable[_class_of(goal)] = self._find(judge, goal)

    def draw(self, judge: Judge, number: int, count: int) -> np.ndarray:
        """`count` random starts for one image; copies of the image itself if none suits."""
        goal = jax.tree.map(lambda leaf: leaf[number], judge.goals)
        suitable = self._suitable[_class_of(goal)]
        if not len(suitable):
            return to_float(judge.images[np.full(count, number)])
        generator = np.random.default_rng([judge.settings.seed, judge.first + number])
        chosen = generator.choice(suitable, min(count, len(suitable)), replace=False)
        return to_float(np.stack([self._image(row) for row in np.resize(chosen, count).tolist()]))
