"""Buffer-zone maps: a defense's labels on a plane through an image."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.attack import finite
from jaxdef.core.defense import Defense
from jaxdef.core.goals import Untargeted
from jaxdef.core.images import check_images, check_labels, to_float
from jaxdef.core.runtime.backend import compiled
from jaxdef.core.threats import unit
from jaxdef.search.predict import predict


@compiled
def plane_axes(defense: Defense, key: Array, image: Array, label: Array) -> tuple[Array, Array]:
    """The plane's two unit axes: the loss's gradient, and a random direction orthogonal to it.

    If the gradient is zero, the first is random too.
    """
    defense_key, noise_key = jax.random.split(key)

    def loss(x: Array) -> Array:
        return Untargeted(label).loss(defense(defense_key, x[None]).scores[0])

    gradient = unit(finite(jax.grad(loss)(image)))
    noise = jax.random.normal(noise_key, image.shape)
    instead = unit(jax.random.normal(jax.random.fold_in(noise_key, 1), image.shape))
    gradient = jnp.where(gradient.any(), gradient, instead)
    return gradient, unit(noise - jnp.vdot(noise, gradient) * gradient)


def buffer_zone_map(
    model: Model, image: ArrayLike, label: int, extent: float, *, points: int = 61, seed: int = 0
) -> np.ndarray:
    """A defense's labels on the plane image + x·g + y·r, cut to the pixel range.

    g is the unit gradient of the loss, and r a random unit vector orthogonal to it.

    Args:
        model: a differentiable model or defense.
        image: one image, (height, width, channels).
        label: its class.
        extent: x and y run from −`extent` to `extent`, in L2.
        points: along each axis.
        seed: of r, and of a random defense's draws.

    Returns:
        (points, points) labels or `ABSTAIN`. Columns run over x and rows over y, with the image in
        the middle.

    Example:
        >>> jaxdef.buffer_zone_map(model, images[0], labels[0], 3.0, points=5).shape
        (5, 5)

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplement, D.4.
    """
    defense, pixels = as_defense(model), to_float(check_images(np.asarray(image)[None]))[0]
    refresh_model(defense, pixels.shape)
    check_labels([label], 1, count_classes(defense, pixels.shape))
    gradient, other = jax.device_get(plane_axes(defense, jax.random.key(seed), pixels, label))
    steps = np.linspace(-extent, extent, points, dtype=np.float32).reshape(-1, 1, 1, 1)
    plane = np.clip(pixels + steps * gradient + (steps * other)[:, None], 0, 1)
    labels = predict(defense, plane.reshape(-1, *pixels.shape), seed=seed).label
    return np.reshape(labels, (points, points))
