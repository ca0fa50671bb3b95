"""How good the study's parts are: its networks' accuracy, and its VAEs' reconstructions."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxdef.core.defense import Defense, Transform
from jaxdef.core.images import to_float
from jaxdef.core.metrics import mean_of, proportion
from jaxdef.core.threats import Linf
from jaxdef.engine import run as engine
from jaxdef.search.predict import map_images, predict
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import NETWORKS, DetectionStudy, is_robust
from jaxdef.studies.stage import Passes, Stage, passes_of

_SHOWN_IMAGES = 8
_SHORT = {"pixel": "pixel", "amplitude": "amp", "phase": "pha"}


def _still_correct(*arguments: Any, seed: int) -> np.ndarray:
    """Which images are still classified correctly after `run(*arguments)`."""
    return engine.run(*arguments, seed=seed, precision="float32").correct


def describe_networks(scorer: Scorer) -> None:
    """Add each network's accuracy, and warn of an adversarially trained one that is not robust."""
    study, results, preset = scorer.protocol.study, scorer.results, scorer.protocol.preset
    for name in (x for x in NETWORKS if x in study._built):
        network, test = study._built[name], study.test
        if name in study._sources:  # A published network may be costly.
            test = test[: 5 * preset.real_images]
        correct = scorer.protocol.labels_of(f"clean-{name}", network, test) == test.labels
        results.add(name, "clean", "none", "clean_accuracy", proportion(correct))
        if is_robust(name):
            test = test[: 5 * preset.real_images]
            pgd, threat = preset.pgd_linf, Linf(preset.radius)
            stage = Stage(
                f"robust-{name}",
                partial(
                    _still_correct, pgd, network, test.pixels, test.labels, threat, seed=study.seed
                ),
                cost=[Passes(network, len(test) * passes_of(pgd))],
                placeholder=partial(np.ones, len(test), bool),
            )
            robust = study._perform(stage, remember=True)
            results.add(name, "white-box", "pgd-linf", "robust_accuracy", proportion(robust))
            if robust.mean() < correct.mean() / 5:
                results.warnings.append(
                    f"{name} was adversarially trained, but PGD takes it from {correct.mean():.0%} "
                    f"to {robust.mean():.0%}, so its examples are not a robust model's. Raise "
                    "robust_steps with --set."
                )
    sizes = {name: len(split) for name, split in scorer.protocol.splits.items()}
    results.details["images"] = {"training": len(study.train)} | sizes


def _rebuilt(
    victim: Defense, vae: Transform, images: np.ndarray, shown: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reconstruct images.

    Returns:
        Each image's mean squared error, the victim's label for its reconstruction, and the
        reconstructions of `shown`.
    """
    key = jax.random.key(0)
    rebuilt = map_images(vae, images, key)
    errors = ((rebuilt - to_float(images)) ** 2).mean((1, 2, 3))
    return errors, np.asarray(predict(victim, rebuilt).label), map_images(vae, shown, key)


def _reconstructions(study: DetectionStudy) -> dict[str, Transform]:
    """Every reconstruction that the comparison used, by its name in the results."""
    named = {f"vae-{short}": study._vaes[x] for x, short in _SHORT.items() if x in study._vaes}
    if {"vae-amp", "vae-pha"} <= named.keys():
        named["vae-joint"] = study.vae("joint")
    if "pca-amp" in study._other_reconstructions:  # Then each VAE is compared with PCA.
        for domain in study._vaes:
            study._pca(domain, f"pca-{_SHORT[domain]}")
    return named | study._other_reconstructions


def describe_reconstructions(scorer: Scorer) -> None:
    """Add each reconstruction's error and effect on the victim's labels, with a few pictures."""
    protocol, study, results = scorer.protocol, scorer.protocol.study, scorer.results
    triples = protocol.examples("test", scorer.settings[0]).triples
    shown = triples.adversarial[:_SHOWN_IMAGES]
    results.arrays["images/clean"] = to_float(triples.clean[:_SHOWN_IMAGES])
    results.arrays[f"images/adversarial ({scorer.settings[0]})"] = to_float(shown)

    test, errors = protocol.splits["unfiltered"], {}
    before = protocol.labels_of("clean-unfiltered", study.victim, test)
    for name, vae in _reconstructions(study).items():
        stage = Stage(
            f"rebuilt-{name}",
            partial(_rebuilt, study.victim, vae, test.pixels, shown),
            cost=[Passes(vae, len(test)), Passes(study.victim, len(test))],
            placeholder=lambda: (np.ones(len(test)), test.labels, shown),
        )
        errors[name], labels, pictures = study._perform(stage, remember=True)
        for metric, estimate in {
            "predictions_kept": proportion(labels == before),
            "reconstruction_accuracy": proportion(labels == test.labels),
            "reconstruction_error": mean_of(errors[name]),
        }.items():
            results.add(name, "clean", "none", metric, estimate)
        if name.startswith("vae-"):
            title = f"images/its {name.removeprefix('vae-')} reconstruction"
            results.arrays[title] = pictures
    for name, error in errors.items():
        linear = f"pca-{name.split('-')[1]}"
        if name.startswith("vae-") and linear in errors:
            excess = (error - errors[linear]) / errors[linear].mean()
            results.add(name, "clean", "none", "error_over_pca", mean_of(excess))
