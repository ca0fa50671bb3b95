"""Gives the attack's own arithmetic, such as its steps, norms and projections, to a few kernels.

XLA makes a loop over all the images for nearly each such operation. Beside a small model, those
loops take longer than its layers, both to compile and to run. Here each stretch of that work, from
one operation that the `per_image` kernel cannot do to the next, becomes one call of it.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import per_image
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.per_image import Routine, Step
from jaxdef.compiler.kernels.per_image_functions import REDUCTIONS
from jaxdef.compiler.kernels.plan import Partial
from jaxdef.compiler.passes.routines import Batch, Builder, Read, as_step
from jaxdef.compiler.windows import FEW_CHANNELS

# XLA keeps images of fewer values, and stretches of fewer operations on rows with no reduction.
_LEAST_VALUES, _LEAST_OPERATIONS = 512, 4


def _batch_of(nodes: Sequence[Node]) -> Batch | None:
    """The first batch of images among the program's arguments."""
    arguments = {x.op.index: x for x in nodes if isinstance(x.op, ops.Argument)}
    for _, x in sorted(arguments.items()):
        is_batch = len(x.shape) == 4 and x.shape[-1] <= FEW_CHANNELS and x.size > 0
        if is_batch and x.size // x.shape[0] >= _LEAST_VALUES:
            return Batch(x.shape[0], x.size // x.shape[0])
    return None


def _members(
    batch: Batch, nodes: Sequence[Node], outputs: Sequence[Node], read: Read
) -> dict[Node, Step]:
    """The nodes for the kernels: the work on rows, and the scalars that lie between such work."""
    users = graph.users_of(nodes, outputs)
    steps: dict[Node, Step] = {}
    for node in nodes:
        if node.fixed or not (step := as_step(batch, node, read)):
            continue
        if step.name == "while":
            fits = any(batch.length(x) > 1 for x in node.inputs)
            fits &= all(x and x.size == batch.images for x in users[node])
        else:
            fits = step.length > 1 or any(batch.origin(x) in steps for x in node.inputs)
        if fits:
            steps[node] = step
    needed: set[Node] = set()
    for node, step in reversed(steps.items()):
        if node in needed or step.length > 1 or step.name in ("while", "carried"):
            needed.update([node, *map(batch.origin, node.inputs)])
    return {node: step for node, step in steps.items() if node in needed}


def _stretches(
    sources: dict[Node, list[Node]], members: dict[Node, Step], outputs: Sequence[Node]
) -> tuple[list[list[Node]], set[Node]]:
    """The members of each call, in the order of the calls, and those that others read.

    Each member joins the last call that it can, so that few rows are written for a later one.
    """
    calls_after = dict.fromkeys(outputs, 0)
    for node in (x for x in reversed(sources) if x in calls_after):
        for source in sources[node]:
            count = calls_after[node] + (node in members and source not in members)
            calls_after[source] = max(calls_after.get(source, 0), count)
    calls, written = defaultdict(list), set(outputs)
    for node, step in members.items():
        if step.name == "carried":
            calls_after[node] = calls_after[node.inputs[0]]
        calls[calls_after[node]].append(node)
    for node, count in calls_after.items():
        written.update(x for x in sources[node] if node not in members or calls_after[x] != count)
    return [calls[count] for count in sorted(calls, reverse=True)], written


def _is_worth_a_call(steps: list[Step]) -> bool:
    reduces = any(x.name == "while" or x.name in REDUCTIONS for x in steps)
    return reduces or sum(x.is_row for x in steps) >= _LEAST_OPERATIONS


def _call(
    machine: Machine, batch: Batch, routine: Routine, inputs: list[Node], results: list[Node]
) -> list[Node]:
    """The results of a kernel call that runs the routine."""
    plan = per_image.plan(machine, batch.images, routine)
    settings = plan.settings(machine, [], len(inputs), batch.values)
    tables = Partial(np.frombuffer, (settings.tobytes(), np.int32)), plan.table
    op = ops.KernelCall(plan, machine, Epilogue(), [(x.shape, x.dtype) for x in results])
    call = Node(op, (*map(graph.precomputed, tables), *inputs), shape=(), dtype=None)
    return [graph.result(call, i, x.shape, x.dtype) for i, x in enumerate(results)]


def fuse_image_arithmetic(outputs: Sequence[Node], machine: Machine, read: Read) -> list[Node]:
    """Replace each stretch of arithmetic on images by a kernel call. `read` opens loops."""
    nodes = graph.per_call_nodes(outputs)
    if (batch := _batch_of(nodes)) is None:
        return list(outputs)
    members = _members(batch, nodes, outputs, read)
    sources = {
        x: [] if x.fixed else [batch.origin(y) if x in members else y for y in x.inputs]
        for x in nodes
    }
    stretches, written = _stretches(defaultdict(list, sources), members, outputs)
    replaced: dict[Node, Node] = {}

    def rebuilt(target: Node) -> Node:
        for node in graph.in_order([target], stop=lambda x: x.fixed or x in replaced):
            if node not in replaced:
                inputs = node.inputs if node.fixed else [replaced[x] for x in node.inputs]
                replaced[node] = node.with_inputs(inputs)
        return replaced[target]

    for stretch in stretches:
        if not _is_worth_a_call([members[x] for x in stretch]):
            continue
        builder = Builder(batch)
        for node in stretch:
            builder.add(node, members[node])
        wanted = [x for x in stretch if x in written]
        distinct = {builder.number_of(x): x for x in wanted}
        inputs = [batch.shared_row(x) or x for x in map(rebuilt, builder.inputs)]
        routine = Routine(tuple(builder.steps), tuple(distinct))
        results = _call(machine, batch, routine, inputs, [*distinct.values()])
        by_number = dict(zip(distinct, results, strict=True))
        replaced |= {x: graph.reshape(by_number[builder.number_of(x)], x.shape) for x in wanted}
    return [*map(rebuilt, outputs)]
