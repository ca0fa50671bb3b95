"""PRD and FRD, fitted on white-box examples and tested on white-box and black-box ones."""

import dataclasses

import jax
import numpy as np
from sklearn.metrics import roc_curve

from jaxdef.attacks import PGD
from jaxdef.core.defense import Defense
from jaxdef.core.metrics import auc, proportion
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import Linf
from jaxdef.data import Split
from jaxdef.defenses import Guard
from jaxdef.detectors.learned import fit_detector
from jaxdef.detectors.reconstruction.autoencoder import Domain, train_vae
from jaxdef.detectors.reconstruction.difference import ActivationDifference
from jaxdef.engine.predict import map_images, predict
from jaxdef.engine.run import craft
from jaxdef.models.network import Network
from jaxdef.store.stages import Stages
from jaxdef.studies.results import Results
from jaxdef.training.recipe import Recipe

_SUBJECTS: dict[str, Domain] = {
    "prd-base": "pixel",
    "frd-base-amp": "amplitude",
    "frd-base-pha": "phase",
}
_SHOWN_IMAGES = 8


@dataclasses.dataclass(frozen=True)
class DetectionSettings:
    radius: float = 0.1
    attack_steps: int = 10
    vae_recipe: Recipe = Recipe(epochs=1, learning_rate=0.02)
    latent: int = 64
    layer: str = "features"
    detector_recipe: Recipe = Recipe(20, 128, "adam", 0.003, weight_decay=5e-3)
    false_alarms: float = 0.05


class Triples(Pytree, saved_as="triples"):
    """Source images that the victim gets right, clean and with noise, and wrong once attacked."""

    clean: np.ndarray
    noisy: np.ndarray
    adversarial: np.ndarray


def make_triples(
    victim: Defense,
    source: Defense,
    pixels: np.ndarray,
    labels: np.ndarray,
    attack: PGD,
    threat: Linf,
    seed: int,
) -> Triples:
    clean = Split(pixels, labels).images
    adversarial = craft(attack, source, pixels, labels, threat, eight_bit=True, seed=seed)
    # Noise of the attack's own strength keeps a detector from learning only "is it noisy".
    noise = np.random.default_rng(seed).normal(0, (adversarial - clean).std(), clean.shape)
    noisy = (np.round(np.clip(clean + noise, 0, 1) * 255) / 255).astype(np.float32)
    right = [predict(victim, x).label == labels for x in (clean, noisy, adversarial)]
    kept = right[0] & right[1] & ~right[2]
    return Triples(clean[kept], noisy[kept], adversarial[kept])


def run_detection(
    stages: Stages,
    victim: Network,
    surrogate: Network,
    splits: tuple[Split, Split, Split],
    settings: DetectionSettings,
    seed: int,
    results: Results,
) -> None:
    """`splits` are the victim's training images, held-out images, and test images."""
    train, held_out, test = splits
    quarter = len(held_out) // 4
    calibration, fitting = held_out[:quarter], held_out[quarter:]

    def triples(name: str, source: Network, split: Split) -> Triples:
        how = PGD(steps=settings.attack_steps), Linf(settings.radius), seed
        arguments = victim, source, split.pixels, split.labels, *how
        return stages.run(f"examples-{name}", make_triples, *arguments)

    lessons = triples("fitting", victim, fitting)
    normal = np.concatenate([lessons.clean, lessons.noisy])
    exams = {
        "white-box": triples("white-box", victim, test),
        "sm-nt": triples("sm-nt", surrogate, test),
    }
    shown = exams["sm-nt"].adversarial[:_SHOWN_IMAGES]
    results.arrays["images/clean"] = exams["sm-nt"].clean[:_SHOWN_IMAGES]
    results.arrays["images/adversarial (sm-nt)"] = shown

    key, clean_labels = jax.random.key(seed), predict(victim, test.pixels).label
    for subject, domain in _SUBJECTS.items():
        vae_inputs = train.pixels, domain, settings.vae_recipe
        vae = stages.run(f"vae-{domain}", train_vae, *vae_inputs, latent=settings.latent, seed=seed)
        results.arrays[f"images/its {domain} reconstruction"] = map_images(vae, shown, key)
        kept = predict(victim, map_images(vae, test.pixels, key)).label == clean_labels
        results.add(subject, "clean", "none", "predictions_kept", proportion(kept))

        features = ActivationDifference(victim, vae, settings.layer)
        fit_inputs = features, normal, lessons.adversarial, settings.detector_recipe, seed
        detector = stages.run(f"detector-{subject}", fit_detector, *fit_inputs)
        guard = Guard.calibrated(victim, detector, calibration.pixels, settings.false_alarms)
        alarms = map_images(detector, test.pixels, key) > guard.threshold
        results.add(subject, "clean", "none", "false_alarm_rate", proportion(alarms))

        for threat_model, exam in exams.items():
            *normals, attacked = (
                map_images(detector, x, key) for x in (exam.clean, exam.noisy, exam.adversarial)
            )
            results.add(subject, threat_model, "pgd", "auc", auc(np.stack(normals, 1), attacked))
            caught = proportion(attacked > guard.threshold)
            results.add(subject, threat_model, "pgd", "detection_rate", caught)
            truth = np.repeat([0, 0, 1], len(attacked))
            curve = roc_curve(truth, np.concatenate([*normals, attacked]))[:2]
            results.arrays[f"roc/{threat_model}/{subject}"] = np.stack(curve)
