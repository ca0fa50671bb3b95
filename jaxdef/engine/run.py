"""The engine's two questions: can each image be broken, and what is its strongest example."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes, counts_queries, known_faults, refuse_known_faults
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.identity import refresh_model
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.cascade import Cascade, members
from jaxdef.auto.weaker_attackers import with_weaker_attackers
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.diagnostic import Diagnostic, allowed_kinds, allowing, enforce
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, to_float
from jaxdef.core.precision import Precision
from jaxdef.core.secrecy import repeatable
from jaxdef.core.threats import Threat
from jaxdef.core.warnings import WarnOnce, announce, listening, warn
from jaxdef.diagnostics.blind_attack import (
    check_gradient_attack,
    check_luck,
    check_score_attack,
    confirmed,
)
from jaxdef.diagnostics.corrections import check_logits, corrected
from jaxdef.diagnostics.images import check_radius
from jaxdef.diagnostics.pixels import check_layout
from jaxdef.diagnostics.purity import check_changed_answers
from jaxdef.diagnostics.setup import check_setup
from jaxdef.search import warning_signs as search
from jaxdef.search.arguments import check_not_traced
from jaxdef.search.attempt import Baseline, attempt
from jaxdef.search.cascade import check_later_gradients, run_cascade
from jaxdef.search.compatibility import check_geometry
from jaxdef.search.least_distance import minimal_within
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem, make_goals
from jaxdef.search.starts import Starts


def _problem(model: Model, images: Any, goals: Any, starts: Any, **settings: Any) -> Problem:
    defense, images = repeatable(as_defense(model)), check_images(images)
    refresh_model(defense, images.shape[1:])
    check_layout(defense, images.shape)  # Refused before a twin is made for that shape.
    classes = count_classes(defense, images.shape[1:])
    goals = make_goals(*goals, len(images), classes)  # type: ignore[call-arg]
    pool, labels = starts or (images, goals.label)
    starts = Starts(pool, labels, images.shape[1:], classes)
    return Problem(defense, images, goals, starts=starts, num_classes=classes, **settings)


def _check_outcome(problem: Problem, baseline: Baseline, outcome: Outcome) -> list[Diagnostic]:
    """The search's own diagnostics, and those that only its finished outcome gives cause for."""
    attack, random = problem.attack, baseline.random
    found = [confirmed(problem, x, (~outcome.success).sum()) for x in outcome.diagnostics]
    if not isinstance(attack, Cascade):
        found += check_geometry([attack], problem.threat)
    if outcome.threat_model == "white-box":
        found += search.check_ignored_gates(outcome.clean_prediction, outcome.prediction)
    # A gradient attack on a random defense sees many lucky draws, and relies on none.
    if not random or isinstance(attack, QueryAttack) or counts_queries(problem.defense):
        broken = (outcome.success & (outcome.clean_prediction == outcome.label)).sum()
        found += search.check_vanished(np.asarray(outcome.vanished).sum(), broken)
    if hosted_parts(problem.searched.defense):
        found += check_changed_answers(problem, baseline.clean, random)
    return found


def solve(problem: Problem, baseline: Baseline, stop_early: bool) -> Outcome:
    """Attack and judge. An attack that is known to be blind is refused first.

    Refusals that only the search shows stay among the outcome's diagnostics, as do those that were
    allowed. The caller enforces them, so that a stored outcome serves with any `allow`.
    """
    found = [
        *check_gradient_attack(problem),
        *check_score_attack(problem, baseline.clean),
        *problem.diagnostics,
    ]
    enforce(found, problem.allow)
    problem, corrections = corrected(problem, baseline)
    found += corrections + check_luck(problem.attack, baseline.random)
    announce(allowing(found, problem.allow))
    if isinstance(attack := problem.attack, Cascade):
        outcome = run_cascade(attack, problem, baseline, stop_early)
        if isinstance(attack, Auto):
            outcome = with_weaker_attackers(problem, baseline, outcome)
    else:
        outcome = attempt(problem, baseline, baseline.open, stop_early)
    found += _check_outcome(problem, baseline, outcome)
    return outcome.replace(modules=problem.searched.describe())._diagnosed(found)


def _refuse_auto(attack: Attack) -> None:
    if any(isinstance(x, Auto) for x in members(attack)):
        raise InputError("auto needs the verdicts of its target; to transfer, use mim or taig")


def make_examples(problem: Problem) -> tuple[np.ndarray, list[Diagnostic]]:
    """A cascade's later attacks get the images whose examples do not yet fool this model."""
    _refuse_auto(problem.attack)
    attacks, count = members(problem.attack), len(problem.images)
    check_later_gradients(problem, attacks)
    x_adv, flat = np.array(to_float(problem.images)), np.ones(count, bool)
    numbers = np.arange(count)
    for turn, attack in enumerate(attacks):
        if turn and len(numbers):
            answers = np.array(problem.goals.label)
            answers[numbers] = problem.verdicts(x_adv, Stream.REPEAT, numbers, turn).label
            numbers = numbers[~np.asarray(problem.goals.achieved(answers))[numbers]]
        for done, found in dataclasses.replace(problem, attack=attack, turn=turn).search(numbers):
            # An attack that gives up returns the image, which must not replace an example.
            moved = (found.point != to_float(problem.images[done])).any((1, 2, 3))
            x_adv[done[moved]] = found.point[moved]
            flat[done] &= ~found.had_gradient & (not isinstance(attack, QueryAttack))
    found_before = [*problem.diagnostics, *check_logits(problem)]
    doubts = check_geometry(attacks, problem.threat) + search.check_flat_search(flat, ~flat)
    return x_adv, found_before + doubts


def craft_with_diagnostics(
    attack: Attack, model: Model, images: Any, labels: Any, threat: Threat, **options: Any
) -> tuple[np.ndarray, list[Diagnostic]]:
    """As `craft`, with its options, but it returns the diagnostics and issues no warnings."""
    _refuse_auto(attack)
    check_not_traced("craft")
    goals, starts = (labels, options.pop("targets", None)), options.pop("starts", None)
    settings = {"eight_bit": False, "precision": "float32", "seed": 0, "batch_size": None} | options
    problem = _problem(model, images, goals, starts, attack=attack, threat=threat, **settings)
    refuse_known_faults(problem.defense)
    return make_examples(problem)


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
    allow: str | Iterable[str] = (),
) -> Outcome:
    """Attack each image, and judge the results.

    An image that already meets its goal returns unchanged. Against a random defense every image
    gets the whole attack, since a success along the way may be a lucky draw.

    A figure that is known to be wrong is refused with an `InputError`; see docs/checks.md.

    Args:
        attack: one of `jaxdef.attacks`, or your own.
        model: a `Defense`, a JAX function from images to logits, or a Flax or PyTorch module.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class.
        threat: how far an image may move, with one radius for all.
        targets: a wrong class to reach for each image; by default, any wrong class will do.
        stop_early: leave an image at its first success within a finite radius.
        eight_bit: search and judge on multiples of 1/255, so that a saved PNG still succeeds.
        starts: images and labels that boundary attacks may start from; by default, `images`.
        seed: of every random draw, the attack's and the defense's.
        batch_size: images in flight at once. It changes no random draw.
        precision: of a gradient attack's search. Verdicts are always judged in float32.
        allow: kinds of diagnostic that are only to be warned of, and not refused or corrected.
            `one-draw` and `zero-gradient` give a naive attacker's figure.

    Returns:
        An `Outcome`, with a row for each image.

    Example:
        >>> outcome = jaxdef.run(jaxdef.attacks.PGD(), model, images, labels, jaxdef.Linf(0.3))
        >>> outcome.x_adv.shape, bool(outcome.success.all())
        ((16, 28, 28, 1), True)
    """
    check_not_traced("run")
    settings = {"attack": attack, "threat": threat, "eight_bit": eight_bit, "precision": precision}
    settings |= {"seed": seed, "batch_size": batch_size, "allow": allowed_kinds(allow)}
    problem = _problem(model, images, (labels, targets), starts, **settings)
    enforce(known_faults(problem.defense), problem.allow)
    baseline, warn_once = Baseline.of(problem), WarnOnce()
    found = check_setup(problem, baseline.clean, baseline.random)
    found += check_radius(threat, problem.images, np.asarray(problem.goals.label))
    warn_once(enforce(found, problem.allow))
    with listening(warn_once):
        outcome = solve(problem, baseline, stop_early)
    outcome = outcome._diagnosed(enforce([*found, *outcome.diagnostics], problem.allow))
    warn_once(outcome.diagnostics)
    return outcome.replace(
        minimal_within=minimal_within(attack, threat, stop_early, baseline.random)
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
    precision: Precision = "float32",
) -> np.ndarray:
    """Run the whole attack on every image, and return the examples without judging them.

    This is what transfer attacks and detectors need. A `Cascade`'s later attacks get only the
    images whose examples do not yet fool `model`. Inside `jit` or `vmap`, use `perturb`.

    Args:
        attack: one of `jaxdef.attacks`, or your own.
        model: a `Defense`, a JAX function from images to logits, or a Flax or PyTorch module.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class.
        threat: how far an image may move, with one radius for all.
        targets, eight_bit, starts, seed, batch_size, precision: as for `run`.

    Returns:
        The examples, as a float32 NumPy array of the images' shape.

    Example:
        >>> examples = jaxdef.craft(jaxdef.attacks.FGSM(), model, images, labels, jaxdef.Linf(0.1))
        >>> round(float(np.abs(examples - images).max()), 4)
        0.1
    """
    options = {"targets": targets, "starts": starts, "eight_bit": eight_bit, "precision": precision}
    x_adv, diagnostics = craft_with_diagnostics(
        attack, model, images, labels, threat, seed=seed, batch_size=batch_size, **options
    )
    warn(diagnostics)
    return x_adv
