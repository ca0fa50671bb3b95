"""Translates a run of elementwise nodes into the `Epilogue` that a kernel applies to its result."""

from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.epilogue import Apply, Epilogue, Number, Operand


def as_epilogue(
    members: Sequence[Node], results: Sequence[Node]
) -> tuple[Epilogue, list[Node], list[int]]:
    """The epilogue that computes `results`.

    Args:
        members: a layer, and then in order the elementwise nodes and reshapes that follow it.
        results: the nodes whose values the kernel must write.

    Returns:
        The epilogue, the nodes that it reads from memory as its operands, and for each of
        `results` the index of the epilogue's output that holds it.
    """
    layer, *following = members
    inside = set(members)
    needed = [*(x for node in following for x in node.inputs), *results]
    outside = dict.fromkeys(x for x in needed if x not in inside)
    literals = [x for x in outside if graph.literal_value(x) is not None]
    operands = [x for x in outside if graph.literal_value(x) is None]

    # The epilogue numbers its values: the layer's result, the operands, and then the steps.
    numbers = {node: number for number, node in enumerate([layer, *operands, *literals])}
    steps: list[Number | Apply] = [
        Number(float(graph.literal_value(x)).hex(), x.dtype == np.bool_) for x in literals
    ]
    for node in following:
        match node:
            case Node(ops.Reshape(), [source]):
                numbers[node] = numbers[source]
            case Node(ops.Elementwise(name), inputs):
                numbers[node] = 1 + len(operands) + len(steps)
                steps.append(Apply(name, tuple(numbers[x] for x in inputs)))

    kinds = tuple(
        Operand(x.dtype == np.bool_, per_pixel=not graph.channel_vector(x, layer.shape[-1]))
        for x in operands
    )
    outputs = tuple(dict.fromkeys(numbers[x] for x in results))
    epilogue = Epilogue(kinds, tuple(steps), outputs)
    return epilogue, operands, [outputs.index(numbers[x]) for x in results]
