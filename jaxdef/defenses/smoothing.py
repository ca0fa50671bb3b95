"""Randomised smoothing's prediction, which may abstain (Cohen et al., 2019)."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters import as_defense
from jaxdef.attacks.gradient.bpda import with_gradient_of
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static

# The pixel values of one image's noisy copies that the model is shown at once.
_VALUES_AT_ONCE = 1 << 17


@functools.lru_cache(8)
def _votes_needed(draws: int, alpha: float) -> np.ndarray:
    """For each total of the two leading counts, the least that the first needs to pass the test."""
    from scipy.stats import binom  # Slow to import.

    totals = np.arange(draws + 1)
    # Bisect for all totals at once: `low` votes fail the test, and `high` pass or are too many.
    low, high = totals // 2, totals + 1
    while (high - low > 1).any():
        middle = (low + high) // 2
        passes = (2 * binom.sf(middle - 1, totals, 0.5) <= alpha) & (middle > low)
        low, high = np.where(passes, low, middle), np.where(passes, middle, high)
    return high


class Smoothing(Defense, saved_as="smoothing"):
    """Votes over noisy copies, and abstains unless a binomial test separates the top two classes.

    This is the paper's Predict; it certifies no radius. The noise is not clipped to the pixel
    range. The scores are the log of the copies' mean probabilities. The margin is the log of the
    leader's votes over those that it needs, with the gradient of the top score's lead. Copies are
    made a few at a time, so `draws` costs time and no memory.

    Args:
        defense: A model, best trained under such noise. Where it abstains, a copy casts no vote.
        sigma: The noise's standard deviation, on pixels in [0, 1].
        draws: Noisy copies for each answer.
        alpha: The level of the two-sided test: the chance of an answer that endless draws would
            overturn.

    Example:
        >>> smooth = jaxdef.defenses.Smoothing(model, sigma=0.1, draws=16, alpha=0.01)
        >>> verdict = jaxdef.predict(smooth, images)
        >>> np.array_equal(verdict.label == jaxdef.ABSTAIN, verdict.margins[:, 0] < 0)
        True

    Reference:
        Cohen, Rosenfeld and Kolter, "Certified Adversarial Robustness via Randomized Smoothing",
        2019.
    """

    defense: Defense
    sigma: float = 0.25
    draws: int = static(default=100)
    alpha: float = static(default=0.001)

    def __post_init__(self) -> None:
        object.__setattr__(self, "defense", as_defense(self.defense))
        require_range(self, "sigma", low=0)
        if not isinstance(self.draws, int | np.integer):
            raise InputError(f"Smoothing's draws is {self.draws!r}; pass a whole number")
        if not 0 < self.alpha < 1:
            raise InputError(f"Smoothing's alpha is {self.alpha}; it must be between 0 and 1")
        least = math.ceil(1 - math.log2(self.alpha))
        if self.draws < least:
            raise InputError(
                f"with {self.draws} draws even a unanimous vote fails the test at alpha "
                f"{self.alpha:g}, so Smoothing would always abstain; use {least} draws or more"
            )

    def _polled(self) -> tuple[Defense]:
        return (self.defense,)

    def _poll(self, key: Array, images: Array) -> tuple[Array, Array]:
        """Each class's votes over the noisy copies, and the log of its mean probability."""
        copies_at_once = max(_VALUES_AT_ONCE // math.prod(images.shape[1:]), 1)
        rounds = math.ceil(self.draws / copies_at_once)
        size = math.ceil(self.draws / rounds)

        def one_round(number: Array | int) -> tuple[Array, Array]:
            noise_key, defense_key = jax.random.split(jax.random.fold_in(key, number))
            copies = images + self.sigma * jax.random.normal(noise_key, (size, *images.shape))
            verdict = self.defense(defense_key, copies.reshape(-1, *images.shape[1:]))
            scores = jax.nn.log_softmax(verdict.scores).reshape(size, len(images), -1)
            counted = (number * size + jnp.arange(size) < self.draws)[:, None, None]
            votes = verdict.label.reshape(size, -1, 1) == jnp.arange(scores.shape[-1])
            # A black box abstains with a row of NaN, which must not spoil the other copies.
            scores = jnp.where(counted & jnp.isfinite(scores), scores, -1e4)
            return (votes & counted).sum(0), jax.nn.logsumexp(scores, 0)

        if rounds == 1:  # Avoid the loop, whose body jaxdef's compiler would not optimise.
            votes, total = one_round(0)
        else:
            # Recompute each round in the backward pass, so that no activations are kept.
            each = jax.lax.map(jax.checkpoint(one_round, prevent_cse=False), jnp.arange(rounds))
            votes, total = each[0].sum(0), jax.nn.logsumexp(each[1], 0)
        return votes, total - math.log(self.draws)

    def __call__(self, key: Array, images: Array) -> Verdict:
        votes, scores = self._poll(key, images)
        first, second = jnp.sort(votes, descending=True)[:, :2].T
        needed = jnp.asarray(_votes_needed(self.draws, self.alpha))[first + second]
        best, runner_up = jax.lax.top_k(scores, 2)[0].T
        margin = with_gradient_of(jnp.log((first + 0.5) / needed), best - runner_up)
        label = jnp.where(first >= needed, votes.argmax(-1), ABSTAIN)
        return Verdict(label, scores, margin[:, None])
