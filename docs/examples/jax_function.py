"""Any JAX function from NHWC images in [0, 1] to logits. Here: the nearest class mean."""

import jax.numpy as jnp

import jaxdef


def build():
    train = jaxdef.load_data("sample").train
    means = jnp.stack([train.images[train.labels == label].mean(0) for label in range(10)])

    def logits(images):
        return -jnp.square(images[:, None] - means).sum((2, 3, 4))

    return logits
