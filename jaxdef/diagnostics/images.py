"""Signs that the images, or the radius beside them, leave nothing to measure."""

from collections import defaultdict

import numpy as np

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.images import to_float
from jaxdef.core.threats import Threat
from jaxdef.search.evaluator import spread
from jaxdef.search.geometry import distances, widest_radius

_COMPARED_IMAGES, _FEWEST_ALIKE = 32, 4
# Fewer images may lie close together by chance.
_FEWEST_FOR_A_DIAMETER = 16


def check_identical(images: np.ndarray, labels: np.ndarray) -> list[Diagnostic]:
    """Real data sets hold a few duplicates, so most of the images must be one and the same."""
    rows = spread(len(images), _COMPARED_IMAGES)
    labels_by_image = defaultdict(list)
    for row in rows:
        labels_by_image[images[row].tobytes()].append(labels[row])
    alike = max(labels_by_image.values(), key=len)
    if len(alike) < max(_FEWEST_ALIKE, len(rows) // 2 + 1) or len(set(alike)) == 1:
        return []
    return [Diagnostic("identical-images", {"alike": len(alike), "checked": len(rows)})]


def _diameter_bound(threat: Threat, images: np.ndarray, radius: float) -> float:
    """By the triangle inequality, twice the farthest image's distance from the first.

    Once that passes `radius` the rest cannot matter, and the result is infinite.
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
    """A radius in levels of 255, where one on pixels in [0, 1] is wanted, is the usual cause."""
    radius = float(np.asarray(threat.eps))
    if not threat._is_norm_ball or np.isinf(radius):
        return []
    widest = apart = widest_radius(threat, images.shape[1:])
    if len(images) >= _FEWEST_FOR_A_DIAMETER and (labels != labels[0]).any():
        apart = min(widest, _diameter_bound(threat, images, radius))
    if radius > apart * (1 + 1e-5):
        return [Diagnostic("radius", {}, {"radius": radius, "apart": apart})]
    if radius >= widest * (1 - 1e-5):
        return [Diagnostic("whole-range", {}, {"radius": radius})]
    return []
