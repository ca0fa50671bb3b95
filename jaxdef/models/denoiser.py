"""MagNet's autoencoders."""

import flax.linen as nn
from jax import Array

from jaxdef.models.layers import conv


class Denoiser(nn.Module):
    """Sigmoid convolutions of three filters; if `pooled`, the middle two work at half size."""

    pooled: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def layer(x: Array, filters: int = 3) -> Array:
            # Centring changes only the bias that is learnt, and speeds the learning.
            return nn.sigmoid(conv(filters)(4 * x - 2))

        x = layer(images)
        if self.pooled:
            x = layer(layer(nn.avg_pool(x, (2, 2), (2, 2), "SAME")))
            x = x.repeat(2, 1).repeat(2, 2)[:, : images.shape[1], : images.shape[2]]
        return layer(layer(x), images.shape[-1])
