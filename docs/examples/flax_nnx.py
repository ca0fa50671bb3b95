"""A Flax NNX module. jaxdef attacks a copy of it in evaluation mode."""

import jax.numpy as jnp
from flax import nnx

import jaxdef


class Linear(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(28 * 28, 10, rngs=rngs)

    def __call__(self, images):
        return self.head(self.dropout(images.reshape(len(images), -1)))


def build():
    # Restore your own weights here. These score each class by its mean image.
    model, train = Linear(nnx.Rngs(0)), jaxdef.load_data("sample").train
    means = jnp.stack([train.images[train.labels == k].mean(0).ravel() for k in range(10)])
    model.head.kernel[...], model.head.bias[...] = 2 * means.T, -(means**2).sum(1)
    return model
