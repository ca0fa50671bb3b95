"""`jaxdef demo`: both papers in miniature, on the images inside the package."""

import dataclasses
from typing import Any

import jax
import numpy as np
from sklearn.metrics import roc_curve

from jaxdef.attacks import PGD
from jaxdef.core.defense import Defense
from jaxdef.core.images import to_float
from jaxdef.core.metrics import auc, proportion
from jaxdef.core.threats import Linf
from jaxdef.data import Split
from jaxdef.defenses import Guard
from jaxdef.detectors import FRD, PRD, Triples, fit, make_triples, train_vae
from jaxdef.report.results import Results
from jaxdef.search.predict import map_images, predict
from jaxdef.studies.buzz.ranking import rank_defenses
from jaxdef.studies.buzz.study import BuzzStudy
from jaxdef.studies.buzz.threat_models import PURE_SUBSTITUTE
from jaxdef.training.recipe import Recipe

_RECIPE = Recipe(epochs=4, learning_rate=0.03, weight_decay=0.5)
_DETECTORS = {
    "prd-base": (PRD, "pixel"),
    "frd-base-amp": (FRD, "amplitude"),
    "frd-base-pha": (FRD, "phase"),
}
_SHOWN_IMAGES = 8

DEFENSES = ["vanilla", "vanillat-0.95", "buzz-2", "buzz-4"]
ATTACKS = ["fgsm", "pgd", "mim", "rays"]
# The demo's changes to the BUZZ study's `quick` preset.
SIZES: dict[str, Any] = {
    "train_images": None,
    "held_out": 2000,
    "test_images": None,
    "refine": False,
    "seed_images": 800,
    "recipe": _RECIPE,
    "member_recipe": _RECIPE.replace(epochs=2),
    "pure_recipe": _RECIPE,
    "round_recipe": _RECIPE.replace(epochs=1),
    "sign_images": 160,
    "boundary_images": 32,
    "queries": 1000,
    "zone_points": 51,
}


@dataclasses.dataclass(frozen=True)
class Detection:
    """The sizes of the demo's detection half."""

    radius: float = 0.1
    attack_steps: int = 10
    vae_images: int = 4000
    latent: int = 64
    false_alarms: float = 0.05
    test_images: int = 1000


DETECTION = Detection()


def _detect(study: BuzzStudy, settings: Detection, results: Results) -> None:
    """Fit PRD and FRD to white-box examples, test them on transferred ones too, and add rows."""
    victim, seed = study.victim, study.seed
    quarter = len(study.held_out) // 4
    calibration, test = study.held_out[:quarter], study.test[: settings.test_images]

    def triples(name: str, source: Defense, split: Split) -> Triples:
        attack, threat = PGD(steps=settings.attack_steps), Linf(settings.radius)
        return study.cached(
            f"examples-{name}",
            make_triples,
            attack,
            victim,
            split.pixels,
            split.labels,
            threat,
            surrogate=source,
            seed=seed,
        )

    training = triples("fitting", victim, study.held_out[quarter:])
    sources = {"white-box": victim, "sm-nt": study.defense(PURE_SUBSTITUTE)}
    tests = {name: triples(name, source, test) for name, source in sources.items()}
    shown = to_float(tests["sm-nt"].adversarial[:_SHOWN_IMAGES])
    results.arrays["images/clean"] = to_float(tests["sm-nt"].clean[:_SHOWN_IMAGES])
    results.arrays["images/adversarial (sm-nt)"] = shown

    key = jax.random.key(seed)
    clean_labels = predict(victim, test.pixels).label
    for subject, (method, domain) in _DETECTORS.items():
        images = study.train.pixels[: settings.vae_images]
        vae = study.cached(
            f"vae-{domain}", train_vae, images, domain, latent=settings.latent, seed=seed
        )
        results.arrays[f"images/its {domain} reconstruction"] = map_images(vae, shown, key)
        kept = predict(victim, map_images(vae, test.pixels, key)).label == clean_labels
        results.add(subject, "clean", "none", "predictions_kept", proportion(kept))

        detector = study.cached(
            f"detector-{subject}",
            fit,
            method(victim, vae),
            training.clean,
            training.adversarial,
            noisy=training.noisy,
            seed=seed,
        )
        guard = Guard.calibrated(victim, detector, calibration.pixels, settings.false_alarms)
        alarms = map_images(detector, test.pixels, key) > guard.threshold
        results.add(subject, "clean", "none", "false_alarm_rate", proportion(alarms))

        for threat_model, found in tests.items():
            *normals, attacked = (
                map_images(detector, x, key) for x in (found.clean, found.noisy, found.adversarial)
            )
            results.add(subject, threat_model, "pgd", "auc", auc(np.stack(normals, 1), attacked))
            caught = proportion(attacked > guard.threshold)
            results.add(subject, threat_model, "pgd", "detection_rate", caught)
            truth = np.repeat([0, 0, 1], len(attacked))
            curve = roc_curve(truth, np.concatenate([*normals, attacked]))[:2]
            results.arrays[f"roc/{threat_model}/{subject}"] = np.stack(curve)


def run_demo(study: BuzzStudy) -> Results:
    """Rank four defenses, then compare three detectors in front of the same victim."""
    results = rank_defenses(study, DEFENSES, ATTACKS, ["pure", "mixed", "boundary"])
    _detect(study, DETECTION, results)
    results._settings.update({"preset": "demo", "detection": dataclasses.asdict(DETECTION)})
    return results
