"""Groups the sums over all pixels that training needs, as in BatchNorm and a bias's gradient.

Sums that read the same array become one `PixelSums` node, together with the elementwise work that
feeds them. Its kernel then makes a single pass over that array.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.limits import supports_elementwise, supports_size
from jaxdef.compiler.passes.epilogues import as_epilogue

# Smaller sums are left to XLA.
_FEWEST_PIXELS = 64


def _is_pixel_sum(node: Node) -> bool:
    """Whether it sums a large enough float32 array over every axis but the channels."""
    match node:
        case Node(ops.Reduce("reduce_sum", axes), [x], fixed=False) if node.dtype == np.float32:
            *pixel_axes, channels = x.shape or (1,)
            is_large = channels > 1 and math.prod(pixel_axes) >= _FEWEST_PIXELS
            return is_large and axes == tuple(range(len(pixel_axes))) and supports_size(x.size)
    return False


def group_pixel_sums(outputs: Sequence[Node]) -> list[Node]:
    """Replace each group of sums by one `PixelSums` node, and a slice of it for each sum."""
    nodes = graph.per_call_nodes(outputs)
    users = graph.users_of(nodes, outputs)
    positions = {node: i for i, node in enumerate(nodes) if not node.fixed}

    def is_in_memory(node: Node) -> bool:
        """Whether the kernel reads the node. If not, it computes the node as it goes."""
        return node.fixed or len(set(users[node])) > 1 or not supports_elementwise(node)

    def position_of(node: Node) -> int:
        source = graph.channel_vector(node, node.shape[-1]) or node
        return positions.get(graph.skip_reshape(source), -1)

    # Group the sums by the latest array that they read. Such sums cannot depend on one another.
    by_latest_input: dict[tuple, list[Node]] = defaultdict(list)
    for node in filter(_is_pixel_sum, nodes):
        arrays = filter(is_in_memory, graph.in_order(node.inputs, stop=is_in_memory))
        by_latest_input[max(map(position_of, arrays)), node.inputs[0].shape].append(node)
    groups = {node: group for group in by_latest_input.values() for node in group}
    replaced: dict[Node, Node] = {}

    def replace_up_to(targets: Sequence[Node]) -> list[Node]:
        for node in graph.in_order(targets, stop=lambda x: x.fixed or x in replaced):
            if node in replaced:
                continue
            if node in groups:
                replace_group(groups[node])
            elif node.fixed:
                replaced[node] = node
            else:
                replaced[node] = node.with_inputs([replaced[x] for x in node.inputs])
        return [replaced[node] for node in targets]

    def replace_group(group: list[Node]) -> None:
        terms = [node.inputs[0] for node in group]
        *pixel_axes, channels = terms[0].shape
        steps = [x for x in graph.in_order(terms, stop=is_in_memory) if not is_in_memory(x)]
        start = Node(ops.NoLayer(), (), terms[0].shape, np.float32)
        epilogue, operands, rows = as_epilogue([start, *steps], terms)
        sums = Node(
            ops.PixelSums(epilogue, math.prod(pixel_axes)),
            tuple(replace_up_to(operands)),
            (len(epilogue.outputs), channels),
            np.dtype(np.float32),
        )
        for node, row in zip(group, rows, strict=True):
            own_row = graph.sliced(sums, (row, 0), (row + 1, channels))
            replaced[node] = graph.reshape(own_row, node.shape)

    return replace_up_to(outputs)
