"""A JAX rule for each ATen operator, by the operator's name.

A rule takes the operator's own arguments, works in PyTorch's layouts, and has PyTorch's gradient at
kinks. It need not get the result's type right, since the interpreter casts it. The rules make no
attempt at speed: `jaxdef.compiler` chooses layouts and folds weights afterwards.

To support another operator, add it to the `RULES` of the file where it fits. A few names, such as
`resample`, `fill_where` and `overwritten`, are not ATen's but are made up by the recorder.
`jaxdef.adapters.onnx` writes ONNX graphs in these operators too, and makes up a few more.
"""

from collections.abc import Callable
from typing import Any

from jaxdef.adapters.pytorch.conversion.operators import (
    elementwise,
    layers,
    reductions,
    shapes,
    views,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **layers.RULES,
    **reductions.RULES,
    **shapes.RULES,
    **views.RULES,
}
