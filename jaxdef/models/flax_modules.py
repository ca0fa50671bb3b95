"""One functional interface to a user's Flax module, whether it is written in linen or in NNX.

The module is told its mode through an argument of `__call__`, or a linen field, named `train`,
`training`, `is_training`, `deterministic` or `use_running_average`. An NNX module's `train()` or
`eval()` is called too. Every stream of random numbers gets a new key at each call.

NNX is imported only where it is used, so that linen users do not pay for it.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.outputs import logits_in
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static
from jaxdef.core.runtime.backend import compiled
from jaxdef.models.layers import Variables
from jaxdef.storage.fingerprints.contents import is_from

# The usual names of the argument that selects training mode, each with its value in that mode.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def _mode_flags(names: Any, train: bool) -> dict[str, bool]:
    """The values for those of `names` that select the mode."""
    return {name: value == train for name, value in _MODE_FLAGS.items() if name in names}


def _parameters(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).parameters


class FlaxModule(Pytree):
    """The interface that `Linen` and `Nnx` implement.

    Variables are `{"params": ..., **state}`, where the state is such things as BatchNorm's running
    statistics. Calling it with variables and images gives the logits in evaluation mode.
    """

    module: Any = static()

    # Compare by the module's identity, so that networks trained from it share compiled programs.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, FlaxModule) and other.module is self.module

    def __hash__(self) -> int:
        return id(self.module)

    @property
    def name(self) -> str:
        return getattr(self.module, "__name__", type(self.module).__name__)

    def variables(self, key: Array, images: Array) -> Variables:
        """The initial variables, as a pure function that can be traced."""
        raise NotImplementedError

    def run(
        self, variables: Variables, key: Array, images: Array, train: bool
    ) -> tuple[Array, Variables]:
        """The logits, and the new state."""
        raise NotImplementedError

    def with_variables(self, variables: Variables) -> Any:
        """The user's own kind of module, holding these variables, in evaluation mode."""
        raise NotImplementedError

    def init(self, seed: int, images: Array) -> Variables:
        return self.variables(jax.random.key(seed), images)

    def __call__(self, variables: Variables, images: Array) -> Array:
        return self.run(variables, jax.random.key(0), images, train=False)[0]


class Linen(FlaxModule, saved_as="jaxdef.linen-module"):
    """A linen module that is bound to no variables."""

    def _in_mode(self, train: bool) -> tuple[nn.Module, dict[str, Any]]:
        """The module with its mode's fields set, and the mode's arguments for its call.

        A flag that is both is passed only as an argument, since `nn.merge_param` refuses two.
        """
        options = _mode_flags(_parameters(self.module.__call__), train)
        fields = {field.name for field in dataclasses.fields(self.module)} - options.keys()
        return self.module.clone(**_mode_flags(fields, train)), options

    def variables(self, key: Array, images: Array) -> Variables:
        module, options = self._in_mode(train=True)
        found = nn.unbox(flax.core.unfreeze(module.init(key, images, **options)))
        # Drop the collections that `sow` fills: they grow at each call, and are not state.
        return {name: x for name, x in found.items() if name == "params" or not _is_sown(x)}

    def init(self, seed: int, images: Array) -> Variables:
        return _initialise(self, jax.random.key(seed), images)

    def run(
        self, variables: Variables, key: Array, images: Array, train: bool
    ) -> tuple[Array, Variables]:
        module, options = self._in_mode(train)
        mutable = [name for name in variables if train and name != "params"]
        # One key is enough, since linen derives any missing stream, like dropout's, from `params`.
        outputs, state = module.apply(
            variables, images, **options, rngs={"params": key}, mutable=mutable
        )
        return logits_in(outputs), nn.unbox(flax.core.unfreeze(state))

    def with_variables(self, variables: Variables) -> nn.Module:
        return self._in_mode(train=False)[0].bind(variables)


def _is_sown(collection: Any) -> bool:
    """Whether a collection was filled by `sow`, which stores its values in tuples."""
    leaves = jax.tree.leaves(collection, lambda node: isinstance(node, tuple))
    return any(isinstance(leaf, tuple) for leaf in leaves)


_initialise = compiled(Linen.variables)


class Nnx(FlaxModule, saved_as="jaxdef.nnx-module"):
    """An NNX module: an instance, or a class or function that makes one from an `nnx.Rngs`."""

    @property
    def has_weights(self) -> bool:
        return is_from("flax.nnx", "Module", self.module)

    def _instance(self, key: Array) -> Any:
        from flax import nnx

        if self.has_weights:
            return self.module
        by_name = "rngs" in _parameters(self.module) or isinstance(self.module, type)
        made = self.module(rngs=nnx.Rngs(key)) if by_name else self.module(nnx.Rngs(key))
        if not isinstance(made, nnx.Module):
            raise InputError(
                f"{self.name} returned a {type(made).__name__}; a function that is passed as arch "
                "must take an nnx.Rngs and return an nnx.Module"
            )
        return made

    def _split(self, module: Any) -> tuple[Any, ...]:
        """Its structure, parameters, random streams and remaining state."""
        from flax import nnx

        return nnx.split(module, nnx.Param, nnx.RngState, ...)

    def variables(self, key: Array, images: Array) -> Variables:
        _, params, _, state = self._split(self._instance(key))
        return {"params": _by_path(params), "state": _by_path(state)}

    def _build(self, variables: Variables, key: Array, train: bool) -> Any:
        """A new instance in the given mode, with these variables and freshly seeded streams."""
        from flax import nnx

        template = self.module if self.has_weights else nnx.eval_shape(lambda: self._instance(key))
        structure, params, streams, state = self._split(template)
        keys = iter(jax.random.split(key, len(jax.tree.leaves(streams))))

        def reseeded(leaf: Any) -> Array:
            # A stream consists of keys, which are replaced, and counters, which are reset.
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.split(next(keys), leaf.shape) if is_key else jnp.zeros_like(leaf)

        parts = _filled(params, variables["params"]), _filled(state, variables["state"])
        module = nnx.merge(structure, *parts, jax.tree.map(reseeded, streams), copy=True)
        if train:
            module.train()
        else:
            module.eval()
        return module

    def run(
        self, variables: Variables, key: Array, images: Array, train: bool
    ) -> tuple[Array, Variables]:
        from flax import nnx

        own_key, call_key = jax.random.split(key)
        module = self._build(variables, own_key, train)
        names = _parameters(module.__call__)
        options: dict[str, Any] = _mode_flags(names, train)
        if "rngs" in names:
            options["rngs"] = nnx.Rngs(call_key)
        logits = logits_in(module(images, **options))
        *_, new_state = self._split(module)
        state = _by_path(new_state)
        return logits, {"state": {name: state[name] for name in variables["state"]}}

    def with_variables(self, variables: Variables) -> Any:
        return self._build(jax.tree.map(jnp.asarray, variables), jax.random.key(0), train=False)


def _path_name(path: tuple[Any, ...]) -> str:
    steps = (step for step in path if not isinstance(step, jax.tree_util.GetAttrKey))
    return jax.tree_util.keystr(tuple(steps), simple=True, separator="/")


def _by_path(state: Any) -> dict[str, Array]:
    """Flatten NNX state to plain arrays, so that checkpoints do not depend on NNX's classes."""
    return {_path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _filled(state: Any, arrays: dict[str, Array]) -> Any:
    """The inverse of `_by_path`: `state` with its leaves replaced by these arrays."""
    return jax.tree.map_with_path(lambda path, _: arrays[_path_name(path)], state)


def is_untrained_module(item: object) -> bool:
    """Whether it is a linen module that is bound to no weights."""
    return isinstance(item, nn.Module) and item.scope is None


def as_flax_module(arch: Any) -> FlaxModule:
    """Wrap what a user passed as `arch`, or raise an `InputError` that says what to pass."""
    kind = arch if isinstance(arch, type) else type(arch)
    if any(base.__module__.startswith("torch.") for base in kind.__mro__):
        raise InputError(
            f"{kind.__name__} is a PyTorch module, and jaxdef trains only with JAX; pass a Flax "
            "module or an architecture's name, or train it in PyTorch and use it as a model"
        )
    if is_untrained_module(arch):
        return Linen(arch)
    if issubclass(kind, nn.Module):
        raise InputError(f"pass an instance with no weights bound to it, such as {kind.__name__}()")
    if not callable(arch) or isinstance(arch, Pytree):
        raise InputError(
            f"arch is a {kind.__name__}; pass an architecture's name, a Flax module, or a function "
            "from an nnx.Rngs to an NNX module"
        )
    if is_from("flax.nnx", "Module", arch):
        from flax import nnx

        # Copy it, since compiled programs would not notice if the user changed it later.
        return Nnx(nnx.clone(arch))
    return Nnx(arch)
