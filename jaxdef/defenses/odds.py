"""The Odds are Odd (Roth et al., 2019): noise moves an adversarial image's logits unusually."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.defense import Defense, Detector
from jaxdef.core.images import check_images
from jaxdef.core.pytree import Pytree, require_range, static
from jaxdef.core.threats import clip_pixels
from jaxdef.search.predict import map_images

# Up to this many draws run as one batch, since the compiler's kernels do not reach into a loop.
_MOST_AT_ONCE = 16


class _Shifts(Pytree, saved_as="odds-shifts"):
    """Gives each image's predicted class y, and the mean change of each Z_z − Z_y under noise."""

    model: Defense
    noise: float
    draws: int = static()

    def __post_init__(self) -> None:
        require_range(self, "draws", low=1)

    def __call__(self, key: Array, images: Array) -> tuple[Array, Array]:
        def under_noise(key: Array) -> Array:
            noise = self.noise * jax.random.normal(key, images.shape)
            return self.model(key, clip_pixels(images + noise)).scores

        scores = self.model(key, images).scores
        predicted = scores.argmax(-1)
        keys = jax.random.split(key, self.draws)
        if self.draws <= _MOST_AT_ONCE:
            noisy_scores = jax.vmap(under_noise)(keys)
        else:
            # Take the draws one at a time, and recompute each in the backward pass, so that memory
            # does not grow with their number.
            noisy_scores = jax.lax.map(jax.checkpoint(under_noise, prevent_cse=False), keys)
        shift = noisy_scores.mean(0) - scores
        return predicted, shift - jnp.take_along_axis(shift, predicted[:, None], -1)


class OddsDetector(Detector, saved_as="odds"):
    """The Odds are Odd: the largest standardised gain that a rival class makes under noise.

    Build it with `OddsDetector.fit`, and put it in front of the model with `Guard.calibrated`.
    This is the BUZZ authors' form: it has one Gaussian source of noise, and it rejects an image
    where the paper goes on to correct its label.

    Example:
        >>> odds = jaxdef.defenses.OddsDetector.fit(model, train.pixels[:64], draws=8)
        >>> guard = jaxdef.defenses.Guard.calibrated(model, odds, train.pixels[64:128], 0.2)
        >>> jaxdef.predict(guard, images).margins.shape
        (16, 1)

    Reference:
        Roth et al., "The Odds are Odd: A Statistical Test for Detecting Adversarial Examples",
        2019.
    """

    _shifts: _Shifts
    _mean: np.ndarray
    _deviation: np.ndarray

    @classmethod
    def fit(
        cls,
        model: Model,
        clean_images: ArrayLike,
        *,
        noise: float = 0.05,
        draws: int = 256,
        seed: int = 0,
    ) -> Self:
        """Measure the usual gains for each pair of classes.

        Args:
            model: The classifier to be guarded.
            clean_images: Normal images. Calibrate the threshold on others.
            noise: The standard deviation of the Gaussian noise.
            draws: Noisy copies of each image, here and at each later call.
            seed: For the noise.

        Returns:
            The detector.
        """
        shifts = _Shifts(as_defense(model), noise, draws)
        images = check_images(clean_images)
        refresh_model(shifts, images.shape[1:], gradient=False)
        predicted, gains = map_images(shifts, images, jax.random.key(seed))
        groups = [gains[predicted == label] for label in range(gains.shape[1])]
        # A class that is hardly ever predicted uses the statistics of all images.
        groups = [group if len(group) > 2 else gains for group in groups]
        deviation = np.stack([group.std(0) for group in groups]) + np.float32(1e-6)
        return cls(shifts, np.stack([group.mean(0) for group in groups]), deviation)

    def __call__(self, key: Array, images: Array) -> Array:
        predicted, gains = self._shifts(key, images)
        mean, deviation = (jnp.asarray(table)[predicted] for table in (self._mean, self._deviation))
        rivals = jnp.arange(gains.shape[-1]) != predicted[:, None]
        return jnp.max((gains - mean) / deviation, -1, where=rivals, initial=-jnp.inf)
