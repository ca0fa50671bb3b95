"""A classifier traced on one image, as a flat list of the tensors that depend on that image."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.core.interpreter import interpret, perform

_PRODUCTS = "conv_general_dilated", "dot_general"


@dataclasses.dataclass(eq=False)
class Node:
    """One tensor that depends on the image, with the operation that makes it."""

    operation: str
    shape: tuple[int, ...]
    channel_axis: int
    inputs: tuple["Node", ...] = ()
    """Its operation's inputs, but only those that depend on the image."""
    scope: tuple[str, ...] = ()
    parameters: frozenset[str] = frozenset()
    """The paths of the weights that it reads."""
    has_weights: bool = False
    """Whether it is a convolution or a linear layer, or a loop that holds one."""

    @property
    def positions(self) -> int:
        """The number of pixels or tokens: its size over its number of channels."""
        return math.prod(self.shape) // self.shape[self.channel_axis] if self.shape else 1

    def channels_last(self, value: Array) -> Array:
        """Rearrange this node's value for one image: channels last, and no batch axis."""
        value = jnp.moveaxis(value, self.channel_axis, -1)
        if self.positions == 1:
            return value.ravel()
        return value[0] if len(value) == 1 else value


class _Value(NamedTuple):
    """A value in the interpreter: its array, its node if it has one, and the weights behind it."""

    array: Any
    node: Node | None = None
    parameters: frozenset[str] = frozenset()


def _holds_product(operation: JaxprEqn) -> bool:
    """Whether an operation is a convolution or a matrix product, or has one inside."""
    programs = (getattr(x, "jaxpr", x) for x in operation.params.values())
    inner = itertools.chain.from_iterable(getattr(program, "eqns", ()) for program in programs)
    return operation.primitive.name in _PRODUCTS or any(map(_holds_product, inner))


def _channel_axis(operation: JaxprEqn, inputs: Sequence[_Value], shape: tuple[int, ...]) -> int:
    """Guess which axis of an operation's output holds the channels.

    Convolutions, products and transposes say so. Any other operation is taken to keep its largest
    input's channels, which after a reshape are found by their number.
    """
    source = max((x.node for x in inputs if x.node), key=lambda node: math.prod(node.shape))
    match operation.primitive.name:
        case "conv_general_dilated":
            return operation.params["dimension_numbers"].out_spec[1]
        case "dot_general" if inputs[0].node is None:  # The weights' axes come first.
            return min(len(operation.params["dimension_numbers"][1][0]), len(shape) - 1)
        case "dot_general":
            return len(shape) - 1
        case "transpose":
            return operation.params["permutation"].index(source.channel_axis)
    if len(shape) == len(source.shape) and operation.primitive.name != "reshape":
        return source.channel_axis
    channels = source.shape[source.channel_axis] if source.shape else 1
    matches = [axis for axis, size in enumerate(shape) if size == channels > 1]
    if not matches:
        return len(shape) - 1
    return matches[-1] if source.channel_axis == len(source.shape) - 1 else matches[0]


@dataclasses.dataclass(frozen=True)
class _Scoped:
    """An interpreter step that is also given each operation's named scope.

    The operations inside a `jit` get their caller's scope in front of their own.
    """

    step: Callable
    scope: tuple[str, ...] = ()

    def inside(self, operation: JaxprEqn) -> "_Scoped":
        names = str(operation.source_info.name_stack).split("/")
        own = (x for x in names if x and "->" not in x)  # einsum names itself.
        return _Scoped(self.step, (*self.scope, *own))

    def __call__(self, operation: JaxprEqn, inputs: Sequence[_Value]) -> Iterator[_Value]:
        return self.step(operation, inputs, self.inside(operation).scope)


class Graph:
    """A model's computation on a single image, so that no layer depends on the batch size.

    `scores(weights, images)` is the model. The paths in `weights` may later name its layers.
    """

    def __init__(
        self, scores: Callable[[Any, Array], Array], weights: Any, image_shape: tuple[int, ...]
    ) -> None:
        example = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
        self._program = jax.make_jaxpr(scores)(weights, example)
        self._weights = [
            _Value(leaf, None, frozenset([jax.tree_util.keystr(path, simple=True, separator="/")]))
            for path, leaf in jax.tree.leaves_with_path(weights)
        ]
        self._image = Node("image", example.shape, len(image_shape))
        self._all: list[Node] = []
        (output,) = interpret(
            self._program, self._arguments(None), _Scoped(self._record), _Value, _Scoped.inside
        )
        # Walk back from the output, to find the nodes that it depends on.
        live = {output.node}
        for node in reversed(self._all):
            if node in live:
                live.update(node.inputs)
        self.nodes = [node for node in (self._image, *self._all) if node in live]
        """From the image to the scores, without those that the scores do not need."""

    def _arguments(self, image: Any) -> list[_Value]:
        return [*self._weights, _Value(image, self._image)]

    def _record(
        self, operation: JaxprEqn, inputs: Sequence[_Value], scope: tuple[str, ...]
    ) -> Iterator[_Value]:
        """Make a node for each of an operation's outputs that depends on the image."""
        sources = tuple(x.node for x in inputs if x.node)
        parameters = frozenset[str]().union(*(x.parameters for x in inputs))
        has_weights = len(sources) < len(inputs) and _holds_product(operation)
        for output in operation.outvars:
            if not sources:
                yield _Value(None, None, parameters)
                continue
            shape = tuple(getattr(output.aval, "shape", ()))
            axis = _channel_axis(operation, inputs, shape)
            name = operation.primitive.name
            self._all.append(Node(name, shape, axis, sources, scope, parameters, has_weights))
            yield _Value(None, self._all[-1])

    def run(self, image: Array, given: dict[Node, Array] | None = None) -> dict[Node, Array]:
        """Every node's value for one image, with the nodes in `given` set to those values."""
        values = {self._image: image[None]}
        given = given or {}
        # The operations run in the order in which they were recorded, so the nodes line up.
        nodes = iter(self._all)

        def step(operation: JaxprEqn, inputs: Sequence[_Value]) -> Iterator[_Value]:
            for array in perform(operation, [x.array for x in inputs]):
                node = next(nodes) if any(x.node for x in inputs) else None
                if node in given:
                    array = given[node].reshape(array.shape).astype(array.dtype)
                if node:
                    values[node] = array
                yield _Value(array, node)

        interpret(self._program, self._arguments(image[None]), step, _Value)
        return values
