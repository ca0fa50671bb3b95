"""The engine's two questions: can each image be broken, and what is its strongest example."""

import warnings

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.defense import Defense, Model, Verdict, as_defense
from jaxdef.core.images import check_images, to_float
from jaxdef.core.threats import Threat
from jaxdef.engine.judge import distances
from jaxdef.engine.outcome import Outcome
from jaxdef.engine.predict import Stream, batch_width, count_classes, map_images, stream_key
from jaxdef.engine.problem import Problem, make_goals
from jaxdef.engine.warnings import EvaluationWarning, about_scores, about_search

_REPEATED_IMAGES = 16


def _is_random(defense: Defense, images: np.ndarray, seed: int, width: int, clean: Verdict) -> bool:
    """Whether other keys change any label, score or margin, in a few trials."""
    numbers = np.arange(_REPEATED_IMAGES) % len(images)
    again = map_images(defense, images[numbers], stream_key(seed, Stream.REPEAT), width)
    pairs = zip(again, clean, strict=True)
    return not all(np.allclose(new, old[numbers], 1e-4, 1e-4, equal_nan=True) for new, old in pairs)


def run(
    attack: Attack,
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    *,
    targets: ArrayLike | None = None,
    stop_early: bool = True,
    eight_bit: bool = False,
    starts: tuple[ArrayLike, ArrayLike] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Outcome:
    """Attack each image, and judge the results.

    An image that already meets its goal returns unchanged. Against a random defense every image
    gets the whole attack, since a success along the way may be a lucky draw.

    Args:
        targets: a wrong class to reach for each image; by default, any wrong class will do.
        stop_early: leave an image at its first success within a finite radius.
        eight_bit: search and judge on multiples of 1/255, so that a saved PNG still succeeds.
        starts: images and labels that boundary attacks may start from; by default, `images`.
        batch_size: images in flight at once. It changes no random draw.
    """
    defense, images = as_defense(model), check_images(images)
    count, classes = len(images), count_classes(defense, images.shape[1:])
    goals, width = make_goals(labels, targets, count, classes), batch_width(batch_size, count)
    problem = Problem(attack, defense, threat, images, goals, starts, classes, eight_bit, seed)

    clean = map_images(defense, images, stream_key(seed, Stream.CLEAN), width)
    notes = about_scores(np.asarray(clean.scores))
    random = _is_random(defense, images, seed, width, clean)
    attacked = random | ~np.asarray(goals.achieved(clean.label))
    numbers = np.flatnonzero(attacked)

    x_adv, fallbacks = np.array(to_float(images)), {}
    queries, had_gradient = np.zeros(count, np.int32), np.ones(count, bool)
    closest = np.zeros(count, np.float32)
    curve = np.zeros((count, len(problem.curve_queries)), np.float32)
    stop_early = stop_early and not random
    searches = problem.search(numbers, batch_size, stop_early=stop_early, stretch=random)
    for done, found in searches:
        x_adv[done], queries[done], curve[done] = found.point, found.steps, found.curve
        closest[done], had_gradient[done] = found.closest_distance, found.had_gradient
        for number, point, fallback in zip(done, found.point, found.fallback, strict=True):
            if not random and not np.array_equal(point, fallback):
                fallbacks[number] = fallback

    prediction, judge_key = clean.label.copy(), stream_key(seed, Stream.JUDGE)

    def judge(chosen: np.ndarray) -> np.ndarray:
        if len(chosen):
            prediction[chosen] = map_images(defense, x_adv, judge_key, width, chosen).label
        return np.asarray(goals.achieved(prediction))

    success = judge(numbers)
    retried = np.array([number for number in fallbacks if not success[number]], int)
    for number in retried:
        x_adv[number] = fallbacks[number]
    success = judge(retried)

    asks = isinstance(attack, QueryAttack)
    no_start = (asks and attack.minimal) & np.isinf(closest) & ~success
    notes += about_search((not asks) & ~had_gradient & ~success, no_start)
    for note in notes:
        warnings.warn(note, EvaluationWarning, stacklevel=2)
    return Outcome(
        x_adv=x_adv,
        label=jax.device_get(goals.label),
        clean_prediction=clean.label,
        prediction=prediction,
        success=success,
        distance=distances(threat, images, x_adv),
        queries=queries,
        no_start=no_start,
        curve_queries=problem.curve_queries,
        curve=curve,
        warnings=tuple(notes),
    )


def craft(
    attack: Attack,
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    *,
    targets: ArrayLike | None = None,
    eight_bit: bool = False,
    starts: tuple[ArrayLike, ArrayLike] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> np.ndarray:
    """Run the whole attack on every image, and return the examples without judging them.

    This is what transfer attacks and detectors need. The arguments are those of `run`.
    """
    defense, images = as_defense(model), check_images(images)
    count, classes = len(images), count_classes(defense, images.shape[1:])
    goals = make_goals(labels, targets, count, classes)
    problem = Problem(attack, defense, threat, images, goals, starts, classes, eight_bit, seed)
    x_adv, flat = np.empty(images.shape, np.float32), np.zeros(count, bool)
    for done, found in problem.search(np.arange(count), batch_size):
        x_adv[done], flat[done] = found.point, ~found.had_gradient
    for note in about_search(flat & (not isinstance(attack, QueryAttack)), np.zeros(count, bool)):
        warnings.warn(note, EvaluationWarning, stacklevel=2)
    return x_adv
