"""A conditional Glow (Lu and Huang, 2020), run from latents to a perturbation of an image."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.models.layers import conv, flatten

LEVELS = 3


def latent_shapes(image_shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The top latent's, and then those that are split off on the way up, from the coarsest."""
    height, width = (-(-side // 2**LEVELS) for side in image_shape[:2])
    top = image_shape[2] * 2 ** (LEVELS + 1)
    split_off = [(height << n, width << n, top >> (n + 1)) for n in range(1, LEVELS)]
    return [(height, width, top), *split_off]


def _unsqueeze(x: Array) -> Array:
    count, height, width, _ = x.shape
    x = x.reshape(count, height, width, 2, 2, -1).swapaxes(2, 3)
    return x.reshape(count, 2 * height, 2 * width, -1)


class _Conditioner(nn.Module):
    """The image as a map for each level, from the coarsest, and as a vector."""

    width: int

    @nn.compact
    def __call__(self, images: Array) -> tuple[list[Array], Array]:
        spare = ((0, -side % 2**LEVELS) for side in images.shape[1:3])
        x, maps = jnp.pad(4 * images - 2, [(0, 0), *spare, (0, 0)]), []
        for _ in range(LEVELS):
            maps.append(x := nn.relu(conv(min(self.width, 64), 3, 2)(x)))
        return maps[::-1], nn.relu(nn.Dense(128)(flatten(x)))


class _Step(nn.Module):
    """An affine coupling, a 1×1 convolution and an actnorm, each of which depends on the image."""

    width: int
    number: int

    @nn.compact
    def __call__(self, x: Array, image_map: Array, vector: Array) -> tuple[Array, Array]:
        count, height, width, channels = x.shape
        kept, changed = jnp.split(x, 2, -1)
        hidden = nn.relu(conv(self.width)(jnp.concatenate([kept, image_map], -1)))
        hidden = nn.relu(conv(self.width, 1)(hidden))
        shift, log_scale = jnp.split(conv(channels, name="head")(hidden), 2, -1)
        log_scale = jnp.tanh(log_scale)
        x = jnp.concatenate([kept, changed * jnp.exp(log_scale) + shift], -1)

        # A fixed rotation, then the image's own matrix and actnorm as L·U and a bias.
        draws = np.random.default_rng(self.number).normal(size=(channels, channels))
        own = jnp.tanh(nn.Dense(channels * (channels + 1))(vector) / 100)
        own = own.reshape(count, channels + 1, channels)
        matrix, bias, eye = own[:, 1:], own[:, 0], jnp.eye(channels)
        log_gains = jnp.diagonal(matrix, axis1=1, axis2=2)
        lower, upper = eye + jnp.tril(matrix, -1), eye * jnp.exp(matrix) + jnp.triu(matrix, 1)
        x = x.reshape(count, -1, channels) @ np.linalg.qr(draws)[0].astype(np.float32)
        x = (x @ lower @ upper + bias[:, None]).reshape(count, height, width, channels)
        return x, log_scale.sum((1, 2, 3)) + height * width * log_gains.sum(-1)


class Glow(nn.Module):
    """Returns the perturbation, and the log-determinant of its Jacobian in the latents."""

    steps: int
    width: int

    @nn.compact
    def __call__(self, latents: list[Array], images: Array) -> tuple[Array, Array]:
        maps, vector = _Conditioner(self.width)(images)
        x, total = latents[0], jnp.zeros(len(images))
        for level in range(LEVELS):
            if level:
                x = jnp.concatenate([x, latents[level]], -1)
            for step in range(self.steps):
                x, log_det = _Step(self.width, level * self.steps + step)(x, maps[level], vector)
                total += log_det
            x = _unsqueeze(x)
        return x[:, : images.shape[1], : images.shape[2]], total


def draw_latents(key: Array, images: Array) -> list[Array]:
    shapes = latent_shapes(images.shape[1:])
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(k, (len(images), *x)) for k, x in zip(keys, shapes, strict=True)]
