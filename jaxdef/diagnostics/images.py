"""Checks that the images differ, and that the radius is small beside their distances."""

from collections import defaultdict

import numpy as np

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.images import to_float
from jaxdef.core.masked import Masked, unmasked
from jaxdef.core.threats import Threat
from jaxdef.search.geometry import distances, widest_radius
from jaxdef.search.judge import spread

_COMPARED_IMAGES, _FEWEST_ALIKE = 32, 4
# Fewer images may lie close together by chance.
_FEWEST_FOR_A_DIAMETER = 16


def check_images_differ(images: np.ndarray, labels: np.ndarray) -> list[Diagnostic]:
    """Refuse data in which most images are one picture under different labels.

    That comes from a fault in saving or loading them. A few duplicates are normal.
    """
    rows = spread(len(images), _COMPARED_IMAGES)
    labels_by_image = defaultdict(list)
    for row in rows:
        labels_by_image[images[row].tobytes()].append(labels[row])
    alike = max(labels_by_image.values(), key=len)
    if len(alike) < max(_FEWEST_ALIKE, len(rows) // 2 + 1) or len(set(alike)) == 1:
        return []
    return [Diagnostic("identical-images", {"alike": len(alike), "checked": len(rows)})]


def _diameter_bound(threat: Threat, images: np.ndarray, radius: float) -> float:
    """An upper bound on the distance between any two images, or infinity if it reaches `radius`.

    By the triangle inequality, it is twice the farthest image's distance from the first.
    """
    farthest = 0.0
    for start in range(0, len(images), _COMPARED_IMAGES):
        others = to_float(images[start : start + _COMPARED_IMAGES])
        first = np.broadcast_to(to_float(images[:1]), others.shape)
        farthest = max(farthest, float(distances(threat, first, others).max()))
        if 2 * farthest >= radius:
            return np.inf
    return 2 * farthest


def check_radius(threat: Threat, images: np.ndarray, labels: np.ndarray) -> list[Diagnostic]:
    """Refuse a radius within which any image could be replaced by any other.

    The usual cause is a radius in levels of 255, where one on pixels in [0, 1] is wanted.
    """
    threat._check_fits(images.shape[1:])
    # A mask hardly changes what a user would mean by a radius, so it is checked without one.
    is_masked = isinstance(threat, Masked)
    threat, radius = unmasked(threat), float(np.asarray(threat.eps))
    if not threat._is_norm_ball or np.isinf(radius):
        return []
    widest = diameter = widest_radius(threat, images.shape[1:])
    if is_masked and radius <= widest:  # Leaving a region wholly free is a threat of its own.
        return []
    if len(images) >= _FEWEST_FOR_A_DIAMETER and (labels != labels[0]).any():
        diameter = min(widest, _diameter_bound(threat, images, radius))
    if radius > diameter * (1 + 1e-5):
        return [Diagnostic("radius", {}, {"radius": radius, "diameter": diameter})]
    if radius >= widest * (1 - 1e-5):
        return [Diagnostic("whole-range", {}, {"radius": radius})]
    return []
