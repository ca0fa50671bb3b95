"""The base classes of the transfer wrappers, and the objective through which they change gradients.

A wrapper does not compute gradients itself. It adds its change to a `ModifiedObjective` and hands
that to its base, so the innermost attack's one call of `probe` applies all the changes. However the
wrappers are nested, the image is first moved to a neighbour, then copied and warped, and the mean
gradient is then blurred. Two wrappers that warp both change every copy, the outer one first, and
the larger `copies` holds.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.attacks.gradient.mim import MIM
from jaxdef.attacks.wrapper import GradientWrapper, innermost
from jaxdef.core.attack import GradientAttack, Objective, Probe, finite
from jaxdef.core.defense import Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.traits import Traits

# Folded into the step's key, so that the copies' draws differ from the base attack's own.
_COPIES_STREAM = 0x7A115


class _Usage:
    """A mutable flag that records, while a step is traced, whether `probe` was called."""

    probed = False


class ModifiedObjective(Objective):
    """An objective with a slot for each kind of change, so that wrappers nest in any order.

    The gradient is `filters`(mean over `copies` of ∇L(`warps`(x + `offset`))) + `correction`.
    """

    given: Objective
    usage: _Usage = static()
    warps: tuple[Callable[[Array, Array], Array], ...] = static(default=())
    copies: int = static(default=0)
    filters: tuple[Callable[[Array], Array], ...] = static(default=())
    offset: Array | float = 0.0
    correction: Array | float = 0.0

    @classmethod
    def of(cls, objective: Objective) -> "ModifiedObjective":
        """The objective that an outer wrapper has begun, or else a new one with no changes."""
        if isinstance(objective, ModifiedObjective):
            return objective
        view = objective.task, objective.key, objective._defense, objective._defense_key
        return cls(*view, objective, _Usage())

    def _plain(self, key: Array) -> Objective:
        """The unmodified objective, on the present defense, which `Anneal` may have softened."""
        return self.given.replace(_defense=self._defense, _defense_key=key)

    def verdict(self, point: Array) -> Verdict:
        return self._plain(self._defense_key).verdict(point)

    def _over_copies(self, point: Array, loss: Callable[[Array], Array] | None) -> Probe:
        """A probe of `point`, with its gradient replaced by the mean over the warped copies."""

        def warped(key: Array, x: Array) -> Array:
            for number, warp in enumerate(self.warps):
                x = warp(jax.random.fold_in(key, number), x)
            return x

        def copied(x: Array) -> tuple[Array, Array]:
            # Mask, round and compress before warping: each holds only for the picture as it lies.
            shown = self.task._shown(x)
            return jax.vmap(warped, (0, None))(keys, shown), shown

        keys = jax.random.split(jax.random.fold_in(self.key, _COPIES_STREAM), self.copies)
        copies, pull_back, shown = jax.vjp(copied, point, has_aux=True)
        direct = self.task.replace(eight_bit=False, codec=None, region=None)
        # The point itself is row 0, since only its own verdict may count as a success. Putting it
        # in the copies' batch means that the model is compiled once.
        probes = jax.vmap(lambda key, x: self._plain(key).replace(task=direct).probe(x, loss))(
            jax.random.split(self._defense_key, self.copies + 1),
            jnp.concatenate([shown[None], copies]),
        )
        gradient = _each_entry(lambda rows: pull_back(rows)[0], probes.gradient[1:], first=1)
        own = jax.tree.map(lambda leaf: leaf[0], probes)
        return own._replace(point=point, gradient=gradient / self.copies)

    def probe(self, point: Array, loss: Callable[[Array], Array] | None = None) -> Probe:
        self.usage.probed = True
        point = point + self.offset
        look = self._over_copies if self.warps else self._plain(self._defense_key).probe
        probe = look(point, loss)
        gradient = probe.gradient
        for change in self.filters:
            gradient = _each_entry(change, gradient, first=0)
        if self.task.region is not None:  # A filter may have spread the gradient beyond it.
            gradient = jnp.where(self.task.region, gradient, 0)
        return probe._replace(gradient=finite(gradient + self.correction))


def _each_entry(function: Callable[[Array], Array], gradient: Array, first: int) -> Array:
    """Apply `function` to the gradient of each entry of a loss that may be a vector.

    The loss's axes lie between the gradient's `first` axes and the image's three.
    """
    for _ in range(gradient.ndim - first - 3):
        function = jax.vmap(function, first)
    return function(gradient)


class TransferWrapper(GradientWrapper):
    """Runs `base` on a `ModifiedObjective`. The base must take its gradients from `probe`."""

    base: GradientAttack = MIM()

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.base, Adaptive):  # It builds its own objective, and would drop ours.
            name = type(self).__name__
            raise InputError(f"Adaptive must be outermost; write Adaptive(base={name}(...))")

    def _copies(self) -> int:
        """How many copies a step averages over, counting the wrappers inside this one."""
        return self.base._copies() if isinstance(self.base, TransferWrapper) else 0

    def traits(self) -> Traits:
        # The base must take its gradients from `objective.probe`, whatever it declares.
        gradient = GradientAttack.traits(self).gradient
        images = (self._copies() + 1) * innermost(self).traits().images_per_lane
        return super().traits().replace(gradient=gradient, images_per_lane=images)

    def _step_base(self, objective: ModifiedObjective, state: Any) -> tuple[Any, Probe]:
        """Step the base, and refuse one that would bypass the changes."""
        stepped = self.base.step(objective, state)
        if not objective.usage.probed:
            raise InputError(
                f"{type(self.base).__name__} never calls objective.probe, so "
                f"{type(self).__name__} would change nothing; take its gradients from there"
            )
        return stepped


class WarpWrapper(TransferWrapper):
    """Averages the gradient over randomly warped copies of the image. Define `_warp`."""

    copies: int = static(default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(self, "copies")
        require_range(self, "copies", low=1)

    def _copies(self) -> int:
        return max(self.copies, super()._copies())

    def _warp(self, key: Array, image: Array) -> Array:
        """One random copy of the image, differentiable with respect to it."""
        raise NotImplementedError

    def step(self, objective: Objective, state: Any) -> tuple[Any, Probe]:
        modified = ModifiedObjective.of(objective)
        warps, copies = (*modified.warps, self._warp), max(modified.copies, self.copies)
        return self._step_base(modified.replace(warps=warps, copies=copies), state)


def require_whole(attack: TransferWrapper, *names: str) -> None:
    """Refuse settings that are not integers. Unset ones pass."""
    for name in names:
        value = getattr(attack, name)
        if value is not None and not jnp.issubdtype(jnp.result_type(value), jnp.integer):
            raise InputError(f"{type(attack).__name__}'s {name} is {value}; pass a whole number")


def along_both_axes(rows: Array, columns: Array, image: Array) -> Array:
    """Apply one matrix down the image and another across it."""
    return jnp.einsum("xw,ywc->yxc", columns, jnp.einsum("yh,hwc->ywc", rows, image))
