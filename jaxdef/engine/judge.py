"""Judging examples that were made elsewhere, as in a transfer attack."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes, counts_queries, known_faults
from jaxdef.adapters.identity import refresh_attack, refresh_model
from jaxdef.core.defense import Verdict
from jaxdef.core.diagnostic import allowed_kinds, enforce
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, to_float
from jaxdef.core.threats import Threat
from jaxdef.core.warnings import warn
from jaxdef.diagnostics.purity import check_changed_answers
from jaxdef.diagnostics.setup import check_setup
from jaxdef.search.arguments import check_not_traced, check_one_radius
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.geometry import contained, distances
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import make_goals
from jaxdef.search.warning_signs import check_nan_gates


def judge(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    examples: ArrayLike,
    threat: Threat,
    *,
    targets: ArrayLike | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    allow: str | Iterable[str] = (),
) -> Outcome:
    """Show a model one example for each image. Examples outside the threat are refused.

    Args:
        model: a `Defense`, a JAX function from images to logits, or a Flax or PyTorch module.
        images: the clean images, (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class.
        examples: one for each image, as from `craft` on another model.
        threat: the set that each example must lie in.
        targets: the class that each example should reach; by default, any wrong class will do.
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
    allowed = allowed_kinds(allow)
    defense, images, x_adv = as_defense(model), check_images(images), check_images(examples)
    if x_adv.shape != images.shape:
        raise InputError(f"examples have shape {x_adv.shape} and images {images.shape}")
    refresh_model(defense, images.shape[1:])
    goals = make_goals(labels, targets, len(images), count_classes(defense, images.shape[1:]))
    refresh_attack(None, threat, images.shape[1:], goals)
    enforce(known_faults(defense), allowed)
    evaluator = Evaluator(defense, images, goals, seed, batch_size)
    clean = evaluator.verdicts(images, Stream.CLEAN)
    outcome = judged(evaluator, clean, False, to_float(x_adv), threat)
    outcome = outcome._diagnosed(
        enforce([*check_setup(evaluator, clean), *outcome.diagnostics], allowed)
    )
    warn(outcome.warnings)
    return outcome


def judged(
    evaluator: Evaluator,
    clean: Verdict,
    random: bool,
    x_adv: np.ndarray,
    threat: Threat,
    stream: Stream = Stream.JUDGE,
) -> Outcome:
    count, goals, distance = len(x_adv), evaluator.goals, distances(threat, evaluator.images, x_adv)
    if not threat.allows(distance.max()):
        raise InputError(
            f"example {distance.argmax()} is {distance.max():.4g} from its image, beyond the "
            f"radius of {threat.eps:.4g}"
        )
    if not (threat._is_norm_ball or (inside := contained(threat, evaluator.images, x_adv)).all()):
        raise InputError(f"example {inside.argmin()} is outside {threat}: its projection moves it")
    verdict = evaluator.verdicts(x_adv, stream)
    prediction, diagnostics = np.asarray(verdict.label), check_nan_gates(verdict)
    if counts_queries(evaluator.defense):
        diagnostics += check_changed_answers(evaluator, clean, random)
    outcome = Outcome(
        x_adv=x_adv,
        label=np.asarray(goals.label),
        clean_prediction=np.asarray(clean.label),
        prediction=prediction,
        success=np.asarray(goals.achieved(prediction)),
        distance=distance,
        queries=np.zeros(count, np.int32),
        no_start=np.zeros(count, bool),
        curve_queries=np.zeros(0, np.int32),
        curve=np.zeros((count, 0), np.float32),
        threat_model="pure",
    )
    return outcome._diagnosed(diagnostics)


def judge_examples(
    judge: Judge,
    examples: np.ndarray,
    threat: Threat,
    *,
    random: bool = False,
    stream: Stream = Stream.JUDGE,
) -> Outcome:
    return judged(judge, judge.clean, random, to_float(examples), threat, stream)  # type: ignore[arg-type]
