"""Finding and handling the secrets in a defense, such as a random transform or a salt.

A secret comes from the system's entropy unless a seed is given. An experiment has to repeat, so its
secrets come from a known seed. A defense that holds such a *public* secret may be measured, but not
saved or deployed.
"""

from typing import Any, Self, TypeVar

import jax

from jaxdef.core.errors import InputError

T = TypeVar("T")


class HoldsSecret:
    """A mixin for a pytree class that has a secret among its own fields."""

    @property
    def _is_public(self) -> bool:
        """Whether an experiment chose the secret, so that anyone can draw it again."""
        raise NotImplementedError

    def _repeatable(self) -> Self:
        """The same defense, with a secret that is the same in every process, if that can be.

        It cannot be once a network has been trained behind the secret.
        """
        return self


def _below(node: Any) -> Any:
    """An `is_leaf` that stops at the holders of secrets, other than `node` itself."""
    return lambda x: isinstance(x, HoldsSecret) and x is not node


def secrets_in(tree: Any) -> list[HoldsSecret]:
    """The holders of secrets at any depth, `tree` itself included."""
    parts = [x for x in jax.tree.leaves(tree, _below(tree)) if isinstance(x, HoldsSecret)]
    inner = [holder for part in parts for holder in secrets_in(part)]
    return [tree, *inner] if isinstance(tree, HoldsSecret) else inner


def repeatable(tree: T) -> T:
    """The defense with fixed secrets where possible, so that its figures repeat and resume."""
    if all(x._repeatable() is x for x in secrets_in(tree)):
        return tree
    tree = jax.tree.map(
        lambda x: repeatable(x) if isinstance(x, HoldsSecret) else x, tree, is_leaf=_below(tree)
    )
    return tree._repeatable() if isinstance(tree, HoldsSecret) else tree


def refuse_public_secrets(tree: Any) -> None:
    """Refuse a defense with a public secret. Call this wherever one is about to be deployed."""
    if any(x._is_public for x in secrets_in(tree)):
        raise InputError(
            "this defense comes from a study, so anyone can work out its secrets from the study's "
            "seed, and it cannot be saved or deployed; build your own with "
            "jaxdef.defenses.train_buzz or Blacklight, which draw from the system's entropy"
        )
