"""ATen operators in JAX, by name, with PyTorch's arguments, layouts and gradients at kinks.

The rules are naive on purpose: the optimiser picks layouts and folds weights afterwards. The graph
casts each result to the type that PyTorch gave it.
"""

from collections.abc import Callable
from typing import Any

from jaxdef.adapters.pytorch.operators import elementwise, layers, reductions, shapes, views

OPERATORS: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **layers.RULES,
    **reductions.RULES,
    **shapes.RULES,
    **views.RULES,
}
