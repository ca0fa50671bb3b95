"""An Equinox module of one image. jaxdef maps it over batches, in inference mode."""

import equinox as eqx
import jax
import jax.numpy as jnp

import jaxdef


class Linear(eqx.Module):
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __call__(self, image, *, key):
        return self.head(self.dropout(image.ravel(), key=key))


def build():
    # Restore your own weights here. These score each class by its mean image.
    model = Linear(eqx.nn.Dropout(0.5), eqx.nn.Linear(28 * 28, 10, key=jax.random.key(0)))
    train = jaxdef.load_data("sample").train
    means = jnp.stack([train.images[train.labels == k].mean(0).ravel() for k in range(10)])
    weights = 2 * means, -(means**2).sum(1)
    # A model with BatchNorm is returned with its state, as (model, state).
    return eqx.tree_at(lambda x: (x.head.weight, x.head.bias), model, weights)
