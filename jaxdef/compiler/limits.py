"""The types and sizes that the kernels support. Whatever fails a check here is left to XLA.

A kernel reads and writes raw memory, so nothing but these checks keeps it inside its buffers.
"""

import math

import numpy as np

from jaxdef.compiler import ops
from jaxdef.compiler.graph import Node, skip_reshape
from jaxdef.compiler.kernels import depthwise
from jaxdef.compiler.kernels.functions import OPERATIONS
from jaxdef.compiler.kernels.plan import LARGEST_OFFSET
from jaxdef.compiler.windows import Axis, can_merge_row_taps

_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(bool)
# The types of an elementwise operation's inputs and result, where they are not all float32.
_SIGNATURES = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq"), (_FLOAT, _FLOAT, _BOOL)),
    **dict.fromkeys(("and", "or"), (_BOOL, _BOOL, _BOOL)),
    "not": (_BOOL, _BOOL),
    "select_n": (_BOOL, _FLOAT, _FLOAT, _FLOAT),
    "bool_to_float": (_BOOL, _FLOAT),
}
# An index table has an entry for each output pixel and tap, so a wide window's could outgrow the
# model. It may have this many entries for each float that its layer reads or writes.
_ENTRIES_PER_FLOAT = 4
# A table of up to this many entries (16 MB) is always allowed.
_SMALL_TABLE = 1 << 22
# A 7×7 map has more pixels than this, and a CPU's batch of scores or of pooled features has fewer.
_FEWEST_PIXELS = 40


def supports_size(size: int) -> bool:
    """Whether an array is not empty, and each element's offset fits in 32 bits."""
    return 0 < size <= LARGEST_OFFSET


def is_map(shape: ops.Shape, width: int) -> bool:
    """Whether an array has enough pixels for a kernel to pay, and channels to fill a vector."""
    return math.prod(shape[:-1]) >= _FEWEST_PIXELS and shape[-1] >= width


def is_depthwise(node: Node) -> bool:
    """Whether the node is a convolution for the depthwise kernel."""
    match node:
        case Node(ops.Convolution(window, groups), [x, _]):
            return 1 < groups == x.shape[-1] == node.shape[-1] and depthwise.applies(window)
    return False


def supports_elementwise(node: Node) -> bool:
    """Whether the node is an elementwise operation that a kernel's epilogue can compute."""
    if not isinstance(node.op, ops.Elementwise) or node.op.name not in OPERATIONS:
        return False
    types = tuple(x.dtype for x in (*node.inputs, node))
    signature = _SIGNATURES.get(node.op.name, (_FLOAT,) * len(types))
    return types == signature and supports_size(node.size)


def _table_entries(node: Node) -> float:
    """Estimate the size of the layer's index table, without building it."""
    match node.op:
        case ops.Convolution(window, groups=1) | ops.WeightGradient(window):
            merges_taps = can_merge_row_taps(window, node.inputs[0].shape[-1])
        case ops.Convolution(window) | ops.Pool(_, window):
            merges_taps = False
        case _:
            return 0  # The other kernels' tables are no larger than their results.
    down = window.down
    across = Axis(window.across.outputs) if merges_taps else window.across
    if any(axis.outputs * axis.taps > _SMALL_TABLE for axis in (down, across)):
        return math.inf  # Even counting the entries would take too much memory.

    def reads(axis: Axis) -> int:
        if isinstance(node.op, ops.WeightGradient):  # Its table also lists taps that meet no pixel.
            return axis.outputs * axis.taps
        return sum(len(outputs) * len(taps) for outputs, taps in axis.phases())

    return math.prod(window.output_shape) + window.images * reads(down) * reads(across)


def supports_layer(node: Node) -> bool:
    """Whether a kernel can run this layer, concatenation or weight gradient."""
    arrays = node, *node.inputs
    if not all(x.dtype == _FLOAT and supports_size(x.size) for x in arrays):
        return False
    for source in map(skip_reshape, node.inputs):
        match source.op:
            # Max-pooling's gradient reads the positions of the maxima, from a kernel of their own.
            case ops.Pool("argmax") if not supports_layer(source):
                return False
    floats = sum(x.size for x in arrays if not x.fixed)
    allowed = min(max(_ENTRIES_PER_FLOAT * floats, _SMALL_TABLE), LARGEST_OFFSET)
    return _table_entries(node) <= allowed
