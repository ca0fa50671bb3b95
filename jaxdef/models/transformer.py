"""The vision transformer (Dosovitskiy et al., 2021), and the decoder that MAE trains it with."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.models.layers import Activations, ImageClassifier


def to_patches(images: Array) -> Array:
    """Cut images into a grid of at most 8×8 square patches, of shape (images, patches, values)."""
    count, height, width, channels = images.shape
    side = -(-max(height, width) // 8)
    x = jnp.pad(images, ((0, 0), (0, -height % side), (0, -width % side), (0, 0)))
    x = x.reshape(count, x.shape[1] // side, side, x.shape[2] // side, side * channels)
    return x.swapaxes(2, 3).reshape(count, -1, side * side * channels)


def _positions(count: int, width: int) -> np.ndarray:
    """Fixed position embeddings: sines and cosines of each patch's row and column."""
    grid = np.stack(np.divmod(np.arange(count), round(count**0.5)), -1)
    angles = (grid[..., None] * 100.0 ** -np.linspace(0, 1, width // 4)).reshape(count, -1)
    return np.concatenate([np.sin(angles), np.cos(angles)], -1).astype(np.float32)


class _Block(nn.Module):
    """A pre-norm block of attention and an MLP. Both residual branches are scaled by 1/4."""

    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        count, tokens, width = x.shape
        projected = nn.Dense(3 * width)(nn.LayerNorm()(x)).reshape(count, tokens, 3, self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(projected, axis=2))
        x = x + nn.Dense(width)(attended.reshape(x.shape)) / 4
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))) / 4


class ViT(ImageClassifier):
    """A vision transformer with mean pooling in place of a class token, in three equal stages."""

    width: int = 192
    depth: int = 12
    heads: int = 3

    @nn.compact
    def __call__(self, images: Array, visible: Array | None = None) -> Activations:
        """`visible` holds the indices of the patches to use in each image; by default, all."""
        activations = {}
        x = nn.Dense(self.width)(to_patches(images))
        x = x + _positions(*x.shape[1:])
        if visible is not None:
            x = jnp.take_along_axis(x, visible[..., None], 1)
        for number in range(self.depth):
            x = _Block(self.heads)(x)
            activations[f"stage{1 + 3 * number // self.depth}"] = x
        features = nn.LayerNorm()(x).mean(1)
        return self.with_head(activations, features)


class PatchDecoder(nn.Module):
    """MAE's decoder: it predicts the pixels of every patch from the visible patches' tokens."""

    patches: int
    values: int
    depth: int

    @nn.compact
    def __call__(self, tokens: Array, visible: Array) -> Array:
        count, _, width = tokens.shape
        x = jnp.broadcast_to(
            self.param("mask", nn.initializers.zeros, (width,)), (count, self.patches, width)
        )
        x = x.at[jnp.arange(count)[:, None], visible].set(nn.Dense(width)(nn.LayerNorm()(tokens)))
        x = x + _positions(self.patches, width)
        for _ in range(self.depth):
            x = _Block(width // 32)(x)
        return nn.Dense(self.values, name="head")(nn.LayerNorm()(x))
