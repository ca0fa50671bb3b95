"""Surrogate derivatives for indices that come from an argmax, a top-k or a sort.

Such an index travels with a `Choice`: a softmax over the scores that it was chosen by. Where the
index becomes a one-hot, a rank or a row of a fixed table, the result gets the derivative of its
mean under that softmax. An attack on votes, ranks or nearest neighbours then climbs those scores.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jaxdef.attacks.gradient.bpda.values import REARRANGEMENTS, Choice, Value, is_float
from jaxdef.core.interpreter import perform
from jaxdef.core.threats import TINY

# Longer axes get no surrogate for a sort or a scatter, whose cost is the square of the length.
_MOST_CANDIDATES = 2048


def _softmax(scores: Array, axis: int) -> Array:
    """The softmax along an axis, which is moved to the end."""
    scores = jnp.moveaxis(scores, axis, -1).astype(jnp.float32)
    # Divide by the scores' spread, so that even a confident model's softmax keeps a slope.
    spread = jax.lax.stop_gradient(scores).std(-1, keepdims=True)
    return jax.nn.softmax(scores / (spread + TINY))


def _first_lane(array: Array, axis: int) -> Array:
    """The entries along one axis, at index 0 of all the others."""
    return jnp.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])[0]


def _is_argsort(operation: JaxprEqn, inputs: list[Value]) -> bool:
    """Whether it sorts fixed integers by one key."""
    if operation.primitive.name != "sort" or len(inputs) != 2:
        return False
    carried = inputs[1]
    is_short = carried.exact.shape[operation.params["dimension"]] <= _MOST_CANDIDATES
    return is_short and not (carried.from_image or is_float(carried.exact))


def _sorted_choice(scores: Array, indices: Array, axis: int) -> Choice:
    """The first half of an argsort is treated as argmins, and the second half as argmaxes."""
    length = scores.shape[axis]
    is_low = (np.arange(length) < length / 2)[:, None]
    low, high = (_softmax(x, axis)[..., None, :] for x in (-scores, scores))
    return Choice(jnp.moveaxis(jnp.where(is_low, low, high), -2, axis), _first_lane(indices, axis))


def _rearranged(operation: JaxprEqn, inputs: list[Value]) -> Choice | None:
    """Rearrange the weights as the integers are. Integers that were not chosen get zeros."""
    choices = [x.choice for x in inputs if x.choice is not None]
    if len({(x.weights.shape[-1], x.candidates is None) for x in choices}) != 1:
        return None
    count = choices[0].weights.shape[-1]
    weights = [
        jnp.zeros((*jnp.shape(x.exact), count)) if x.choice is None else x.choice.weights
        for x in inputs
    ]
    moved = jax.vmap(lambda *x: perform(operation, x)[0], -1, -1)(*weights)
    return choices[0]._replace(weights=moved)


def _chosen_rows(operation: JaxprEqn, inputs: list[Value]) -> Choice | None:
    """The choice of rows in `table[index]`, if the operation is that and the table is fixed."""
    if operation.primitive.name != "gather" or inputs[0].from_image or inputs[1].choice is None:
        return None
    shape, numbers = jnp.shape(inputs[0].exact), operation.params["dimension_numbers"]
    batch_axes = inputs[1].exact.ndim - 1
    takes_rows = (
        operation.params["slice_sizes"] == (1, *shape[1:])
        and numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and numbers.offset_dims == tuple(range(batch_axes, batch_axes + len(shape) - 1))
    )
    choice = inputs[1].choice
    return choice._replace(weights=choice.weights[..., 0, :]) if takes_rows else None


def choice_of(operation: JaxprEqn, inputs: list[Value]) -> Choice | None:
    """The `Value.choice` of the operation's last output."""
    name, first = operation.primitive.name, inputs[0]
    if name in ("argmax", "argmin") and is_float(first.exact):
        scores = first.exact if name == "argmax" else -first.exact
        return Choice(_softmax(scores, operation.params["axes"][0]))
    if name == "top_k" and is_float(first.exact):
        axis = operation.params.get("axis", -1) % first.exact.ndim
        weights = jnp.expand_dims(_softmax(first.exact, axis), axis)
        return Choice(weights.repeat(operation.params["k"], axis))
    if _is_argsort(operation, inputs) and is_float(first.exact):
        return _sorted_choice(first.exact, inputs[1].exact, operation.params["dimension"])
    if all(x.choice is None for x in inputs):
        return None
    if name in REARRANGEMENTS:
        return _rearranged(operation, inputs)
    rows = _chosen_rows(operation, inputs)
    if rows is not None and jnp.ndim(first.exact) == 1:  # Such as the labels of the neighbours.
        return Choice(rows.weights, jnp.asarray(first.exact)[rows.integers()])
    return first.choice if name == "convert_element_type" else None


def _ranks(order: Choice, places: Array, axis: int) -> Array:
    """The stand-in for the argsort of an argsort: each candidate's mean place in the order."""
    places = _first_lane(places, axis).astype(jnp.float32)
    weights = jnp.moveaxis(order.weights, axis, -2)
    mean_places = ((places - places.mean())[:, None] * weights).sum(-2)
    return jnp.moveaxis(mean_places[..., jnp.argsort(order.integers())], -1, axis)


def _scattered(operation: JaxprEqn, inputs: list[Value], choice: Choice) -> Array:
    """The stand-in for `zeros.at[rows, index].set(1)`: each candidate gets its weight's share."""
    target, indices, updates = inputs
    is_chosen = choice.weights.sum(-1) > 0.5

    def share(candidate: Array, weights: Array) -> Array:
        return jax.lax.scatter_add(
            jnp.zeros(jnp.shape(target.exact)),
            jnp.where(is_chosen, candidate.astype(indices.exact.dtype), indices.exact),
            updates.as_float() * weights.sum(-1),
            operation.params["dimension_numbers"],
        )

    return target.as_float() + jax.vmap(share, (0, -1))(choice.integers(), choice.weights).sum(0)


def smooth_choice(operation: JaxprEqn, inputs: list[Value]) -> Any:
    """Floats whose derivative stands in for the last output's, if a chosen index decides it."""
    name, choices = operation.primitive.name, [x.choice for x in inputs if x.choice is not None]
    if len(choices) != 1:
        return None
    choice, first = choices[0], inputs[0]
    if name == "eq":  # `argmax == class`, as in a one-hot.
        other = next(x for x in inputs if x.choice is None)
        return (choice.weights * (jnp.expand_dims(other.exact, -1) == choice.integers())).sum(-1)
    if _is_argsort(operation, inputs) and not is_float(first.exact):
        axis = operation.params["dimension"]
        is_whole_order = first.exact.shape[axis] == choice.weights.shape[-1]
        return _ranks(choice, inputs[1].exact, axis) if is_whole_order else None
    if (rows := _chosen_rows(operation, inputs)) is not None:
        return jnp.tensordot(rows.weights, first.as_float()[rows.integers()], 1)
    if (
        name in ("scatter", "scatter-add")
        and inputs[1].choice is not None
        and not (inputs[2].from_image or operation.params["dimension_numbers"].update_window_dims)
        and choice.weights.shape[-1] <= _MOST_CANDIDATES
    ):
        return _scattered(operation, inputs, choice)
    return None


def is_negative_index_test(operation: JaxprEqn, inputs: list[Value]) -> bool:
    """Whether it is `index < 0` for an argmax or a sort's index, as JAX's indexing always tests."""
    if operation.primitive.name != "lt" or inputs[0].choice is None or inputs[0].smooth is not None:
        return False
    bound = operation.invars[1]
    return isinstance(bound, Literal) and bool(np.all(bound.val == 0))
