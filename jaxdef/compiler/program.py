"""Runs the compiler's passes on a traced function, and holds the result as a `Program`."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxdef.compiler import graph, ops
from jaxdef.compiler.analysis.cost import PRODUCTS, estimate_flops, operations
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import machine, runtime
from jaxdef.compiler.passes.attention_operands import read_operands_in_place
from jaxdef.compiler.passes.bfloat16_maps import store_in_bfloat16
from jaxdef.compiler.passes.factor_gradients import factor_gradients
from jaxdef.compiler.passes.few_channels import widen_narrow_outputs
from jaxdef.compiler.passes.flatten_images import flatten_images
from jaxdef.compiler.passes.fold_normalisation import fold_normalisation
from jaxdef.compiler.passes.fusion import fuse
from jaxdef.compiler.passes.gathers import find_gathers
from jaxdef.compiler.passes.heads import spare_heads
from jaxdef.compiler.passes.image_arithmetic import fuse_image_arithmetic
from jaxdef.compiler.passes.in_place import reuse_buffers
from jaxdef.compiler.passes.pixel_sums import group_pixel_sums
from jaxdef.compiler.passes.simplify import simplify
from jaxdef.compiler.passes.unused_tokens import drop_unused_tokens
from jaxdef.compiler.precompute import Arrays, prepare, prepare_in_trace
from jaxdef.compiler.reading.reader import Reader
from jaxdef.core.interpreter import bodies
from jaxdef.core.runtime.threads import run_in_threads

# An element of XLA's arithmetic takes as long as about 100 of the kernels' flops.
_FLOPS_PER_ELEMENT_LEFT = 2000
# Two programs that are prepared side by side would otherwise both generate the kernels they share.
_generating = threading.Lock()


def _run_passes(
    traced: ClosedJaxpr,
    inputs: Sequence[Node],
    rewrite: bool,
    host: machine.Machine | None,
    training: bool,
    exact_forward: bool,
) -> tuple[Reader, list[Node]]:
    """The whole pipeline. Without a `host`, no kernels are used.

    Returns the reader, and the nodes of the side effects followed by those of the results.
    """
    reader = Reader(rewrite, host, training)
    results = reader.read(traced, inputs)
    # Nodes run in the order in which the outputs need them, so this keeps the effects in order.
    outputs = [*reader.effects, *results]
    if rewrite:
        outputs = simplify(outputs)
        outputs = factor_gradients(outputs)
        outputs = fold_normalisation(outputs)
    if host:
        outputs = drop_unused_tokens(outputs)
        outputs = read_operands_in_place(outputs)
        outputs = find_gathers(outputs, host.width)
        outputs = group_pixel_sums(outputs, host.width, training)
        outputs = widen_narrow_outputs(outputs, host.width)
        outputs = fuse(spare_heads(outputs) if host.bfloat16 else outputs, host, exact_forward)
        if host.bfloat16:
            outputs = store_in_bfloat16(outputs)
        if not (training or reader.effects):  # Merging work could change the effects' order.
            outputs = fuse_image_arithmetic(outputs, host, Reader(rewrite, None).read)
        outputs = flatten_images(outputs)
        outputs = reuse_buffers(outputs)
    return reader, outputs


def _nodes_to_precompute(outputs: Sequence[Node]) -> set[Node]:
    """The fixed nodes that come from arrays, or that a kernel reads.

    Literals and broadcasts are left in the program, where XLA need not write them to memory. An
    opaque operation is not an array: its `Result` nodes are precomputed in its place.
    """
    chosen: set[Node] = set()
    from_arrays: set[Node] = set()
    for node in graph.in_order(outputs):
        is_array = isinstance(node.op, ops.Weight | ops.Constant | ops.Precomputed)
        if node.fixed and (is_array or not from_arrays.isdisjoint(node.inputs)):
            from_arrays.add(node)
            if not isinstance(graph.skip_reshape(node).op, ops.Broadcast | ops.Opaque):
                chosen.add(node)
        elif isinstance(node.op, ops.KernelCall):
            chosen.update(x for x in node.inputs if x.fixed)
    return chosen


def _is_xla_convolution(node: Node) -> bool:
    """Whether XLA will run a convolution for this node, other than as a matrix product."""
    match node.op:
        case ops.Convolution(window):
            return window.taps > 1
        case ops.Opaque(equation):
            nested = (x for body in bodies(equation) for x in operations(body))
            return any(x.primitive.name == "conv_general_dilated" for x in (equation, *nested))
    return False


def _elements_left_to_xla(node: Node) -> float:
    """How many elements XLA computes for this node. A product or a loop counts as infinite."""
    match node.op:
        case ops.Convolution():
            return math.inf
        case ops.Opaque(equation):
            if bodies(equation) or equation.primitive.name in PRODUCTS:
                return math.inf
            return sum(getattr(x.aval, "size", 0) for x in equation.outvars)
        case ops.Result() | ops.Reshape() | ops.Broadcast():
            return 0
    return node.size


class Program:
    """A compiled `function(weights, *arguments)`, split into work done once and at each call.

    Call `prepared = program.prepare(weights)` once, and then `program(prepared, *arguments)` inside
    `jit`. Get one from `program_for`, which caches them.

    Args:
        traced: the function's jaxpr.
        weights: how many of the jaxpr's first inputs are weights.
        results: the pytree of the function's abstract results.
        rewrite: if false, no pass runs, and only closed-over arrays are turned into arguments.
        training: whether the function takes gradients for the weights.
        bfloat16: whether the kernels multiply in bfloat16, and keep their maps in it.
        exact_forward: whether `bfloat16` applies only to the backward pass.
        winograd: whether convolutions may use Winograd's method, whose weights take longer to pack.

    Attributes:
        flops: the estimated cost of one call.
        result_types: `results`, as given.
        leaves_convolutions_to_xla: whether XLA runs some convolution, which on a CPU is slow
            inside a loop.
        is_bound_by_kernels: whether XLA's own share of the time is no more than a few per cent.
    """

    _has_kernels = False
    """Whether its kernels have been generated."""

    def __init__(
        self,
        traced: ClosedJaxpr,
        weights: int,
        results: Any,
        rewrite: bool,
        training: bool = False,
        bfloat16: bool = False,
        exact_forward: bool = False,
        winograd: bool = True,
    ) -> None:
        inputs = [
            Node(
                ops.Weight(i) if i < weights else ops.Argument(i), (), x.shape, x.dtype, i < weights
            )
            for i, x in enumerate(traced.in_avals)
        ]
        host = machine.host_with_room() if rewrite else None
        host = host and host._replace(bfloat16=bfloat16, winograd=winograd)
        try:
            reader, outputs = _run_passes(traced, inputs, rewrite, host, training, exact_forward)
        except OverflowError:  # Planning a kernel met an offset beyond 32 bits, so use no kernels.
            reader, outputs = _run_passes(traced, inputs, rewrite, None, training, exact_forward)
        precomputed = _nodes_to_precompute(outputs)
        nodes = graph.in_order(outputs, stop=lambda node: node in precomputed)
        self._prepared = [x for x in nodes if x in precomputed]
        self._steps = [x for x in nodes if not (x in precomputed or isinstance(x.op, ops.Argument))]
        self._arguments = inputs[weights:]
        self._constants = reader.constants
        self._outputs = outputs[len(reader.effects) :]
        self._structure = jax.tree.structure(results)
        self.flops = estimate_flops(traced.jaxpr)
        self.result_types = results
        self.leaves_convolutions_to_xla = any(map(_is_xla_convolution, self._steps))
        left = sum(map(_elements_left_to_xla, self._steps))
        self.is_bound_by_kernels = left * _FLOPS_PER_ELEMENT_LEFT < self.flops

    def prepare(self, weights: Any) -> list[jax.Array]:
        """Compute all that depends only on the weights. Call it outside `jit`."""
        arrays = Arrays(self._constants, jax.tree.leaves(weights))
        tasks: list[Callable[[], Any]] = [functools.partial(prepare, self._prepared, arrays)]
        if not self._has_kernels:  # LLVM compiles them while NumPy packs the weights.
            tasks.append(self._generate_kernels)
        return run_in_threads(tasks)[0]

    def _generate_kernels(self) -> None:
        calls = [x.op for x in self._steps if isinstance(x.op, ops.KernelCall)]
        with _generating:
            handlers = [x.plan.handler(x.machine, x.epilogue) for x in calls]
        runtime.register(handlers)
        self._has_kernels = True

    def prepare_in_trace(self, weights: Any) -> list[jax.Array]:
        """As `prepare`, but inside `jit`, where the weights may be tracers."""
        return prepare_in_trace(self._prepared, Arrays(self._constants, jax.tree.leaves(weights)))

    def __call__(self, prepared: Sequence[jax.Array], *arguments: Any) -> Any:
        """The function's results. Call it inside `jit`. It cannot be differentiated or vmapped."""
        if not self._has_kernels:
            self._generate_kernels()
        values = dict(zip(self._prepared, prepared, strict=True))
        values |= zip(self._arguments, jax.tree.leaves(arguments), strict=True)
        for node in self._steps:
            values[node] = node.op.run(*(values[x] for x in node.inputs))
        return jax.tree.unflatten(self._structure, [values[x] for x in self._outputs])


# Programs by jaxpr, and then by their options. With the jaxpr as a weak key, JAX's cache decides
# when to trace again, and `jax.clear_caches` frees the programs.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()


def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """An array's shape and dtype alone, so that weak types and shardings cause no retrace."""
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct | jax.core.ShapedArray)
    aval = leaf if is_abstract else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def traced_program(
    function: Callable[..., Any],
    weights: Any,
    *arguments: Any,
    rewrite: bool = True,
    **options: bool,
) -> Program:
    """The `Program` of `function(weights, *arguments)`, traced in full float32.

    Only the shapes and types of `weights` and `arguments` are read. If `rewrite` is false, the
    operations stay as they are, and only closed-over arrays are turned into arguments. The other
    `options` are those of `Program`, and all share one trace.
    """
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(function).trace(*jax.tree.map(type_of, (weights, *arguments)))
    known = _programs.setdefault(traced.jaxpr.jaxpr, {})
    key = rewrite, *sorted(options.items())
    if key not in known:
        count = len(jax.tree.leaves(weights))
        known[key] = Program(traced.jaxpr, count, traced.out_info, rewrite, **options)
    return known[key]


def run_training_step(function: Callable[..., Any], weights: Any, *arguments: Any) -> Any:
    """Run `function(weights, *arguments)`, which takes gradients for the weights, on the kernels.

    Call it inside `jit`. The weights change at every step, so they are packed at every step. Where
    there are no kernels, the function is simply called.
    """
    if not machine.has_cpu_kernels():
        return function(weights, *arguments)
    traced = jax.jit(function).trace(*jax.tree.map(type_of, (weights, *arguments)))
    count = len(jax.tree.leaves(weights))
    program = Program(traced.jaxpr, count, traced.out_info, rewrite=True, training=True)
    return program(program.prepare_in_trace(weights), *arguments)
