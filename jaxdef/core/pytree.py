"""`Pytree`, the frozen dataclass that every defense, attack and threat is built on.

A subclass's fields are pytree leaves, so an instance passes through `jit` as an argument, and new
weights or settings compile nothing. This module also keeps the names under which such classes are
saved, and a few functions on trees.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxdef.core.errors import InputError

T = TypeVar("T")
_MOST_PRINTED = 16

# Checkpoints name their classes through this table, so loading never imports anything.
SAVED_CLASSES: dict[str, type["Pytree"]] = {}
# For names that older checkpoints hold: a function from their fields to today's classes.
RETIRED_CLASSES: dict[str, Callable[..., "Pytree"]] = {}
# The built-in classes that are saved without a `jaxdef.` prefix, and whose names users' classes
# cannot take. They are listed because their modules may not have been imported yet.
RELEASED_NAMES = frozenset(
    """activation-change activation-difference activations adaptive apgd-ce apgd-t auto barrage bim
    blueprint cg chosen-features cw deepfool denoising ead encoder ensemble fgsm fitted-detector
    flow guard hsja joint-reconstruction kd-bu l1 l2 layers learned-detector lid linf magnet
    mahalanobis mim network odds odds-shifts outcome pgd preprocess random-member random-resize rays
    recipe reconstruction secret-transform sid square subset substitute supervised sym17 taig tally
    threshold transfer-attack triples vae-coding vae-shortcut vote""".split()  # noqa: SIM905
)


def is_built_in(kind: type) -> bool:
    """Whether a class is jaxdef's own. A user's subclass of one is not."""
    return kind.__module__.startswith("jaxdef.")


def name_in_checkpoints(kind: type["Pytree"]) -> str | None:
    """The name that a class is saved under. Newer built-ins get a prefix, to avoid users' names."""
    name = kind._saved_name
    if name and is_built_in(kind) and name not in RELEASED_NAMES:
        return f"jaxdef.{name.removeprefix('jaxdef.')}"
    return name


def _register(kind: type["Pytree"], name: str) -> None:
    """Enter a class in `SAVED_CLASSES`. It may replace one of that name, as in a notebook."""
    if not isinstance(name, str):
        raise InputError(f"{kind.__name__}'s saved_as is {name!r}; pass a name, as text")
    if not is_built_in(kind) and (name in RELEASED_NAMES or name.startswith("jaxdef.")):
        raise InputError(
            f"{kind.__name__} cannot be saved as {name!r}, which is kept for jaxdef's own classes; "
            f"choose another name, such as 'my-{name.removeprefix('jaxdef.')}'"
        )
    SAVED_CLASSES[name_in_checkpoints(kind) or name] = kind


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as structure (a shape, a function, a flag): changing it recompiles.

    Args:
        default: the field's value when none is passed. It must be hashable.

    Returns:
        A dataclass field, which JAX does not trace.

    Example:
        >>> class Blur(jaxdef.Transform):
        ...     strength: float
        ...     size: int = jaxdef.static(default=3)
        >>> jax.tree.leaves(Blur(0.5))
        [0.5]
    """
    return dataclasses.field(default=default, metadata={"static": True})


def _brief(value: Any) -> str:
    """A field's `repr`, or only the number of its values if they would fill a screen."""
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Pytree))
    count = sum(x.size for x in leaves if isinstance(x, np.ndarray | jax.Array))
    return f"<{count:,} values>" if count > _MOST_PRINTED else repr(value)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Pytree:
    """Subclasses are frozen dataclasses whose fields are leaves unless marked `static`.

    `class Mine(Pytree, saved_as="mine")` also lets the class into checkpoints.
    """

    _saved_name: ClassVar[str | None] = None
    _keywords_only: ClassVar[bool] = False

    def __init_subclass__(cls, saved_as: str | None = None) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=cls._keywords_only)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        statics = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in statics]

        def flatten(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, x) for x in leaves], tuple([getattr(node, x) for x in statics])

        def flatten_with_keys(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return [*zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)], structure

        def unflatten(structure: Any, children: Any) -> Pytree:
            # Bypasses __init__, so that __post_init__ checks users' values and never tracers.
            node = object.__new__(cls)
            vars(node).update(zip(statics + leaves, (*structure, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        # A subclass that only changes how its base is built may set the base's name in its body.
        cls._saved_name = saved_as or vars(cls).get("_saved_name")
        if saved_as:
            _register(cls, saved_as)

    def __repr__(self) -> str:
        names = [x.name for x in dataclasses.fields(self) if x.repr]  # type: ignore[arg-type]
        shown = ", ".join(f"{name}={_brief(getattr(self, name))}" for name in names)
        return f"{type(self).__qualname__}({shown})"

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: the fields' new values, by name.

        Returns:
            The copy, checked as a new instance is.
        """
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def children_of(node: Any) -> Iterable[Any]:
    """A container's items, or all of a `Pytree`'s fields, the static ones too."""
    if isinstance(node, Pytree):
        return vars(node).values()
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, tuple | list) else ()


def nodes_of(tree: Any) -> Iterator[Any]:
    """The tree and all that it holds, parents first."""
    yield tree
    for child in children_of(tree):
        yield from nodes_of(child)


def require_range(node: Pytree, *names: str, low: float, high: float = float("inf")) -> None:
    """Refuse settings outside [low, high]. Unset and traced values pass."""
    for name in names:
        value = getattr(node, name)
        if value is None or isinstance(value, jax.core.Tracer) or low <= value <= high:
            continue
        wanted = f"at least {low:g}" if high == float("inf") else f"from {low:g} to {high:.10g}"
        raise InputError(f"{type(node).__name__}'s {name} is {value}; it must be {wanted}")


def select(condition: Any, if_true: T, if_false: T) -> T:
    """`jnp.where` over two trees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def stack(trees: Sequence[T]) -> T:
    """Join trees of one structure along a new first axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def as_arrays(tree: T) -> T:
    """Make each leaf an array with no weak type, so `0.1` and `float32(0.1)` share a trace."""

    def as_array(leaf: Any) -> Any:
        is_ready = isinstance(leaf, jax.Array) and not leaf.aval.weak_type
        return leaf if is_ready else jnp.asarray(leaf, jnp.result_type(leaf))

    return jax.tree.map(as_array, tree)


def digest_of_leaves(tree: Any) -> str:
    """The SHA-256 of the leaves' bytes. It ignores the tree's structure."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
