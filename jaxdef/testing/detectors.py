"""One check for each kind of fault that detectors and detection methods are prone to."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.detectors.method import INCONSISTENT, Method
from jaxdef.search.predict import map_images
from jaxdef.testing.functions import Trial, batch_independence, check_gradients, purity
from jaxdef.testing.suite import expect


class DetectorTrial(Trial):
    def __init__(self, detector: Any, images: ArrayLike, adversarial: ArrayLike | None) -> None:
        super().__init__(detector, images)
        if adversarial is not None and isinstance(detector, Method):
            raise InputError("a Method has no score until it is fitted; leave out adversarial")
        self.clean = check_images(images)
        self.adversarial = None if adversarial is None else check_images(adversarial)


def _named(outputs: Any) -> dict[str, Any]:
    if not isinstance(outputs, dict):
        return {"the score": outputs}
    return {f"the group {x!r}": outputs[x] for x in sorted(outputs) if x != INCONSISTENT}


def shapes(trial: Trial) -> None:
    for count in (1, len(trial.images)):
        outputs, is_method = trial.traced(count), isinstance(trial.function, Method)
        expect(
            isinstance(outputs, dict) == is_method and _named(outputs),
            "a Method returns a dict of feature groups, and a Detector one array of scores",
        )
        for name, output in _named(outputs).items():
            shape = getattr(output, "shape", ())
            expect(
                shape[:1] == (count,) and len(shape) == 1 + is_method,
                f"{name} of {count} images has shape {shape}, and not ({count},"
                f"{' width' * is_method})",
            )
            expect(
                is_method or jnp.issubdtype(output.dtype, jnp.floating),
                f"{name} is {output.dtype}; return a float, so that a threshold can be calibrated",
            )


def finite(trial: Trial) -> None:
    for kind, outputs in trial.outputs.items():
        for name, output in _named(outputs).items():
            expect(np.isfinite(output).all(), f"{name} is NaN or infinite on {kind}")


def varies(trial: Trial) -> None:
    columns = jax.tree.map(lambda *x: np.concatenate(x), *map(_named, trial.outputs.values()))
    expect(
        any((rows != rows[0]).any() for rows in columns.values()),
        "it gives the same for every image, so no threshold can tell any apart",
    )


def direction(trial: DetectorTrial) -> None:
    if trial.adversarial is None:
        return
    clean, attacked = (
        map_images(trial.function, x, trial.key) for x in (trial.clean, trial.adversarial)
    )
    below = sum(np.searchsorted(np.sort(clean), attacked, side) for side in ("left", "right"))
    auc = np.mean(below) / (2 * len(clean))
    expect(auc >= 0.5, f"its AUC is {auc:.2f}; a score must be higher for adversarial images")


def _differentiated(outputs: Any) -> dict[str, Array]:
    if not isinstance(outputs, dict):
        return _named(outputs)
    # Fixed, uneven weights: a plain sum of probabilities or of centred features is constant.
    features = jnp.concatenate([*_named(outputs).values()], -1).astype(jnp.float32)
    weights = np.random.default_rng(0).normal(size=features.shape[1]).astype(np.float32)
    return {"a mix of its features": features @ weights}


def gradients(trial: Trial) -> None:
    check_gradients(trial, _differentiated)


CHECKS = {
    check.__name__: check
    for check in (shapes, purity, finite, batch_independence, varies, direction, gradients)
}
