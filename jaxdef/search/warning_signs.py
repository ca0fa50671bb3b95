"""Signs that a figure reflects a failed search and not a strong defense.

Each check takes what a search saw, and returns its diagnostics; docs/checks.md explains the kinds.
The boolean arrays have an entry for each image that the attack was given.
"""

import itertools

import numpy as np

from jaxdef.core.defense import ABSTAIN, Verdict
from jaxdef.core.diagnostic import Diagnostic

# A healthy network's ReLUs may all be off at a few images, but not at this many in a row.
_FLAT_IMAGES_TO_REFUSE = 16


def _counted(kind: str, name: str, marked: np.ndarray) -> list[Diagnostic]:
    """A diagnostic that counts the marked images under `name`, if there are any."""
    if not marked.any():
        return []
    return [Diagnostic(kind, {name: marked.sum(), "images": len(marked)})]


def check_flat_search(unbroken_and_flat: np.ndarray, had_gradient: np.ndarray) -> list[Diagnostic]:
    """Warn of unbroken images whose gradient was always zero; refuse if that holds for all.

    `had_gradient` has an entry only for each image that was searched.
    """
    blind = len(had_gradient) >= _FLAT_IMAGES_TO_REFUSE and not had_gradient.any()
    if blind and unbroken_and_flat.any():
        return [Diagnostic("zero-gradient")]
    return _counted("masked-gradient", "flat", unbroken_and_flat)


def check_failed_queries(no_start: np.ndarray, stalled: np.ndarray) -> list[Diagnostic]:
    """Warn of images on which a query attack could not begin, or could not move."""
    return _counted("no-start", "missing", no_start) + _counted("stalled", "stalled", stalled)


def check_missing_examples(distances: np.ndarray, within: float) -> list[Diagnostic]:
    """Warn of images with no example although the radius is infinite, so that one exists."""
    return [] if np.isfinite(within) else _counted("no-example", "missing", np.isinf(distances))


def check_ignored_gates(clean_prediction: np.ndarray, prediction: np.ndarray) -> list[Diagnostic]:
    """Warn of examples that a gate rejected, when the attack made no attempt to pass it."""
    rejected = (prediction == ABSTAIN) & (clean_prediction != ABSTAIN)
    return _counted("ignored-gate", "rejected", rejected)


def check_vanished(vanished: int, broken: int) -> list[Diagnostic]:
    """Warn of successes that the search saw and the judge did not."""
    if not vanished:
        return []
    return [Diagnostic("vanished", {"vanished": vanished, "breaks": vanished + broken})]


def check_clean_gradients(
    finite: np.ndarray, present: np.ndarray, has_surrogate: bool
) -> list[Diagnostic]:
    """Warn of clean images whose gradient is not finite, or is zero."""
    found, checked = [], len(finite)
    if broken := (~finite).sum():
        found.append(Diagnostic("infinite-gradient", {"broken": broken, "checked": checked}))
    if flat := (finite & ~present).sum():
        instead = "surrogate gradients" if has_surrogate else "query attacks, which are weaker"
        counts = {"flat": flat, "checked": checked}
        found.append(Diagnostic("flat-at-clean", counts, {"instead": instead}))
    return found


def check_query_gain(gained: int) -> list[Diagnostic]:
    """Warn that queries broke images that gradients had not, which suggests masked gradients."""
    return [Diagnostic("query-gain", {"gained": gained})] if gained else []


def check_radii(successes: dict[float, int], count: int, random: bool) -> list[Diagnostic]:
    """Report an attack that breaks more images at a smaller radius than at a larger one.

    `successes` are by rising radius, out of `count`. The smaller radius's breaks then count at the
    larger too, which corrects the figure. Under a random defense they may be chance, and do not.
    """
    chance = max(1, count**0.5 if random else 0.05 * count)
    for (small, more), (large, fewer) in itertools.combinations(successes.items(), 2):
        if more - fewer > chance:
            counts = {"more": more, "fewer": fewer, "tried": count}
            radii = {"small": float(small), "large": float(large)}
            handling = "warned" if random else "corrected"
            return [Diagnostic("smaller-radius", counts, radii, handling)]
    return []


def check_unbounded(success: np.ndarray, random: bool) -> list[Diagnostic]:
    """Warn of an attack that fails even when the radius allows any image."""
    if success.mean() >= (0.75 if random else 1):
        return []
    return [Diagnostic("unbounded", {"failed": (~success).sum(), "tried": len(success)})]


def check_nan_gates(verdict: Verdict) -> list[Diagnostic]:
    # A row of NaN scores is how a black box abstains.
    if (np.isnan(verdict.margins).any(-1) & ~np.isnan(verdict.scores).any(-1)).any():
        return [Diagnostic("nan-gate")]
    return []
