"""A transformed Haiku function with its parameters. jaxdef passes is_training=False."""

import haiku as hk
import numpy as np

import jaxdef


def forward(images, is_training):
    x = hk.Flatten()(images)
    if is_training:
        x = hk.dropout(hk.next_rng_key(), 0.5, x)
    return hk.Linear(10, name="head")(x)


def build():
    # Restore your own parameters here. These score each class by its mean image.
    train = jaxdef.load_data("sample").train
    means = np.stack([train.images[train.labels == k].mean(0).ravel() for k in range(10)])
    params = {"head": {"w": 2 * means.T, "b": -(means**2).sum(1)}}
    # After hk.transform_with_state, return the state too, as a third item.
    return hk.transform(forward), params
