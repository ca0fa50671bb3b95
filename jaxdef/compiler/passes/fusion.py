"""Replaces each layer, together with the elementwise operations after it, by one kernel call.

The kernel applies those operations to each tile of its result while that is still in the cache, so
a bias, an activation or a residual sum costs no pass of its own over memory.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.limits import supports_elementwise, supports_layer
from jaxdef.compiler.passes.epilogues import as_epilogue
from jaxdef.compiler.passes.lowering import lower_layer, lower_pixel_sums, lower_weight_gradient


@dataclasses.dataclass(eq=False)
class _Group:
    """The nodes that become one kernel call."""

    members: list[Node]
    """The layer, and then the nodes that follow it."""

    @property
    def layer(self) -> Node:
        return self.members[0]


def _starts_group(node: Node, width: int) -> bool:
    """Whether the node gets a kernel of its own. `width` is the floats in a vector register."""
    match node.op:
        case ops.Concatenate(axis):
            joins_channels = axis == len(node.shape) - 1 and node.shape[-1] >= width
            return joins_channels and math.prod(node.shape[:-1]) > 1 and supports_layer(node)
        case ops.Convolution():
            return supports_layer(node)
        case ops.Pool() | ops.BatchedMatmul() | ops.WeightGradient() | ops.PixelSums():
            return True  # Their limits were checked when they were made.
    return False


def _would_materialise_broadcast(inputs: Sequence[Node], channels: int) -> bool:
    """Whether XLA would have to write out a broadcast, only so that a kernel could read it."""
    return any(graph.is_broadcast(x) and not graph.channel_vector(x, channels) for x in inputs)


def _applies_batch_statistics(node: Node, width: int) -> bool:
    """Whether it is elementwise, and reads a per-channel vector that is computed at each call."""
    if len(node.shape) < 2 or node.shape[-1] < width or not supports_elementwise(node):
        return False
    reads_statistics = any(not x.fixed and graph.is_broadcast(x) for x in node.inputs)
    return reads_statistics and not _would_materialise_broadcast(node.inputs, node.shape[-1])


def _find_groups(nodes: Sequence[Node], width: int) -> dict[Node, _Group]:
    """The group of each node that has one.

    An elementwise node joins the latest group that it depends on, provided that its other inputs
    are ready before that group's kernel starts.
    """
    groups: dict[Node, _Group] = {}
    # For each node, the position in `nodes` where the latest group that it depends on starts.
    waits_for: dict[Node, int] = {}
    for position, node in enumerate(nodes):
        latest = max((waits_for.get(x, -1) for x in node.inputs), default=-1)
        waits_for[node] = latest
        if node.fixed:
            continue
        if _starts_group(node, width):
            groups[node], waits_for[node] = _Group([node]), position
            continue
        if latest < 0 or not (isinstance(node.op, ops.Reshape) or supports_elementwise(node)):
            continue
        group = groups[nodes[latest]]
        match group.layer.op:
            case ops.PixelSums() if _applies_batch_statistics(node, width):
                # The statistics exist only after a whole pass, so applying them starts another.
                start = Node(ops.NoLayer(), (), node.shape, np.dtype(np.float32))
                groups[node], waits_for[node] = _Group([start, node]), position
            case ops.PixelSums() | ops.WeightGradient():
                pass  # Their kernels write partial sums, to which nothing can be applied yet.
            case _:
                others = [x for x in node.inputs if groups.get(x) is not group]
                are_ready = all(waits_for[x] < latest for x in others)
                if are_ready and not _would_materialise_broadcast(others, group.layer.shape[-1]):
                    groups[node] = group
                    group.members.append(node)
    return groups


def _lower_group(
    group: _Group, written: list[Node], replaced: dict[Node, Node], machine: Machine
) -> dict[Node, Node]:
    """The replacement of each `written` member. `replaced` holds those of the group's inputs."""
    layer = group.layer.with_inputs([replaced[x] for x in group.layer.inputs])
    match layer.op:
        case ops.PixelSums(terms, pixels):
            return {group.layer: lower_pixel_sums(machine, layer, terms, pixels)}
        case ops.WeightGradient(window):
            return {group.layer: lower_weight_gradient(machine, layer, window)}
    epilogue, operands, indices = as_epilogue(group.members, written)
    dtypes = {index: node.dtype for index, node in zip(indices, written, strict=True)}
    call = lower_layer(
        machine, layer, epilogue, [replaced[x] for x in operands], [*dtypes.values()]
    )
    return {
        node: graph.reshape(graph.result(call, index, layer.shape, node.dtype), node.shape)
        for node, index in zip(written, indices, strict=True)
    }


def fuse(outputs: Sequence[Node], machine: Machine) -> list[Node]:
    """Group the nodes, and lower each group. Nodes outside all groups are left for XLA."""
    nodes = graph.per_call_nodes(outputs)
    groups = _find_groups(nodes, machine.width)
    users = graph.users_of(nodes, outputs)
    replaced: dict[Node, Node] = {}

    def copy_up_to(target: Node) -> None:
        """Rebuild the nodes between the groups that are already lowered and `target`."""
        for node in graph.in_order([target], stop=lambda x: x.fixed or x in replaced):
            if node.fixed:
                replaced[node] = node
            elif node not in replaced:
                replaced[node] = node.with_inputs([replaced[x] for x in node.inputs])

    def is_outside(node: Node | None, group: _Group) -> bool:
        return node is None or groups.get(node) is not group

    for group in dict.fromkeys(groups.values()):
        for source in (x for node in group.members for x in node.inputs):
            if is_outside(source, group):
                copy_up_to(source)
        written = [x for x in group.members if any(is_outside(user, group) for user in users[x])]
        replaced.update(_lower_group(group, written, replaced, machine))
    for output in outputs:
        copy_up_to(output)
    return [replaced[output] for output in outputs]
