"""A gradient attack that knows the defense: its randomness, its hard steps and its gates."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Model, as_defense
from jaxdef.attacks.gradient.apgd import APGDCE
from jaxdef.attacks.gradient.bpda import with_gradient_of, with_surrogate_gradients
from jaxdef.attacks.wrapper import Wrapper
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task, finite
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.threats import unit
from jaxdef.core.traits import Traits

# A wrong class that leads by this many logits needs no more help, so the gates get all of it.
_ENOUGH_LEAD = 2.0
# Above the range of arcsinh on float32, so that a later phase always ranks higher.
_PHASE = 200.0


class _Softened(Defense):
    defense: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        return with_surrogate_gradients(self.defense, key, images)


class _Borrowing(Defense):
    """The defense's answers, with the gradients of another model."""

    defense: Defense
    surrogate: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        exact = self.defense(key, jax.lax.stop_gradient(images))
        smooth = self.surrogate(key, images)
        if smooth.scores.shape != exact.scores.shape:
            raise InputError("the surrogate and the defense must have the same classes")
        same_gates = smooth.margins.shape == exact.margins.shape
        return Verdict(
            exact.label,
            with_gradient_of(exact.scores, smooth.scores),
            with_gradient_of(exact.margins, smooth.margins) if same_gates else exact.margins,
        )


class _Look(NamedTuple):
    """One draw of the defense."""

    achieved: Array
    scores: Array
    wrong: Array
    rejected: Array
    loss: Array
    shortfall: Array
    """The sum of the gates' negative margins."""


class _AdaptedObjective(Objective):
    _attack: "Adaptive"

    def _look(self, key: Array, point: Array, loss: Callable[[Array], Array]) -> _Look:
        verdict, goal = self.replace(_defense_key=key).verdict(point), self.task.goal
        shortfall = jnp.where(verdict.margins < 0, verdict.margins, 0).sum()
        achieved, wrong = goal.achieved(verdict.label), goal.margin(verdict.scores) < 0
        return _Look(
            achieved, verdict.scores, wrong, shortfall < 0, loss(verdict.scores), shortfall
        )

    def _weighted(self, look: _Look) -> Array:
        blocked = look.wrong & look.rejected & (self._attack.gates == "weighted")
        settled = blocked & (self.task.goal.margin(look.scores) < -_ENOUGH_LEAD)
        penalty = jnp.where(blocked, self._attack.gate_weight * look.shortfall, 0)
        return jnp.where(settled, 0, look.loss) + penalty

    def _rank(self, look: _Look) -> Array:
        """What the base attack compares: right < wrong and rejected < wrong and accepted."""
        if self._attack.gates == "ignore":
            return look.loss
        blocked = look.wrong & look.rejected
        phase = jnp.where(blocked, 1, 2 * look.wrong)
        return _PHASE * phase + jnp.arcsinh(jnp.where(blocked, look.shortfall, look.loss))

    def _draw(
        self, key: Array, point: Array, loss: Callable[[Array], Array]
    ) -> tuple[Array, _Look]:
        def terms(x: Array) -> tuple[Array, _Look]:
            look = self._look(key, x, loss)
            if self._attack.gates == "orthogonal":
                return jnp.stack([look.loss, look.shortfall]), look
            return self._weighted(look), look

        gradient, look = jax.jacrev(terms, has_aux=True)(point)
        gradient = finite(gradient)
        if self._attack.gates != "orthogonal":
            return gradient, look
        wanted, kept = jnp.where(look.wrong & look.rejected, gradient[::-1], gradient)
        wanted, kept = unit(wanted), unit(kept)
        across = wanted - jnp.vdot(wanted, kept) * kept
        # Parallel gradients, as a confidence threshold's are, leave nothing but rounding error.
        return jnp.where(jnp.linalg.norm(across.ravel()) > 1e-2, across, wanted), look

    def probe(self, point: Array, loss: Callable[[Array], Array] | None = None) -> Probe:
        keys = jax.random.split(self._defense_key, self._attack.draws)
        draw = jax.vmap(lambda key: self._draw(key, point, loss or self.task.goal.loss))
        gradients, looks = draw(keys)
        rank = jax.vmap(self._rank)(looks).mean(0)
        return Probe(point, looks.achieved.all(), looks.scores.mean(0), rank, gradients.mean(0))


class Adaptive(Wrapper, GradientAttack, saved_as="adaptive"):
    """Runs `base` on gradients that see through the defense.

    With gates, it first raises the loss L until the leading class is wrong. While a gate then
    rejects the image, it raises the gates' margins m too, in one of two ways:

    - `weighted` climbs L + w·Σ min(m, 0), and drops L once the wrong class leads clearly.
    - `orthogonal` climbs one of the two along the direction that leaves the other unchanged
      (Bryniarski et al., 2022). It needs no weight, and two gradients a step.

    Args:
        base: any gradient attack that works within a radius.
        draws: average each gradient over this many draws of the defense (EOT).
        bpda: give rounding, thresholds, hard votes and callbacks a surrogate gradient.
        gates: `weighted`, `orthogonal`, or `ignore` to aim at the scores alone.
        gate_weight: w, for `weighted`.
        surrogate: a differentiable stand-in for the whole defense, which gives the gradients in its
            place.

    Example:
        >>> def rounded(x):
        ...     return model(jax.random.key(0), jnp.round(x * 7) / 7).scores
        >>> attack = jaxdef.attacks.Adaptive(base=jaxdef.attacks.PGD(steps=10))
        >>> outcome = jaxdef.run(attack, rounded, images, labels, jaxdef.Linf(0.3))
        >>> bool(outcome.success.mean() > 0.9), outcome.threat_model
        (True, 'adaptive')

    Reference:
        Athalye, Carlini and Wagner, "Obfuscated Gradients Give a False Sense of Security", 2018.
        Bryniarski et al., "Evading Adversarial Example Detection Defenses with Orthogonal Projected
        Gradient Descent", 2022.
    """

    threat_model = "adaptive"

    base: GradientAttack = APGDCE()
    draws: int = static(default=1)
    bpda: bool = static(default=True)
    gates: Literal["ignore", "weighted", "orthogonal"] = static(default="weighted")
    gate_weight: float = 1.0
    surrogate: Model | None = None

    def __post_init__(self) -> None:
        require_range(self, "draws", low=1)
        require_range(self, "gate_weight", low=0)
        if not isinstance(self.base, GradientAttack) or self.base.minimal:
            raise InputError(
                f"the base is a {type(self.base).__name__}; pass a gradient attack that works "
                "within a radius, such as attacks.PGD()"
            )
        if self.gates not in ("ignore", "weighted", "orthogonal"):
            raise InputError(f"gates is {self.gates!r}; use ignore, weighted or orthogonal")
        if self.surrogate is not None:
            object.__setattr__(self, "surrogate", as_defense(self.surrogate))

    def traits(self) -> Traits:
        inner = self.base.traits()
        return inner.replace(
            gradient="adapted" if self.surrogate is None else "surrogate",
            draws=self.draws,
            images_per_lane=self.draws * inner.images_per_lane,
            run_steps=None,  # Its steps cost more than the base's, so it never counts as short.
        )

    def map_surrogate(self, change: Callable[[Defense], Defense]) -> Self:
        if self.surrogate is None:
            return self
        return self.replace(surrogate=change(as_defense(self.surrogate)))

    def init(self, key: Array, task: Task) -> Any:
        return self.base.init(key, task)

    def step(self, objective: Objective, state: Any) -> tuple[Any, Probe]:
        defense = objective._defense
        if self.surrogate is not None:
            defense = _Borrowing(defense, as_defense(self.surrogate))
        elif self.bpda:
            defense = _Softened(defense)
        view = objective.task, objective.key, defense, objective._defense_key
        return self.base.step(_AdaptedObjective(*view, self), state)

    def done(self, task: Task, state: Any) -> Array:
        return self.base.done(task, state)

    def result(self, task: Task, state: Any) -> Array:
        return self.base.result(task, state)


class OverDraws(Adaptive):
    """Its base with nothing changed but that each gradient is a mean over draws."""

    def __post_init__(self) -> None:
        """Unlike the gates' losses, a mean suits minimal attacks too."""

    def traits(self) -> Traits:
        return super().traits().replace(gradient=self.base.traits().gradient)

    @property
    def threat_model(self) -> str:  # type: ignore[override]
        return self.base.threat_model


def over_draws(attack: GradientAttack, draws: int) -> GradientAttack:
    """The attack with each gradient averaged over this many draws of the defense."""
    if isinstance(attack, Adaptive):
        return attack.replace(draws=draws)
    return OverDraws(base=attack, draws=draws, bpda=False, gates="ignore")
