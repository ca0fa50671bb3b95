"""A Keras model that takes pixels from 0 to 255 and ends in a softmax. jaxdef notices both."""

import keras
import numpy as np
from keras import layers

import jaxdef


def build():
    head = layers.Dense(10, activation="softmax")
    steps = layers.Rescaling(1 / 255), layers.Flatten(), layers.Dropout(0.5), head
    model = keras.Sequential([keras.Input((28, 28)), *steps])
    # Restore your own weights here. These score each class by its mean image.
    train = jaxdef.load_data("sample").train
    means = np.stack([train.images[train.labels == k].mean(0).ravel() for k in range(10)])
    head.set_weights([2 * means.T, -(means**2).sum(1)])
    return model
