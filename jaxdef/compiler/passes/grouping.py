"""Decides which nodes share a kernel call: each layer, and the elementwise work that follows it.

Work between layers that cannot join one, such as a LayerNorm or a gate, gets a kernel with no
layer. That makes one pass over the map where XLA would make several.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, limits, ops
from jaxdef.compiler.graph import Node, skip_reshape
from jaxdef.compiler.kernels.epilogue import REDUCTIONS, Operand
from jaxdef.compiler.passes.operands import as_input, as_operand

# Each level of reductions computes again what came before it.
_MOST_REDUCTIONS = 4
# The layers whose tiles hold all of each pixel's channels.
_WHOLE_ROWS = ops.NoLayer | ops.Gather | ops.BatchedMatmul


@dataclasses.dataclass(eq=False)
class Group:
    """The nodes that become one kernel call."""

    members: list[Node]
    """The layer, and then the nodes that follow it."""
    position: int
    """Where it starts in the order of the nodes."""

    @property
    def layer(self) -> Node:
        return self.members[0]

    def operand(self, node: Node) -> Operand | None:
        """How the kernel would read a node, or None if it cannot."""
        channels = self.layer.shape[-1]
        found = as_operand(node, self.layer.size // channels, channels)
        return found[0] if found else None

    def can_reduce(self, node: Node) -> bool:
        """Whether the node reduces over the channels, and the kernel's tiles hold all of them."""
        layer = self.layer
        has_rows = isinstance(layer.op, _WHOLE_ROWS) or limits.is_depthwise(layer)
        count = sum(isinstance(x.op, ops.Reduce) for x in self.members)
        matches = _reduced_channels(node) == layer.shape[-1] and node.inputs[0].size == layer.size
        return has_rows and matches and count < _MOST_REDUCTIONS


def _reduced_channels(node: Node) -> int | None:
    """If it is a sum or a maximum of floats over the last axes, how many elements each covers."""
    match node:
        case Node(ops.Reduce(name, axes), [x]) if name in REDUCTIONS and x.dtype == np.float32:
            length = x.size // node.size
            is_last = length > 1 and math.prod(x.shape[min(axes) :]) == length
            return length if is_last and limits.supports_size(x.size) else None
    return None


def _starts_group(node: Node, width: int) -> bool:
    """Whether the node gets a kernel of its own. `width` is the floats in a vector register."""
    match node.op:
        case ops.Concatenate(axis):
            joins_channels = axis == len(node.shape) - 1 and node.shape[-1] >= width
            return joins_channels and math.prod(node.shape[:-1]) > 1 and limits.supports_layer(node)
        case ops.Convolution():
            return limits.supports_layer(node)
        case (
            ops.Pool() | ops.BatchedMatmul() | ops.Gather() | ops.WeightGradient() | ops.PixelSums()
        ):
            return True  # Their limits were checked when they were made.
    return False


def _joining(node: Node, group: Group, groups: dict[Node, Group], waits_for: dict) -> list[Node]:
    """The node, after the broadcasts of the group's own statistics that it reads.

    The list is empty if the node cannot join the group.
    """
    if isinstance(group.layer.op, ops.PixelSums | ops.WeightGradient):
        return []  # Their kernels write partial sums, to which nothing can be applied yet.
    is_elementwise = isinstance(node.op, ops.Reshape) or limits.supports_elementwise(node)
    if not (is_elementwise or group.can_reduce(node)):
        return []
    joining = []
    for x in (x for x in node.inputs if groups.get(x) is not group):
        if waits_for[x] < group.position and group.operand(x):
            continue
        broadcast = skip_reshape(x)
        if isinstance(node.op, ops.Reshape) or not isinstance(broadcast.op, ops.Broadcast):
            return []
        is_own = groups.get(broadcast.inputs[0]) is group and x.size == group.layer.size
        if not is_own or group.operand(x) != Operand(x.dtype == bool, True, per_channel=False):
            return []
        joining += [broadcast, x]
    return [x for x in dict.fromkeys([*joining, node]) if groups.get(x) is not group]


def _pass_over_map(node: Node, position: int, groups: dict, width: int) -> Group | None:
    """A group with no layer for the node, if that would be quicker than XLA."""
    if channels := _reduced_channels(node):
        shape: ops.Shape = node.size, channels
    elif limits.supports_elementwise(node) and node.shape:
        shape = node.shape
        # XLA would fuse the node with any of its own operations that make these maps.
        maps = [x for x in node.inputs if not (x.fixed or graph.is_broadcast(x))]
        follows_kernels = all(as_input(x, x.shape[-1]).node in groups for x in maps)
        if len(maps) == sum(not x.fixed for x in node.inputs) and not follows_kernels:
            return None
    else:
        return None
    group = Group([Node(ops.NoLayer(), (), shape, np.dtype(np.float32)), node], position)
    return group if limits.is_map(shape, width) and all(map(group.operand, node.inputs)) else None


def _defer_to_later_pass(group: Group, later: Group, groups: dict, users: dict) -> None:
    """Move members that only `later` reads into it, as far as that leaves fewer maps to write.

    The gradient of a LayerNorm or of a gate starts with two products of one map, for example.
    """

    def written(kept: set[Node]) -> int:
        return len({skip_reshape(x) for x in kept if not kept.issuperset(users[x])})

    kept, moved = set(group.members), []
    fewest, best = written(kept), 0
    for node in reversed(group.members[1:]):
        if all(x in moved or groups.get(x) is later for x in users[node]):
            kept.remove(node)
            moved.append(node)
            if written(kept) < fewest:
                fewest, best = written(kept), len(moved)
    for node in moved[:best]:
        group.members.remove(node)
        later.members.insert(1, node)
        groups[node] = later


def find_groups(outputs: Sequence[Node], width: int) -> dict[Node, Group]:
    """The group of each node that has one.

    A node joins the latest group that it depends on, provided that its other inputs are ready
    before that group's kernel starts.
    """
    nodes, features = graph.per_call_nodes(outputs), graph.between_layers(outputs)
    groups: dict[Node, Group] = {}
    # For each node, the position in `nodes` where the latest group that it depends on starts.
    waits_for: dict[Node, int] = {}
    for position, node in enumerate(nodes):
        latest = max((waits_for.get(x, -1) for x in node.inputs), default=-1)
        waits_for[node] = latest
        if node.fixed:
            continue
        group = groups[nodes[latest]] if latest >= 0 else None
        if _starts_group(node, width):
            groups[node], waits_for[node] = Group([node], position), position
        elif group and (joining := _joining(node, group, groups, waits_for)):
            group.members += joining
            groups |= dict.fromkeys(joining, group)
        elif node in features and (group := _pass_over_map(node, position, groups, width)):
            groups[node], waits_for[node] = group, position

    users = graph.users_of(nodes, outputs)
    for group in dict.fromkeys(groups.values()):
        layer = group.layer
        if isinstance(layer.op, ops.NoLayer) or any(x.size != layer.size for x in group.members):
            continue
        readers = (groups[x] for node in group.members for x in users[node] if x in groups)
        for later in dict.fromkeys(x for x in readers if isinstance(x.layer.op, ops.NoLayer)):
            if (later.layer.size, later.layer.shape[-1]) == (layer.size, layer.shape[-1]):
                _defer_to_later_pass(group, later, groups, users)
    return groups
