"""A linear model on which the pixel range binds, and the exact distances to its boundaries."""

import numpy as np
import pytest
from scipy.optimize import brentq

from jaxdef import L1, L2, Linf
from jaxdef.testing.toy import toy_problem

THREATS = pytest.mark.parametrize("threat", [Linf(), L2(), L1()], ids=lambda x: x.name)
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


def problem():
    """Half of the pixels lie at an end of their range, and classes differ in their slopes."""
    toy, images, _ = toy_problem(8, (7, 5, 3), 5)
    toy = toy.replace(weights=toy.weights * np.float32([1, 0.2, 0.2, 1, 3]))
    images = np.clip((images - 0.5) * 10 + 0.5, 0, 1)
    return toy, images, ((images.reshape(8, -1) - 0.5) @ toy.weights).argmax(1)


def least(norm, image, normal, margin):
    """The least change within the pixel range that gains `margin` along `normal`."""
    slopes, room = abs(normal), np.where(normal > 0, 1 - image, image)
    if slopes @ room <= margin:
        return np.inf
    if norm == "l1":  # Fill the steepest pixels first.
        order = np.argsort(-slopes)
        return np.interp(margin, *(np.cumsum([0, *x[order]]) for x in (slopes * room, room)))
    shape = slopes if norm == "l2" else 1
    scale = brentq(lambda t: slopes @ np.minimum(t * shape, room) - margin, 0, 1e6)
    return np.linalg.norm(np.minimum(scale * shape, room), ORDERS[norm])


def optima(norm, toy, images, labels):
    """(images, classes): the distance at which each class passes the label."""
    found = np.full((len(images), toy.weights.shape[1]), np.inf)
    for row, (image, label) in enumerate(zip(images.reshape(len(images), -1), labels, strict=True)):
        for other in {*range(found.shape[1])} - {label}:
            normal = np.float64(toy.weights[:, other] - toy.weights[:, label])
            margin = toy.bias[label] - toy.bias[other] - (image - 0.5) @ normal
            found[row, other] = least(norm, np.float64(image), normal, margin)
    return found
