"""Groups sums over pixels: a global pool, a gate's gradient, or BatchNorm's statistics.

Sums that read the same array become one `PixelSums` node, together with the elementwise work that
feeds them. Its kernel then makes a single pass over that array.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.limits import is_map, supports_elementwise, supports_size
from jaxdef.compiler.passes.epilogues import as_epilogue
from jaxdef.compiler.passes.operands import as_operand

# Smaller sums are left to XLA.
_FEWEST_PIXELS = 32


def _is_pixel_sum(node: Node) -> bool:
    """Whether it sums a large enough float32 array over all the axes just before the channels."""
    match node:
        case Node(ops.Reduce("reduce_sum", axes), [x], fixed=False) if node.dtype == np.float32:
            pixels = x.size // node.size
            is_large = pixels >= _FEWEST_PIXELS and x.shape[-1] > 1 and supports_size(x.size)
            keeps_channels = len(x.shape) - 1 not in axes
            return is_large and keeps_channels and math.prod(x.shape[min(axes) : -1]) == pixels
    return False


def group_pixel_sums(outputs: Sequence[Node], width: int, training: bool) -> list[Node]:
    """Replace each group of sums by one `PixelSums` node, and a slice of it for each sum.

    Outside training, only sums of maps between layers count. `width` is the floats in a vector.
    """
    features = graph.between_layers(outputs)
    nodes = graph.per_call_nodes(outputs)
    users = graph.users_of(nodes, outputs)
    positions = {node: i for i, node in enumerate(nodes) if not node.fixed}

    def is_in_memory(node: Node) -> bool:
        """Whether the kernel reads the node. If not, it computes the node as it goes."""
        if node.fixed or len(set(users[node])) > 1 or not supports_elementwise(node):
            return True
        return not all(map(is_readable, node.inputs))

    def is_readable(node: Node) -> bool:
        return as_operand(node, node.size // node.shape[-1], node.shape[-1]) is not None

    def is_wanted(node: Node) -> bool:
        if not (_is_pixel_sum(node) and is_readable(node.inputs[0])):
            return False
        return training or (node in features and is_map(node.inputs[0].shape, width))

    def position_of(node: Node) -> int:
        source = graph.skip_reshape(node).inputs[0] if graph.is_broadcast(node) else node
        return positions.get(graph.skip_reshape(source), -1)

    # Group the sums by the latest array that they read. Such sums cannot depend on one another.
    by_latest_input: dict[tuple, list[Node]] = defaultdict(list)
    for node in filter(is_wanted, nodes):
        arrays = filter(is_in_memory, graph.in_order(node.inputs, stop=is_in_memory))
        by_latest_input[max(map(position_of, arrays)), node.inputs[0].shape, node.size].append(node)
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
        channels, pixels = terms[0].shape[-1], terms[0].size // group[0].size
        images = group[0].size // channels
        steps = [x for x in graph.in_order(terms, stop=is_in_memory) if not is_in_memory(x)]
        start = Node(ops.NoLayer(), (), terms[0].shape, np.float32)
        epilogue, operands, rows = as_epilogue([start, *steps], terms)
        sums = Node(
            ops.PixelSums(epilogue._replace(summed=True), (*(x.access for x in operands),), pixels),
            tuple(replace_up_to([x.node for x in operands])),
            (images, len(epilogue.outputs), channels),
            np.dtype(np.float32),
        )
        for node, row in zip(group, rows, strict=True):
            own_row = graph.sliced(sums, (0, row, 0), (images, row + 1, channels))
            replaced[node] = graph.reshape(own_row, node.shape)

    return replace_up_to(outputs)
