"""A conditional Glow (Lu and Huang, 2020): the normalising flow that CG-Attack searches in.

Only one direction is implemented, from latents to a perturbation of the conditioning image.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.models.layers import conv, flatten

LEVELS = 3


def latent_shapes(image_shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The shape of the latent that enters at each level, from the coarsest level to the finest."""
    height, width = (-(-side // 2**LEVELS) for side in image_shape[:2])
    top = image_shape[2] * 2 ** (LEVELS + 1)
    split_off = [(height << n, width << n, top >> (n + 1)) for n in range(1, LEVELS)]
    return [(height, width, top), *split_off]


def _unsqueeze(x: Array) -> Array:
    """Depth to space: double the height and the width, and quarter the channels."""
    count, height, width, _ = x.shape
    x = x.reshape(count, height, width, 2, 2, -1).swapaxes(2, 3)
    return x.reshape(count, 2 * height, 2 * width, -1)


class _Conditioner(nn.Module):
    """Encodes the image as a feature map for each level, coarsest first, and as one vector."""

    width: int

    @nn.compact
    def __call__(self, images: Array) -> tuple[list[Array], Array]:
        padding = [(0, -side % 2**LEVELS) for side in images.shape[1:3]]
        x = jnp.pad(4 * images - 2, [(0, 0), *padding, (0, 0)])
        maps = []
        for _ in range(LEVELS):
            x = nn.relu(conv(min(self.width, 64), 3, 2)(x))
            maps.append(x)
        return maps[::-1], nn.relu(nn.Dense(128)(flatten(x)))


class _Step(nn.Module):
    """An affine coupling, a 1×1 convolution and an actnorm, each of which depends on the image."""

    width: int
    number: int
    """Its position in the flow, which seeds its fixed rotation."""

    @nn.compact
    def __call__(self, x: Array, image_map: Array, vector: Array) -> tuple[Array, Array]:
        count, height, width, channels = x.shape
        kept, changed = jnp.split(x, 2, -1)
        hidden = nn.relu(conv(self.width)(jnp.concatenate([kept, image_map], -1)))
        hidden = nn.relu(conv(self.width, 1)(hidden))
        shift, log_scale = jnp.split(conv(channels, name="head")(hidden), 2, -1)
        log_scale = jnp.tanh(log_scale)
        x = jnp.concatenate([kept, changed * jnp.exp(log_scale) + shift], -1)

        # The 1×1 convolution and the actnorm together are a fixed rotation, and then a matrix and
        # a bias that depend on the image. The matrix is L·U, so its log-determinant is a sum.
        draws = np.random.default_rng(self.number).normal(size=(channels, channels))
        rotation = np.linalg.qr(draws)[0].astype(np.float32)
        predicted = jnp.tanh(nn.Dense(channels * (channels + 1))(vector) / 100)
        predicted = predicted.reshape(count, channels + 1, channels)
        matrix, bias = predicted[:, 1:], predicted[:, 0]
        eye = jnp.eye(channels)
        log_gains = jnp.diagonal(matrix, axis1=1, axis2=2)
        lower = eye + jnp.tril(matrix, -1)
        upper = eye * jnp.exp(matrix) + jnp.triu(matrix, 1)
        x = x.reshape(count, -1, channels) @ rotation
        x = (x @ lower @ upper + bias[:, None]).reshape(count, height, width, channels)
        return x, log_scale.sum((1, 2, 3)) + height * width * log_gains.sum(-1)


class Glow(nn.Module):
    """Maps latents and images to perturbations, and the log-determinant of each one's Jacobian.

    Attributes:
        steps: The number of flow steps at each of the `LEVELS`.
        width: The number of channels in each coupling's hidden layers.
    """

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
    """Standard normal latents for a batch of images."""
    shapes = latent_shapes(images.shape[1:])
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(k, (len(images), *x)) for k, x in zip(keys, shapes, strict=True)]
