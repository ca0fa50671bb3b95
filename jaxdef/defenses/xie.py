"""Random resizing and padding (Xie et al., 2018)."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.defense import Transform
from jaxdef.core.pytree import require_range, static


class RandomResize(Transform, saved_as="random-resize"):
    """Mirrors at random, enlarges to a random size, and places that on a black canvas.

    Unlike the authors' code, it scales the canvas back to the image's size, so that any trained
    classifier can follow, and it makes one pass where they average 30.

    Args:
        canvas: The canvas's side over the image's: 36 pixels for 32.
        mirror: Turn this off for a classifier that never trained on mirrored images.

    Example:
        >>> jaxdef.defenses.RandomResize(mirror=False)(jax.random.key(0), images).shape
        (16, 28, 28, 1)

    Reference:
        Xie et al., "Mitigating Adversarial Effects Through Randomization", 2018.
    """

    canvas: float = static(default=1.125)
    mirror: bool = True

    def __post_init__(self) -> None:
        require_range(self, "canvas", low=1)

    def __call__(self, key: Array, images: Array) -> Array:
        on_canvas = jax.vmap(self._place)(jax.random.split(key, len(images)), images)
        return jax.image.resize(on_canvas, images.shape, "linear", antialias=False)

    def _place(self, key: Array, image: Array) -> Array:
        """Mirror one image, enlarge it to the nearest pixel, and put it on the canvas."""
        flip, growth, *places = jax.random.uniform(key, (4,))
        image = jnp.where(self.mirror & (flip < 0.5), image[:, ::-1], image)
        for axis, place in enumerate(places):
            side = image.shape[axis]
            canvas = round(side * self.canvas)
            size = side + jnp.floor(growth * (canvas - side)).astype(jnp.int32)
            offset = jnp.floor(place * (canvas - size + 1)).astype(jnp.int32)
            positions = jnp.arange(canvas) - offset
            inside = (positions >= 0) & (positions < size)
            # The index `side` is out of range, so `take` fills it with black.
            sources = jnp.where(inside, positions * side // size, side)
            image = jnp.take(image, sources, axis, fill_value=0)
        return image
