"""Replaces each layer, together with the elementwise operations after it, by one kernel call.

The kernel applies those operations to each tile of its result while that is still in the cache, so
a bias, an activation or a residual sum costs no pass of its own over memory.
"""

from collections.abc import Sequence

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.limits import is_map
from jaxdef.compiler.passes.epilogues import as_epilogue
from jaxdef.compiler.passes.grouping import Group, find_groups
from jaxdef.compiler.passes.lowering import lower_layer, lower_pixel_sums, lower_weight_gradient


def _lower_group(
    group: Group, written: list[Node], replaced: dict[Node, Node], machine: Machine, rough: bool
) -> dict[Node, Node]:
    """The replacement of each `written` member. `replaced` holds those of the group's inputs."""
    members: dict[Node, Node] = {}
    for node in group.members:
        members[node] = node.with_inputs([members.get(x) or replaced[x] for x in node.inputs])
    layer = members[group.layer]
    match layer.op:
        case ops.PixelSums() as op:
            return {group.layer: lower_pixel_sums(machine, layer, op)}
        case ops.WeightGradient(window):
            return {group.layer: lower_weight_gradient(machine, layer, window)}
    epilogue, operands, indices = as_epilogue([*members.values()], [members[x] for x in written])
    dtypes = {index: node.dtype for index, node in zip(indices, written, strict=True)}
    results = lower_layer(
        machine, layer, epilogue._replace(rough=rough), operands, [*dtypes.values()]
    )
    return {x: graph.reshape(results[i], x.shape) for x, i in zip(written, indices, strict=True)}


def _backward_pass(outputs: Sequence[Node]) -> set[Node]:
    """The layers' gradients, and all that is computed from them."""
    found: set[Node] = set()
    for node in graph.per_call_nodes(outputs):
        is_gradient = isinstance(node.op, ops.Convolution) and node.op.is_gradient
        if is_gradient or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def fuse(outputs: Sequence[Node], machine: Machine, exact_forward: bool = False) -> list[Node]:
    """Group the nodes, and lower each group. Nodes outside all groups are left for XLA.

    With `exact_forward`, only the backward pass may use bfloat16. Such a program only tests that
    pass, so its other kernels are brief.
    """
    backward = _backward_pass(outputs)
    groups, features = find_groups(outputs, machine.width), graph.between_layers(outputs)
    users = graph.users_of(graph.per_call_nodes(outputs), outputs)
    replaced: dict[Node, Node] = {}

    def copy_up_to(target: Node) -> None:
        """Rebuild the nodes between the groups that are already lowered and `target`."""
        for node in graph.in_order([target], stop=lambda x: x.fixed or x in replaced):
            if node.fixed:
                replaced[node] = node
            elif node not in replaced:
                replaced[node] = node.with_inputs([replaced[x] for x in node.inputs])

    def is_outside(node: Node | None, group: Group) -> bool:
        return node is None or groups.get(node) is not group

    for group in sorted(set(groups.values()), key=lambda x: x.position):
        for source in (x for node in group.members for x in node.inputs):
            if is_outside(source, group):
                copy_up_to(source)
        written = [x for x in group.members if any(is_outside(user, group) for user in users[x])]
        is_hidden = is_map(group.layer.shape, machine.width) and group.members[-1] in features
        is_exact = exact_forward and backward.isdisjoint(group.members)
        own = machine._replace(bfloat16=False, brief=True) if is_exact else machine
        replaced.update(_lower_group(group, written, replaced, own, own.bfloat16 and is_hidden))
    for output in outputs:
        copy_up_to(output)
    return [replaced[output] for output in outputs]
