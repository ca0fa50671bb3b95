"""What defenses with several members share."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Model, as_defense
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import stack


class Committee(Defense):
    members: Sequence[Model]

    def __post_init__(self) -> None:
        object.__setattr__(self, "members", tuple(map(as_defense, self.members)))
        if not self.members:
            raise InputError(f"{type(self).__name__} has no members; pass at least one")

    def _poll(self, key: Array, images: Array) -> Verdict:
        """The members' verdicts along a first axis, each with its tightest gate as its margin."""
        # Members may differ in size, and on a CPU a vmap over weights is a slow convolution.
        keys = jax.random.split(key, len(self.members))
        verdicts = [as_defense(m)(k, images) for m, k in zip(self.members, keys, strict=True)]
        if len(classes := {verdict.scores.shape[-1] for verdict in verdicts}) > 1:
            raise InputError(f"the members have {sorted(classes)} classes; they must agree")
        gated = any(verdict.margins.size for verdict in verdicts)

        def tightest(verdict: Verdict) -> Verdict:
            margin = verdict.margins.min(-1, keepdims=True, initial=jnp.inf)
            return verdict._replace(margins=margin) if gated else verdict

        return stack([tightest(verdict) for verdict in verdicts])
