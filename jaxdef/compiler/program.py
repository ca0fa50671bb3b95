"""A function of weights and other arguments, split into work done once and work done each call."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxdef.compiler import graph
from jaxdef.compiler.cost import estimate_flops, operations
from jaxdef.compiler.folding import factor_gradients, fold_normalisation
from jaxdef.compiler.fusion import fuse
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import machine
from jaxdef.compiler.overwriting import overwrite_operands
from jaxdef.compiler.preparing import prepare, prepare_in_trace
from jaxdef.compiler.reading import Reader
from jaxdef.compiler.sums import gather_sums
from jaxdef.compiler.thin import block_thin_outputs, flatten_images
from jaxdef.core.backend import compiled
from jaxdef.core.rewrite import bodies

_SOURCES = "weight", "constant", "host"


def _hoisted(outputs: Sequence[Node]) -> set[Node]:
    """What to compute beforehand. Literals and broadcasts cost less inside the program."""
    found: set[Node] = set()
    from_arrays: set[Node] = set()
    for node in graph.in_order(outputs):
        if node.fixed and (node.op in _SOURCES or not from_arrays.isdisjoint(node.inputs)):
            from_arrays.add(node)
            if graph.unreshaped(node).op not in ("broadcast", "opaque"):
                found.add(node)
        elif node.op == "kernel":
            found.update(x for x in node.inputs if x.fixed)
    return found


def _convolves(node: Node) -> bool:
    if node.op != "opaque":
        return node.op == "convolution" and node.params.window.taps > 1
    inner = (x for jaxpr in bodies(node.params) for x in operations(jaxpr))
    return any(x.primitive.name == "conv_general_dilated" for x in (node.params, *inner))


def _as_graph(
    traced: ClosedJaxpr,
    inputs: Sequence[Node],
    rewrite: bool,
    host: machine.Machine | None,
    training: bool,
) -> tuple[Reader, list[Node]]:
    """The reader, and the nodes of its effects followed by those of the results."""
    reader = Reader(rewrite, host, training)
    returned = reader.read(traced, inputs)
    # Nodes run in the order in which these need them, and effects must keep theirs.
    outputs = [*reader.effects, *returned]
    if rewrite:
        outputs = fold_normalisation(factor_gradients(outputs))
    if host and training:
        outputs = gather_sums(outputs)
    if host:
        outputs = flatten_images(fuse(block_thin_outputs(outputs, host.width), host))
        overwrite_operands(outputs)
    return reader, outputs


class Program:
    """`function(weights, *arguments)`, as `prepare(weights)` and then `program(prepared, ...)`."""

    def __init__(
        self, traced: ClosedJaxpr, weights: int, results: Any, rewrite: bool, training: bool = False
    ) -> None:
        inputs = [
            Node(
                "weight" if i < weights else "argument", (), x.shape, x.dtype, None, i, i < weights
            )
            for i, x in enumerate(traced.in_avals)
        ]
        host = machine.host_with_room() if rewrite else None
        try:
            reader, outputs = _as_graph(traced, inputs, rewrite, host, training)
        except OverflowError:  # An offset that only a kernel's plan shows, as into packed weights.
            reader, outputs = _as_graph(traced, inputs, rewrite, None, training)
        self.flops = estimate_flops(traced.jaxpr)
        hoisted = _hoisted(outputs)
        nodes = graph.in_order(outputs, hoisted.__contains__)
        self._prepared = [node for node in nodes if node in hoisted]
        self._steps = [node for node in nodes if node not in hoisted and node.op != "argument"]
        self._arguments, self._constants = inputs[weights:], reader.constants
        self._outputs, self._results = outputs[len(reader.effects) :], jax.tree.structure(results)
        self.result_types = results
        self.leaves_convolutions_to_xla = any(map(_convolves, self._steps))

    def prepare(self, weights: Any) -> list[jax.Array]:
        """Call this from the host, with the weights' values."""
        arrays = {"weight": jax.tree.leaves(weights), "constant": self._constants}
        return prepare(self._prepared, arrays)  # type: ignore[arg-type]

    def prepare_in_trace(self, weights: Any) -> list[jax.Array]:
        """The same values, computed by the program that is being traced."""
        arrays = {"weight": jax.tree.leaves(weights), "constant": self._constants}
        return prepare_in_trace(self._prepared, arrays)  # type: ignore[arg-type]

    def __call__(self, prepared: Sequence[jax.Array], *arguments: Any) -> Any:
        """Call this inside `jit`. It cannot be differentiated or vmapped."""
        values = dict(zip(self._prepared, prepared, strict=True))
        values |= zip(self._arguments, jax.tree.leaves(arguments), strict=True)
        for node in self._steps:
            values[node] = node.run(*(values[x] for x in node.inputs))
        return jax.tree.unflatten(self._results, [values[x] for x in self._outputs])


# By their traces, so that JAX decides when to trace again, and `jax.clear_caches` frees them.
_programs: weakref.WeakKeyDictionary[Any, dict[bool, Program]] = weakref.WeakKeyDictionary()


def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = (
        leaf if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(leaf)
    )
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def program_for(
    function: Callable[..., Any], weights: Any, *arguments: Any, rewrite: bool = True
) -> Program:
    """The program for arguments of these shapes, in full float32.

    With no `rewrite` the operations stay as they are, and only closed-over arrays are hoisted.
    """
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(function).trace(*jax.tree.map(type_of, (weights, *arguments)))
    known = _programs.setdefault(traced.jaxpr.jaxpr, {})
    if rewrite not in known:
        count = len(jax.tree.leaves(weights))
        known[rewrite] = Program(traced.jaxpr, count, traced.out_info, rewrite)
    return known[rewrite]


def run_training_step(function: Callable[..., Any], weights: Any, *arguments: Any) -> Any:
    """`function(weights, *arguments)` inside `jit`, where it takes gradients for the weights."""
    if not machine.host():
        return function(weights, *arguments)
    traced = jax.jit(function).trace(*jax.tree.map(type_of, (weights, *arguments)))
    program = Program(traced.jaxpr, len(jax.tree.leaves(weights)), traced.out_info, True, True)
    return program(program.prepare_in_trace(weights), *arguments)


@functools.partial(compiled, hot=True, static_argnums=0)
def _run(program: Program, prepared: Sequence[jax.Array], arguments: Any) -> Any:
    return program(prepared, *arguments)


def optimised(function: Callable[..., Any], *, rewrite: bool = True) -> Callable[..., Any]:
    """Like `jit`, for a `function(weights, *arguments)` that is called from the host."""

    def call(weights: Any, *arguments: Any) -> Any:
        program = program_for(function, weights, *arguments, rewrite=rewrite)
        return _run(program, program.prepare(weights), arguments)

    return call
