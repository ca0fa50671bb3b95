"""Walks a jaxpr, and builds the graph's nodes by a table of rules.

A rule takes an equation and a `View` of each input, and returns the views of its results. If there
is no rule, or the rule returns None, the equation becomes an `Opaque` node, which runs unchanged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.compiler import graph, ops
from jaxdef.compiler.channels_last import perform_channels_last
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.reading import layers, random_bits
from jaxdef.compiler.reading.views import View, dominant_layout
from jaxdef.core.interpreter import bodies, interpret, perform

_Rule = Callable[..., View | list[View] | None]

_ELEMENTWISE = (
    *("add", "add_any", "sub", "mul", "div", "neg", "max", "min", "clamp", "abs", "sign"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("logistic", "tanh", "erf", "erfc", "sin", "cos", "floor", "ceil", "round", "is_finite"),
    *("gt", "ge", "lt", "le", "eq", "ne", "and", "or", "not", "select_n", "convert_element_type"),
    *("erf_inv", "one_minus_square", "xor", "shift_right_logical", "bitcast_convert_type"),
)
_REDUCTIONS = "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"
# All derivatives have been taken by now, so these calls are inlined and these markers dropped.
_CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
_IDENTITIES = "stop_gradient", "copy", "copy_p", "name"


def _result_types(equation: JaxprEqn) -> list[Any]:
    return [variable.aval for variable in equation.outvars]


def _elementwise_name(equation: JaxprEqn, input_dtype: Any, result_dtype: Any) -> str:
    """The primitive's name, or that of a special case which the passes and kernels know."""
    match equation.primitive.name, equation.params:
        case "add_any", _:
            return "add"
        case "integer_pow", {"y": 2}:
            return "square"
        case "integer_pow", {"y": 3}:
            return "cube"
        case "convert_element_type", _ if (input_dtype, result_dtype) == (bool, np.float32):
            return "bool_to_float"
    return equation.primitive.name


def _all_results(run: Callable[..., list[Any]], equation: JaxprEqn, *values: Any) -> list[Any]:
    return run(equation, values)


def _only_result(equation: JaxprEqn, *values: Any) -> Any:
    return perform(equation, values)[0]


def _elementwise(equation: JaxprEqn, *inputs: View) -> View | None:
    (result,) = _result_types(equation)
    primitive, input_dtype = equation.primitive.name, inputs[0].node.dtype
    if primitive == "bitcast_convert_type" and result.shape != inputs[0].shape:
        return None
    # The passes assume that arithmetic keeps its operands' type, which `out_dtype` may change.
    if "out_dtype" in equation.params and any(x.node.dtype != result.dtype for x in inputs):
        return None
    if primitive == "convert_element_type" and input_dtype == result.dtype:
        return inputs[0]
    # Compute only along the axes on which some input varies. The result repeats along the others.
    order = list(dominant_layout(inputs).stored)
    varying = {axis for x in inputs for axis in x.stored}
    if len(varying) > len(order):
        order = sorted(varying)
    nodes = [x.as_node(order, result.shape) for x in inputs]
    op = ops.Elementwise(
        _elementwise_name(equation, input_dtype, result.dtype),
        partial(_only_result, equation),
        tuple(equation.params.items()),
    )
    return View(graph.apply(op, nodes, nodes[0].shape, result.dtype), result.shape, tuple(order))


def _reduce(equation: JaxprEqn, x: View) -> View:
    order, reduced = x.order(), equation.params["axes"]
    axes = sorted(map(order.index, reduced))
    node = graph.reduce(equation.primitive.name, x.as_node(order), axes)
    kept = [axis for axis in order if axis not in reduced]
    return View.of(node, [sorted(kept).index(axis) for axis in kept])


def _sliced(x: View, starts: Any, stops: Any, steps: Any = None) -> View:
    order = x.order()
    steps = steps or [1] * len(order)
    bounds = (tuple(int(bound[axis]) for axis in order) for bound in (starts, stops, steps))
    return View.of(graph.sliced(x.as_node(order), *bounds), order)


def _slice(equation: JaxprEqn, x: View) -> View:
    params = equation.params
    return _sliced(x, params["start_indices"], params["limit_indices"], params["strides"])


def _split(equation: JaxprEqn, x: View) -> list[View]:
    axis = equation.params["axis"]
    starts, stops, parts = [0] * len(x.shape), list(x.shape), []
    for size in equation.params["sizes"]:
        stops[axis] = starts[axis] + size
        parts.append(_sliced(x, starts, stops))
        starts[axis] += size
    return parts


def _pad(equation: JaxprEqn, x: View, value: View) -> View:
    order = x.order()
    edges: Any = tuple(tuple(map(int, equation.params["padding_config"][i])) for i in order)
    return View.of(graph.pad(x.as_node(order), value.as_node(), edges), order)


def _concatenate(equation: JaxprEqn, *inputs: View) -> View:
    order = dominant_layout(inputs).order()
    axis = order.index(equation.params["dimension"])
    return View.of(graph.concatenate([x.as_node(order) for x in inputs], axis), order)


def _reverse(equation: JaxprEqn, x: View) -> View:
    order = x.order()
    node = x.as_node(order)
    op = ops.Reverse(tuple(map(order.index, equation.params["dimensions"])))
    return View.of(graph.apply(op, [node], node.shape), order)


def _transpose(equation: JaxprEqn, x: View) -> View:
    destinations = np.argsort(equation.params["permutation"]).tolist()
    return x.with_axes_moved(destinations, _result_types(equation)[0].shape)


def _broadcast(equation: JaxprEqn, x: View) -> View:
    destinations = equation.params["broadcast_dimensions"]
    return x.with_axes_moved(destinations, _result_types(equation)[0].shape)


def _reshape(equation: JaxprEqn, x: View) -> View | None:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        return None  # It also transposes.
    return x.reshaped(_result_types(equation)[0].shape)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(_IDENTITIES, lambda _, x: x),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "transpose": _transpose,
}


def _layer_rules(has_kernels: bool, training: bool, backward: bool) -> dict[str, _Rule]:
    """The rules for float32 layers. Without kernels, only those whose nodes XLA can run."""
    if not has_kernels:
        return {"conv_general_dilated": layers.read_convolution, "dot_general": layers.read_dense}
    convolution = partial(layers.read_convolution, backward=backward)
    return {
        "conv_general_dilated": layers.read_weight_gradient if training else convolution,
        "dot_general": partial(layers.read_matmul, backward=backward),
        **dict.fromkeys(layers.POOLS, layers.read_pool),
    }


def _is_backward(calls: Sequence[JaxprEqn]) -> bool:
    """Whether JAX made the last equation by transposing. The others are the calls around it.

    A checkpoint repeats part of the forward pass during the backward one, which does not count.
    """
    scopes = "/".join(str(x.source_info.name_stack) for x in calls)
    return "transpose(" in scopes and "rematted_computation" not in scopes


def _plain_body(equation: JaxprEqn) -> Any:
    """The body of a call with a custom derivative.

    From JAX 0.12 on, GELU's derivative takes exp(−x²) by splitting the bits of x, which no kernel
    can do. The plain formula replaces that.
    """
    body = equation.params["call_jaxpr"]
    is_gaussian = getattr(body, "jaxpr", body).debug_info.func_name == "exp_neg_sq"
    if not is_gaussian or len(equation.invars) != 1:
        return body
    (result,) = _result_types(equation)
    x = jax.ShapeDtypeStruct(result.shape, result.dtype)
    return jax.make_jaxpr(lambda x: jax.lax.exp(-jax.lax.square(x)))(x)


def _is_plain_array(aval: Any) -> bool:
    """False for keys, tokens, references, float0 and empty arrays, to which no rule applies."""
    dtype = getattr(aval, "dtype", jax.dtypes.float0)
    special = dtype == jax.dtypes.float0 or jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    return not special and aval.size > 0 and not isinstance(aval, jax.ref.AbstractRef)


class Reader:
    """Reads one jaxpr.

    Args:
        rewrite: if false, no rule is used, and every equation becomes an opaque node.
        machine: the processor whose kernels will run the layers, or None for XLA.
        training: whether to recognise the gradients of convolutions for their weights.
    """

    def __init__(self, rewrite: bool, machine: Machine | None, training: bool = False) -> None:
        self._rewrite, self._machine = rewrite, machine
        self._rules = _RULES if rewrite else {}
        self._forward_rules, self._backward_rules = (
            _layer_rules(machine is not None, training, x) if rewrite else {} for x in (False, True)
        )
        self.effects: list[Node] = []
        """Operations that must run even if nothing uses their results."""
        self.constants: list[Any] = []
        """The arrays that the function closes over, by the index of their `Constant` nodes."""

    def read(self, traced: ClosedJaxpr, inputs: Sequence[Node]) -> list[Node]:
        """The nodes of the jaxpr's results, given those of its inputs."""
        return [view.as_node() for view in self._read_body(traced, [*map(View.of, inputs)], ())]

    def _read_body(self, body: Any, inputs: list[View], calls: tuple[JaxprEqn, ...]) -> list[View]:
        """Read a jaxpr that lies inside these calls."""

        def inside(step: Any, call: JaxprEqn) -> Any:
            return partial(self._read_equation, (*step.args[0], call))

        step = partial(self._read_equation, calls)
        return interpret(body, inputs, step, self._read_constant, inside)

    def _read_constant(self, value: Any) -> View:
        aval = jax.typeof(value)
        if isinstance(aval, jax.ref.AbstractRef):
            return View.of(Node(ops.Reference(value), (), aval.shape, aval.dtype))
        if _is_plain_array(aval) and aval.size == 1 and not isinstance(value, jax.core.Tracer):
            return View.of(graph.literal(value, aval.dtype))
        op = ops.Constant(len(self.constants))
        self.constants.append(value)
        return View.of(Node(op, (), aval.shape, aval.dtype, fixed=True))

    def _read_equation(
        self, calls: tuple[JaxprEqn, ...], equation: JaxprEqn, inputs: list[View]
    ) -> list[View]:
        name = equation.primitive.name
        if name in _CUSTOM_DERIVATIVES:
            body = _plain_body(equation) if self._machine else equation.params["call_jaxpr"]
            return self._read_body(body, inputs, (*calls, equation))
        avals: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        is_plain = all(map(_is_plain_array, avals))
        found = None
        if is_plain and name in self._rules:
            found = self._rules[name](equation, *inputs)
        elif is_plain and name in self._forward_rules:
            # A product of weights alone is precomputed, and needs no kernel.
            is_fixed = all(x.node.fixed for x in inputs)
            if all(x.dtype == np.float32 for x in avals) and not is_fixed:
                is_backward = _is_backward((*calls, equation))
                rules = self._backward_rules if is_backward else self._forward_rules
                found = rules[name](equation, *inputs)
        if found is None:
            return self._read_opaque(equation, inputs, is_plain)
        return [found] if isinstance(found, View) else found

    def _read_opaque(self, equation: JaxprEqn, inputs: list[View], is_plain: bool) -> list[View]:
        name = equation.primitive.name
        nodes = tuple(x.as_node() for x in inputs)
        calls_out = "callback" in name or name == "ffi_call"
        can_precompute = is_plain and not (equation.effects or bodies(equation) or calls_out)
        fixed = self._rewrite and can_precompute and all(x.fixed for x in nodes)

        in_kernel = random_bits.as_kernel(equation, self._machine) if self._machine else None
        in_xla = perform_channels_last if self._rewrite else perform
        op = ops.Opaque(equation, in_kernel or partial(_all_results, in_xla, equation))
        call = Node(op, nodes, shape=(), dtype=None, fixed=fixed)
        if equation.effects:
            self.effects.append(call)
        return [
            View.of(graph.result(call, i, getattr(x, "shape", ()), getattr(x, "dtype", "token")))
            for i, x in enumerate(_result_types(equation))
        ]
