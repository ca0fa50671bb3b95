"""The types and sizes that the kernels can take. All else is left to XLA.

A kernel reads and writes raw memory, so nothing but these checks keeps it inside its buffers.
"""

import math

import numpy as np

from jaxdef.compiler.geometry import Axis, Window, has_thin_inputs
from jaxdef.compiler.graph import Node, unreshaped
from jaxdef.compiler.kernels.epilogue import OPERATIONS
from jaxdef.compiler.kernels.layer import LARGEST_OFFSET

_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(bool)
# The types of an elementwise operation's inputs and result, where they are not all float32.
_SIGNATURES = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq"), (_FLOAT, _FLOAT, _BOOL)),
    **dict.fromkeys(("and", "or"), (_BOOL, _BOOL, _BOOL)),
    "not": (_BOOL, _BOOL),
    "select_n": (_BOOL, _FLOAT, _FLOAT, _FLOAT),
    "bool_to_float": (_BOOL, _FLOAT),
}
# A window's table has an entry for each output pixel and tap. It may have this many entries for
# each float that the layer reads or writes, and any table may have `_SMALL_TABLE` entries.
_ENTRIES_A_FLOAT, _SMALL_TABLE = 4, 1 << 22


def takes_size(size: int) -> bool:
    """Whether each element of an array has an offset that a kernel's tables can hold."""
    return 0 < size <= LARGEST_OFFSET


def takes_elementwise(node: Node) -> bool:
    """Whether the operation can be a step of an epilogue."""
    types = tuple(x.dtype for x in (*node.inputs, node))
    signature = _SIGNATURES.get(node.op, (_FLOAT,) * len(types))
    return node.op in OPERATIONS and types == signature and takes_size(node.size)


def _table_entries(node: Node) -> float:
    """About how many the layer's table has. No table is made to find out."""
    window: Window
    if node.op == "convolution":
        window, merges = node.params.window, node.params.groups == 1
    elif node.op == "weight_gradient":
        window, merges = node.params, True
    elif node.op == "pool":
        window, merges = node.params[1], False
    else:
        return 0  # The others have no more entries than results.
    down, across = window.down, window.across
    if merges and has_thin_inputs(window, node.inputs[0].shape[-1]):
        across = Axis(across.outputs)
    if any(axis.outputs * axis.taps > _SMALL_TABLE for axis in (down, across)):
        return math.inf  # Even to plan it would take too much memory.

    def reads(axis: Axis) -> int:
        if node.op == "weight_gradient":  # It does not skip the taps that meet no pixel.
            return axis.outputs * axis.taps
        return sum(len(outputs) * len(taps) for outputs, taps in axis.phases())

    return math.prod(window.output_shape) + window.images * reads(down) * reads(across)


def takes_layer(node: Node) -> bool:
    """Whether a kernel can run a convolution, a pool, a product, a join or a weight gradient."""
    arrays = node, *node.inputs
    if not all(x.dtype == _FLOAT and takes_size(x.size) for x in arrays):
        return False
    # Max-pooling's gradient reads the places of the maxima, which a kernel of their own finds.
    needed = [x for x in map(unreshaped, node.inputs) if x.op == "pool" and x.params[0] == "argmax"]
    floats = sum(x.size for x in arrays if not x.fixed)
    most = min(max(_ENTRIES_A_FLOAT * floats, _SMALL_TABLE), LARGEST_OFFSET)
    return _table_entries(node) <= most and all(map(takes_layer, needed))
