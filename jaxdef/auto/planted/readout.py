"""The two-class layer that takes the place of a classifier's last, and how it is fitted.

Each image gets a linear boundary of its own. They are joined into one layer, which applies the
boundary of the image whose features are nearest, so one compiled program serves all the images.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxdef.core.defense import Defense

# The boundary lies this far along the way from the highest random point to the planted one. Under a
# random defense it lies lower, so that the planted point is beyond it in most draws.
_CLOSENESS, _RANDOM_CLOSENESS = 0.6, 0.25
# Features that differ by less than this share of their size differ only by rounding.
_ROUNDING = 1e-4
# The least share of an image's points that must be nearer to its centre than to another image's.
_NEAREST_SHARE = 0.75
# The logits of the classes beyond the first two lie this far below both.
_UNUSED_GAP = 10.0


class LayerValues(NamedTuple):
    """What a last layer was given, and what it returned. Both have the same leading axes."""

    features: Any
    logits: Any


class Readout(NamedTuple):
    """The new layer. Its arrays may be NumPy's, JAX's or PyTorch's.

    It has as many outputs as the old one, since a defense may rely on their number.
    """

    weights: Any
    """(features, images). With `biases`, they give a score that is positive in class 1."""
    biases: Any
    centres: Any
    """(features, images). With `offsets`, they give a nearness, highest for the nearest image."""
    offsets: Any
    signs: Any
    """(classes,): −½ for class 0, ½ for class 1, and 0 for the others."""
    unused: Any
    """(classes,): 1 for those others."""

    def logits(self, features: Any, amax: Callable[..., Any]) -> Any:
        """Apply the layer along the last axis. `amax` is the arrays' library's."""
        nearness = features @ self.centres + self.offsets
        # A penalty selects the nearest image, since an argmax would be a hard step of our own.
        penalty = amax(nearness, axis=-1, keepdims=True) - nearness
        score = amax(features @ self.weights + self.biases - penalty, axis=-1, keepdims=True)
        return score * self.signs - (abs(score) / 2 + _UNUSED_GAP) * self.unused


class LastLayers(Protocol):
    """A model's last layers. An ensemble has several."""

    def read(self, points: np.ndarray) -> Sequence[LayerValues]:
        """Each layer's values, with a row for each point that the defense is given."""

    def replaced(self, readouts: Sequence[Readout]) -> contextlib.AbstractContextManager[Defense]:
        """The defense with these in place of the layers. It is valid only inside the block."""


def _boundary(
    inner: np.ndarray, planted: np.ndarray, closeness: float = _CLOSENESS
) -> tuple[np.ndarray, float] | None:
    """Weights and a bias that score `inner[0]` as −1 and separate the rest from `planted`.

    The direction is Fisher's discriminant. There are fewer points than features, so the covariance
    is shrunk towards the identity, and inverted among the points.
    """
    centre = inner.mean(0)
    spread, shift = inner - centre, planted - centre
    if not np.linalg.norm(shift) > _ROUNDING * np.linalg.norm(centre):
        return None
    gram = spread @ spread.T
    shrinkage = max(np.trace(gram) / min(inner.shape), _ROUNDING * shift @ shift)
    along_spread = np.linalg.solve(gram + shrinkage * np.eye(len(gram)), spread @ shift)
    direction = shift - spread.T @ along_spread
    scores, highest = inner @ direction, planted @ direction
    if highest - scores.max() <= _ROUNDING * (highest - scores[0]):
        return None
    threshold = scores.max() + closeness * (highest - scores.max())
    scale = threshold - scores[0]
    return direction / scale, -threshold / scale


def _nearness(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Half the squared distance to each centre, negated, less a term that they all share."""
    return points @ centres.T - np.square(centres).sum(1) / 2


def can_separate(inner: np.ndarray, planted: np.ndarray) -> np.ndarray:
    """For each image, whether a boundary fits, and its features lie apart from the others'.

    `inner` is (images, points, features) with the clean image first, and `planted` is (images,
    features).
    """
    centres, own = inner.mean(1), np.arange(len(inner))
    apart = (_nearness(inner, centres).argmax(-1) == own[:, None]).mean(1) >= _NEAREST_SHARE
    apart &= _nearness(planted, centres).argmax(-1) == own
    return apart & [_boundary(*pair) is not None for pair in zip(inner, planted, strict=True)]


def fit_readout(
    inner: np.ndarray, planted: np.ndarray, clean_logits: np.ndarray, random: bool
) -> Readout:
    """Fit the layer to images that pass `can_separate`.

    It is as confident about the clean images as the old layer, whose `clean_logits` are given. So
    a softmax that saturated still does.
    """
    ordered = np.sort(clean_logits, -1)
    confidence = max(float(np.median(ordered[:, -1] - ordered[:, -2])), 1)
    fit = partial(_boundary, closeness=_RANDOM_CLOSENESS if random else _CLOSENESS)
    boundaries = [x for x in map(fit, inner, planted) if x is not None]
    weights = confidence * np.stack([weight for weight, _ in boundaries], 1)
    biases = confidence * np.array([bias for _, bias in boundaries])

    # Make the penalty steep enough that, at all these points, only the nearest image's score shows.
    centres = inner.mean(1)
    points = np.concatenate([inner.reshape(-1, inner.shape[-1]), planted])
    scores, nearness = points @ weights + biases, _nearness(points, centres)
    excess = scores - np.take_along_axis(scores, nearness.argmax(1)[:, None], 1) + confidence
    further = nearness.max(1, keepdims=True) - nearness
    steepness = 4 * (excess[further > 0] / further[further > 0]).max(initial=0)

    classes = np.arange(clean_logits.shape[-1])
    readout = Readout(
        weights=weights,
        biases=biases,
        centres=steepness * centres.T,
        offsets=-steepness * np.square(centres).sum(1) / 2,
        signs=np.where(classes < 2, classes - 0.5, 0),
        unused=classes >= 2,
    )
    return Readout(*(np.ascontiguousarray(array, np.float32) for array in readout))
