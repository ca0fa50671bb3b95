"""One functional interface to a user's Flax module, whether it is written in linen or in NNX.

The module is told its mode through an argument of `__call__`, or a linen field, that has one of the
names in `arguments`, such as `train`. An NNX module's `train()` or `eval()` is called too. Every
stream of random numbers gets a new key at each call.

NNX is imported only where it is used, so that linen users do not pay for it.
"""

import dataclasses
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.jax_models.arguments import mode_flags, parameters_of
from jaxdef.adapters.outputs import logits_in
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static
from jaxdef.core.runtime.backend import compiled
from jaxdef.storage.fingerprints.contents import is_from

Variables = dict[str, Any]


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

    def has_room_for(self, variables: Variables) -> bool:
        """False if the variables have other names or shapes. linen finds that out as it runs."""
        return True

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
        options = mode_flags(parameters_of(self.module.__call__), train)
        fields = {field.name for field in dataclasses.fields(self.module)} - options.keys()
        return self.module.clone(**mode_flags(fields, train)), options

    def variables(self, key: Array, images: Array) -> Variables:
        module, options = self._in_mode(train=True)
        return plain_variables(module.init(key, images, **options))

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


def plain_variables(variables: Any) -> Variables:
    """A linen module's variables as nested dicts of arrays."""
    found = nn.unbox(flax.core.unfreeze(variables))
    # Drop the collections that `sow` fills: they grow at each call, and are not state.
    return {name: x for name, x in found.items() if name == "params" or not _is_sown(x)}


_initialise = compiled(Linen.variables)


class Nnx(FlaxModule, saved_as="jaxdef.nnx-module"):
    """An NNX module: an instance, or a class or function that makes one from an `nnx.Rngs`."""

    @classmethod
    def of_copy(cls, instance: Any) -> "Nnx":
        """Wrap a copy, since compiled programs would not notice if the user changed it later."""
        from flax import nnx

        copy = nnx.clone(instance)
        nnx.pop(copy, nnx.Intermediate)  # What `sow` has stored is no part of its state.
        return cls(copy)

    @property
    def has_weights(self) -> bool:
        return is_from("flax.nnx", "Module", self.module)

    def _instance(self, key: Array) -> Any:
        from flax import nnx

        if self.has_weights:
            return self.module
        by_name = "rngs" in parameters_of(self.module) or isinstance(self.module, type)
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
        return self.variables_of(self._instance(key))

    def variables_of(self, instance: Any) -> Variables:
        _, params, _, state = self._split(instance)
        return {"params": _by_path(params), "state": _by_path(state)}

    def _template(self) -> Any:
        """An instance, whose arrays may be shapes alone."""
        from flax import nnx

        if self.has_weights:
            return self.module
        return nnx.eval_shape(lambda: self._instance(jax.random.key(0)))

    def has_room_for(self, variables: Variables) -> bool:
        needed = self.variables_of(self._template())
        return jax.tree.map(jnp.shape, needed) == jax.tree.map(jnp.shape, variables)

    def _build(self, variables: Variables, key: Array, train: bool) -> Any:
        """A new instance in the given mode, with these variables and freshly seeded streams."""
        from flax import nnx

        structure, params, streams, state = self._split(self._template())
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
        names = parameters_of(module.__call__)
        options: dict[str, Any] = mode_flags(names, train)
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
        return Nnx.of_copy(arch)
    return Nnx(arch)
