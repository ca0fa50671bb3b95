"""Attackers who aim at a guard, where all the others aim at the victim behind it."""

import numpy as np

from jaxdef import attacks
from jaxdef.core.attack import Attack
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.metrics import proportion
from jaxdef.core.threats import Linf
from jaxdef.detectors import ActivationChange
from jaxdef.engine import run as engine
from jaxdef.search.predict import predict
from jaxdef.studies.detection.detectors import VARIANTS
from jaxdef.studies.detection.scoring import Scorer


def _attackers(steps: int, queries: int) -> dict[str, Attack]:
    base = attacks.APGDCE(steps=steps)
    aware = [attacks.Adaptive(base=base, gates=x) for x in ("weighted", "orthogonal")]
    return {"adba": attacks.ADBA(queries=queries), "apgd-ce": attacks.Cascade(attacks=aware)}


def run(scorer: Scorer) -> None:
    """The best method on validation images, and the best of the paper's."""
    protocol, study, preset = scorer.protocol, scorer.protocol.study, scorer.protocol.preset
    ranked = sorted(scorer.fitted, key=lambda name: -scorer.fitted[name].validation)
    ranked = [x for x in ranked if x not in VARIANTS] or ranked
    papers = [x for x in ranked if isinstance(scorer.fitted[x].method, ActivationChange)]
    chosen = {name: x.features for name, x in scorer.fitted.items()}
    calibration = protocol.of_clean("main-chosen", chosen, "calibration")
    for subject in dict.fromkeys([ranked[0], *papers[:1]]):
        guard = scorer.fitted[subject].guard(study, calibration[subject])
        test = protocol.splits["test"][: 2 * preset.adaptive_images]
        accepted = np.flatnonzero(predict(guard, test.pixels).label == test.labels)
        if not len(test := test[accepted[: preset.adaptive_images]]):
            continue
        for name, attack in _attackers(5 * preset.pgd_linf.steps, preset.queries).items():
            inputs = attack, guard, test.pixels, test.labels, Linf(preset.radius)
            options = {"eight_bit": True, "seed": study.seed}
            try:
                found = study.cached(f"{name}-{subject}", engine.run, *inputs, **options)
            except RefusalError as error:
                scorer.results.warnings.append(
                    f"{subject} has no {name} figure. {error.diagnostic}"
                )
                continue
            key = subject, attack.threat_model, name, "evasion_rate"
            scorer.results.add(*key, proportion(found.success))
