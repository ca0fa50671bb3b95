"""Does the arithmetic on images with each image flattened to one row.

XLA vectorises along the last axis, which for an NHWC image has only one or three elements. An
attack's own steps, such as clipping and taking norms, run much faster on long rows.
"""

from collections.abc import Sequence

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.windows import FEW_CHANNELS


def _is_image_batch(node: Node) -> bool:
    return len(node.shape) >= 3 and node.shape[-1] <= FEW_CHANNELS


def _as_rows(node: Node) -> Node | None:
    """The node with one row for each image, or None for a broadcast that varies within an image."""
    shape = node.shape[0], node.size // node.shape[0]
    match node:
        case Node(ops.Broadcast(_, () | (0,) as axes), [source]):
            return graph.broadcast(source, shape, axes)
        case Node(ops.Broadcast()):
            return None
    return graph.reshape(node, shape)


def _flattened(node: Node) -> Node:
    match node:
        case Node(ops.Reshape(shape), [source]):  # Merge it with a reshape that this pass has made.
            return graph.reshape(source, shape)
        case Node(ops.Elementwise(), inputs) if _is_image_batch(inputs[0]):
            rows = [x for x in map(_as_rows, inputs) if x]
            if len(rows) == len(inputs):
                flat = graph.apply(node.op, rows, rows[0].shape, node.dtype)
                return graph.reshape(flat, inputs[0].shape)
        case Node(ops.Reduce(name, axes), [x]) if _is_image_batch(x):
            flattened = _as_rows(x)
            if flattened and axes == tuple(range(1, len(x.shape))):
                return graph.reduce(name, flattened, [1])
    return node


def flatten_images(outputs: Sequence[Node]) -> list[Node]:
    """Flatten the elementwise operations on images, and the reductions over whole images."""
    return graph.rebuild(outputs, lambda _, node: _flattened(node))
