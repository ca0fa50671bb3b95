"""A PyTorch module's search copy: its graph run by JAX, with its weights as pytree leaves."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.pytorch.conversion.interpreter import evaluate
from jaxdef.adapters.pytorch.graph import Graph, Node, Value, values_in
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static

# An operator whose name contains one of these gives NCHW maps.
_CHANNELS_FIRST = "convolution", "batch_norm", "group_norm", "pool2d", "resample"


def _is_channels_last(node: Node, input_is_last: bool) -> bool:
    """Whether a node's results have their features on the last axis, going by its operator."""
    operator, arguments, rank = node.operator, node.arguments, len(node.results[0].shape)
    if operator in ("linear", "addmm", "mm"):
        return True
    if operator == "native_layer_norm" and len(arguments[1]) == 1:
        return True
    if any(name in operator for name in _CHANNELS_FIRST):
        return False
    if operator == "transpose" and {axis % rank for axis in arguments[1:]} == {1, rank - 1}:
        return not input_is_last
    if operator == "permute" and rank > 2:
        order = [axis % rank for axis in arguments[1]]
        return order[1] != rank - 1 if input_is_last else order[-1] == 1
    return input_is_last


def _channels_last_values(graph: Graph) -> set[Value]:
    """The values that have their features on the last axis, as Swin's maps do."""
    found: set[Value] = set()
    for node in graph.nodes:
        first_input = next((x for x in values_in(node.arguments) if x not in graph.weights), None)
        if _is_channels_last(node, first_input in found):
            found.update(result.value for result in node.results)
    return found


def _output(graph: Graph, weights: Any, batch: Array) -> Array:
    """The module's output for a batch of one, with maps in NHWC."""
    (output,) = evaluate(graph, weights, batch, [graph.output])
    if len(graph.output_shape) == 3:
        *size, channels = graph.output_shape
        output = output.reshape(1, channels, *size).transpose(0, 2, 3, 1)
    # The reshape restores the batch axis, which a module that calls `squeeze()` drops.
    return output.reshape(1, *graph.output_shape).astype(jnp.float32)


def _layer_outputs(graph: Graph, weights: Any, batch: Array) -> list[Array]:
    """Each submodule's output for a batch of one, with a leading axis of 1 and maps in NHWC."""
    wanted = [value for _, value in graph.layers]
    channels_last = _channels_last_values(graph)
    outputs = []
    for value, x in zip(wanted, evaluate(graph, weights, batch, wanted), strict=True):
        if x.ndim == 4 and len(x) == 1 and value not in channels_last:
            x = x.transpose(0, 2, 3, 1)
        outputs.append(x if x.shape[:1] == (1,) else x[None])
    return outputs


# Jitted, so that all the programs that call it share one trace of the graph and of its derivative.
@partial(jax.jit, static_argnums=(0, 1))
def _run(graph: Graph, layers: bool, weights: Any, images: Array) -> list[Array]:
    """The output, or each layer's. The graph was recorded on one image, so it is vmapped."""

    def run_one(batch: Array) -> list[Array]:
        batch = batch.transpose(0, 3, 1, 2) if batch.ndim == 4 else batch
        return _layer_outputs(graph, weights, batch) if layers else [_output(graph, weights, batch)]

    if len(images) == 1:
        return run_one(images)
    return [x[:, 0] for x in jax.vmap(run_one)(images[:, None])]


class CompiledModule(Defense):
    """A module compiled to JAX, which is called in the same ways as a `TorchModel`.

    It has a graph and a tuple of weights for each shape of input that the module was recorded on.
    """

    graphs: tuple[Graph, ...] = static()
    weights: tuple[tuple[Array, ...], ...]

    def _traced_for(self, images: Array) -> tuple[Graph, tuple[Array, ...]]:
        for graph, weights in zip(self.graphs, self.weights, strict=True):
            if graph.input_shape == images.shape[1:]:
                return graph, weights
        shapes = " and ".join(str(graph.input_shape) for graph in self.graphs)
        raise InputError(
            f"the module was compiled for inputs of shape {shapes}, and is given "
            f"{images.shape[1:]}; pass the module itself, which is compiled for each shape"
        )

    def compiled(self, image_shape: tuple[int, ...]) -> "CompiledModule":
        """Itself, so that code which calls `TorchModel.compiled` also works on the search copy."""
        return self

    def __call__(self, key: Array, images: Array | None = None, *, raw: bool = False) -> Any:
        batch = key if images is None else images
        graph, weights = self._traced_for(batch)
        (output,) = _run(graph, False, weights, jnp.asarray(batch, jnp.float32))
        return output if raw or images is None else Verdict.from_logits(output)

    def layer_outputs(self, images: Array) -> dict[str, Array]:
        """Each submodule's output by its `named_modules()` path, in the order that they finish.

        The first axis is the batch's, and maps are NHWC. A map counts as channels-last already if
        a linear layer, a layer norm or a permutation made it so, as in Swin. Where a layer folds
        windows into its batch, they are the second axis. Of several outputs the first is taken,
        and of several calls the last. `jit` sorts a dictionary's keys, so read the order inside.
        """
        graph, weights = self._traced_for(images)
        outputs = _run(graph, True, weights, jnp.asarray(images, jnp.float32))
        return {name: x for (name, _), x in zip(graph.layers, outputs, strict=True)}
