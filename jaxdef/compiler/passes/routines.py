"""Translates nodes into a `Routine` for the `per_image` kernel, and says which nodes it can take.

An array counts as one run of elements for each image, whatever its shape, so reshapes cost nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.per_image import Routine, Step
from jaxdef.compiler.kernels.per_image_functions import REDUCTIONS, TYPES
from jaxdef.compiler.limits import supports_size

Read = Callable[[ClosedJaxpr, Sequence[Node]], list[Node]]
"""Gives the nodes of a jaxpr's results, from those of its inputs."""
_CONVERSIONS = {"convert_element_type": "to_", "bitcast_convert_type": "bits_to_"}


class Batch(NamedTuple):
    """The images that a program works on."""

    images: int
    values: int
    """In each image."""

    def length(self, node: Node) -> int:
        """1 for a scalar, a row's length, or else 0. A row of noise may be a little longer."""
        length, rest = divmod(node.size, self.images)
        if node.size == 1 or (length, rest) == (1, 0):
            return 1
        is_row = not rest and self.values <= length < 2 * self.values
        return length if is_row and supports_size(node.size) else 0

    def origin(self, node: Node) -> Node:
        """The node behind any reshapes, and behind any broadcasts of a scalar."""
        match node:
            case Node(ops.Reshape(), [source]):
                return self.origin(source)
            case Node(ops.Broadcast(_, axes), [source]) if source.size in (1, self.images):
                if source.size == 1 or axes == tuple(range(len(axes))):
                    return self.origin(source)
        return node

    def shared_row(self, node: Node) -> Node | None:
        """The row that the node repeats for every image, if it is such a broadcast."""
        match node:
            case Node(ops.Broadcast([images, *shape], axes), [source]) if 0 not in axes:
                if images == self.images > 1:
                    return graph.broadcast(source, tuple(shape), [x - 1 for x in axes])
        return None

    def holds(self, node: Node) -> bool:
        """Whether it is a row or a scalar, of a type that the kernel knows."""
        return isinstance(node.dtype, np.dtype) and node.dtype in TYPES and self.length(node) > 0


def _loop_routine(batch: Batch, outputs: list[Node], inputs: list[Node]) -> Routine | None:
    """A loop's condition or body, whose `outputs` must all be scalars."""
    builder = Builder(batch, inputs)
    for node in graph.in_order(outputs):
        if node in inputs or graph.literal_value(node) is not None:
            continue
        if batch.origin(node) is node:
            if (step := _as_plain_step(batch, node)) is None:
                return None
            builder.add(node, step)
    if any(batch.length(x) != 1 for x in outputs):
        return None
    numbers = tuple(map(builder.number_of, outputs))
    return Routine(tuple(builder.steps), numbers)


def _loop(batch: Batch, node: Node, parameters: dict, read: Read) -> Step | None:
    """A `while_loop` over scalars. Under `vmap`, each image has a condition of its own."""
    inputs = [Node(ops.Argument(i), (), x.shape, x.dtype) for i, x in enumerate(node.inputs)]
    first = parameters["cond_nconsts"]
    carried = inputs[first + parameters["body_nconsts"] :]
    if not (carried and all(map(batch.holds, inputs))) or any(batch.length(x) > 1 for x in carried):
        return None
    holds = read(parameters["cond_jaxpr"], inputs[:first] + carried)
    condition = _loop_routine(batch, holds, inputs)
    body = _loop_routine(batch, read(parameters["body_jaxpr"], inputs[first:]), inputs)
    return Step("while", "", detail=(condition, body)) if condition and body else None


def as_step(batch: Batch, node: Node, read: Read) -> Step | None:
    """The node's step without its inputs, or None if the kernel cannot compute it."""
    match node:
        case Node(ops.Opaque(equation)) if equation.primitive.name == "while":
            return None if equation.effects else _loop(batch, node, equation.params, read)
        case Node(ops.Result(index), [Node(ops.Opaque(loop))]) if loop.primitive.name == "while":
            return (
                Step("carried", TYPES[node.dtype][0], detail=index) if batch.holds(node) else None
            )
    return _as_plain_step(batch, node)


def _as_plain_step(batch: Batch, node: Node) -> Step | None:
    """As `as_step`, for an elementwise operation or a reduction."""
    match node:
        case _ if not batch.holds(node):
            return None
        case Node(ops.Elementwise(name), inputs) if all(map(batch.holds, inputs)):
            if name in _CONVERSIONS:
                name = _CONVERSIONS[name] + node.dtype.name
            has_two_cases = name != "select_n" or (inputs[0].dtype == bool and len(inputs) == 3)
            if has_two_cases and name in TYPES[inputs[-1].dtype][1]:
                return Step(name, TYPES[node.dtype][0], batch.length(node))
        case Node(ops.Reduce(name, axes), [x]) if batch.holds(x) and batch.length(x) > 1:
            element, length = TYPES[x.dtype][0], batch.length(x)
            covers_rows = node.size == batch.images and math.prod(x.shape[min(axes) :]) == length
            if covers_rows and element in REDUCTIONS[name][2]:
                return Step(name, element, length)
    return None


class Builder:
    """Collects a routine's steps. Equal steps become one, and other nodes become its inputs."""

    def __init__(self, batch: Batch, inputs: Sequence[Node] = ()) -> None:
        self._batch = batch
        self._numbers: dict[Node, int] = {}
        self.steps: dict[Step, int] = {}
        self.inputs: list[Node] = []
        for node in inputs:
            self.number_of(node)

    def _note(self, node: Node, step: Step) -> None:
        self._numbers[node] = self.steps.setdefault(step, len(self.steps))

    def number_of(self, node: Node) -> int:
        """The number of the step that gives the node's value."""
        batch, node = self._batch, self._batch.origin(node)
        if node not in self._numbers:
            element, value = TYPES[node.dtype][0], graph.literal_value(node)
            if value is not None:
                # LLVM's integers are signed.
                number = value if element == "float" else np.int64(value).astype(np.int32).item()
                self._note(node, Step("number", element, detail=repr(number)))
            else:
                is_shared = node.size == 1 or batch.shared_row(node) is not None
                detail = len(self.inputs), is_shared
                self._note(node, Step("input", element, batch.length(node), detail=detail))
                self.inputs.append(node)
        return self._numbers[node]

    def add(self, node: Node, step: Step) -> None:
        """Add a node, whose step `as_step` has given."""
        self._note(node, step._replace(inputs=tuple(map(self.number_of, node.inputs))))
