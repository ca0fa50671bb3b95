"""The `adaptive` analysis: attacks on a guard itself. All others aim at the victim behind it."""

from functools import partial
from typing import Any

import numpy as np

from jaxdef import attacks
from jaxdef.core.attack import Attack
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.metrics import proportion
from jaxdef.core.threats import Linf, Threat
from jaxdef.defenses import Guard
from jaxdef.detectors import ActivationChange
from jaxdef.engine import run as engine
from jaxdef.search.predict import predict
from jaxdef.studies.detection.detectors import VARIANTS
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.stage import Passes, Stage, passes_of

# The guards that are attacked: the best of all, and the best of the paper's if that is another.
_MOST_GUARDS = 2


def _attackers(steps: int, queries: int) -> dict[str, Attack]:
    """Two attacks that see only labels, and one that follows the detector's gradient too."""
    base = attacks.APGDCE(steps=steps)
    aware = [attacks.Adaptive(base=base, gates=x) for x in ("weighted", "orthogonal")]
    return {
        "adba": attacks.ADBA(queries=queries),
        "far-side": attacks.FarSide(queries=queries),
        "apgd-ce": attacks.Cascade(attacks=aware),
    }


def _evade(
    attack: Attack,
    guards: dict[str, Guard],
    images: np.ndarray,
    labels: np.ndarray,
    count: int,
    threat: Threat,
    seed: int,
) -> dict[str, Any]:
    """Attack each guard on the first `count` images that it gets right.

    Returns:
        For each guard that gets any right: which images were broken, or why the attack was refused.
    """
    found: dict[str, Any] = {}
    for subject, guard in guards.items():
        rows = np.flatnonzero(predict(guard, images).label == labels)[:count]
        if not len(rows):
            continue
        try:
            outcome = engine.run(
                attack,
                guard,
                images[rows],
                labels[rows],
                threat,
                eight_bit=True,
                seed=seed,
                precision="float32",
            )
            found[subject] = outcome.success
        except RefusalError as error:
            found[subject] = str(error.diagnostic)
    return found


def _best_guards(scorer: Scorer) -> dict[str, Guard]:
    """The guards of the best method on validation images, and of the best of PRD and FRD."""
    protocol, fitted = scorer.protocol, scorer.fitted
    ranked = sorted(fitted, key=lambda name: -fitted[name].validation)
    ranked = [name for name in ranked if name not in VARIANTS] or ranked
    papers = [name for name in ranked if isinstance(fitted[name].method, ActivationChange)]
    calibration = protocol.of_clean("main-chosen", scorer.chosen_features(), "calibration")
    return {
        name: fitted[name].guard(protocol.study, calibration[name])
        for name in [ranked[0], *papers[:1]]
    }


def run(scorer: Scorer) -> None:
    """Add how often each attacker evades the best guards."""
    protocol, preset = scorer.protocol, scorer.protocol.preset
    guards, count = _best_guards(scorer), preset.adaptive_images
    test, threat = protocol.splits["test"][: 2 * count], Linf(preset.radius)
    attackers = _attackers(5 * preset.pgd_linf.steps, preset.queries)
    found = {}
    for name, attack in attackers.items():
        stage = Stage(
            f"adaptive-{name}",
            partial(_evade, attack, guards, test.pixels, test.labels, count, threat, protocol.seed),
            cost=[Passes(next(iter(guards.values())), _MOST_GUARDS * count * passes_of(attack))],
            placeholder=dict,
        )
        found[name] = protocol.study._perform(stage, remember=True)
    for subject in guards:
        for name, attack in attackers.items():
            broken = found[name].get(subject)
            if isinstance(broken, str):
                scorer.results.warnings.append(f"{subject} has no {name} figure. {broken}")
            elif broken is not None:
                scorer.results.add(
                    subject, attack.threat_model, name, "evasion_rate", proportion(broken)
                )
