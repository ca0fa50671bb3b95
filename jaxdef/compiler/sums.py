"""Sums over all pixels, as in BatchNorm and a bias's gradient, with the work that feeds them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph
from jaxdef.compiler.fusion import as_epilogue
from jaxdef.compiler.graph import Node, unreshaped
from jaxdef.compiler.limits import takes_elementwise, takes_size

_FEWEST_PIXELS = 64


def _sums_pixels(node: Node) -> bool:
    if node.op != "reduce_sum" or node.fixed or node.dtype != np.float32:
        return False
    *pixels, channels = node.inputs[0].shape or (1,)
    many = channels > 1 and math.prod(pixels) >= _FEWEST_PIXELS
    return many and node.params == tuple(range(len(pixels))) and takes_size(node.inputs[0].size)


def gather_sums(outputs: Sequence[Node]) -> list[Node]:
    """Sums that wait for the same array become one `sums` node, and so one pass over it."""
    nodes = graph.in_order(outputs, lambda node: node.fixed)
    users = graph.users_of(nodes, outputs)
    places = {node: number for number, node in enumerate(nodes) if not node.fixed}

    def is_read(node: Node) -> bool:
        """From memory, where the others are computed on the way."""
        return node.fixed or len(set(users[node])) > 1 or not takes_elementwise(node)

    def place_of(node: Node) -> int:
        return places.get(unreshaped(graph.repeated_vector(node, node.shape[-1]) or node), -1)

    # Sums with the same last input cannot wait for one another.
    alike: dict[tuple, list[Node]] = defaultdict(list)
    for node in filter(_sums_pixels, nodes):
        read = filter(is_read, graph.in_order(node.inputs, is_read))
        alike[max(map(place_of, read)), node.inputs[0].shape].append(node)
    groups = {node: group for group in alike.values() for node in group}
    new: dict[Node, Node] = {}

    def replace_up_to(wanted: Sequence[Node]) -> list[Node]:
        for node in graph.in_order(wanted, lambda x: x.fixed or x in new):
            if node in groups and node not in new:
                replace(groups[node])
            elif node not in new:
                new[node] = node if node.fixed else node.on([new[x] for x in node.inputs])
        return [new[node] for node in wanted]

    def replace(group: list[Node]) -> None:
        terms = [node.inputs[0] for node in group]
        steps = [x for x in graph.in_order(terms, is_read) if not is_read(x)]
        layer = Node("sweep", (), terms[0].shape, np.float32)
        epilogue, read, numbers = as_epilogue([layer, *steps], terms)
        shape = len(epilogue.outputs), layer.shape[-1]
        params = epilogue, math.prod(layer.shape[:-1])
        sums = Node("sums", tuple(replace_up_to(read)), shape, np.dtype(np.float32), None, params)
        for node, row in zip(group, numbers, strict=True):
            new[node] = graph.reshape(graph.cut(sums, (row, 0), (row + 1, shape[1])), node.shape)

    return replace_up_to(outputs)
