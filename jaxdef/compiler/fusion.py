"""Each layer becomes one kernel, together with the elementwise operations that follow it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph
from jaxdef.compiler.folding import LAYERS
from jaxdef.compiler.graph import Node, unreshaped
from jaxdef.compiler.kernels.epilogue import Epilogue, Operand
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.limits import takes_elementwise, takes_layer
from jaxdef.compiler.lowering import TOTALS, lower, lower_total


@dataclasses.dataclass(eq=False)
class _Group:
    members: list[Node]
    """The layer, and then what follows it."""

    @property
    def layer(self) -> Node:
        return self.members[0]


def _starts_group(node: Node, width: int) -> bool:
    if node.op == "concatenate":
        joins_channels = node.params == len(node.shape) - 1 and node.shape[-1] >= width
        return joins_channels and math.prod(node.shape[:-1]) > 1 and takes_layer(node)
    if node.op == "convolution":
        return takes_layer(node)
    # These are made only where a kernel can take them, as XLA has no way to run them.
    return node.op in (*LAYERS, *TOTALS)


def _hides_broadcast(inputs: Sequence[Node], channels: int) -> bool:
    """XLA would have to write out a broadcast that it otherwise never makes."""
    return any(
        unreshaped(x).op == "broadcast" and not graph.repeated_vector(x, channels) for x in inputs
    )


def _normalises(node: Node, width: int) -> bool:
    """Whether it applies a batch's statistics, which exist only once their layer is done."""
    if len(node.shape) < 2 or node.shape[-1] < width or not takes_elementwise(node):
        return False
    varying = any(not x.fixed and unreshaped(x).op == "broadcast" for x in node.inputs)
    return varying and not _hides_broadcast(node.inputs, node.shape[-1])


def _find_groups(nodes: Sequence[Node], width: int) -> dict[Node, _Group]:
    """An operation joins the last group that it waits for, if the rest is ready before that."""
    groups: dict[Node, _Group] = {}
    waits_for: dict[Node, int] = {}
    for number, node in enumerate(nodes):
        last = waits_for[node] = max((waits_for.get(x, -1) for x in node.inputs), default=-1)
        if node.fixed:
            continue
        if _starts_group(node, width):
            groups[node], waits_for[node] = _Group([node]), number
        elif last >= 0 and (node.op == "reshape" or takes_elementwise(node)):
            group = groups[nodes[last]]
            outside = [x for x in node.inputs if groups.get(x) is not group]
            if group.layer.op in TOTALS:
                if group.layer.op == "sums" and _normalises(node, width):
                    sweep = Node("sweep", (), node.shape, np.dtype(np.float32))
                    groups[node], waits_for[node] = _Group([sweep, node]), number
            elif not _hides_broadcast(outside, group.layer.shape[-1]) and all(
                waits_for[x] < last for x in outside
            ):
                groups[node] = group
                group.members.append(node)
    return groups


def as_epilogue(
    members: Sequence[Node], results: Sequence[Node]
) -> tuple[Epilogue, list[Node], list[int]]:
    """For a layer and what follows it: the epilogue, its operands, and each result's output."""
    (layer, *following), inside = members, set(members)
    wanted = [*(x for node in following for x in node.inputs), *results]
    outside = dict.fromkeys(x for x in wanted if x not in inside)
    constants = {x: value for x in outside if (value := graph.constant_of(x)) is not None}
    read = [x for x in outside if x not in constants]
    vectors = [graph.repeated_vector(x, layer.shape[-1]) for x in read]
    numbers = {node: number for number, node in enumerate([layer, *read, *constants])}
    # As text, by which NaN equals itself and zero differs from minus zero.
    steps: list[tuple] = [
        ("constant", float(value).hex(), x.dtype == np.bool_) for x, value in constants.items()
    ]
    for node in following:
        if node.op == "reshape":
            numbers[node] = numbers[node.inputs[0]]
        else:
            numbers[node] = 1 + len(read) + len(steps)
            steps.append((node.op, *(numbers[x] for x in node.inputs)))
    operands = [Operand(x.dtype == np.bool_, not y) for x, y in zip(read, vectors, strict=True)]
    outputs = tuple(dict.fromkeys(numbers[x] for x in results))
    epilogue = Epilogue(tuple(operands), tuple(steps), outputs)
    return epilogue, read, [outputs.index(numbers[x]) for x in results]


def _as_kernel(group: _Group, written: list[Node], new: dict[Node, Node], machine: Machine) -> None:
    """`new` has the replacements of all that the group reads."""
    layer = group.layer.on([new[x] for x in group.layer.inputs])
    if layer.op in TOTALS:
        new[group.layer] = lower_total(machine, layer)
        return
    epilogue, read, outputs = as_epilogue(group.members, written)
    kinds = {output: node.dtype for output, node in zip(outputs, written, strict=True)}
    kernel = lower(machine, layer, epilogue, [new[x] for x in read], [*kinds.values()])
    for node, output in zip(written, outputs, strict=True):
        new[node] = graph.reshape(graph.part(kernel, output, layer.shape, node.dtype), node.shape)


def fuse(outputs: Sequence[Node], machine: Machine) -> list[Node]:
    nodes = graph.in_order(outputs, lambda node: node.fixed)
    groups, users = _find_groups(nodes, machine.width), graph.users_of(nodes, outputs)
    new: dict[Node, Node] = {}

    def replace_up_to(node: Node) -> None:
        for x in graph.in_order([node], lambda x: x.fixed or x in new):
            if x not in new:
                new[x] = x if x.fixed else x.on([new[y] for y in x.inputs])

    for group in dict.fromkeys(groups.values()):
        for source in (x for node in group.members for x in node.inputs):
            if groups.get(source) is not group:
                replace_up_to(source)
        written = [x for x in group.members if any(groups.get(y) is not group for y in users[x])]  # type: ignore[arg-type]
        _as_kernel(group, written, new, machine)
    for output in outputs:
        replace_up_to(output)
    return [new[output] for output in outputs]
