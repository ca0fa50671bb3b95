"""What the transfer parts share: each runs a base attack on a changed gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.attacks.gradient.mim import MIM
from jaxdef.attacks.wrapper import Wrapper, innermost
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task, finite
from jaxdef.core.defense import Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.traits import Traits

# Keeps the copies' draws apart from those that the base attack makes with the same key.
_COPIES_STREAM = 0x7A115


class _Use:
    """Whether the trace of a step has asked for a gradient."""

    probed = False


class Changed(Objective):
    """An objective with a slot for each kind of change, so that parts nest in any order.

    The gradient is `filters`(mean over `copies` of ∇L(`warps`(x + `offset`))) + `correction`.
    """

    given: Objective
    use: _Use = static()
    warps: tuple[Callable[[Array, Array], Array], ...] = static(default=())
    copies: int = static(default=0)
    filters: tuple[Callable[[Array], Array], ...] = static(default=())
    offset: Array | float = 0.0
    correction: Array | float = 0.0

    @classmethod
    def of(cls, objective: Objective) -> "Changed":
        if isinstance(objective, Changed):
            return objective
        view = objective.task, objective.key, objective._defense, objective._defense_key
        return cls(*view, objective, _Use())

    def _plain(self, key: Array) -> Objective:
        """A base attack may have swapped the defense, as `Anneal` does to soften it."""
        return self.given.replace(_defense=self._defense, _defense_key=key)

    def verdict(self, point: Array) -> Verdict:
        return self._plain(self._defense_key).verdict(point)

    def _over_copies(self, point: Array, loss: Callable[[Array], Array] | None) -> Probe:
        def warped(key: Array, x: Array) -> Array:
            for number, warp in enumerate(self.warps):
                x = warp(jax.random.fold_in(key, number), x)
            return x

        keys = jax.random.split(jax.random.fold_in(self.key, _COPIES_STREAM), self.copies)
        copies, pull_back = jax.vjp(lambda x: jax.vmap(warped, (0, None))(keys, x), point)
        # The point itself leads the batch: only its verdict is a success, and the model is
        # compiled once.
        probes = jax.vmap(lambda key, x: self._plain(key).probe(x, loss))(
            jax.random.split(self._defense_key, self.copies + 1),
            jnp.concatenate([point[None], copies]),
        )
        gradient = _each_entry(lambda rows: pull_back(rows)[0], probes.gradient[1:], first=1)
        own = jax.tree.map(lambda leaf: leaf[0], probes)
        return own._replace(point=point, gradient=gradient / self.copies)

    def probe(self, point: Array, loss: Callable[[Array], Array] | None = None) -> Probe:
        self.use.probed = True
        point = point + self.offset
        look = self._over_copies if self.warps else self._plain(self._defense_key).probe
        probe = look(point, loss)
        gradient = probe.gradient
        for change in self.filters:
            gradient = _each_entry(change, gradient, first=0)
        return probe._replace(gradient=finite(gradient + self.correction))


def _each_entry(function: Callable[[Array], Array], gradient: Array, first: int) -> Array:
    """A loss that is a vector puts axes between the `first` ones and the image's."""
    for _ in range(gradient.ndim - first - 3):
        function = jax.vmap(function, first)
    return function(gradient)


class Part(Wrapper, GradientAttack):
    base: GradientAttack = MIM()

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.base, GradientAttack) or self.base.minimal:
            raise InputError(
                f"{name}'s base is a {type(self.base).__name__}; pass a gradient attack that works "
                "within a radius, such as attacks.MIM()"
            )
        if isinstance(self.base, Adaptive):  # It looks at the defense itself, past any part.
            raise InputError(f"Adaptive goes outside the parts; write Adaptive(base={name}(...))")

    def _copies(self) -> int:
        """That a step averages over, with the parts inside this one."""
        return self.base._copies() if isinstance(self.base, Part) else 0

    def traits(self) -> Traits:
        inner = innermost(self).traits()
        return inner.replace(
            # The base must take its gradients from `objective.probe`, whatever it declares.
            gradient=GradientAttack.traits(self).gradient,
            images_per_lane=(self._copies() + 1) * inner.images_per_lane,
            run_steps=None,  # Its steps cost more than the base's, so it never counts as short.
        )

    def _step_base(self, objective: Changed, state: Any) -> tuple[Any, Probe]:
        stepped = self.base.step(objective, state)
        if not objective.use.probed:
            raise InputError(
                f"{type(self.base).__name__} never calls objective.probe, so "
                f"{type(self).__name__} would change nothing; take its gradients from there"
            )
        return stepped

    def init(self, key: Array, task: Task) -> Any:
        return self.base.init(key, task)

    def done(self, task: Task, state: Any) -> Array:
        return self.base.done(task, state)

    def result(self, task: Task, state: Any) -> Array:
        return self.base.result(task, state)


class Warp(Part):
    """A part that averages the gradient over randomly changed copies of the image."""

    copies: int = static(default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(self, "copies")
        require_range(self, "copies", low=1)

    def _copies(self) -> int:
        return max(self.copies, super()._copies())

    def _warp(self, key: Array, image: Array) -> Array:
        raise NotImplementedError

    def step(self, objective: Objective, state: Any) -> tuple[Any, Probe]:
        changed = Changed.of(objective)
        warps, copies = (*changed.warps, self._warp), max(changed.copies, self.copies)
        return self._step_base(changed.replace(warps=warps, copies=copies), state)


def require_whole(part: Part, *names: str) -> None:
    for name in names:
        value = getattr(part, name)
        if value is not None and not jnp.issubdtype(jnp.result_type(value), jnp.integer):
            raise InputError(f"{type(part).__name__}'s {name} is {value}; pass a whole number")


def along_both_axes(rows: Array, columns: Array, image: Array) -> Array:
    """Apply one matrix down the image and another across it."""
    return jnp.einsum("xw,ywc->yxc", columns, jnp.einsum("yh,hwc->ywc", rows, image))
