"""Running under another hardware policy, without dropping the programs that tests share."""

import contextlib

import pytest

from jaxdef.core.runtime import policy
from jaxdef.testing.toy import Toy


@contextlib.contextmanager
def under(chosen):
    """As `policy.using`, but JAX's caches are kept.

    Only an ensemble's trace, and that of an attack with independent queries, depend on the policy.
    Give those a model that no other policy has traced, as `retraced` does.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "_chosen", [chosen])
        yield


def retraced(toy):
    """The same model under a new class, for which JAX has no trace."""
    return type("Retraced", (Toy,), {})(**vars(toy))
