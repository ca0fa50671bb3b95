"""Accuracy at every radius, from the distances that a minimal attack found."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat

if TYPE_CHECKING:
    from jaxdef.search.outcome import Outcome


def minimal_within(attack: Attack, threat: Threat, stop_early: bool, random: bool) -> float:
    """The radius up to which a search's distances are the least it could find; 0 if they are not.

    An early stop keeps the first example inside the radius, and a random defense's closest success
    is a lucky draw. Some attacks push their examples out to the radius.
    """
    radius = float(np.asarray(threat.eps))
    stretched = any(getattr(x, "_stretches", False) for x in members(attack))
    whole = np.isinf(radius) or not (stop_early or stretched)
    return radius if attack.minimal and whole and not random else 0.0


def least_distances(outcome: "Outcome") -> np.ndarray:
    """Where each image stops being correct: 0 if it never was, and infinite with no example."""
    found = np.where(outcome.correct, np.inf, outcome.distance)
    return np.where(outcome.clean_prediction == outcome.label, found, 0).astype(np.float32)


def correct_at(distances: np.ndarray, radii: ArrayLike) -> np.ndarray:
    """How many images lie beyond each radius, with the tolerance of `Threat.allows`."""
    found = np.sort(distances[np.isfinite(distances)])
    return len(distances) - np.searchsorted(found, np.multiply(radii, 1 + 1e-5) + 1e-7, "right")


def checked_radii(radii: ArrayLike, within: float) -> np.ndarray:
    if not within:
        raise InputError(
            "these distances are not minimal, so they give no accuracy at other radii; run a "
            "minimal attack such as FMN on a model that is not random, with an infinite radius or "
            "with stop_early=False; Blinded needs an infinite radius"
        )
    given = np.asarray(radii)
    if given.dtype.kind not in "fiu":
        raise InputError(f"the radii are {radii!r}; pass numbers")
    if (bad := given[~((given >= 0) & (given <= within * (1 + 1e-6)))]).size:
        wanted = "at least 0" if np.isinf(within) else f"from 0 to the attack's own, {within:g}"
        raise InputError(f"a radius is {bad[0]:g}; it must be {wanted}")
    return given
