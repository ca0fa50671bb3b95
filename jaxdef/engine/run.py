"""The engine's two questions: can each image be broken, and what is its strongest example."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.attacks import Auto
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.core.precision import Precision
from jaxdef.core.threats import Threat
from jaxdef.engine.access import count_classes
from jaxdef.engine.attempt import Baseline, attempt
from jaxdef.engine.cascade import cascade
from jaxdef.engine.outcome import Outcome
from jaxdef.engine.problem import Problem, make_goals
from jaxdef.engine.warnings import EvaluationWarning, about_scores, about_search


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
    precision: Precision = "float32",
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
        precision: of a gradient attack's search. Verdicts are always judged in float32.
    """
    defense, images = as_defense(model), check_images(images)
    classes = count_classes(defense, images.shape[1:])
    goals = make_goals(labels, targets, len(images), classes)
    search = attack, threat, starts, classes, eight_bit, precision
    problem = Problem(defense, images, goals, seed, batch_size, *search)

    baseline = Baseline.of(problem)
    notes = about_scores(np.asarray(baseline.clean.scores)) if problem.has_scores else []
    if isinstance(attack, Auto):
        outcome = cascade(attack, problem, baseline, stop_early)
    else:
        outcome = attempt(problem, baseline, baseline.open, stop_early)
    outcome = outcome.replace(
        warnings=(*notes, *outcome.warnings), modules=problem.searched.describe()
    )
    for note in outcome.warnings:
        warnings.warn(note, EvaluationWarning, stacklevel=2)
    return outcome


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
    precision: Precision = "float32",
) -> np.ndarray:
    """Run the whole attack on every image, and return the examples without judging them.

    This is what transfer attacks and detectors need. The arguments are those of `run`.
    """
    if isinstance(attack, Auto):
        raise InputError("auto needs the verdicts of its target; to transfer, use mim or taig")
    defense, images = as_defense(model), check_images(images)
    count, classes = len(images), count_classes(defense, images.shape[1:])
    goals = make_goals(labels, targets, count, classes)
    search = attack, threat, starts, classes, eight_bit, precision
    problem = Problem(defense, images, goals, seed, batch_size, *search)
    x_adv, flat = np.empty(images.shape, np.float32), np.zeros(count, bool)
    for done, found in problem.search(np.arange(count)):
        x_adv[done], flat[done] = found.point, ~found.had_gradient
    for note in about_search(flat & (not isinstance(attack, QueryAttack)), np.zeros(count, bool)):
        warnings.warn(note, EvaluationWarning, stacklevel=2)
    return x_adv
