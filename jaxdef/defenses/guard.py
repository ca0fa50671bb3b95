"""A detector in front of a defense."""

from typing import Self

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.core.defense import Defense, Detector, Verdict, require_kind
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.engine.predict import map_images


class Guard(Defense, saved_as="guard"):
    """Abstains when the detector's score exceeds `threshold`."""

    defense: Defense
    detector: Detector
    threshold: float

    def __post_init__(self) -> None:
        require_kind(self.detector, Detector)
        object.__setattr__(self, "defense", as_defense(self.defense))

    @classmethod
    def calibrated(
        cls,
        model: Model,
        detector: Detector,
        clean_images: ArrayLike,
        false_alarms: float = 0.05,
        *,
        seed: int = 0,
    ) -> Self:
        """Set the threshold to reject a share `false_alarms` of held-out clean images."""
        if not 0 <= false_alarms < 1:
            raise InputError(f"false_alarms is {false_alarms}; pass a share from 0 to below 1")
        require_kind(detector, Detector)
        scores = map_images(detector, check_images(clean_images), jax.random.key(seed))
        return cls(as_defense(model), detector, float(np.quantile(scores, 1 - false_alarms)))

    def __call__(self, key: Array, images: Array) -> Verdict:
        defense_key, detector_key = jax.random.split(key)
        margin = self.threshold - self.detector(detector_key, images)
        return self.defense(defense_key, images).gate(margin)
