"""The base of defenses with several members: `Vote`, `Ensemble` and `RandomMember`.

On an accelerator, members of the same structure run as one `vmap` over their stacked weights. On a
CPU that is slower, so they run in turn.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Model, as_defense
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, is_built_in, stack
from jaxdef.core.runtime.policy import policy


def _is_built_in_throughout(tree: Any) -> bool:
    """Whether a tree holds only jaxdef's own classes, which are known to work under `vmap`."""
    if isinstance(tree, Pytree) and not (is_built_in(type(tree)) and tree._saved_name):
        return False
    parts = jax.tree.leaves(tree, is_leaf=lambda x: x is not tree and isinstance(x, Pytree))
    return all(_is_built_in_throughout(part) for part in parts if isinstance(part, Pytree))


def _alike(members: Sequence[Defense]) -> list[list[int]]:
    """Group the members' numbers, so that each group can run with its weights stacked."""
    groups: dict[Any, list[int]] = {}
    for number, member in enumerate(members):
        kind: Any = number
        if policy().stacks_members and _is_built_in_throughout(member):
            leaves, structure = jax.tree.flatten(member)
            kind = structure, *((jnp.shape(x), jnp.result_type(x)) for x in leaves)
        groups.setdefault(kind, []).append(number)
    return list(groups.values())


def _run_stacked(members: list[Defense], keys: list[Array], images: Array) -> list[Verdict]:
    """Each member's verdict, from one call over their stacked weights."""
    if len(members) == 1:
        return [members[0](keys[0], images)]
    # Stacking copies the weights. In a search, the compiler does that once, ahead of the steps.
    verdicts = jax.vmap(lambda member, key: member(key, images))(stack(members), jnp.stack(keys))
    return [
        Verdict(*(jax.lax.index_in_dim(x, row, keepdims=False) for x in verdicts))
        for row in range(len(members))
    ]


class Committee(Defense):
    """A defense that asks several models, and combines their verdicts."""

    members: Sequence[Model]

    def __post_init__(self) -> None:
        object.__setattr__(self, "members", tuple(map(as_defense, self.members)))
        if not self.members:
            raise InputError(f"{type(self).__name__} has no members; pass at least one")

    def _polled(self) -> Sequence[Model]:
        return self.members

    def _may_skip_members(self) -> bool:
        """Whether a label-only query may leave out members that cannot change the answer.

        An accelerator gains nothing by it, and a user's model may count its calls.
        """
        return not policy().stacks_members and _is_built_in_throughout(self)

    def _poll(self, key: Array, images: Array) -> Verdict:
        """The members' verdicts, stacked on a first axis. Each keeps only its smallest margin."""
        members = [as_defense(member) for member in self.members]
        keys = list(jax.random.split(key, len(members)))
        found: dict[int, Verdict] = {}
        for group in _alike(members):
            answers = _run_stacked([members[i] for i in group], [keys[i] for i in group], images)
            found.update(zip(group, answers, strict=True))
        verdicts = [found[number] for number in range(len(members))]
        classes = {verdict.scores.shape[-1] for verdict in verdicts}
        if len(classes) > 1:
            raise InputError(f"the members have {sorted(classes)} classes; they must agree")
        gated = any(verdict.margins.size for verdict in verdicts)

        def tightest(verdict: Verdict) -> Verdict:
            margin = verdict.margins.min(-1, keepdims=True, initial=jnp.inf)
            return verdict._replace(margins=margin) if gated else verdict

        return stack([tightest(verdict) for verdict in verdicts])
