"""The variational autoencoder of Gao et al., for pixels and for spectra alike."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.pytree import Pytree
from jaxdef.models.layers import ConvNorm, Norm, conv, flatten


class _Block(nn.Module):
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
    """A fixed linear path through the VAE's own latent: the inputs' principal components.

    With it a VAE starts as the best linear autoencoder, which otherwise takes many epochs to find.
    """

    centre: Any
    weights: Any
    axes: Any
    """(latent, inputs), orthonormal."""
    spreads: Any

    @classmethod
    def of(cls, inputs: np.ndarray, weights: np.ndarray, latent: int, seed: int) -> "Shortcut":
        """`weights` say how much an error matters at each position."""
        from sklearn.utils.extmath import randomized_svd

        centre = inputs.mean(0)
        rows = ((inputs - centre) * weights).reshape(len(inputs), -1)
        _, lengths, axes = randomized_svd(rows, latent, n_iter=2, random_state=seed)
        spreads = lengths / np.float32(len(rows) ** 0.5) + np.float32(1e-4)
        return cls(centre, weights, axes, spreads)

    def encode(self, inputs: Array) -> Array:
        return flatten((inputs - self.centre) * self.weights) @ self.axes.T / self.spreads

    def decode(self, code: Array) -> Array:
        weighted = (code * self.spreads) @ self.axes
        return weighted.reshape(-1, *self.centre.shape) / self.weights + self.centre


class VAE(nn.Module):
    """Returns its reconstruction, and each image's KL divergence from the prior."""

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
        # Starting with little noise lets a short run learn to reconstruct at all.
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
        return (shortcut.decode(code) + gates[1] * x if shortcut else x), divergence


class Refiner(nn.Module):
    """Predicts what a reconstruction lacks from its own pixels, which a linear decoder cannot."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.relu(nn.Conv(48, (4, 4), 2)((images - 0.5) * 4))
        for _ in range(2):
            x = x + nn.relu(conv(48)(x))
        detail = _enlarge(x, images.shape[-1], name="head")
        return images + 0.02 * detail[:, : images.shape[1], : images.shape[2]]
