"""`run` asks whether each image can be broken, and `craft` makes its strongest example."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes, known_faults, refuse_known_faults
from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.attack import Attack
from jaxdef.core.diagnostic import Diagnostic, enforce
from jaxdef.core.images import check_images
from jaxdef.core.output.warnings import WarnOnce, listening, warn
from jaxdef.core.precision import Precision
from jaxdef.core.runtime.garbage import collecting_less_often
from jaxdef.core.secrecy import repeatable
from jaxdef.core.threats import Threat
from jaxdef.diagnostics.images import check_radius
from jaxdef.diagnostics.pixels import check_channels_are_last
from jaxdef.diagnostics.setup import check_model_and_data
from jaxdef.engine.solve import check_can_craft, craft_examples, solve
from jaxdef.search.accuracy_curve import minimal_within
from jaxdef.search.arguments import check_not_traced
from jaxdef.search.head_start import prepare_with_head_start
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import Problem, make_goals
from jaxdef.search.settings import Settings
from jaxdef.search.starts import Starts


def _problem(
    attack: Attack,
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    targets: ArrayLike | None,
    starts: tuple[ArrayLike, ArrayLike] | None,
    settings: Settings,
) -> Problem:
    """Check a user's arguments, and gather them into a problem with its judge."""
    defense, images = repeatable(as_defense(model)), check_images(images)
    shape = images.shape[1:]
    refresh_model(defense, shape)
    check_channels_are_last(defense, images.shape)  # Before a search copy is made for that shape.
    classes = count_classes(defense, shape)
    goals = make_goals(labels, targets, len(images), classes)
    pool, pool_labels = starts or (images, goals.label)
    judge = Judge(defense, images, goals, settings)
    return prepare_with_head_start(judge, attack, threat, Starts(pool, pool_labels, shape, classes))


@collecting_less_often()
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
    survive: str | None = None,
    starts: tuple[ArrayLike, ArrayLike] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    precision: Precision = "auto",
    allow: str | Iterable[str] = (),
) -> Outcome:
    """Attack each image, and judge the results.

    The search runs on an optimised copy of the model. Each result is cut to the radius, and judged
    by the model as given, under random keys that the attack never saw. If it fails but an earlier
    point succeeded, that point is judged instead. An image that already meets its goal returns
    unchanged.

    A defense counts as random if other keys change any label, score or margin. Every image then
    gets the whole attack, and results are pushed out to the radius, since a success along the way
    may be a chance draw.

    A figure that is known to be wrong is refused with an `InputError`; see docs/checks.md.

    Args:
        attack: one of `jaxdef.attacks`, or your own.
        model: a `Defense`, a JAX function, or a PyTorch, Flax, Equinox, Haiku or Keras model.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class.
        threat: how far an image may move, with one radius for all.
        targets: a wrong class to reach for each image; by default, any wrong class will do.
        stop_early: leave an image at its first success within a finite radius.
        eight_bit: search and judge on multiples of 1/255, so that a saved PNG still succeeds.
        survive: such as "jpeg:75". The model then gets every image, the clean ones too, after
            Pillow has saved it at that quality, and the search goes through the compression. The
            examples, and the radius, are those of 8-bit images before it.
        starts: images and labels that boundary attacks may start from; by default, `images`.
        seed: of every random draw, the attack's and the defense's.
        batch_size: images in flight at once, over all local devices; by default, sized to the
            device. It changes no random draw.
        precision: of a gradient attack's search: `float32`, `tensorfloat32`, `bfloat16` or `auto`.
            If the model tolerates it, `auto` takes `tensorfloat32` on a GPU that has it, and
            `bfloat16` on a CPU that is quicker in it. Verdicts are always in float32, and so is a
            second search of each image that was nearly broken.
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
    settings = Settings(
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        eight_bit=eight_bit,
        survive=survive,
        stop_early=stop_early,
        allow=allow,
    )
    problem = _problem(attack, model, images, labels, threat, targets, starts, settings)
    judge, warn_once = problem.judge, WarnOnce()

    enforce(known_faults(judge.defense), settings.allow)
    setup = check_model_and_data(judge, judge.is_random)
    setup += check_radius(threat, judge.images, np.asarray(judge.goals.label))
    warn_once(enforce(setup, settings.allow))

    with listening(warn_once):
        outcome = solve(problem)
    outcome = outcome._diagnosed(enforce([*setup, *outcome.diagnostics], settings.allow))
    warn_once(outcome.diagnostics)
    within = minimal_within(attack, threat, stop_early, judge.is_random)
    return outcome.replace(minimal_within=within)


def craft(
    attack: Attack,
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    *,
    targets: ArrayLike | None = None,
    eight_bit: bool = False,
    survive: str | None = None,
    starts: tuple[ArrayLike, ArrayLike] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    precision: Precision = "auto",
) -> np.ndarray:
    """Run the whole attack on every image, and return the examples without judging them.

    This is what transfer attacks and detectors need. A `Cascade`'s later attacks get only the
    images whose examples do not yet fool `model`. Inside `jit` or `vmap`, use `perturb`.

    Args:
        attack: one of `jaxdef.attacks`, or your own.
        model: a `Defense`, a JAX function, or a PyTorch, Flax, Equinox, Haiku or Keras model.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class.
        threat: how far an image may move, with one radius for all.
        targets, eight_bit, survive, starts, seed, batch_size: as for `run`.
        precision: as for `run`, but with no second search of near misses. With `auto`, the whole
            search is repeated in float32 if its scores prove to be far from the model's own.

    Returns:
        The examples, as a float32 NumPy array of the images' shape.

    Example:
        >>> examples = jaxdef.craft(jaxdef.attacks.FGSM(), model, images, labels, jaxdef.Linf(0.1))
        >>> round(float(np.abs(examples - images).max()), 4)
        0.1
    """
    settings = Settings(
        seed=seed, batch_size=batch_size, precision=precision, eight_bit=eight_bit, survive=survive
    )
    examples, diagnostics = craft_with_diagnostics(
        attack, model, images, labels, threat, settings, targets=targets, starts=starts
    )
    warn(diagnostics)
    return examples


@collecting_less_often()
def craft_with_diagnostics(
    attack: Attack,
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    settings: Settings,
    *,
    targets: ArrayLike | None = None,
    starts: tuple[ArrayLike, ArrayLike] | None = None,
) -> tuple[np.ndarray, list[Diagnostic]]:
    """As `craft`, but it returns the diagnostics and issues no warnings."""
    check_can_craft(attack)
    check_not_traced("craft")
    problem = _problem(attack, model, images, labels, threat, targets, starts, settings)
    refuse_known_faults(problem.judge.defense)
    return craft_examples(problem)
