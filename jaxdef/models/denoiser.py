"""The autoencoders of the MagNet detector (Meng and Chen, 2017)."""

import flax.linen as nn
from jax import Array

from jaxdef.models.layers import conv


class Denoiser(nn.Module):
    """Three convolutions with sigmoids, of three filters each but for the output's channels.

    If `pooled`, two more work at half the size, after the first.
    """

    pooled: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def layer(x: Array, filters: int = 3) -> Array:
            # Centre and scale the inputs, which lie in [0, 1], to speed up training.
            return nn.sigmoid(conv(filters)(4 * x - 2))

        x = layer(images)
        if self.pooled:
            x = layer(layer(nn.avg_pool(x, (2, 2), (2, 2), "SAME")))
            x = x.repeat(2, 1).repeat(2, 2)[:, : images.shape[1], : images.shape[2]]
        return layer(layer(x), images.shape[-1])
