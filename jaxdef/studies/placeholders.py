"""What a dry run uses in place of the networks, detectors and examples that stages would make.

Each has the type of the real thing, so that a protocol's code runs on it, and costs next to nothing
to call.
"""

import numpy as np
from jax import Array

from jaxdef.core.defense import Defense, Detector, Verdict
from jaxdef.core.pytree import static
from jaxdef.detectors.method import Groups, Method
from jaxdef.detectors.reconstruction.autoencoder import Domain, Reconstruction, coding_for
from jaxdef.detectors.triples import Triples

# An autoencoder is estimated to cost this many passes through this architecture.
AUTOENCODER_ARCH, AUTOENCODER_PASSES = "small-wrn", 2


class PlaceholderNetwork(Defense):
    """A classifier that has not been trained. A call is costed as `passes` through `arch`."""

    arch: str = static()
    classes: int = static()
    passes: float = static(default=1.0)

    def __call__(self, key: Array, images: Array) -> Verdict:
        brightness = images.mean((1, 2, 3))[:, None]
        return Verdict.from_logits(brightness + np.zeros(self.classes, np.float32))


class PlaceholderVae(Reconstruction):
    """A VAE that has not been trained. It returns its input."""

    @classmethod
    def of(cls, domain: Domain, image_shape: tuple[int, ...]) -> "PlaceholderVae":
        blank = np.zeros((1, *image_shape), np.float32)
        return cls(coding_for(blank, domain, latent=1, shortcut=False, seed=0), {})

    def _unclipped(self, images: Array) -> Array:
        return images


class PlaceholderDetector(Detector):
    """A detector that has not been fitted. It flags nothing."""

    def __call__(self, key: Array, images: Array) -> Array:
        return 0 * images.mean((1, 2, 3))


class PlaceholderMethod(Method):
    """A detection method that could not be built from other placeholders."""

    def __call__(self, key: Array, images: Array) -> Groups:
        return {"features": images.mean((1, 2))}


def placeholder_images(count: int) -> np.ndarray:
    """Images of one pixel. Costs depend only on their number, and full ones would fill memory."""
    return np.zeros((count, 1, 1, 1), np.uint8)


def placeholder_triples(count: int) -> Triples:
    """The triples of an attack that succeeds on each of `count` images."""
    images = placeholder_images(count)
    return Triples(images, images, images, np.arange(count))
