"""The random noise defense, RND (Qin et al., 2021)."""

import jax
from jax import Array

from jaxdef.core.defense import Transform
from jaxdef.core.pytree import require_range
from jaxdef.core.threats import clip_pixels


class RandomNoise(Transform, saved_as="random-noise"):
    """RND: adds fresh Gaussian noise to each query, which drowns a query attack's small steps.

    The noisy image is clipped to the pixel range. For the paper's RND-GF, or a network to go behind
    `Smoothing`, also pass one to `jaxdef.train` as `transform`. `attacks.ScoreDrift` answers it, or
    with labels only, `attacks.Drift`.

    Args:
        sigma: The noise's standard deviation, on pixels in [0, 1].

    Example:
        >>> rnd = jaxdef.defenses.Preprocess(jaxdef.defenses.RandomNoise(0.02), model)
        >>> first, second = (jaxdef.predict(rnd, images, seed=x).scores for x in (0, 1))
        >>> np.array_equal(first, second)
        False

    Reference:
        Qin, Fan, Zha and Wu, "Random Noise Defense Against Query-Based Black-Box Attacks", 2021.
    """

    sigma: float = 0.02

    def __post_init__(self) -> None:
        require_range(self, "sigma", low=0, high=1)

    def __call__(self, key: Array, images: Array) -> Array:
        return clip_pixels(images + self.sigma * jax.random.normal(key, images.shape))
