"""The variational autoencoder of Gao et al., for pixels and for spectra alike."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.models.layers import ConvNorm, Norm, conv, flatten


class _Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = ConvNorm(self.train, x.shape[-1])(nn.leaky_relu(x))
        return x + conv(x.shape[-1], 1)(nn.leaky_relu(y))


def _enlarge(x: Array, channels: int) -> Array:
    """Double the size by a sub-pixel convolution, which a CPU runs faster than a transposed one."""
    count, height, width, _ = x.shape
    x = conv(4 * channels)(x).reshape(count, height, width, 2, 2, channels)
    return x.swapaxes(2, 3).reshape(count, 2 * height, 2 * width, channels)


class VAE(nn.Module):
    """Returns its reconstruction, and each image's KL divergence from the prior."""

    latent: int
    train: bool

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        x = inputs
        for width in (16, 32):
            x = nn.relu(Norm(self.train)(nn.Conv(width, (4, 4), 2, use_bias=False)(x)))
        x = _Block(self.train)(Norm(self.train)(_Block(self.train)(x)))

        code = mean = nn.Dense(self.latent)(flatten(x))
        # Starting with little noise lets a short run learn to reconstruct at all.
        log_variance = nn.Dense(self.latent, name="head")(flatten(x)) - 4
        if self.train:
            noise = jax.random.normal(self.make_rng("latent"), mean.shape)
            code = mean + jnp.exp(log_variance / 2) * noise
        divergence = (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1) / 2

        x = nn.Dense(x[0].size)(code).reshape(x.shape)
        for _ in range(2):
            x = Norm(self.train)(_Block(self.train)(x))
        x = nn.leaky_relu(Norm(self.train)(_enlarge(x, 16)))
        x = Norm(self.train)(jnp.tanh(_enlarge(x, inputs.shape[-1])))
        return x[:, : inputs.shape[1], : inputs.shape[2]], divergence
