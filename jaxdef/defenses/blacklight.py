"""Blacklight (Li et al., 2022): rejecting a query that resembles an earlier one."""

import dataclasses
import secrets
from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters import as_defense
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.secrecy import HoldsSecret
from jaxdef.core.stateful import StatefulDefense

# A fingerprint is stored as a Bloom filter of 8 tables, each with 5 bits for each of its hashes.
# That mistakes about one hash in a million for one that it holds.
_TABLES, _BITS_PER_HASH = 8, 5
# The seed of the salt in experiments, whose figures must repeat.
_EXPERIMENT_SEED = 0


class _History(NamedTuple):
    """The fingerprints of the latest queries, as a ring buffer of Bloom filters."""

    filters: Array
    """(bits of a filter, slots / 32): a slot is a column of bits, so a look-up reads few rows."""
    slot: Array
    """Where the next fingerprint goes."""


def _scramble(x: Array) -> Array:
    """Hash 32-bit integers with MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _most_shared(filters: Array, rows: Array, slots: Array) -> Array:
    """The most hashes of a query that any one earlier fingerprint holds.

    `rows` has shape (hashes, tables), and gives each hash's bits in a filter. `slots` is a bit mask
    of the fingerprints to compare with. The counts are packed four to a word.
    """
    shifts = np.arange(8, dtype=np.uint32)[:, None]

    def count(counts: Array, rows: Array) -> tuple[Array, None]:
        holders = reduce(jnp.bitwise_and, filters.at[rows].get(mode="promise_in_bounds"), slots)
        return counts + (holders >> shifts & 0x01010101), None  # One slot to each byte.

    counts = jax.lax.scan(count, 0 * slots + 0 * shifts, rows)[0]
    return reduce(jnp.maximum, [counts >> 8 * byte & 255 for byte in range(4)]).max()


class Blacklight(StatefulDefense, HoldsSecret, saved_as="blacklight"):
    """Abstains on a query whose fingerprint shares many hashes with an earlier query's.

    Pixels are salted, rounded and laid out channel by channel. Each window of them is hashed, and
    the highest hashes are the fingerprint. Rejected queries are remembered too, and their scores
    are NaN. `attacks.OARS` answers it, or with labels only, `attacks.Blinded`.

    It follows the port in nmangaokar/ccs_23_oars_stateful_attacks, whose windows run along the rows
    of one channel. Unlike the paper's, the history is bounded, and is one attacker's where a
    service would share one among all users. A salted 32-bit hash of each window and its place
    stands for SHA-256. Fingerprints are kept as Bloom filters, which mistake about one hash in a
    million.

    Args:
        defense: The model to guard.
        quantum: Salted pixels, from 0 to 255, are rounded to multiples of this.
        window: The pixel values in each window. Images with a common background, such as MNIST's,
            need about 50, or many clean queries are rejected.
        hashes: The size of a fingerprint, up to 255.
        threshold: A query is rejected if it shares this many hashes with an earlier one.
        history: How many of the latest queries are remembered; older ones are forgotten. Each takes
            five bytes a hash, so the default takes 2.5 MB for each image in flight.
        seed: Of the secret salt. With none, the salt comes from the system's entropy, and
            `replace` and `jaxdef.save` keep it. `run`, `craft`, `evaluate` and the BUZZ study then
            attack a copy with a fixed salt, so that their figures repeat.

    Example:
        >>> guard = jaxdef.defenses.Blacklight(model, history=100)
        >>> state, key = guard.init(images.shape[1:]), jax.random.key(0)
        >>> for _ in range(2):
        ...     state, verdict = guard.step(key, state, images[:1])
        ...     print(verdict.label == jaxdef.ABSTAIN)
        [False]
        [ True]

    Reference:
        Li, Shan, Wenger, Zhang, Zheng and Zhao, "Blacklight: Scalable Defense for Neural Networks
        against Query-Based Black-Box Attacks", 2022.
    """

    defense: Defense
    quantum: float = 50.0
    window: int = static(default=20)
    hashes: int = static(default=50)
    threshold: int = 25
    history: int = static(default=10_000)
    seed: int | None = dataclasses.field(default=None, repr=False, metadata={"static": True})
    _drawn_seed: int | None = dataclasses.field(
        default=None, repr=False, kw_only=True, metadata={"static": True}
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "defense", as_defense(self.defense))
        if self.seed is None and self._drawn_seed is None:
            object.__setattr__(self, "_drawn_seed", secrets.randbits(128))
        for name in ("window", "hashes", "history", "_drawn_seed" if self.seed is None else "seed"):
            value = getattr(self, name)
            if not isinstance(value, int | np.integer):
                raise InputError(f"Blacklight's {name} is {value!r}; pass a whole number")
        require_range(self, "quantum", "hashes", low=1, high=255)
        require_range(self, "window", "history", low=1, high=2**30)
        require_range(self, "threshold", low=1, high=self.hashes)
        require_range(self, "seed", low=0)

    @property
    def _is_public(self) -> bool:
        """Whether the salt is the experiments' fixed one, which must not be deployed."""
        return self.seed is None and self._drawn_seed == _EXPERIMENT_SEED

    def _repeatable(self) -> Self:
        """A copy with a fixed salt. No attack knows the salt, so one is as good as another."""
        if self.seed is not None or self._is_public:
            return self
        return self.replace(_drawn_seed=_EXPERIMENT_SEED)

    def _secrets(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each pixel value: the salt that is added to it, and the start of its hash."""
        seed = self._drawn_seed if self.seed is None else self.seed
        words = np.random.SeedSequence(seed).generate_state(2 * size).reshape(2, size)
        return (words[0] / 2**32 * 255).astype(np.float32), words[1]

    def _window_hashes(self, image: Array) -> Array:
        """The hash of each window of salted and rounded pixel values."""
        pixels = image.transpose(2, 0, 1).ravel()
        salt, starts = self._secrets(image.size)
        salted = 255 * pixels + salt
        levels = jnp.round((salted - 255 * jnp.floor(salted / 255)) / self.quantum)
        terms = _scramble(starts + levels.astype(jnp.uint32))
        # Without the barrier, XLA would compute the terms again for each window.
        terms = jax.lax.optimization_barrier(terms)
        count = image.size - self.window + 1
        return _scramble(reduce(jnp.add, [terms[i : i + count] for i in range(self.window)]))

    def _fingerprint(self, image: Array) -> Array:
        """The highest of an image's window hashes."""
        hashes = self._window_hashes(jax.lax.stop_gradient(image))
        # Rank by the top 24 bits as floats, since a CPU has a fast `top_k` only for those.
        return hashes[jax.lax.top_k((hashes >> 8).astype(jnp.float32), self.hashes)[1]]

    def init(self, image_shape: tuple[int, ...]) -> _History:
        size = int(np.prod(image_shape))
        if size < self.window + self.hashes - 1:
            raise InputError(
                f"an image of {size} values has fewer than {self.hashes} windows of {self.window}; "
                "lower Blacklight's window, or its hashes and threshold"
            )
        shape = _TABLES * _BITS_PER_HASH * self.hashes, self.history // 32 + 1
        return _History(jnp.zeros(shape, jnp.uint32), jnp.zeros((), jnp.int32))

    def step(self, key: Array, state: _History, images: Array) -> tuple[_History, Verdict]:
        filters, slot = state
        # The bit that each hash of the fingerprint sets in each table: (tables, hashes).
        tables = np.arange(_TABLES, dtype=np.uint32)[:, None]
        size = len(filters) // _TABLES
        rows = _scramble(self._fingerprint(images[0]) + tables * np.uint32(0x9E3779B9)) % size
        rows = rows + tables * size

        # Write this query's filter, then compare with every other slot. In the other order, XLA
        # would have to copy the history.
        word, bit = slot // 32, jnp.uint32(1) << (slot % 32).astype(jnp.uint32)
        own = jnp.zeros(len(filters), jnp.uint32).at[rows].set(bit)
        column = jax.lax.dynamic_index_in_dim(filters, word, 1, keepdims=False) & ~bit | own
        filters = jax.lax.dynamic_update_index_in_dim(filters, column, word, 1)
        earlier = jnp.where(jnp.arange(filters.shape[1]) == word, ~bit, ~jnp.uint32(0))
        margin = self.threshold - 0.5 - _most_shared(filters, rows.T, earlier).astype(jnp.float32)

        verdict = self.defense(key, images).gate(margin[None])
        verdict = verdict._replace(scores=jnp.where(margin < 0, jnp.nan, verdict.scores))
        return _History(filters, (slot + 1) % (self.history + 1)), verdict
