"""Running many methods as one program, in which each network sees each image only once."""

import contextlib
import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxdef.adapters import adopt_modules
from jaxdef.adapters.pytorch import compile_modules
from jaxdef.adapters.refresh import refresh_model
from jaxdef.compiler import has_hard_steps_between_layers
from jaxdef.core.defense import Defense
from jaxdef.core.images import to_float
from jaxdef.core.pytree import Pytree, as_arrays, static
from jaxdef.search.predict import map_images

T = TypeVar("T")

_CHECKED_IMAGES = 4
# While a `Bank` is being traced: each `shared` call so far, with its arguments and its result.
_calls: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("calls", default=None)


def identity_of(tree: Any) -> Any:
    """A key that is equal for trees of one structure that hold the very same array objects."""
    leaves, structure = jax.tree.flatten(tree)
    return [*map(id, leaves)], structure


def shared(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, reusing the result of an identical call in this `Bank`."""
    calls = _calls.get()
    if calls is None:
        return function(*arguments)
    call = function, identity_of(arguments), get_opaque_trace_state()
    for earlier, _, result in calls:
        if earlier == call:
            return result
    result = function(*arguments)
    # Keep the arguments alive, so that their ids are not reused.
    calls.append((call, arguments, result))
    return result


class Bank(Pytree):
    """Several methods as one pytree, which gives all their features.

    An array that several methods hold is stored once in `leaves`, and `places` says where each
    method's leaves are. So under `jit` they still hold the same object, which `shared` relies on.
    """

    leaves: list[Any]
    places: tuple[int, ...] = static()
    structure: Any = static()

    @classmethod
    def of(cls, methods: dict[str, Any]) -> Self:
        leaves, structure = jax.tree.flatten(methods)
        distinct = {id(leaf): leaf for leaf in leaves}
        place = {identity: number for number, identity in enumerate(distinct)}
        return cls([*distinct.values()], tuple(place[id(leaf)] for leaf in leaves), structure)

    def __call__(self, key: Array, images: Array) -> dict[str, Any]:
        methods = jax.tree.unflatten(self.structure, [self.leaves[x] for x in self.places])
        token = _calls.set([])
        try:
            return {name: method(key, images) for name, method in methods.items()}
        finally:
            _calls.reset(token)


def _each(methods: dict[str, Any], key: Array, images: Array) -> dict[str, Any]:
    return Bank.of(methods)(key, images)


def _has_hard_steps(methods: dict[str, Any], key: Array, images: np.ndarray) -> bool:
    """Whether any model in the methods has a step such as rounding between its layers."""
    parts = jax.tree.leaves(methods, lambda x: isinstance(x, Defense))
    for model in {id(x): x for x in parts if isinstance(x, Defense)}.values():
        with contextlib.suppress(Exception):  # Its method may give it images of another shape.
            if has_hard_steps_between_layers(jax.make_jaxpr(partial(model, key))(images)):
                return True
    return False


def measurer(
    methods: dict[str, Any], examples: np.ndarray, seed: int
) -> Callable[[np.ndarray], dict[str, Any]]:
    """Make a function from images like `examples` to each method's features, compiled for speed."""
    sample, key = to_float(examples[:_CHECKED_IMAGES]), jax.random.key(seed)
    methods = adopt_modules(methods)
    for method in methods.values():
        refresh_model(method, sample.shape[1:], gradient=False)
    methods = compile_modules(methods, _each, sample)[0]
    bank = as_arrays(Bank.of(methods))
    # The compiler's rewrites change rounding. A hard step could magnify that into features that a
    # deployed guard, which runs the model as given, would never see.
    rewrite = not _has_hard_steps(methods, key, sample[:1])
    return lambda images: map_images(bank, images, key, like=examples, rewrite=rewrite)


def reference_features(layers: Any, images: np.ndarray) -> Any:
    """What a method keeps of its clean images: `layers` of each, computed as by `measurer`."""
    return measurer({"layers": layers}, images, seed=0)(images)["layers"]
