"""Measures a guard on images that it has not seen: clean, attacked, and attacked through it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdef.attacks import APGDCE, Adaptive, Cascade
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.metrics import auc, proportion
from jaxdef.core.threats import Linf, Threat
from jaxdef.data.dataset import Split
from jaxdef.defenses import Guard
from jaxdef.detectors import mixture
from jaxdef.detectors.bank import measurer
from jaxdef.detectors.inbox import LOSSLESS, in_form
from jaxdef.detectors.triples import with_noise
from jaxdef.engine.run import run
from jaxdef.report.results import Results
from jaxdef.report.text import radius_text
from jaxdef.search.predict import predict
from jaxdef.studies.guard.fitting import Plan, fools
from jaxdef.studies.guard.report import AIMED, ATTACKED_FORMS, DETECTOR, UNAWARE, in_metric
from jaxdef.studies.guarding import RunStage

_AIMED_STEPS = 50
Scores = dict[str, np.ndarray]
"""A detector's scores, for each form of some images."""


class _Trial(NamedTuple):
    """One row of the report's table of attacks."""

    threat_model: str
    name: str
    source: Defense
    attack: Attack
    threat: Threat


def _trials(
    model: Defense, surrogates: Sequence[Defense], plan: Plan, size: int
) -> Iterator[_Trial]:
    radius, text = plan.radius, radius_text(plan.radius)
    for eps in sorted({plan.smallest_radius, max(radius / 2, plan.smallest_radius), radius}):
        yield _Trial(UNAWARE, f"pgd {radius_text(eps)}", model, *mixture.pgd(eps))
    yield _Trial(UNAWARE, f"fgsm {text}", model, *mixture.fgsm(radius))
    attack, threat = mixture.pgd_l2(radius, size)
    yield _Trial(UNAWARE, f"pgd L2 {threat.eps:.3g}", model, attack, threat)
    yield _Trial(UNAWARE, "deepfool", model, *mixture.deepfool(0.02))
    yield _Trial(UNAWARE, f"di {text}", model, *mixture.diverse(radius))
    for number, surrogate in enumerate(surrogates, 1):
        name = f"di {text} from surrogate {number}"
        yield _Trial("pure", name, surrogate, *mixture.diverse(radius))
    yield _Trial("score-based", f"square {text}", model, plan.square, Linf(radius))


def _scorer(guard: Guard, images: np.ndarray, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """The detector's scores from its compiled form, which differ only in their last digits."""
    measure = measurer({"only": guard.detector}, images, seed)
    return lambda x: measure(x)["only"] if len(x) else np.zeros(0, np.float32)


def _score_all(
    guard: Guard, trials: Sequence[tuple[Any, ...]], clean: np.ndarray, labels: Any, plan: Plan
) -> tuple[np.ndarray, Scores, np.ndarray, int, list[Scores]]:
    """Score clean images, noisy ones, and each trial's examples.

    Returns:
        Which images the model gets right, the clean scores, the noisy scores, how many images each
        trial attacked, and for each trial the scores of the examples that fool the model.
    """
    score, generator = _scorer(guard, clean, plan.seed), np.random.default_rng(plan.seed)
    correct = predict(guard.defense, clean).label == labels
    normal = {form: score(in_form(clean, form, generator)) for form in plan.forms}
    noisy = score(with_noise(clean, clean, plan.seed, plan.radius / 2))
    rows = np.flatnonzero(correct)[: 40 if plan.is_large else 400]
    attacked: list[Scores] = []
    for source, attack, threat in trials if len(rows) else ():
        models, settings = [(source, [(attack, threat)])], plan.settings(clean)
        inputs = clean[rows], labels[rows]
        examples = mixture.mixed_examples(models, *inputs, 1, generator, settings)[1]
        attacked.append({})
        for form in (x for x in ATTACKED_FORMS if x in plan.forms):
            shown = in_form(examples, form, generator)
            attacked[-1][form] = score(shown[fools(guard.defense, shown, labels[rows])])
    return correct, normal, noisy, len(rows), attacked


def _evade(guard: Guard, images: np.ndarray, labels: np.ndarray, plan: Plan) -> np.ndarray | str:
    """Which images an attacker who knows the guard breaks, or why that attack was refused."""
    base = APGDCE(steps=_AIMED_STEPS)
    attack = Cascade(attacks=[Adaptive(base=base, gates=x) for x in ("weighted", "orthogonal")])
    options: dict[str, Any] = {"eight_bit": images.dtype == np.uint8, "seed": plan.seed}
    try:
        return run(attack, guard, images, labels, Linf(plan.radius), **options).success
    except RefusalError as error:
        return str(error.diagnostic)


def _roc(normal: np.ndarray, attacked: np.ndarray) -> np.ndarray:
    """The shares of clean images and of examples that reach each threshold, highest first."""
    thresholds = np.append(np.inf, np.unique(np.append(normal, attacked))[::-1])
    return np.stack([(x >= thresholds[:, None]).mean(1) for x in (normal, attacked)])


def measure_guard(
    stage: RunStage, guard: Guard, surrogates: Sequence[Defense], images: Split, plan: Plan
) -> Results:
    """A guard's false alarms, what it catches of each attack, and how it fares when aimed at."""
    clean, labels, results = np.asarray(images.pixels), images.labels, Results()
    trials = list(_trials(guard.defense, surrogates, plan, clean[0].size))
    correct, normal, noisy, count, attacked = stage(
        "measure", _score_all, guard, [x[2:] for x in trials], clean, labels, plan
    )

    def rejected(scores: np.ndarray) -> np.ndarray:
        return ~(scores <= guard.threshold)

    accepted = correct & ~rejected(normal[LOSSLESS])
    results.add("model", "clean", "none", "clean_accuracy", proportion(correct))
    results.add(DETECTOR, "clean", "none", "clean_accuracy", proportion(accepted))
    for form in plan.forms:
        alarms = proportion(rejected(normal[form]))
        results.add(DETECTOR, "clean", "none", in_metric(form, "false_alarm_rate"), alarms)
    results.add(DETECTOR, "clean", "none", "noise_alarm_rate", proportion(rejected(noisy)))

    for (threat_model, name, *_), by_form in zip(trials, attacked, strict=False):
        for form, scores in sorted(by_form.items()):
            fooling = proportion(np.arange(count) < len(scores))
            results.add("model", threat_model, name, in_metric(form, "success_rate"), fooling)
            if len(scores):
                figures = {
                    "detection_rate": proportion(rejected(scores)),
                    "auc": auc(normal[form], scores),
                }
                for metric, figure in figures.items():
                    results.add(DETECTOR, threat_model, name, in_metric(form, metric), figure)
                results.arrays[f"roc/{form}/{name}"] = _roc(normal[form], scores)

    rows = np.flatnonzero(accepted)[: 16 if plan.is_large else 64]
    broken = "It accepts no image that the model gets right."
    if len(rows):
        broken = stage("aimed-attack", _evade, guard, clean[rows], labels[rows], plan)
    if isinstance(broken, str):
        results.warnings.append(f"The guard itself could not be attacked. {broken}")
    else:
        results.add(DETECTOR, *AIMED, "evasion_rate", proportion(broken))
    if not surrogates:
        results.warnings.append(
            "The detector has seen no examples from other models, so it may catch fewer of them. "
            "The di examples were made on the guarded model. Pass --surrogates, or data with a "
            "training split."
        )
    return results
