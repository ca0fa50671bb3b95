"""Accuracy at every radius, from the distances that one run of a minimal attack found."""

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat


def minimal_within(attack: Attack, threat: Threat, stop_early: bool, random: bool) -> float:
    """The radius up to which a search's distances are the least it could find; 0 if they are not.

    An early stop keeps the first example inside the radius, and a random defense's closest success
    is a chance draw. Some attacks push their examples out to the radius.
    """
    radius = float(np.asarray(threat.eps))
    pushes_out = any(member.traits().pushes_to_radius for member in members(attack))
    seeks_least = attack.minimal and (np.isinf(radius) or not (stop_early or pushes_out))
    return radius if seeks_least and not random else 0.0


def correct_at(distances: np.ndarray, radii: ArrayLike) -> np.ndarray:
    """How many images lie beyond each radius, with the tolerance of `Threat.allows`."""
    found = np.sort(distances[np.isfinite(distances)])
    return len(distances) - np.searchsorted(found, np.multiply(radii, 1 + 1e-5) + 1e-7, "right")


def checked_radii(radii: ArrayLike, within: float) -> np.ndarray:
    """The radii as an array. They must be at most `within`, which is from `minimal_within`."""
    if not within:
        raise InputError(
            "these distances are not minimal, so they give no accuracy at other radii; run a "
            "minimal attack such as FMN on a model that is not random, with an infinite radius or "
            "with stop_early=False; Blinded needs an infinite radius"
        )
    given = np.asarray(radii)
    if given.dtype.kind not in "fiu":
        raise InputError(f"the radii are {radii!r}; pass numbers")
    bad = given[~((given >= 0) & (given <= within * (1 + 1e-6)))]
    if bad.size:
        wanted = "at least 0" if np.isinf(within) else f"from 0 to the attack's own, {within:g}"
        raise InputError(f"a radius is {bad[0]:g}; it must be {wanted}")
    return given
