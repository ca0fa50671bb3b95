"""Reads and replaces the last layers of a JAX model, which are dot products of its traced program.

A dot product is a last layer if it gives a number for each class, and reaches the scores without
passing through another dot product or a convolution. So each copy in a vote and each member of an
ensemble has one, and a purifier's own calls of the network have none.

A model may have no such product, as when it ends in a convolution or inside a loop. Its scores
then serve as the features, and the new layer comes after them.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.auto.planted.readout import LayerValues, Readout
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.interpreter import interpret, perform
from jaxdef.core.pytree import Pytree, as_arrays
from jaxdef.search.predict import Stream, map_images, stream_key
from jaxdef.search.search_copy import call_defense
from jaxdef.search.settings import Settings

_LAYERS = {"dot_general", "conv_general_dilated"}
# These may stand between a dot product and the addition of its bias.
_RESHAPING = {"reshape", "squeeze", "convert_element_type", "copy", "copy_p"}

Change = Callable[[int, LayerValues], Array]
"""Given a last layer's number and values, returns the logits to go on with."""


class _Value(NamedTuple):
    """A value of the traced program."""

    array: Any = None
    layers: frozenset[int] | None = None
    """The layers that it comes straight from. It is None if it does not depend on the image."""
    awaits_bias: bool = False


def _feature_operand(operation: JaxprEqn, inputs: list[_Value], classes: int) -> int | None:
    """Which input has the features, if the operation maps their last axis to one of `classes`."""
    varying = [place for place, x in enumerate(inputs) if x.layers is not None]
    if operation.primitive.name != "dot_general" or len(varying) != 1:
        return None
    (place,) = varying
    summed, (batch_axes, _) = operation.params["dimension_numbers"]
    shapes = [x.aval.shape for x in operation.invars]  # type: ignore[attr-defined]
    if batch_axes or tuple(summed[place]) != (len(shapes[place]) - 1,):
        return None
    output = operation.outvars[0].aval.shape  # type: ignore[attr-defined]
    return place if output == (*shapes[place][:-1], classes) else None


def _arguments(defense: Defense, key: Array, images: Array) -> list[_Value]:
    fixed = jax.tree.leaves((defense, key))
    return [*map(_Value, fixed), _Value(images, frozenset())]


def _layers_after(operation: JaxprEqn, inputs: list[_Value], number: int) -> frozenset[int] | None:
    sources = [x.layers for x in inputs if x.layers is not None]
    if not sources:
        return None
    return (
        frozenset([number]) if operation.primitive.name in _LAYERS else frozenset().union(*sources)
    )


def _find_last_layers(traced: ClosedJaxpr, arguments: list[_Value]) -> dict[int, int]:
    """By the position of each last layer among the operations, which input has its features."""
    classes = traced.out_avals[1].shape[-1]
    operands: list[int | None] = []

    def step(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        layers = _layers_after(operation, inputs, len(operands))
        operands.append(_feature_operand(operation, inputs, classes))
        return [_Value(layers=layers) for _ in operation.outvars]

    _, scores, _ = interpret(traced, arguments, step, _Value)
    last = {position: operands[position] for position in sorted(scores.layers or ())}
    return {position: place for position, place in last.items() if place is not None}


def _call_with_change(
    defense: Defense, key: Array, images: Array, change: Change
) -> Verdict | None:
    """The verdict if each last layer, with its bias, is changed. None if there is no such layer."""
    traced = jax.make_jaxpr(call_defense)(defense, key, images)
    arguments = _arguments(defense, key, images)
    last_layers = _find_last_layers(traced, arguments)
    if not last_layers:
        return None
    position = -1

    def step(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        nonlocal position
        position += 1
        name, arrays = operation.primitive.name, [x.array for x in inputs]
        layers = _layers_after(operation, inputs, position)
        awaits_bias = any(x.awaits_bias for x in inputs)
        if awaits_bias and name == "add" and any(x.layers is None for x in inputs):
            arrays = [jnp.zeros_like(x.array) if x.layers is None else x.array for x in inputs]
        outputs = perform(operation, arrays)
        if position in last_layers:
            values = LayerValues(arrays[last_layers[position]].astype(jnp.float32), outputs[0])
            logits = change(list(last_layers).index(position), values)
            return [_Value(logits.astype(outputs[0].dtype), layers, awaits_bias=True)]
        return [_Value(x, layers, awaits_bias and name in _RESHAPING) for x in outputs]

    return Verdict(*(x.array for x in interpret(traced, arguments, step, _Value)))


class _Reader(Pytree):
    """Gives the last layers' values for one image, averaged over any copies of it."""

    defense: Defense

    def __call__(self, key: Array, images: Array) -> list[LayerValues]:
        found = []

        def record(_: int, values: LayerValues) -> Array:
            found.append(LayerValues(*(x.reshape(1, -1, x.shape[-1]).mean(1) for x in values)))
            return values.logits

        if _call_with_change(self.defense, key, images, record) is None:
            scores = self.defense(key, images).scores
            return [LayerValues(scores, scores)]
        return found


class _Planted(Defense):
    """A defense with a `Readout` in place of each last layer."""

    defense: Defense
    readouts: tuple[Readout, ...]

    def __call__(self, key: Array, images: Array) -> Verdict:
        def replace(number: int, values: LayerValues) -> Array:
            return self.readouts[number].logits(values.features, jnp.amax)

        verdict = _call_with_change(self.defense, key, images, replace)
        if verdict is not None:
            return verdict
        given = self.defense(key, images)
        new = Verdict.from_logits(self.readouts[0].logits(given.scores, jnp.amax))
        label = jnp.where(given.label == ABSTAIN, ABSTAIN, new.label)
        return Verdict(label, new.scores, given.margins)


class JaxLayers(NamedTuple):
    """The `LastLayers` of any defense that gives scores."""

    defense: Defense
    settings: Settings

    def read(self, points: np.ndarray) -> Sequence[LayerValues]:
        key = stream_key(self.settings.seed, Stream.REPEAT)
        return map_images(_Reader(self.defense), points, key, self.settings.batch_size)

    @contextlib.contextmanager
    def replaced(self, readouts: Sequence[Readout]) -> Iterator[Defense]:
        yield _Planted(self.defense, as_arrays(tuple(readouts)))
