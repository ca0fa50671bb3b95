"""A detector in front of a defense."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.defense import ABSTAIN, Defense, Detector, Verdict, require_kind
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.defenses.committee import Committee
from jaxdef.search.predict import map_images


class Guard(Defense, saved_as="guard"):
    """A detector in front of a defense: it abstains when the score exceeds `threshold`.

    Args:
        defense: The model to guard.
        detector: A `Detector` of your own, or the result of `detectors.fit`.
        threshold: The highest score that is accepted. `calibrated` sets it from clean images.

    Example:
        >>> class Brightness(jaxdef.Detector):
        ...     def __call__(self, key, images):
        ...         return images.mean((1, 2, 3))
        >>> guard = jaxdef.defenses.Guard.calibrated(model, Brightness(), images, false_alarms=0.25)
        >>> int((jaxdef.predict(guard, images).label == jaxdef.ABSTAIN).sum())
        4
    """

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
        """Set the threshold to reject a given share of clean images.

        Args:
            model: The model to guard.
            detector: Gives each image a score, higher if it looks adversarial.
            clean_images: Images that the detector was not fitted to.
            false_alarms: The share of them to reject, from 0 to below 1.
            seed: For a detector that draws random numbers.

        Returns:
            The guarded model.
        """
        if not 0 <= false_alarms < 1:
            raise InputError(f"false_alarms is {false_alarms}; pass a share from 0 to below 1")
        require_kind(detector, Detector)
        images = check_images(clean_images)
        refresh_model(detector, images.shape[1:], gradient=False)
        scores = map_images(detector, images, jax.random.key(seed))
        # With any NaN the threshold would be NaN, and a guard that rejects everything looks robust.
        if unscored := int(np.isnan(scores).sum()):
            raise InputError(
                f"{type(detector).__name__} gave NaN for {unscored} of the {len(scores)} clean "
                "images; make it give every image a score"
            )
        finite = np.nan_to_num(scores.astype(np.float32), posinf=1e30, neginf=-1e30)
        return cls(as_defense(model), detector, float(np.quantile(finite, 1 - false_alarms)))

    def _detector_margin(self, key: Array, images: Array) -> Array:
        return self.threshold - self.detector(key, images)

    def _label_of(self, key: Array, image: Array) -> Array:
        """The label alone, which lets a committee behind the guard skip members.

        A subclass may have changed `__call__`, so it takes the general path.
        """
        if type(self) is not Guard or not isinstance(self.defense, Committee):
            return super()._label_of(key, image)
        defense_key, detector_key = jax.random.split(key)
        accepted = self._detector_margin(detector_key, image[None])[0] >= 0
        return jnp.where(accepted, self.defense._label_of(defense_key, image), ABSTAIN)

    def __call__(self, key: Array, images: Array) -> Verdict:
        defense_key, detector_key = jax.random.split(key)
        margin = self._detector_margin(detector_key, images)
        return self.defense(defense_key, images).gate(margin)
