"""The adaptive attack: a gradient attack that allows for randomness, hard steps and gates."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.logits import Logarithms
from jaxdef.adapters.pytorch import with_cuts_mended
from jaxdef.attacks.gradient.apgd import APGDCE
from jaxdef.attacks.gradient.bpda import with_gradient_of, with_surrogate_gradients
from jaxdef.attacks.wrapper import GradientWrapper
from jaxdef.core.attack import GradientAttack, Objective, Probe, finite
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.threats import unit
from jaxdef.core.traits import Traits

# Once a wrong class leads by this many logits, the `weighted` loss works only on the gates.
_ENOUGH_LEAD = 2.0
# The gap between the ranks of two phases. It exceeds the range of arcsinh on float32.
_PHASE = 200.0


class WithBPDA(Defense):
    """The defense's own answers, with surrogate gradients for its hard steps (BPDA)."""

    defense: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        return with_surrogate_gradients(self.defense, key, images, reattach=True)


class _WithGradientsOf(Defense):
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


class _Mended(Defense):
    """The defense's labels, with the scores and gradients of a copy whose modules are mended.

    Behind a vote, the copy's scores are smooth, but its labels are only a guess.
    """

    defense: Defense
    mended: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        exact = self.defense(key, jax.lax.stop_gradient(images))
        smooth = with_surrogate_gradients(self.mended, key, images, reattach=True)
        return Verdict(exact.label, smooth.scores, with_gradient_of(exact.margins, smooth.margins))


def _with_bpda(defense: Defense, image_shape: tuple[int, ...]) -> Defense:
    """The defense with surrogate gradients, in JAX and in any uncompiled PyTorch module."""
    # A mended module gives logits in place of probabilities, so it needs no logarithms.
    modules = defense.defense if isinstance(defense, Logarithms) else defense
    mended = with_cuts_mended(modules, image_shape)
    return WithBPDA(defense) if mended is None else _Mended(defense, mended)


class _Draw(NamedTuple):
    """What one random draw of the defense makes of a point."""

    achieved: Array
    scores: Array
    wrong: Array
    """Whether the scores meet the goal, whatever the gates say."""
    rejected: Array
    loss: Array
    shortfall: Array
    """The sum of the gates' negative margins; 0 if every gate accepts the point."""


class _AdaptedObjective(Objective):
    """What the base attack is given: probes that average over draws and aim past the gates."""

    _attack: "Adaptive"

    def _evaluate(self, key: Array, point: Array, loss: Callable[[Array], Array]) -> _Draw:
        verdict, goal = self.replace(_defense_key=key).verdict(point), self.task.goal
        shortfall = jnp.where(verdict.margins < 0, verdict.margins, 0).sum()
        achieved, wrong = goal.achieved(verdict.label), goal.margin(verdict.scores) < 0
        return _Draw(
            achieved, verdict.scores, wrong, shortfall < 0, loss(verdict.scores), shortfall
        )

    def _weighted_loss(self, draw: _Draw) -> Array:
        """The goal's loss, plus the gates' shortfall while a gate rejects a wrong class."""
        blocked = draw.wrong & draw.rejected & (self._attack.gates == "weighted")
        settled = blocked & (self.task.goal.margin(draw.scores) < -_ENOUGH_LEAD)
        penalty = jnp.where(blocked, self._attack.gate_weight * draw.shortfall, 0)
        return jnp.where(settled, 0, draw.loss) + penalty

    def _rank(self, draw: _Draw) -> Array:
        """The loss that the base sees: right class < wrong and rejected < wrong and accepted."""
        if self._attack.gates == "ignore":
            return draw.loss
        blocked = draw.wrong & draw.rejected
        phase = jnp.where(blocked, 1, 2 * draw.wrong)
        return _PHASE * phase + jnp.arcsinh(jnp.where(blocked, draw.shortfall, draw.loss))

    def _gradient(
        self, key: Array, point: Array, loss: Callable[[Array], Array]
    ) -> tuple[Array, _Draw]:
        """The direction to climb under one draw of the defense, and that draw."""

        def terms(x: Array) -> tuple[Array, _Draw]:
            draw = self._evaluate(key, x, loss)
            if self._attack.gates == "orthogonal":
                return jnp.stack([draw.loss, draw.shortfall]), draw
            return self._weighted_loss(draw), draw

        gradient, draw = jax.jacrev(terms, has_aux=True)(point)
        gradient = finite(gradient)
        if self._attack.gates != "orthogonal":
            return gradient, draw
        # Climb the gates if one rejects a wrong class, and else the loss. Remove the component
        # that would change the other of the two.
        wanted, kept = jnp.where(draw.wrong & draw.rejected, gradient[::-1], gradient)
        wanted, kept = unit(wanted), unit(kept)
        across = wanted - jnp.vdot(wanted, kept) * kept
        # Parallel gradients, as a confidence threshold's are, leave nothing but rounding error.
        return jnp.where(jnp.linalg.norm(across.ravel()) > 1e-2, across, wanted), draw

    def probe(self, point: Array, loss: Callable[[Array], Array] | None = None) -> Probe:
        keys = jax.random.split(self._defense_key, self._attack.draws)
        chosen_loss = loss or self.task.goal.loss
        gradients, draws = jax.vmap(lambda key: self._gradient(key, point, chosen_loss))(keys)
        rank = jax.vmap(self._rank)(draws).mean(0)
        return Probe(point, draws.achieved.all(), draws.scores.mean(0), rank, gradients.mean(0))


class Adaptive(GradientWrapper, saved_as="adaptive"):
    """Runs a gradient attack on gradients that allow for randomness, hard steps and gates.

    A plain gradient attack aims at the scores alone. This one first raises the loss L until the
    leading class is wrong. While a gate then rejects the image, it also raises the gates' margins
    m, in one of two ways:

    - `weighted` climbs L + w·Σ min(m, 0), and drops L once the wrong class leads by 2 logits.
    - `orthogonal` climbs one of the two along the direction that leaves the other unchanged
      (Bryniarski et al., 2022). It needs no weight, and takes two gradients a step.

    BPDA works on the traced program, so the defense needs no change. Rounding, signs, casts to
    integers and callbacks that keep the shape get the identity's derivative. A comparison that
    becomes a number gets the difference's, and a look-up in a fixed table gets the table's mean
    slope. An argmax, a top-k or a sort that becomes one-hot, a rank or a neighbour's label gets a
    softmax's. This holds inside `scan`, `while_loop`, `cond` and `checkpoint` too, and a
    `while_loop` is differentiated through the steps that it took. A custom derivative is kept
    where a trial step along it gains more than one along the forward pass's own. If
    `stop_gradient` cuts every path to the image, the gradient passes through it.

    A PyTorch module that does not compile is mended as it runs. Its gradient passes through
    `no_grad` and `detach`, crosses NumPy, Pillow and SciPy as the identity, uses float weights for
    quantised layers, and starts from the last smooth scores behind a vote or a rank.

    Args:
        base: any gradient attack that works within a radius.
        draws: average each gradient over this many draws of the defense (EOT). On a random defense,
            `run` raises 1 to 8 unless it is given `allow="one-draw"`.
        bpda: keep the defense's values, and replace the derivatives of its hard steps and cuts.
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
        super().__post_init__()
        if self.gates not in ("ignore", "weighted", "orthogonal"):
            raise InputError(f"gates is {self.gates!r}; use ignore, weighted or orthogonal")
        if self.surrogate is not None:
            object.__setattr__(self, "surrogate", as_defense(self.surrogate))

    def traits(self) -> Traits:
        inner = super().traits()
        return inner.replace(
            gradient="adapted" if self.surrogate is None else "surrogate",
            draws=self.draws,
            images_per_lane=self.draws * inner.images_per_lane,
        )

    def map_surrogate(self, change: Callable[[Defense], Defense]) -> Self:
        if self.surrogate is None:
            return self
        return self.replace(surrogate=change(as_defense(self.surrogate)))

    def step(self, objective: Objective, state: Any) -> tuple[Any, Probe]:
        defense = objective._defense
        if self.surrogate is not None:
            defense = _WithGradientsOf(defense, as_defense(self.surrogate))
        elif self.bpda:
            defense = _with_bpda(defense, objective.task.image.shape)
        adapted = _AdaptedObjective(
            objective.task, objective.key, defense, objective._defense_key, self
        )
        return self.base.step(adapted, state)


class OverDraws(Adaptive):
    """Averages the base's gradients over draws of a random defense, and changes nothing else."""

    def __post_init__(self) -> None:
        """Skips `Adaptive`'s refusal of minimal attacks, which only its gate losses need."""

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
