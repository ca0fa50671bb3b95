"""A rule for each ONNX operator, which writes it in the ATen operators that jaxdef runs in JAX.

A rule takes the operator's inputs in order, with None for one that is left out, and its attributes
by name. Where a later version of the standard turned an attribute into an input, one parameter
serves for both. An attribute that a rule does not know makes it fail, and so is never ignored. It
returns its output, or a tuple of them.

To support another operator, add it to the `RULES` of the file where it fits. A name that begins
with `com.microsoft.` is one of ONNX Runtime's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jaxdef.adapters.onnx.operators import elementwise, fused, layers, quantised, reductions, shapes

RULES: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **fused.RULES,
    **layers.RULES,
    **quantised.RULES,
    **reductions.RULES,
    **shapes.RULES,
}
# For an operator whose meaning has changed: the version that changed it, and the rule before that.
_EARLIER: dict[str, tuple[int, Callable[..., Any]]] = {
    "Softmax": (13, partial(reductions.over_later_axes, "_softmax")),
    "LogSoftmax": (13, partial(reductions.over_later_axes, "_log_softmax")),
    "Resize": (11, layers.upsample),
}


def rule_for(operator: str, domain: str, version: int, outputs: int) -> Callable[..., Any] | None:
    """The rule for a node with so many outputs, as of this version of its domain."""
    name = f"{domain}.{operator}" if domain else operator
    if name in _EARLIER and version < _EARLIER[name][0]:
        return _EARLIER[name][1]
    return partial(RULES[name], num_outputs=outputs) if name == "Split" else RULES.get(name)
