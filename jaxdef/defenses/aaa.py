"""AAA (Chen et al., 2022): scores that lead a score-based attack the wrong way."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import as_defense
from jaxdef.adapters.detached import straight_through
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static

# The authors' settings: Adam's steps and learning rate, and the sine's height in intervals.
_STEPS, _STEP_SIZE, _SINE_HEIGHT = 100, 0.1, 0.7


def _top_two(scores: Array) -> tuple[Array, Array]:
    """Masks of the highest and of the second highest score."""
    classes = jnp.arange(len(scores))
    first = classes == scores.argmax()
    return first, classes == jnp.where(first, -jnp.inf, scores).argmax()


class AAA(Defense, saved_as="aaa"):
    """Adversarial Attack on Attackers: keeps the label, and reverses the margin's slope.

    The margin between the top two logits is cut into intervals. Within each, the margin shown rises
    as the true one falls. As in the authors' code, 100 steps of Adam move the logits toward that
    margin while holding the top probability, and miss the margin where the two conflict. Gradient
    attacks get the inner model's gradient.

    Unlike the authors' code, it swaps the two scores back if those steps change the leading class,
    does not round images to 8 bits, and does not fit the temperature.

    `attacks.Bidirectional` answers the linear form. It is not made for the sine form, which has no
    jumps, so a figure from that pair may flatter the defense.

    Args:
        defense: A model whose scores are logits.
        interval: The length of each interval, in logits.
        form: `linear` is a sawtooth, and `sine` a smooth wave.
        temperature: The probability to hold is that of the logits divided by this.
        calibration: The weight of holding that probability.

    Example:
        >>> bare, shown = (jaxdef.predict(x, images) for x in (model, jaxdef.defenses.AAA(model)))
        >>> np.array_equal(bare.label, shown.label), np.allclose(bare.scores, shown.scores)
        (True, False)

    Reference:
        Chen, Huang, Tao, Wu, Xie and Huang, "Adversarial Attack on Attackers: Post-Process to
        Mitigate Black-Box Score-Based Query Attacks", 2022.
    """

    defense: Defense
    interval: float = 6.0
    form: Literal["linear", "sine"] = static(default="linear")
    temperature: float = 1.0
    calibration: float = 5.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "defense", as_defense(self.defense))
        require_range(self, "interval", "temperature", low=1e-3, high=1e6)
        require_range(self, "calibration", low=0, high=1e6)
        if self.form not in ("linear", "sine"):
            raise InputError(f"AAA's form is {self.form!r}; use linear or sine")

    def _target_margin(self, margin: Array) -> Array:
        """The margin to show for a true one: its mirror image within its interval, or a sine."""
        middle = (jnp.floor(margin / self.interval) + 0.5) * self.interval
        if self.form == "linear":
            return 2 * middle - margin
        wave = jnp.sin(2 * jnp.pi * (margin - middle) / self.interval)
        return margin - _SINE_HEIGHT * self.interval * wave

    def _shown_logits(self, logits: Array) -> Array:
        """One image's logits, moved toward the target margin."""
        leader, runner_up = _top_two(logits)
        wanted = self._target_margin(logits.sum(where=leader) - logits.sum(where=runner_up))
        confidence = jax.nn.softmax(logits / self.temperature).max()

        def gradient(scores: Array) -> Array:
            """The gradient of |margin − wanted| + calibration · |top probability − confidence|."""
            first, second = _top_two(scores)
            margin = scores.sum(where=first) - scores.sum(where=second)
            shares = jax.nn.softmax(scores)
            own = shares.sum(where=leader)
            holding = self.calibration * jnp.sign(own - confidence) * own * (leader - shares)
            margin_gradient = jnp.where(first, 1.0, 0.0) - second
            return jnp.sign(margin - wanted) * margin_gradient + holding

        def adam(turn: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            scores, mean, square = carry
            slope = gradient(scores)
            mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
            scale = jnp.sqrt(square / (1 - 0.999**turn)) + 1e-8
            return scores - _STEP_SIZE * mean / (1 - 0.9**turn) / scale, mean, square

        # Derived from the logits, so that the loop's carry has their type under any transformation.
        zeros = jnp.where(leader, 0 * wanted, 0)
        scores = jax.lax.fori_loop(1, _STEPS + 1, adam, (logits, zeros, zeros))[0]
        # If another class has taken the lead, swap its score with the leader's.
        others = jnp.where(_top_two(scores)[0], scores.sum(where=leader), scores)
        return jnp.where(leader, scores.max(), others)

    def __call__(self, key: Array, images: Array) -> Verdict:
        verdict = self.defense(key, images)
        settings, logits = straight_through((self, verdict.scores))
        change = jax.vmap(settings._shown_logits)(logits) - logits
        return verdict._replace(scores=verdict.scores + jnp.where(jnp.isinf(logits), 0, change))
