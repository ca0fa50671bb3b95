"""Stores the maps between kernels in bfloat16, which halves the traffic to memory.

A kernel's result is rounded if only kernels read it, and all of them can read bfloat16. A product
in bfloat16 needs its input rounded in any case. So if others need that input in float32, the kernel
that makes it writes both forms, and if XLA makes it, XLA converts it.
"""

import dataclasses
import operator
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node, skip_reshape
from jaxdef.compiler.kernels.epilogue import Apply
from jaxdef.compiler.kernels.plan import Partial
from jaxdef.compiler.kernels.runtime import FIRST_INPUT, Header
from jaxdef.compiler.windows import FEW_CHANNELS

_BFLOAT16 = np.dtype(jnp.bfloat16)
_ROUND = ops.Elementwise("round_to_bfloat16", operator.methodcaller("astype", _BFLOAT16))

# One result of a kernel: the node of the call, and the result's index.
_Map = tuple[Node, int]


def _settings(call: Node) -> tuple[Header, np.ndarray]:
    """The header of a call's settings, and the rest of them."""
    settings, length = call.inputs[0].op.run(), len(Header._fields)
    return Header(*settings[:length].tolist()), settings[length:]


def _as_map(node: Node) -> _Map | None:
    """The float32 result of a kernel that the node holds, unless that is an image."""
    match skip_reshape(node):
        case Node(ops.Result(index), [Node(ops.KernelCall()) as call], shape, dtype):
            if dtype == np.float32 and shape[-1] > FEW_CHANNELS:
                return call, index
    return None


def _required(op: ops.KernelCall) -> set[int]:
    """The indices of the buffers that the kernel reads only in bfloat16."""
    return {FIRST_INPUT + x for x in op.plan.must_round}


def _allowed(call: Node) -> set[int]:
    """The indices of the buffers that the call can read in bfloat16."""
    op = call.op
    assert isinstance(op, ops.KernelCall)
    if not op.machine.bfloat16:
        return set()
    # The gradient of a maximum tests two values for equality, which rounding one would undo.
    tests = (x for x in op.epilogue.steps if isinstance(x, Apply) and x.name == "eq")
    compared = {number - 1 for test in tests for number in test.inputs}
    operands = (i for i, x in enumerate(op.epilogue.operands) if x.per_pixel and i not in compared)
    sources = _settings(call)[0].sources
    numbers = *op.plan.may_round, *op.plan.must_round, *(sources + i for i in operands)
    return {FIRST_INPUT + x for x in numbers}


def _reads(nodes: Sequence[Node], outputs: Sequence[Node]) -> Iterator[tuple[Node, bool, bool]]:
    """For each read of an array: its node, whether it may be rounded, and whether it must be."""
    for node in nodes:
        if isinstance(node.op, ops.KernelCall):
            allowed, required = _allowed(node), _required(node.op)
            yield from ((x, i in allowed, i in required) for i, x in enumerate(node.inputs))
        elif not isinstance(node.op, ops.Reshape):
            yield from ((x, False, False) for x in node.inputs)
    yield from ((x, False, False) for x in outputs)


def _rounded_places(outputs: Sequence[Node]) -> dict[_Map, int]:
    """For each map that gets a bfloat16 form, the index of that form among its kernel's results."""
    nodes = graph.per_call_nodes(outputs)
    reads = [(_as_map(x), may, must) for x, may, must in _reads(nodes, outputs)]
    in_float32 = {found for found, may, _ in reads if not may}
    places = {found: found[1] for found, _, _ in reads if found and found not in in_float32}
    results: dict[Node, int] = {}
    for found, _, must in reads:
        if found and must and found not in places:
            call = found[0]
            assert isinstance(call.op, ops.KernelCall)
            places[found] = results.get(call, len(call.op.results))
            results[call] = places[found] + 1
    return places


def _retyped(call: Node, inputs: list[Node], places: dict[int, int], rounded: set[int]) -> Node:
    """The call on these inputs, of which those in `rounded` are in bfloat16.

    `places` maps each result that gets a bfloat16 form to the index of that form.
    """
    op, (header, rest) = call.op, _settings(call)
    assert isinstance(op, ops.KernelCall)
    results, values = dict(enumerate(op.results)), dict(enumerate(op.epilogue.outputs))
    for index, place in sorted(places.items(), key=lambda item: item[1]):
        results[place], values[place] = (op.results[index][0], _BFLOAT16), values[index]
    operands = enumerate(op.epilogue.operands, FIRST_INPUT + header.sources)
    epilogue = op.epilogue._replace(
        operands=tuple(x._replace(rounded=i in rounded) for i, x in operands),
        outputs=tuple(values.values()),
        rounded=tuple(sorted(places.values())),
    )
    plan = op.plan.reading_rounded(
        tuple(x for x in op.plan.may_round if FIRST_INPUT + x in rounded)
    )
    halves = rounded | {len(inputs) + x for x in places.values()}
    header = header._replace(
        operand_bytes=2 if header.prefetched_operand in halves else 4,
        output_bytes=2 if header.first_output in halves else 4,
    )
    settings = np.concatenate([np.array(header, np.int32), rest])
    table = graph.precomputed(Partial(np.frombuffer, (settings.tobytes(), np.int32)))
    reusable = op.reusable
    if reusable and inputs[reusable[0]].dtype != results[reusable[1]][1]:
        reusable = None
    op = dataclasses.replace(
        op, plan=plan, epilogue=epilogue, results=[*results.values()], reusable=reusable
    )
    return dataclasses.replace(call, op=op, inputs=(table, *inputs[1:]))


def store_in_bfloat16(outputs: Sequence[Node]) -> list[Node]:
    """Round the maps that only kernels read, and give each product its input in bfloat16."""
    places = _rounded_places(outputs)
    calls: dict[Node, Node] = {}
    forms: dict[_Map | Node, Node] = {}

    def in_bfloat16(old: Node, new: Node) -> Node:
        found, source = _as_map(old), skip_reshape(new)
        key = found or source
        if key not in forms and found:
            forms[key] = graph.result(calls[found[0]], places[found], source.shape, _BFLOAT16)
        elif key not in forms:
            forms[key] = graph.apply(_ROUND, [source], source.shape, _BFLOAT16)
        return graph.reshape(forms[key], new.shape)

    def rule(old: Node, new: Node) -> Node:
        if not isinstance(new.op, ops.KernelCall):
            return new
        available = {i for i in _allowed(old) if _as_map(old.inputs[i]) in places}
        rounded = available | _required(new.op)
        pairs = enumerate(zip(old.inputs, new.inputs, strict=True))
        inputs = [in_bfloat16(*pair) if i in rounded else pair[1] for i, pair in pairs]
        own = {i: places[old, i] for i in range(len(new.op.results)) if (old, i) in places}
        calls[old] = _retyped(new, inputs, own, rounded) if own or rounded else new
        return calls[old]

    return graph.rebuild(outputs, rule)
