"""Refusing what only `perturb` can take: traced values, and a radius for each image."""

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat


def check_not_traced(function: str) -> None:
    """Refuse a call of the public `function` from inside a JAX transformation."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        if here == get_opaque_trace_state():
            return
    raise InputError(
        f"{function} works on the host, so it cannot run under jit, vmap, grad or scan; there, "
        "use jaxdef.perturb(attack, model, key, images, labels, threat)"
    )


def check_one_radius(threat: Threat) -> None:
    if not isinstance(threat, Threat):
        raise InputError(f"the threat is a {type(threat).__name__}; pass one such as Linf(8 / 255)")
    if np.ndim(threat.eps):
        raise InputError(
            f"the threat has {np.size(threat.eps)} radii, and this takes one number; for a radius "
            "for each image, use jaxdef.perturb"
        )
