"""The defenses that stand in for a module during a search."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters.pytorch.mending.fitting import InputMap
from jaxdef.adapters.pytorch.mending.views import Views
from jaxdef.adapters.pytorch.model import TorchModel
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.pytree import Pytree, static


class Member(Pytree):
    """An inner network, with the fitted steps before and after it."""

    input_map: InputMap | Views
    network: Any
    """A `CompiledModule`, or a `TorchModel` if it cannot be compiled."""
    head: tuple[Array | np.ndarray, Array | np.ndarray] | None
    is_flat: bool = static()

    def scores(self, given: Array) -> Array:
        """The scores for inputs that have already been through `input_map`."""
        if self.is_flat:
            given = given.transpose(0, 3, 1, 2).reshape(len(given), -1)
        outputs = self.network(jax.random.key(0), given, raw=True)
        return outputs if self.head is None else outputs @ self.head[0] + self.head[1]


class _StandIn(Defense):
    """It is called in the same ways as the `TorchModel` that it replaces."""

    def _scores(self, key: Array, images: Array) -> Array:
        raise NotImplementedError

    def __call__(self, key: Array, images: Array | None = None, *, raw: bool = False) -> Any:
        if images is None:
            return self._scores(jax.random.key(0), key)
        scores = self._scores(key, images)
        return scores if raw else Verdict.from_logits(scores)


class NetworksAlone(_StandIn):
    """The mean logits of the inner networks, as if nothing defended them but their input maps."""

    members: tuple[Member, ...]

    def _scores(self, key: Array, images: Array) -> Array:
        scores = (x.scores(x.input_map(images)) for x in self.members)
        return jnp.stack([x.reshape(len(images), -1, x.shape[1]).mean(1) for x in scores]).mean(0)


class OnRandomViews(NetworksAlone):
    """The same, behind a few views of each network that are drawn afresh for each call."""

    count: int = static()

    def _scores(self, key: Array, images: Array) -> Array:
        members = tuple(
            x.replace(input_map=x.input_map.drawn(own_key, self.count))
            if isinstance(x.input_map, Views)
            else x
            for x, own_key in zip(
                self.members, jax.random.split(key, len(self.members)), strict=True
            )
        )
        return NetworksAlone(members)._scores(key, images)


class AtGivenInputs(_StandIn):
    """An inner network at the inputs that the module gave it, with the input map's derivative.

    That is BPDA (Athalye et al., 2018). With several inputs the gradient is their mean, as in the
    attack on purifiers of Croce et al. (2022). The scores are those of the final inputs alone.
    """

    member: Member
    inputs: TorchModel
    """Runs the module, and gives the inputs of the network in a row for each image."""
    is_final: tuple[bool, ...] = static()

    def _scores(self, key: Array, images: Array) -> Array:
        smooth = self.member.input_map(images)[:, None]
        exact = self.inputs(key, jax.lax.stop_gradient(images), raw=True)
        given = _with_gradient_of(exact.reshape(len(images), -1, *smooth.shape[2:]), smooth)
        scores = self.member.scores(given.reshape(-1, *given.shape[2:]))
        scores = scores.reshape(*given.shape[:2], -1)
        return _with_gradient_of(scores[:, np.flatnonzero(self.is_final)].mean(1), scores.mean(1))


@jax.custom_jvp
def _with_gradient_of(exact: Array, smooth: Array) -> Array:
    return exact


@_with_gradient_of.defjvp
def _tangent(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return values[0], jnp.broadcast_to(tangents[1], values[0].shape).astype(values[0].dtype)


class MendedModel(TorchModel):
    """A module on a `MendedBridge`. Its scores are already smooth, and it has no cut left."""

    def _without_softmax(self) -> None:
        return None
