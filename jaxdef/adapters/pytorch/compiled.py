"""A module's twin: its graph, run by JAX, with its weights as leaves."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.pytorch.graph import Graph, Value, values_in
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static

_CHANNELS_FIRST = "convolution", "batch_norm", "group_norm", "pool2d", "resample"


def _with_channels_last(graph: Graph) -> set[Value]:
    """The values whose features lie along their last axis, going by what made them."""
    found: set[Value] = set()
    for operator, arguments, _, results in graph.nodes:
        last = next((x in found for x in values_in(arguments) if x not in graph.weights), False)
        rank = len(results[0].shape)
        if operator in ("linear", "addmm", "mm") or (
            operator == "native_layer_norm" and len(arguments[1]) == 1
        ):
            last = True
        elif any(name in operator for name in _CHANNELS_FIRST):
            last = False
        elif operator == "transpose" and {x % rank for x in arguments[1:]} == {1, rank - 1}:
            last = not last
        elif operator == "permute" and rank > 2:
            order = [x % rank for x in arguments[1]]
            last = order[1] != rank - 1 if last else order[-1] == 1
        found.update(result.value for result in results if last)
    return found


def _for_one(graph: Graph, layers: bool, weights: Any, batch: Array) -> list[Array]:
    batch = batch.transpose(0, 3, 1, 2) if batch.ndim == 4 else batch
    if not layers:
        (output,) = graph.evaluate(weights, batch, [graph.output])
        if len(graph.output_shape) == 3:
            *size, channels = graph.output_shape
            output = output.reshape(1, channels, *size).transpose(0, 2, 3, 1)
        # A module that calls `squeeze()` drops the axis of a batch of one.
        return [output.reshape(1, *graph.output_shape).astype(jnp.float32)]
    wanted, last = [value for _, value in graph.layers], _with_channels_last(graph)
    outputs = []
    for value, x in zip(wanted, graph.evaluate(weights, batch, wanted), strict=True):
        is_map = x.ndim == 4 and len(x) == 1 and value not in last
        x = x.transpose(0, 2, 3, 1) if is_map else x
        outputs.append(x if x.shape[:1] == (1,) else x[None])
    return outputs


# One jit, so that programs share the graph's trace, and those of its derivative and batching.
@partial(jax.jit, static_argnums=(0, 1))
def _run(graph: Graph, layers: bool, weights: Any, images: Array) -> list[Array]:
    run = partial(_for_one, graph, layers, weights)
    return run(images) if len(images) == 1 else [x[:, 0] for x in jax.vmap(run)(images[:, None])]


class CompiledModule(Defense):
    """Called as `TorchModel` is. It has a graph for each shape of input that it was traced on."""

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

    def twin(self, image_shape: tuple[int, ...]) -> "CompiledModule":
        """Itself, so that code which asks a `TorchModel` for its twin also runs in the search."""
        return self

    compiled = twin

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
