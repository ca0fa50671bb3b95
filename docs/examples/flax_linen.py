"""A Flax linen module and its variables."""

import flax.linen as nn
import numpy as np

import jaxdef


class Linear(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(10, name="head")(images.reshape(len(images), -1))


def build():
    # Restore your own variables here. These score each class by its mean image.
    train = jaxdef.load_data("sample").train
    means = np.stack([train.images[train.labels == k].mean(0).ravel() for k in range(10)])
    variables = {"params": {"head": {"kernel": 2 * means.T, "bias": -(means**2).sum(1)}}}
    return jaxdef.Classifier(Linear().apply, variables)
