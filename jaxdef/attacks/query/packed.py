"""Keeps a query attack's moves inside a masked threat's region, by showing it only that region.

An attack that knew nothing of the mask would spend most of its queries, and in L2 or L1 most of
its radius, on pixels that cannot change. So the region's pixels are packed into a small image, and
the attack works on that. The engine adds this wrapper; users never see it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.attacks.wrapper import QueryWrapper
from jaxdef.core.attack import Answer, Attack, QueryAttack, Task
from jaxdef.core.errors import InputError
from jaxdef.core.masked import Masked
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import Threat


class Packing(Pytree):
    """Where each pixel of the small image lies in the whole one, and the other way round."""

    sources: Any
    """For each pixel of the small image, its number in the whole. Spare ones repeat the last."""
    places: Any
    """For each pixel of the whole image, its number in the small one, or −1 outside the region."""

    @classmethod
    def of(cls, mask: np.ndarray) -> "Packing":
        """Cut the region into level strips of equal size, and order each from left to right.

        Neighbours so stay near each other, and a rectangle keeps its shape.
        """
        pixels = np.flatnonzero(mask)
        width = -(-len(pixels) // int(mask.any(1).sum()))
        height = -(-len(pixels) // width)
        pixels = pixels[np.lexsort((pixels % mask.shape[1], np.arange(len(pixels)) // width))]
        places = np.full(mask.size, -1, np.int32)
        places[pixels] = np.arange(len(pixels))
        sources = np.pad(pixels, (0, height * width - len(pixels)), "edge").astype(np.int32)
        return cls(sources.reshape(height, width), places.reshape(mask.shape))

    def pack(self, whole: Array) -> Array:
        return whole.reshape(-1, whole.shape[-1])[self.sources]

    def unpack(self, small: Array, background: Any) -> Array:
        pixels = small.reshape(-1, small.shape[-1])[jnp.maximum(self.places, 0)]
        return jnp.where(self.places[..., None] >= 0, pixels, background)


class _OnPacked(Threat):
    """A user's threat on the small image. Its methods may depend on where the pixels really lie."""

    threat: Threat  # type: ignore[misc]
    packing: Packing  # type: ignore[misc]
    whole: Array  # type: ignore[misc]

    def _unpacked(self, small: Array) -> Array:
        return self.packing.unpack(small, self.whole)

    def distance(self, image: Array, point: Array) -> Array:
        return self.threat.distance(self._unpacked(image), self._unpacked(point))

    def project(self, image: Array, point: Array) -> Array:
        threat = self.threat.replace(eps=self.eps)
        return self.packing.pack(threat.project(self._unpacked(image), self._unpacked(point)))

    def ascent(self, gradient: Array) -> Array:
        return self.packing.pack(self.threat.ascent(self.packing.unpack(gradient, 0)))


class Packed(QueryWrapper):  # type: ignore[misc]
    """Runs `base` on the small image, and puts each of its points back into the whole."""

    packing: Packing  # type: ignore[misc]

    def _small(self, task: Task) -> Task:
        pack, threat = self.packing.pack, task.threat
        if not threat._is_norm_ball:
            threat = _OnPacked(threat.eps, threat=threat, packing=self.packing, whole=task.image)
        starts = jax.vmap(pack)(task.starts)
        return task.replace(image=pack(task.image), threat=threat, starts=starts, region=None)

    def init(self, key: Array, task: Task) -> Any:
        return self.base.init(key, self._small(task))

    def ask(self, key: Array, task: Task, state: Any) -> Array:
        small = self._small(task)
        return self.packing.unpack(self.base.ask(key, small, state), task.image)

    def tell(self, task: Task, state: Any, point: Array, answer: Answer) -> Any:
        small = self._small(task)
        return self.base.tell(small, state, self._as_asked(small, point), answer)

    def _as_asked(self, small: Task, point: Array) -> Array:
        """The point on the small image, with its spare pixels unchanged, as the model saw them."""
        sources = self.packing.sources
        is_spare = jnp.arange(sources.size).reshape(sources.shape) > self.packing.places.max()
        return jnp.where(is_spare[..., None], small.image, self.packing.pack(point))

    def done(self, task: Task, state: Any) -> Array:
        return self.base.done(self._small(task), state)

    def result(self, task: Task, state: Any) -> Array:
        return self.packing.unpack(self.base.result(self._small(task), state), task.image)


def kept_to_region(attack: Attack, threat: Threat) -> Attack:
    """The attack to search with: under `Packed`, if it would otherwise stray from a mask."""
    if not (isinstance(threat, Masked) and isinstance(attack, QueryAttack)):
        return attack
    if attack.traits().reads_region:
        return attack
    if isinstance(threat.mask, jax.core.Tracer) or threat.mask.ndim != 2:
        raise InputError(
            f"{type(attack).__name__} needs one mask for all images, which is not traced; close "
            "over the mask, or use a gradient attack"
        )
    return Packed(base=attack, queries=attack.queries, packing=Packing.of(np.asarray(threat.mask)))
