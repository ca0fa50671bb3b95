"""Judging examples that were made elsewhere, as in a transfer attack."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes, counts_queries, known_faults
from jaxdef.adapters.refresh import refresh_attack, refresh_model
from jaxdef.core.diagnostic import enforce
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, is_eight_bit, to_bytes, to_float
from jaxdef.core.output.warnings import warn
from jaxdef.core.threats import Threat
from jaxdef.diagnostics.purity import check_answers_repeat
from jaxdef.diagnostics.setup import check_model_and_data
from jaxdef.search.arguments import check_not_traced, check_one_radius
from jaxdef.search.geometry import distances
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import make_goals
from jaxdef.search.settings import Settings
from jaxdef.search.warning_signs import check_nan_gates


def judge(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    examples: ArrayLike,
    threat: Threat,
    *,
    targets: ArrayLike | None = None,
    survive: str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    allow: str | Iterable[str] = (),
) -> Outcome:
    """Show a model one example for each image. Examples outside the threat are refused.

    Args:
        model: a `Defense`, a JAX function, or a PyTorch, Flax, Equinox, Haiku or Keras model.
        images: the clean images, (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class.
        examples: one for each image, as from `craft` on another model.
        threat: the set that each example must lie in.
        targets: the class that each example should reach; by default, any wrong class will do.
        survive: such as "jpeg:75", to judge both images and examples after that compression. Each
            example is first rounded to 8 bits, and must then still lie within the threat.
        seed: of a random defense's draws.
        batch_size: images shown at once.
        allow: as for `run`.

    Returns:
        An `Outcome` with no queries, whose threat model is `pure`.

    Example:
        >>> outcome = jaxdef.judge(model, images, labels, 0.9 * images, jaxdef.Linf(0.1))
        >>> outcome.success.shape, outcome.threat_model
        ((16,), 'pure')
    """
    check_not_traced("judge")
    check_one_radius(threat)
    settings = Settings(seed=seed, batch_size=batch_size, survive=survive, allow=allow)
    defense, images, examples = as_defense(model), check_images(images), check_images(examples)
    if examples.shape != images.shape:
        raise InputError(f"examples have shape {examples.shape} and images {images.shape}")
    if survive and not is_eight_bit(examples):
        examples = to_bytes(examples)
    refresh_model(defense, images.shape[1:])
    goals = make_goals(labels, targets, len(images), count_classes(defense, images.shape[1:]))
    refresh_attack(None, threat, images.shape[1:], goals)
    enforce(known_faults(defense), settings.allow)

    own_judge = Judge(defense, images, goals, settings)
    outcome = judge_examples(own_judge, examples, threat)
    diagnostics = [*check_model_and_data(own_judge), *outcome.diagnostics]
    outcome = outcome._diagnosed(enforce(diagnostics, settings.allow))
    warn(outcome.warnings)
    return outcome


def judge_examples(
    judge: Judge, examples: np.ndarray, threat: Threat, *, random: bool = False
) -> Outcome:
    """The outcome of `Judge.transferred`. Its diagnostics are neither raised nor warned of.

    `random` is whether the defense is known to be. Finding that out would cost queries.
    """
    clean, x_adv, count = judge.clean, to_float(examples), len(examples)
    verdict = judge.transferred(x_adv, threat)
    prediction, diagnostics = np.asarray(verdict.label), check_nan_gates(verdict)
    if counts_queries(judge.defense):
        diagnostics += check_answers_repeat(judge, random)
    outcome = Outcome(
        x_adv=x_adv,
        label=np.asarray(judge.goals.label),
        clean_prediction=np.asarray(clean.label),
        uncompressed_prediction=judge.uncompressed_labels,
        prediction=prediction,
        success=np.asarray(judge.goals.achieved(prediction)),
        distance=distances(threat, judge.images, x_adv),
        queries=np.zeros(count, np.int32),
        no_start=np.zeros(count, bool),
        curve_queries=np.zeros(0, np.int32),
        curve=np.zeros((count, 0), np.float32),
        threat_model="pure",
    )
    return outcome._diagnosed(diagnostics)
