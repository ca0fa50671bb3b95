"""`Masked`: any threat, confined to a region of the image.

The judge sees the masked threat. An attack sees the threat inside it, with the region beside it as
`Task.region`, and so keeps the moves that suit its norm.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdef.core.errors import InputError
from jaxdef.core.sparse_threats import changed_pixels
from jaxdef.core.threats import Threat


def _checked_mask(given: Any) -> np.ndarray:
    """The mask as booleans of shape (height, width)."""
    mask = np.asarray(given)
    if mask.dtype.kind not in "biuf":
        raise InputError(f"the mask is a {type(given).__name__}; pass an array of booleans")
    if mask.ndim == 3 and 0 < mask.shape[-1] <= 4 and (mask == mask[..., :1]).all():
        mask = mask[..., 0]
    if mask.ndim != 2:
        raise InputError(
            f"the mask has shape {mask.shape}; pass one of (height, width), which holds for all "
            "channels and all images"
        )
    if not (np.isin(mask, (0, 1)).all() or np.isin(mask, (0, 255)).all()):
        raise InputError(
            "the mask has shades between off and on; use only 0 and 1, or 0 and 255, as in "
            "mask > 0.5"
        )
    if not mask.any():
        raise InputError("the mask is all 0, so no pixel may change; mark the region with 1")
    return mask != 0


class Masked(Threat):
    """A threat in which only the pixels of a region may change.

    Attacks spend their whole radius and all their queries inside the region, and the model is never
    shown a change outside it. Any attack that works in `threat` works here.

    Args:
        threat: any threat, built in or your own.
        mask: as (height, width) of the images, true or 1 where a pixel may change.
        eps: the radius; by default, that of `threat`.

    Example:
        >>> mask = jnp.zeros((28, 28), bool).at[:14].set(True)
        >>> threat = jaxdef.Masked(jaxdef.L2(2.0), mask)
        >>> examples = jaxdef.craft(jaxdef.attacks.FGSM(), model, images, labels, threat)
        >>> threat, bool((examples == images)[:, 14:].all())
        (Masked(L2(2), 392 of 784 pixels), True)
    """

    eps: Any = dataclasses.field(default=None, kw_only=True)
    threat: Threat
    mask: Any

    def __post_init__(self) -> None:
        if not isinstance(self.threat, Threat) or isinstance(self.threat, Masked):
            raise InputError(
                f"Masked was given a {type(self.threat).__name__}; pass a threat and one mask, as "
                "in Masked(Linf(8 / 255), mask)"
            )
        # The threat checks the radius by its own rules. Only this object then keeps it.
        inner = self.threat if self.eps is None else self.threat.replace(eps=self.eps)
        mask = self.mask if isinstance(self.mask, Tracer) else _checked_mask(self.mask)
        vars(self).update(eps=inner.eps, threat=inner.replace(eps=float("inf")), mask=mask)

    def __repr__(self) -> str:
        return f"Masked({unmasked(self)}, {self._extent})"

    @property
    def _extent(self) -> str:
        if isinstance(self.mask, Tracer):
            return "a traced mask"
        return f"{np.count_nonzero(self.mask):,} of {np.size(self.mask):,} pixels"

    @property
    def name(self) -> str:  # type: ignore[override]
        """Such as `masked-linf`."""
        return f"masked-{self.threat.name}"

    @property
    def _is_built_in(self) -> bool:
        return self.threat._is_built_in

    def _check_fits(self, image_shape: tuple[int, ...]) -> None:
        (height, width), own = image_shape[:2], self.mask.shape[-2:]
        if own != (height, width):
            raise InputError(
                f"the mask is {own[0]} by {own[1]} pixels, and the model is given images of "
                f"{height} by {width}; make it that size, which is the one after any resizing"
            )
        unmasked(self)._check_fits(image_shape)

    def _nearest_radius(self, radius: float, image_shape: tuple[int, ...]) -> float:
        return self.threat._nearest_radius(radius, image_shape)

    def _confine(self, image: Array, point: Array) -> Array:
        return jnp.where(region_of(self), point, image)

    def distance(self, image: Array, point: Array) -> Array:
        confined = self._confine(image, point)
        strays = changed_pixels(confined, point).any()
        return jnp.where(strays, jnp.inf, unmasked(self).distance(image, confined))

    def allows(self, distance: Any) -> Array:
        return unmasked(self).allows(distance)

    def project(self, image: Array, point: Array) -> Array:
        return self._confine(image, unmasked(self).project(image, self._confine(image, point)))

    def sample(self, key: Array, image: Array) -> Array:
        return self.project(image, unmasked(self).sample(key, image))

    def ascent(self, gradient: Array) -> Array:
        step = unmasked(self).ascent(jnp.where(region_of(self), gradient, 0))
        return jnp.where(region_of(self), step, 0)


def unmasked(threat: Threat) -> Threat:
    """The threat without its mask, if it has one."""
    return threat.threat.replace(eps=threat.eps) if isinstance(threat, Masked) else threat


def region_of(threat: Threat) -> Any:
    """Where the threat lets pixels change, as (height, width, 1); None if it has no mask."""
    return threat.mask[..., None] != 0 if isinstance(threat, Masked) else None
