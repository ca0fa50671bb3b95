"""The variational autoencoder that PRD and FRD reconstruct pixels or spectra with (Gao et al.).

`Shortcut` and `Refiner` are jaxdef's additions, and are not in the paper.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.pytree import Pytree
from jaxdef.models.layers import ConvNorm, Norm, conv, flatten


class _Block(nn.Module):
    """A residual block: a 3×3 convolution with BatchNorm, and then a 1×1 convolution."""

    train: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = ConvNorm(self.train, x.shape[-1])(nn.leaky_relu(x))
        return x + conv(x.shape[-1], 1)(nn.leaky_relu(y))


def _enlarge(x: Array, channels: int, name: str | None = None) -> Array:
    """Double the size by a sub-pixel convolution, which a CPU runs faster than a transposed one."""
    count, height, width, _ = x.shape
    x = conv(4 * channels, name=name)(x).reshape(count, height, width, 2, 2, channels)
    return x.swapaxes(2, 3).reshape(count, 2 * height, 2 * width, channels)


class Shortcut(Pytree, saved_as="vae-shortcut"):
    """A fixed linear autoencoder, from the inputs' principal components, that shares the latent.

    The VAE's own encoder and decoder are added to it, through gates that start at zero. So the VAE
    starts as the best linear autoencoder, which it would otherwise take many epochs to learn.

    Attributes:
        centre: The mean input.
        weights: How much an error matters at each position of an input.
        axes: The orthonormal principal axes, of shape (latent, values in an input).
        spreads: The standard deviation along each axis.
    """

    centre: Any
    weights: Any
    axes: Any
    spreads: Any

    @classmethod
    def of(cls, inputs: np.ndarray, weights: np.ndarray, latent: int, seed: int) -> "Shortcut":
        """Fit the `latent` leading principal components of the weighted inputs."""
        from sklearn.utils.extmath import randomized_svd

        centre = inputs.mean(0)
        rows = ((inputs - centre) * weights).reshape(len(inputs), -1)
        # Keep the default iterations. With under three, scikit-learn does not normalise between
        # them, and in float32 the later axes are then rounding noise.
        _, singular_values, axes = randomized_svd(rows, latent, random_state=seed)
        spreads = singular_values / np.float32(len(rows) ** 0.5) + np.float32(1e-4)
        return cls(centre, weights, axes, spreads)

    def encode(self, inputs: Array) -> Array:
        return flatten((inputs - self.centre) * self.weights) @ self.axes.T / self.spreads

    def decode(self, code: Array) -> Array:
        weighted = (code * self.spreads) @ self.axes
        return weighted.reshape(-1, *self.centre.shape) / self.weights + self.centre


class VAE(nn.Module):
    """Returns its reconstruction of each input, and the latent's KL divergence from the prior.

    The latent is sampled while training, and is the mean afterwards.
    """

    latent: int
    train: bool

    @nn.compact
    def __call__(self, inputs: Array, shortcut: Shortcut | None = None) -> tuple[Array, Array]:
        x = inputs
        for width in (16, 32):
            x = nn.relu(Norm(self.train)(nn.Conv(width, (4, 4), 2, use_bias=False)(x)))
        x = _Block(self.train)(Norm(self.train)(_Block(self.train)(x)))

        mean = nn.Dense(self.latent)(flatten(x))
        if shortcut:
            gates = self.param("gates", nn.initializers.zeros, (2,))
            mean = shortcut.encode(inputs) + gates[0] * mean
        # Subtract 4 to start with little noise. Otherwise a short run never learns to reconstruct.
        log_variance = nn.Dense(self.latent, name="head")(flatten(x)) - 4
        code = mean
        if self.train:
            noise = jax.random.normal(self.make_rng("latent"), mean.shape)
            code = mean + jnp.exp(log_variance / 2) * noise
        divergence = (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1) / 2

        x = nn.Dense(x[0].size)(code).reshape(x.shape)
        for _ in range(2):
            x = Norm(self.train)(_Block(self.train)(x))
        x = nn.leaky_relu(Norm(self.train)(_enlarge(x, 16)))
        x = Norm(self.train)(jnp.tanh(_enlarge(x, inputs.shape[-1])))
        x = x[:, : inputs.shape[1], : inputs.shape[2]]
        if shortcut:
            x = shortcut.decode(code) + gates[1] * x
        return x, divergence


class Refiner(nn.Module):
    """Adds detail to a reconstruction, predicted from its pixels, which a linear decoder lacks."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.relu(nn.Conv(48, (4, 4), 2)((images - 0.5) * 4))
        for _ in range(2):
            x = x + nn.relu(conv(48)(x))
        detail = _enlarge(x, images.shape[-1], name="head")
        return images + 0.02 * detail[:, : images.shape[1], : images.shape[2]]
