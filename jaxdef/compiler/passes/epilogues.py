"""Translates a run of elementwise nodes into the `Epilogue` that a kernel applies to its result."""

from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node, skip_reshape
from jaxdef.compiler.kernels.epilogue import Apply, Epilogue, Number, Operand
from jaxdef.compiler.passes.operands import Input, as_operand

_TABLE = Operand(boolean=False, per_pixel=False)


def as_epilogue(
    members: Sequence[Node], results: Sequence[Node]
) -> tuple[Epilogue, list[Input], list[int]]:
    """The epilogue that computes `results`.

    Args:
        members: a layer, and then in order the nodes that follow it. These are elementwise nodes,
            reshapes, reductions over the channels, and broadcasts back along them.
        results: the nodes whose values the kernel must write.

    Returns:
        The epilogue, the arrays that it reads from memory as its operands, and for each of
        `results` the index of the epilogue's output that holds it.
    """
    layer, *following = members
    inside, channels = set(members), layer.shape[-1]
    needed = [*(x for node in following for x in node.inputs), *results]
    outside = dict.fromkeys(x for x in needed if x not in inside)
    literals = [x for x in outside if graph.literal_value(x) is not None]

    # The epilogue numbers its values: the layer's result, the operands, and then the steps.
    numbers, by_array = {layer: 0}, {}
    kinds: list[Operand] = []
    operands: list[Input] = []
    for node in (x for x in outside if x not in literals):
        if skip_reshape(node) not in by_array:
            found = as_operand(node, layer.size // channels, channels)
            assert found, "the group was formed only of nodes whose operands can be read"
            by_array[skip_reshape(node)] = 1 + len(operands)
            kinds += [found[0], _TABLE] if found[0].indexed else [found[0]]
            operands += found[1]
        numbers[node] = by_array[skip_reshape(node)]
    numbers |= {node: number for number, node in enumerate(literals, 1 + len(operands))}
    steps: list[Number | Apply] = [
        Number(float(graph.literal_value(x)).hex(), x.dtype == np.bool_) for x in literals
    ]
    for node in following:
        match node:
            case Node(ops.Reshape() | ops.Broadcast(), [source]):
                numbers[node] = numbers[source]
            case Node(ops.Elementwise(name) | ops.Reduce(name), inputs):
                numbers[node] = 1 + len(operands) + len(steps)
                steps.append(Apply(name, tuple(numbers[x] for x in inputs)))

    # A statistic and its broadcast are one value, but different arrays.
    arrays = [(numbers[x], x.size < layer.size) for x in results]
    outputs = list(dict.fromkeys(arrays))
    epilogue = Epilogue(
        tuple(kinds),
        tuple(steps),
        outputs=tuple(number for number, _ in outputs),
        statistics=tuple(i for i, (_, is_statistic) in enumerate(outputs) if is_statistic),
    )
    return epilogue, operands, [*map(outputs.index, arrays)]
