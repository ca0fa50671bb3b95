"""The operations that a node of the compiler's graph can hold.

Each is a small frozen class, so the passes can match on it: `case Node(Reshape(), [source])`. Equal
operations on equal inputs give equal values, which lets `precompute` use them as cache keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxdef.compiler.kernels.batched_matmul import MatmulLayout
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Plan
from jaxdef.compiler.kernels.pooling import Reduction
from jaxdef.compiler.kernels.runtime import Access
from jaxdef.compiler.windows import Axis, Window

Shape = tuple[int, ...]


class Op:
    """The base class of all operations."""

    def run(self, *inputs: Any) -> Any:
        """Compute the node in JAX, from its inputs' values.

        The program's inputs are looked up instead, and some layers must be lowered to a
        `KernelCall` first. Those operations do not define this method.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot be run directly")


# Sources of values.


@dataclass(frozen=True)
class Argument(Op):
    """An input that may differ at each call, by its position in the jaxpr's inputs."""

    index: int


@dataclass(frozen=True)
class Weight(Op):
    """A leaf of the weights, which stay the same for many calls."""

    index: int


@dataclass(frozen=True)
class Constant(Op):
    """An array that the traced function closes over. It is treated like a weight."""

    index: int


@dataclass(frozen=True)
class Literal(Op):
    """A single number that is known while compiling."""

    value: np.ndarray = field(compare=False)
    raw_bytes: bytes
    """Compared in place of the value, so that NaN equals itself and 0 differs from −0."""

    def run(self, *inputs: Any) -> np.ndarray:
        return self.value


@dataclass(frozen=True, eq=False)
class Reference(Op):
    """A mutable `jax.Ref` that the function closes over. Its contents may change between calls."""

    reference: Any

    def run(self, *inputs: Any) -> Any:
        return self.reference


@dataclass(frozen=True)
class Precomputed(Op):
    """A Python function of fixed nodes, such as packing weights or building an index table.

    It must accept both NumPy and traced arrays, and equal functions must compare equal.
    """

    function: Callable[..., Any]

    def run(self, *inputs: Any) -> Any:
        return self.function(*inputs)


# Data movement, with the meanings of `jax.lax`.


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def run(self, *inputs: Array) -> Array:
        return lax.reshape(inputs[0], self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    order: tuple[int, ...]

    def run(self, *inputs: Array) -> Array:
        return lax.transpose(inputs[0], self.order)


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape
    axes: tuple[int, ...]
    """Where each of the input's axes lies in the result."""

    def run(self, *inputs: Array) -> Array:
        return lax.broadcast_in_dim(inputs[0], self.shape, self.axes)


@dataclass(frozen=True)
class Slice(Op):
    starts: Shape
    stops: Shape
    steps: Shape

    def run(self, *inputs: Array) -> Array:
        return lax.slice(inputs[0], self.starts, self.stops, self.steps)


@dataclass(frozen=True)
class Pad(Op):
    """Its inputs are the array and the value to pad with."""

    edges: tuple[tuple[int, int, int], ...]
    """For each axis, how much goes before, after and between the elements."""

    def run(self, *inputs: Array) -> Array:
        return lax.pad(inputs[0], inputs[1], self.edges)


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    def run(self, *inputs: Array) -> Array:
        return lax.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Reverse(Op):
    axes: tuple[int, ...]

    def run(self, *inputs: Array) -> Array:
        return lax.rev(inputs[0], self.axes)


# Arithmetic.


@dataclass(frozen=True)
class Elementwise(Op):
    """An elementwise operation on inputs that all have the result's shape."""

    name: str
    """The name of JAX's primitive, or one of the special cases `cube` and `bool_to_float`."""
    function: Callable[..., Array] = field(compare=False)
    options: tuple[tuple[str, Any], ...] = ()
    """The primitive's parameters. `function` already applies them: they are here for equality."""

    def run(self, *inputs: Array) -> Array:
        return self.function(*inputs)


@dataclass(frozen=True)
class Reduce(Op):
    name: str
    """The function in `jax.lax`, such as `reduce_sum`."""
    axes: tuple[int, ...]

    def run(self, *inputs: Array) -> Array:
        return getattr(lax, self.name)(inputs[0], self.axes)


# Layers. XLA can run a convolution. The others are made only where a kernel will take them.


@dataclass(frozen=True)
class Convolution(Op):
    """NHWC maps convolved with fixed HWIO weights. A dense layer is the 1×1 case."""

    window: Window
    groups: int = 1
    precision: Any = None
    is_gradient: bool = False
    """Whether it belongs to a backward pass, where rounding does less harm."""

    def run(self, *inputs: Array) -> Array:
        x, weights = inputs
        axes = list(self.window.axes)
        if self.groups == 1 and all(axis == Axis(axis.size) for axis in axes):
            return jnp.matmul(x, weights[0, 0], precision=self.precision)
        if any(min(axis.padding) < 0 for axis in axes):
            # Crop first: on a CPU, XLA's convolution reads out of bounds under negative padding.
            edges = [(*axis.padding, axis.spacing - 1) for axis in axes]
            x = lax.pad(x, np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)])
            axes = [axis._replace(padding=(0, 0), spacing=1) for axis in axes]
        return lax.conv_general_dilated(
            x,
            weights,
            window_strides=[axis.stride for axis in axes],
            padding=[axis.padding for axis in axes],
            lhs_dilation=[axis.spacing for axis in axes],
            rhs_dilation=[axis.dilation for axis in axes],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
            precision=self.precision,
        )


@dataclass(frozen=True)
class Pool(Op):
    """Pooling of NHWC maps, or one of the two halves of max-pooling's gradient."""

    reduction: Reduction
    window: Window


@dataclass(frozen=True)
class BatchedMatmul(Op):
    """A batch of matrix products, as in attention."""

    layout: MatmulLayout
    offsets: tuple[int, int] = (0, 0)
    """Where the left and the right operand start in the node's inputs."""


@dataclass(frozen=True)
class WeightGradient(Op):
    """A convolution's gradient for its weights, from its input and its output's gradient."""

    window: Window


@dataclass(frozen=True)
class PixelSums(Op):
    """Per-channel sums over the pixels of each image, as (images, outputs of `terms`, channels).

    A sum over a whole batch treats it as one image.
    """

    terms: Epilogue
    """Computes the arrays to sum from the node's inputs."""
    accesses: tuple[Access, ...]
    """Where each input holds each pixel's channels."""
    pixels: int
    """In each image."""


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Rows that are copied from anywhere in the node's inputs."""

    places: np.ndarray
    """For each row, the index of its input (or `gather.ZEROS`) and its offset in that input."""


@dataclass(frozen=True)
class NoLayer(Op):
    """Takes the layer's place in a kernel that does nothing but its epilogue."""


# The layers whose kernels can apply elementwise operations to their result.
Layer = Convolution | Pool | BatchedMatmul


# Operations with several results, each of which is read through a `Result` node.


@dataclass(frozen=True, eq=False)
class KernelCall(Op):
    """A call of a generated kernel. The node's inputs are the kernel's buffers."""

    plan: Plan
    machine: Machine
    epilogue: Epilogue
    results: Sequence[tuple[Shape, Any]]
    """The shape and type of each."""
    reusable: tuple[int, int] | None = None
    """The indices of an input and of a result that could share its memory."""
    in_place: bool = False
    """Whether they do share it."""

    def run(self, *inputs: Array) -> Sequence[Array]:
        overwrites = dict([self.reusable]) if self.reusable and self.in_place else None
        return self.plan.run(
            self.machine, self.epilogue, self.results, *inputs, overwrites=overwrites
        )


@dataclass(frozen=True)
class Opaque(Op):
    """An equation of the jaxpr that no pass looks into, such as a loop, a gather or a callback."""

    equation: JaxprEqn
    function: Callable[..., Sequence[Any]] = field(compare=False)

    def run(self, *inputs: Any) -> Sequence[Any]:
        return self.function(*inputs)


@dataclass(frozen=True)
class Result(Op):
    """One of the results of a `KernelCall` or an `Opaque` operation."""

    index: int

    def run(self, *inputs: Sequence[Any]) -> Any:
        return inputs[0][self.index]
