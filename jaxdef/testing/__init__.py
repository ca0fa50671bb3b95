"""Checks for an attack, a defense, a detector or a threat of your own.

Each raises an AssertionError that names the first check to fail, and the cause.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, adopt_modules, as_defense
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Detector
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, to_float
from jaxdef.core.threats import Threat
from jaxdef.detectors.method import Method
from jaxdef.search.arguments import check_one_radius
from jaxdef.search.threat_check import CHECK_NAMES as _THREAT_CHECKS
from jaxdef.search.threat_check import Fault, faults_of
from jaxdef.testing import attacks, defenses, detectors, functions
from jaxdef.testing.suite import all_but, known, run_checks

__all__ = ["CHECK_NAMES", "check_attack", "check_defense", "check_detector", "check_threat"]

CHECK_NAMES = tuple(attacks.CHECKS)


def check_attack(attack: Attack, *names: str, norm: str | None = None, slack: float = 0.1) -> None:
    """Check an attack on small linear models, whose exact answers are known.

    The checks cover the exact optimum, the radius and pixel range, targets, odd shapes, batch
    independence, 8-bit rounding, masked gradients, random defenses, abstention, the query budget
    and recompilation.

    Args:
        attack: a gradient attack or a query attack.
        names: those of `CHECK_NAMES` to run; by default, all.
        norm: `linf` or `l2`; by default, the first of them that the attack supports.
        slack: how far above a linear model's exact optimum the attack may end, as a share of it.

    Example:
        >>> jaxdef.testing.check_attack(jaxdef.attacks.FGSM(), "exact_optimum", "abstention")
    """
    supported = [name for name in attack.norms if name in ("linf", "l2")]
    if not norm and supported:
        norm = supported[0]
    if norm not in supported:
        raise InputError(f"the checks run in linf and l2, and the attack supports {attack.norms}")
    trial = attacks.Trial(attack, str(norm), slack)
    run_checks(attack, attacks.CHECKS, known(names or CHECK_NAMES, attacks.CHECKS), trial)


def check_defense(defense: Model, images: ArrayLike, *, skip: Iterable[str] = ()) -> None:
    """Check a defense for the faults that would make its figures wrong.

    The checks are `shapes`, `purity`, `finite`, `batch_independence`, `labels` (they agree with
    the scores and margins), `logits` (the scores are no probabilities), `gradients`, and for a
    stateful defense `state` (it changes, holds no NaN, and can be carried). The gradients of the
    scores and of each gate must be finite, not zero, and point uphill. A hard step such as rounding
    passes if `attacks.Adaptive` has a surrogate gradient for it.

    Args:
        defense: a `Defense`, or any other model.
        images: a few clean images that it takes. The first eight are used.
        skip: the names of checks to leave out.

    Example:
        >>> jaxdef.testing.check_defense(lambda x: x.mean((1, 3)) - x.mean(), images)
        Traceback (most recent call last):
        AssertionError: Function fails batch_independence: an image's answer depends on ...
    """
    names, defense = all_but(skip, defenses.CHECKS), as_defense(defense)
    run_checks(defense, defenses.CHECKS, names, functions.Trial(defense, images))


def check_detector(
    detector: Detector | Method,
    images: ArrayLike,
    *,
    adversarial: ArrayLike | None = None,
    skip: Iterable[str] = (),
) -> None:
    """Check a detector, or a detection method, for the faults that would make its figures wrong.

    The checks are `shapes`, `purity`, `finite`, `batch_independence`, `varies` (the score is not
    constant), `direction` (it is higher for adversarial images) and `gradients`.

    Args:
        detector: a `Detector` or a `detectors.Method`.
        images: a few clean images that it takes. `direction` uses all, and the others eight.
        adversarial: examples that a `Detector` should score higher. `direction` needs them.
        skip: the names of checks to leave out.

    Example:
        >>> class Roughness(jaxdef.Detector):
        ...     def __call__(self, key, images):
        ...         return jnp.abs(jnp.diff(images, axis=1)).mean((1, 2, 3))
        >>> jaxdef.testing.check_detector(Roughness(), images)
    """
    if not isinstance(detector, Detector | Method):
        raise InputError(
            f"the detector is a {type(detector).__name__}; pass an instance of a subclass of "
            "jaxdef.Detector or of jaxdef.detectors.Method"
        )
    names = all_but(skip, detectors.CHECKS)
    trial = detectors.DetectorTrial(adopt_modules(detector), images, adversarial)
    run_checks(detector, detectors.CHECKS, names, trial)


def _expect_none(name: str, faults: list[Fault]) -> None:
    """Fail with the first of a threat's faults that the check `name` found."""
    texts = [fault.text for fault in faults if fault.check == name]
    if texts:
        raise AssertionError(f"its {texts[0]}")


def check_threat(
    threat: Threat, images: ArrayLike | None = None, *, skip: Iterable[str] = ()
) -> None:
    """Check that a threat's methods describe one set, and let attacks use all of it.

    The checks are `shapes`, `distance`, `projection` (it lands in the set and the pixel range, and
    is idempotent), `agreement` (it leaves alone what `distance` allows), `sample`, and `ascent`
    (it reaches the optimum of a linear loss).

    Args:
        threat: a threat with the finite radius that you will use.
        images: a few images, if the threat needs a shape or content of its own. By default they
            are 32×32×3 noise, with some pixels at each end of the range.
        skip: the names of checks to leave out.

    Example:
        >>> class Unclipped(jaxdef.Linf):
        ...     def project(self, image, point):
        ...         return jnp.clip(point, image - self.eps, image + self.eps)
        >>> jaxdef.testing.check_threat(Unclipped(0.1))
        Traceback (most recent call last):
        AssertionError: Unclipped fails projection: its project gives pixels that are NaN or ...
    """
    check_one_radius(threat)
    if not 0 < np.asarray(threat.eps) < np.inf:
        raise InputError(f"the radius is {threat.eps}; check a threat at a finite one above 0")
    if images is None:
        images = np.random.default_rng(0).uniform(-0.2, 1.2, (4, 32, 32, 3)).clip(0, 1)
    checks = {name: partial(_expect_none, name) for name in _THREAT_CHECKS}
    names = all_but(skip, checks)
    run_checks(threat, checks, names, faults_of(threat, to_float(check_images(images)[:8])))
