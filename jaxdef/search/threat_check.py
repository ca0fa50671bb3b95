"""Whether a user's own threat behaves as attacks and the judge assume.

Its `distance`, `project`, `sample` and `ascent` are tried on a few images. A fault that would make
figures wrong is refused, and one that may weaken an attack is warned of.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.attack import Task
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError, cause_of
from jaxdef.core.images import to_float
from jaxdef.core.masked import Masked, unmasked
from jaxdef.core.pytree import as_arrays
from jaxdef.core.runtime.backend import compiled
from jaxdef.core.threats import Threat, clip_pixels

_CHECKED_IMAGES = 4
# On a linear loss, this many steps of PGD must gain this share of what the best projection does.
_STEPS, _ENOUGH_GAIN = 40, 0.9
# Trial points lie this far from the image, and on the edges of this many times the radius.
_LENGTHS = np.array([1e-3, 0.01, 0.1, 0.3, 1, 3, 30, 1e3], np.float32)
_OTHER_RADII = np.array([0.5, 1.2, 2], np.float32)


class Fault(NamedTuple):
    """One way in which a threat can be wrong."""

    check: str
    """Its name in `jaxdef.testing.check_threat`."""
    certain: bool
    """Whether it is refused, and not only warned of."""
    text: str


_FAULTS = {
    "zero": Fault("distance", True, "distance from an image to itself is not 0"),
    "signed": Fault("distance", True, "distance is negative or NaN for some points"),
    "range": Fault("projection", True, "project gives pixels that are NaN or outside [0, 1]"),
    "outside": Fault("projection", True, "project gives points whose distance exceeds eps"),
    "moves": Fault("projection", True, "project is not idempotent: it moves its own results"),
    "narrow": Fault(
        "agreement",
        False,
        "project moves points that its distance allows, so attacks cannot reach them. Widen the "
        "projection, or make the distance infinite there",
    ),
    "still": Fault("agreement", False, "project never lets a point leave the image"),
    "sample": Fault("sample", False, "sample gives points outside the threat or the pixel range"),
    "same": Fault("sample", False, "sample ignores its key, so an attack's restarts are all alike"),
    "finite": Fault("ascent", True, "ascent is not finite for a gradient that is zero or tiny"),
    "descends": Fault("ascent", True, "ascent goes against the gradient"),
    "weak": Fault(
        "ascent",
        False,
        "ascent makes poor use of the set: on a linear loss, PGD gains {share:.0%} of what one "
        "projected step can, so the figure may flatter the model. Define an ascent whose steps, "
        "times eps / 4, cross the set",
    ),
}

CHECK_NAMES = ("shapes", *dict.fromkeys(fault.check for fault in _FAULTS.values()))


def _shape_fault(threat: Threat, image: np.ndarray) -> Fault | None:
    """The first method that cannot be traced for one image, or gives the wrong shape."""
    calls = {
        "distance": ((image, image), ()),
        "project": ((image, image), image.shape),
        "sample": ((jax.random.key(0), image), image.shape),
        "ascent": ((image,), image.shape),
    }
    for name, (arguments, wanted) in calls.items():
        try:
            result = jax.eval_shape(getattr(type(threat), name), threat, *arguments)
        except InputError:
            raise
        except Exception as error:
            cause = f"({cause_of(error)})"
            if isinstance(error, jax.errors.JAXTypeError):
                cause += "; eps and the fields are traced, so use jax.numpy, and jnp.where for if"
            return Fault("shapes", True, f"{name} fails on an image of shape {image.shape} {cause}")
        shape = getattr(result, "shape", None)
        if shape != wanted:
            return Fault("shapes", True, f"{name} gives shape {shape} for one image, not {wanted}")
    return None


def _in_range(points: Array) -> Array:
    return (points == clip_pixels(points)).all()


def _examine(threat: Threat, key: Array, image: Array) -> tuple[dict[str, Array], Array]:
    """At one image, whether each of `_FAULTS` is absent, and the gains on a random linear loss.

    The two gains are PGD's, and that of the best single projection.
    """
    noise_key, sample_key = jax.random.split(key)
    gradient = jax.random.normal(noise_key, image.shape)
    project, distance = (jax.vmap(partial(x, image)) for x in (threat.project, threat.distance))
    one_pixel = jnp.where(gradient == gradient.max(), 1.0, 0) * jnp.sign(0.5 - image)
    directions = jnp.stack([gradient, jnp.sign(gradient), one_pixel])
    points = (image + _LENGTHS.reshape(-1, 1, 1, 1, 1) * directions).reshape(-1, *image.shape)
    projected = project(points)
    at_other_radii = jax.vmap(
        lambda factor: threat.replace(eps=factor * threat.eps).project(image, image + gradient)
    )(_OTHER_RADII)
    others = clip_pixels(jnp.concatenate([points, at_other_radii]))
    contains = jax.vmap(partial(threat._contains, image))
    starts = jax.vmap(threat.sample, (0, None))(jax.random.split(sample_key, 4), image)
    steps = jax.vmap(threat.ascent)(jnp.stack([gradient, 1e-25 * gradient, 0 * gradient]))

    def climb(_: int, point: Array) -> Array:
        return threat.project(image, point + threat.eps / 4 * steps[0])

    reached = jax.lax.fori_loop(0, _STEPS, climb, starts[0].astype(projected.dtype))
    gains = jax.vmap(jnp.vdot, (0, None))(jnp.stack([reached, *projected]) - image, gradient)
    holds = {
        "zero": jnp.abs(threat.distance(image, image)) <= 1e-7,
        "signed": (distance(others) >= 0).all(),
        "range": _in_range(projected),
        "outside": threat.allows(distance(projected)).all(),
        "moves": contains(projected).all(),
        "narrow": (contains(others) | ~threat.allows(distance(others))).all(),
        "sample": _in_range(starts) & contains(starts).all(),
        "same": (starts != starts[0]).any(),
        "finite": jnp.isfinite(steps).all(),
        "descends": jnp.vdot(steps[0], gradient) >= 0,
    }
    return holds, jnp.stack([gains[0], gains[1:].max()])


_examine_all = compiled(jax.vmap(_examine, (None, 0, 0)))


def faults_of(threat: Threat, images: np.ndarray) -> list[Fault]:
    """The threat's faults at these images. A later one may follow from an earlier one."""
    threat = as_arrays(threat)
    if fault := _shape_fault(threat, images[0]):
        return [fault]
    keys = jax.random.split(jax.random.key(0), len(images))
    holds, gains = jax.device_get(_examine_all(threat, keys, images))
    reached, best = gains.sum(0)
    holds["weak"] = np.asarray(reached >= _ENOUGH_GAIN * best or best <= 0)
    holds["still"] = np.asarray(best > 0 or threat.eps == 0)
    holds["same"] = holds["same"].any() | (best <= 0)
    if np.isinf(threat.eps):  # No attack draws a start or sizes a step by such a radius.
        holds |= dict.fromkeys(("sample", "same", "weak"), np.True_)
    return [
        fault._replace(text=fault.text.format(share=reached / max(best, 1e-30)))
        for name, fault in _FAULTS.items()
        if not holds[name].all()
    ]


@compiled
@partial(jax.vmap, in_axes=(None, 0))
def _survives_rounding(threat: Threat, image: Array) -> Array:
    """Whether a point on the threat's edge is still inside once it is rounded to 8 bits."""
    task = Task(image, None, threat, None, 0, True)  # type: ignore[arg-type]
    far = task.project(image + jax.random.normal(jax.random.key(0), image.shape))
    return threat._contains(image, task.snap(far))


def check_threat(threat: Threat, images: np.ndarray, eight_bit: bool) -> list[Diagnostic]:
    """Raise for a user's threat that is certainly wrong, and return warnings for lesser faults."""
    threat._check_fits(images.shape[1:])
    if threat._is_built_in:
        return []
    chosen = to_float(images[np.arange(_CHECKED_IMAGES) % len(images)])
    faults, name = faults_of(threat, chosen), type(unmasked(threat)).__name__
    if isinstance(threat, Masked):
        name = f"the masked {name}"
    if certain := [fault for fault in faults if fault.certain]:
        raise InputError(f"{name}'s {certain[0].text}; see jaxdef.testing.check_threat")
    if eight_bit and not np.all(_survives_rounding(as_arrays(threat), chosen)):
        raise InputError(
            f"rounding to 8 bits takes points out of {name}, so every attack would seem to fail; "
            "let it allow whole levels of 1/255, or leave out eight_bit"
        )
    return [Diagnostic("own-threat", {}, {"threat": name, "fault": x.text}) for x in faults]
