"""A threat's methods, which take one image, applied to all of the host's images in batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.compiler import saved
from jaxdef.core.eight_bit import onto_grid, reaches_grid
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.core.masked import region_of
from jaxdef.core.pytree import as_arrays
from jaxdef.core.threats import Threat

# A batch has at most this many images, and this many pixel values.
_MOST_IMAGES, _MOST_VALUES = 32, 1 << 20


@partial(saved, static=1)
def _batch(function: Callable[..., Any], threat: Threat, images: Array, points: Array) -> Any:
    return jax.vmap(partial(function, threat))(images, points)


def _each(
    function: Callable[..., Array], threat: Threat, images: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Apply `function(threat, image, point)` to every row.

    The batch's width depends only on the images' shape, so any number of them share one program.
    """
    width = int(np.clip(_MOST_VALUES // images[0].size, 1, _MOST_IMAGES))
    threat, parts = as_arrays(threat), []
    for start in range(0, len(images), width):
        rows = np.arange(start, start + width).clip(max=len(images) - 1)
        parts.append(np.asarray(_batch(function, threat, to_float(images[rows]), points[rows])))
    return np.concatenate(parts)[: len(images)]


@partial(saved, effort="brief")
def _allows(threat: Threat, distances: Array) -> Array:
    return threat.allows(distances)


def allowed(threat: Threat, distances: np.ndarray) -> np.ndarray:
    """Whether each distance is within the radius."""
    return np.asarray(_allows(as_arrays(threat), distances))


def _distance(threat: Threat, image: Array, point: Array) -> Array:
    return jnp.asarray(threat.distance(image, point), jnp.float32)


def distances(threat: Threat, images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """How far each point is from its image, as the threat measures it."""
    return _each(_distance, threat, images, points)


def contained(threat: Threat, images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether each point is one that the attacker may show."""
    return _each(type(threat)._contains, threat, images, points)


def _reaches_grid(threat: Threat, image: Array, _: Array) -> Array:
    return reaches_grid(threat, image)


def refuse_unreachable_grid(reaches: np.ndarray) -> None:
    """Refuse images that have no 8-bit image within the radius.

    Every attack on them would fail, which would flatter the model.
    """
    if not reaches.all():
        raise InputError(
            f"{(~reaches).sum()} of {len(reaches)} images are not 8-bit, and rounding them would "
            "alone exceed the radius; pass 8-bit images (uint8), or leave out eight_bit and "
            "survive"
        )


def check_eight_bit(threat: Threat, images: np.ndarray) -> None:
    if images.dtype != np.uint8:
        refuse_unreachable_grid(_each(_reaches_grid, threat, images, images))


def confine(threat: Threat, image: Array, point: Array, eight_bit: bool = False) -> Array:
    """The point if it is within the threat, else its projection if that is, else the image."""
    projected = threat.project(image, point)
    if eight_bit:
        projected = onto_grid(threat, image, projected)
    instead = jnp.where(threat._contains(image, projected), projected, image)
    return jnp.where(threat._contains(image, point), point, instead)


# Made once, since a compiled program is looked up by the identity of its function.
_CONFINE = {x: partial(confine, eight_bit=x) for x in (False, True)}


def confined(threat: Threat, images: np.ndarray, points: np.ndarray, eight_bit: bool) -> np.ndarray:
    """`confine` for every row. Only a user's threat needs it: a built-in projection is exact."""
    if threat._is_built_in or not len(points):
        return points
    return _each(_CONFINE[bool(eight_bit)], threat, images, points)


def widest_radius(threat: Threat, image_shape: tuple[int, ...]) -> float:
    """The distance from black to white, within any mask; infinite if no radius allows that."""
    black, region = np.zeros((1, *image_shape), np.float32), region_of(threat)
    white = black + (1 if region is None else region)
    return float(max(distances(threat, black, white)[0], distances(threat, white, black)[0]))
