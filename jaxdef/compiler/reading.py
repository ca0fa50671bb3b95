"""From a jaxpr to a graph, choosing each array's layout on the way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.compiler import draws, graph, layers
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.views import View, leading
from jaxdef.core.rewrite import bodies, interpret, perform

_POWERS = {2: "square", 3: "cube"}
# Derivatives have all been taken by now, so the rules for them can go.
_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_COPIES = {"stop_gradient", "copy", "copy_p", "name"}


def _avals(operation: JaxprEqn) -> list[Any]:
    return [variable.aval for variable in operation.outvars]


def _integers(values: Any, order: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(values[axis]) for axis in order)


def _elementwise(operation: JaxprEqn, *inputs: View) -> View | None:
    (result,), name = _avals(operation), operation.primitive.name
    if name == "bitcast_convert_type" and result.shape != inputs[0].shape:
        return None
    # The rewrites take arithmetic to keep its operands' type, which `out_dtype` may change.
    if "out_dtype" in operation.params and any(x.node.dtype != result.dtype for x in inputs):
        return None
    order = list(leading(inputs).stored)
    if len(varying := {axis for x in inputs for axis in x.stored}) > len(order):
        order = sorted(varying)
    nodes = [x.arranged(order, result.shape) for x in inputs]
    if name == "convert_element_type" and nodes[0].dtype == result.dtype:
        return inputs[0]
    if name == "convert_element_type" and (nodes[0].dtype, result.dtype) == (bool, np.float32):
        name = "bool_to_float"
    name = _POWERS.get(operation.params["y"], name) if name == "integer_pow" else name
    node = graph.derive(
        "add" if name == "add_any" else name,
        nodes,
        nodes[0].shape,
        lambda *x: perform(operation, x)[0],
        tuple(operation.params.items()),
        result.dtype,
    )
    return View(node, result.shape, tuple(order))


def _reduce(operation: JaxprEqn, x: View) -> View:
    order, gone = x.order(), operation.params["axes"]
    node = graph.reduce(operation.primitive.name, x.arranged(order), sorted(map(order.index, gone)))
    kept = [axis for axis in order if axis not in gone]
    return View.of(node, [sorted(kept).index(axis) for axis in kept])


def _cut(x: View, starts: Any, stops: Any, steps: Any) -> View:
    order = x.order()
    bounds = (_integers(y, order) for y in (starts, stops, steps or [1] * len(order)))
    return View.of(graph.cut(x.arranged(order), *bounds), order)


def _slice(operation: JaxprEqn, x: View) -> View:
    return _cut(x, *(operation.params[x] for x in ("start_indices", "limit_indices", "strides")))


def _split(operation: JaxprEqn, x: View) -> list[View]:
    axis, starts, stops = operation.params["axis"], [0] * len(x.shape), list(x.shape)
    parts = []
    for size in operation.params["sizes"]:
        stops[axis] = starts[axis] + size
        parts.append(_cut(x, starts, stops, None))
        starts[axis] += size
    return parts


def _pad(operation: JaxprEqn, x: View, value: View) -> View:
    order = x.order()
    edges: Any = tuple(tuple(map(int, operation.params["padding_config"][i])) for i in order)
    return View.of(graph.pad(x.arranged(order), value.arranged(), edges), order)


def _concatenate(operation: JaxprEqn, *inputs: View) -> View:
    order = leading(inputs).order()
    axis = order.index(operation.params["dimension"])
    return View.of(graph.concatenate([x.arranged(order) for x in inputs], axis), order)


def _reverse(operation: JaxprEqn, x: View) -> View:
    order = x.order()
    node, axes = x.arranged(order), tuple(map(order.index, operation.params["dimensions"]))
    return View.of(graph.derive("rev", [node], node.shape, lambda x: lax.rev(x, axes), axes), order)


def _transpose(operation: JaxprEqn, x: View) -> View:
    return x.moved(np.argsort(operation.params["permutation"]).tolist(), _avals(operation)[0].shape)


def _broadcast(operation: JaxprEqn, x: View) -> View:
    return x.moved(operation.params["broadcast_dimensions"], _avals(operation)[0].shape)


def _reshape(operation: JaxprEqn, x: View) -> View | None:
    reorders = operation.primitive.name == "reshape" and operation.params["dimensions"] is not None
    return None if reorders else x.reshaped(_avals(operation)[0].shape)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(graph.ELEMENTWISE, _elementwise),
    **dict.fromkeys(graph.REDUCTIONS, _reduce),
    **dict.fromkeys(_COPIES, lambda _, x: x),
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
_PRODUCTS = {"conv_general_dilated": layers.read_convolution, "dot_general": layers.read_dense}


def _is_plain(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", jax.dtypes.float0)
    special = dtype == jax.dtypes.float0 or jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    return not special and aval.size > 0 and not isinstance(aval, jax.ref.AbstractRef)


class Reader:
    def __init__(self, rewrite: bool, machine: Machine | None, training: bool = False) -> None:
        self._rules = _RULES if rewrite else {}
        self._layers: dict[str, Callable[..., Any]] = dict(_PRODUCTS) if rewrite else {}
        if machine:
            self._layers |= dict.fromkeys(layers.POOLS, layers.read_pool)
            self._layers["dot_general"] = layers.read_products
        if machine and training:
            self._layers["conv_general_dilated"] = layers.read_weight_gradient
        self._rewrite, self._machine = rewrite, machine
        self.effects: list[Node] = []
        """Operations that must run even if nothing uses their results."""
        self.constants: list[Any] = []
        """Arrays that the function closes over."""

    def read(self, program: ClosedJaxpr, inputs: Sequence[Node]) -> list[Node]:
        views = interpret(program, [*map(View.of, inputs)], self._step, self._constant)
        return [view.arranged() for view in views]

    def _constant(self, value: Any) -> View:
        aval = jax.typeof(value)
        if isinstance(aval, jax.ref.AbstractRef):  # It may change between calls.
            return View.of(Node("reference", (), aval.shape, aval.dtype, lambda: value))
        if _is_plain(aval) and aval.size == 1 and not isinstance(value, jax.core.Tracer):
            return View.of(graph.literal(value, aval.dtype))
        self.constants.append(value)
        number = len(self.constants) - 1
        return View.of(Node("constant", (), aval.shape, aval.dtype, None, number, True))

    def _step(self, operation: JaxprEqn, inputs: list[View]) -> list[View]:
        name, found = operation.primitive.name, None
        if name in _CALLS:
            return interpret(operation.params[_CALLS[name]], inputs, self._step, self._constant)
        avals: list[Any] = [variable.aval for variable in (*operation.invars, *operation.outvars)]
        plain = all(map(_is_plain, avals))
        if plain and name in self._rules:
            found = self._rules[name](operation, *inputs)
        elif plain and name in self._layers and all(x.dtype == np.float32 for x in avals):
            fixed = all(x.node.fixed for x in inputs)
            found = None if fixed else self._layers[name](operation, *inputs)
        if found is None:
            return self._as_it_is(operation, inputs, plain)
        return [found] if isinstance(found, View) else found

    def _as_it_is(self, operation: JaxprEqn, inputs: list[View], plain: bool) -> list[View]:
        name, nodes = operation.primitive.name, tuple(x.arranged() for x in inputs)
        simple = plain and not (operation.effects or bodies(operation))
        pure = self._rewrite and simple and "callback" not in name and name != "ffi_call"
        fixed = pure and all(x.fixed for x in nodes)
        draw = self._machine and draws.as_kernel(operation, self._machine)
        by_xla = layers.perform_channels_last if self._rewrite else perform
        run = draw or (lambda *x: by_xla(operation, x))
        whole = Node("opaque", nodes, (), None, run, operation, fixed)
        if operation.effects:
            self.effects.append(whole)
        return [
            View.of(graph.part(whole, i, getattr(x, "shape", ()), getattr(x, "dtype", "token")))
            for i, x in enumerate(_avals(operation))
        ]
