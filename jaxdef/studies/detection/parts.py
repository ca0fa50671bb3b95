"""How good the study's parts are: its networks' accuracy, and its VAEs' reconstructions."""

from typing import Any

import jax
import numpy as np

from jaxdef.core.defense import Transform
from jaxdef.core.images import to_float
from jaxdef.core.metrics import mean_of, proportion
from jaxdef.core.threats import Linf
from jaxdef.engine import run as engine
from jaxdef.search.predict import map_images, predict
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import NETWORKS

_SHOWN_IMAGES = 8
_SHORT = {"pixel": "pixel", "amplitude": "amp", "phase": "pha"}


def _still_correct(*arguments: Any, seed: int) -> np.ndarray:
    return engine.run(*arguments, seed=seed).correct


def describe_networks(scorer: Scorer) -> None:
    study, results, preset = scorer.protocol.study, scorer.results, scorer.protocol.preset
    for name in (x for x in NETWORKS if x in study._built):
        network, test = study._built[name], study.test
        if name in study._sources:  # A published network may be costly.
            test = test[: 5 * preset.real_images]
        correct = study.cached(f"clean-{name}", predict, network, test.pixels)[0] == test.labels
        results.add(name, "clean", "none", "clean_accuracy", proportion(correct))
        if NETWORKS[name][1] == "robust_recipe":
            test = test[: 5 * preset.real_images]
            inputs = preset.pgd_linf, network, test.pixels, test.labels, Linf(preset.radius)
            robust = study.cached(f"robust-{name}", _still_correct, *inputs, seed=study.seed)
            results.add(name, "white-box", "pgd-linf", "robust_accuracy", proportion(robust))
            if robust.mean() < correct.mean() / 5:
                results.warnings.append(
                    f"{name} was adversarially trained, but PGD takes it from {correct.mean():.0%} "
                    f"to {robust.mean():.0%}, so its examples are not a robust model's. Raise "
                    "robust_steps with --set."
                )
    sizes = {name: len(split) for name, split in scorer.protocol.splits.items()}
    results.details["images"] = {"training": len(study.train)} | sizes


def _rebuilt(victim: Any, vae: Transform, images: np.ndarray) -> tuple[np.ndarray, Any]:
    """Each image's mean squared error, and the victim's label for its reconstruction."""
    rebuilt = map_images(vae, images, jax.random.key(0))
    return ((rebuilt - to_float(images)) ** 2).mean((1, 2, 3)), predict(victim, rebuilt).label


def describe_reconstructions(scorer: Scorer) -> None:
    protocol, study, results = scorer.protocol, scorer.protocol.study, scorer.results
    triples = protocol.examples("test", scorer.settings[0]).triples
    shown = triples.adversarial[:_SHOWN_IMAGES]
    results.arrays["images/clean"] = to_float(triples.clean[:_SHOWN_IMAGES])
    results.arrays[f"images/adversarial ({scorer.settings[0]})"] = to_float(shown)

    named = {f"vae-{y}": study._vaes[x] for x, y in _SHORT.items() if x in study._vaes}
    if {"vae-amp", "vae-pha"} <= named.keys():
        named["vae-joint"] = study.vae("joint")
    if "pca-amp" in study._other_reconstructions:
        for domain in study._vaes:
            study._pca(domain, f"pca-{_SHORT[domain]}")
    named |= study._other_reconstructions
    test, errors = protocol.splits["unfiltered"], {}
    before = study.cached("clean-unfiltered", predict, study.victim, test.pixels)[0]
    for name, vae in named.items():
        inputs = _rebuilt, study.victim, vae, test.pixels
        errors[name], labels = study.cached(f"rebuilt-{name}", *inputs)
        for metric, estimate in {
            "predictions_kept": proportion(labels == before),
            "reconstruction_accuracy": proportion(labels == test.labels),
            "reconstruction_error": mean_of(errors[name]),
        }.items():
            results.add(name, "clean", "none", metric, estimate)
        if name.startswith("vae-"):
            title = f"images/its {name.removeprefix('vae-')} reconstruction"
            results.arrays[title] = map_images(vae, shown, jax.random.key(0))
    for name, error in errors.items():
        if name.startswith("vae-") and (linear := f"pca-{name.split('-')[1]}") in errors:
            excess = (error - errors[linear]) / errors[linear].mean()
            results.add(name, "clean", "none", "error_over_pca", mean_of(excess))
