"""The checks behind `check_detector`, for detectors and for detection methods."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.core.metrics import area_under_roc
from jaxdef.detectors.method import INCONSISTENT, Method
from jaxdef.search.predict import map_images
from jaxdef.testing.functions import Trial, batch_independence, check_gradients, purity
from jaxdef.testing.suite import expect


class DetectorTrial(Trial):
    """A `Trial` that also keeps all the clean images, and any adversarial ones."""

    def __init__(self, detector: Any, images: ArrayLike, adversarial: ArrayLike | None) -> None:
        super().__init__(detector, images)
        if adversarial is not None and isinstance(detector, Method):
            raise InputError("a Method has no score until it is fitted; leave out adversarial")
        self.clean = check_images(images)
        self.adversarial = None if adversarial is None else check_images(adversarial)


def _named(outputs: Any) -> dict[str, Any]:
    """A detector's score or a method's feature groups, by the names that messages give them."""
    if not isinstance(outputs, dict):
        return {"the score": outputs}
    return {f"the group {x!r}": outputs[x] for x in sorted(outputs) if x != INCONSISTENT}


def shapes(trial: Trial) -> None:
    """A detector gives one float for each image, and a method a row for each in every group."""
    for count in (1, len(trial.images)):
        outputs, is_method = trial.traced(count), isinstance(trial.function, Method)
        expect(
            isinstance(outputs, dict) == is_method and _named(outputs),
            "a Method returns a dict of feature groups, and a Detector one array of scores",
        )
        for name, output in _named(outputs).items():
            shape = getattr(output, "shape", ())
            wanted = f"({count}, width)" if is_method else f"({count},)"
            expect(
                shape[:1] == (count,) and len(shape) == (2 if is_method else 1),
                f"{name} of {count} images has shape {shape}, and not {wanted}",
            )
            expect(
                is_method or jnp.issubdtype(output.dtype, jnp.floating),
                f"{name} is {output.dtype}; return a float, so that a threshold can be calibrated",
            )


def finite(trial: Trial) -> None:
    """Its outputs are finite."""
    for kind, outputs in trial.outputs.items():
        for name, output in _named(outputs).items():
            expect(np.isfinite(output).all(), f"{name} is NaN or infinite on {kind}")


def varies(trial: Trial) -> None:
    """Its outputs are not the same for every image."""
    columns = jax.tree.map(lambda *x: np.concatenate(x), *map(_named, trial.outputs.values()))
    expect(
        any((rows != rows[0]).any() for rows in columns.values()),
        "it gives the same for every image, so no threshold can separate any",
    )


def direction(trial: DetectorTrial) -> None:
    """It scores adversarial images higher: its AUC is at least a half."""
    if trial.adversarial is None:
        return
    clean, attacked = (
        map_images(trial.function, x, trial.key) for x in (trial.clean, trial.adversarial)
    )
    auc = area_under_roc(clean, attacked)
    expect(auc >= 0.5, f"its AUC is {auc:.2f}; a score must be higher for adversarial images")


def _differentiated(outputs: Any) -> dict[str, Array]:
    """The number that an attack would differentiate: the score, or a mix of the features."""
    if not isinstance(outputs, dict):
        return _named(outputs)
    # Fixed, uneven weights: a plain sum of probabilities or of centred features is constant.
    features = jnp.concatenate([*_named(outputs).values()], -1).astype(jnp.float32)
    weights = np.random.default_rng(0).normal(size=features.shape[1]).astype(np.float32)
    return {"a mix of its features": features @ weights}


def gradients(trial: Trial) -> None:
    """It has a gradient that an adaptive attack can follow."""
    check_gradients(trial, _differentiated)


CHECKS = {
    check.__name__: check
    for check in (shapes, purity, finite, batch_independence, varies, direction, gradients)
}
