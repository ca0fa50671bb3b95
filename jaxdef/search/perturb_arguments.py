"""The arguments of `perturb`, which may be traced.

Shapes and types are always checked at once, and so are values that are known. Traced values cannot
raise, so `Batch.valid` tests them inside the program.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack
from jaxdef.core.eight_bit import reaches_grid
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal, Targeted, Untargeted
from jaxdef.core.images import check_images, check_labels
from jaxdef.core.pytree import Pytree, static
from jaxdef.core.threats import Linf, Threat
from jaxdef.search.compatibility import check_pairing
from jaxdef.search.geometry import refuse_unreachable_grid
from jaxdef.search.problem import make_goals

# Mixing or resizing images inside a program may leave a pixel this far outside [0, 1].
_ROUNDING = 1e-5
# A lane folds 0 into its key to start, and the numbers from 2 up for its steps.
_STARTS_STREAM = 1


def _traced(*values: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in values)


def checked_images(images: Any) -> Any:
    """`check_images`, which for traced images sees only their shape and type."""
    if isinstance(images, Array) and jnp.issubdtype(images.dtype, jnp.floating):
        with jax.ensure_compile_time_eval():  # Known pixels stay known, to be checked.
            images = images.astype(jnp.float32)
    if not _traced(images):
        checked = check_images(images)
        return images if isinstance(images, Array) else checked
    check_images(np.broadcast_to(np.zeros((), images.dtype), images.shape))
    return images


def _checked_labels(labels: Any, count: int, classes: int, name: str) -> Any:
    if not _traced(labels):
        return check_labels(labels, count, classes, name)
    check_labels(np.zeros(labels.shape, labels.dtype), count, classes, name)
    return labels.astype(jnp.int32)


def _checked_key(key: Any, count: int) -> Array:
    """One typed key, or one for each image. A raw `PRNGKey` is accepted too."""
    dtype = getattr(key, "dtype", np.dtype(object))
    if dtype == np.uint32 and key.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape:
        key = jax.random.wrap_key_data(key)
    elif not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise InputError(f"the key is a {type(key).__name__}; pass jax.random.key(seed)")
    if key.shape not in ((), (count,)):
        raise InputError(f"the keys have shape {key.shape}; pass one, or one for each of {count}")
    return key


def check_attack(attack: Attack, threat: Threat) -> None:
    """Refuse `Auto`, and an attack that does not fit the threat at its largest known radius."""
    if any(isinstance(x, Attack) and x._chooses_attacks for x in members(attack)):
        raise InputError(
            "auto, like autoattack, chooses its attacks on the host, and so needs jaxdef.run; "
            "here, pass one attack or a Cascade of them"
        )
    if isinstance(threat, Threat) and (_traced(threat.eps) or np.ndim(threat.eps)):
        largest = 1.0 if _traced(threat.eps) else float(np.max(np.asarray(threat.eps), initial=0))
        threat = jax.tree.map_with_path(lambda at, x: largest if _is_eps(at) else x, threat)
    check_pairing(attack, threat)


def _is_eps(path: Any) -> bool:
    return jax.tree_util.keystr(path) == ".eps"


def _per_image(threat: Threat, shape: tuple[int, ...]) -> tuple[bool, ...]:
    """Which leaves have a row for each image: the radii, or all in a stack of threats."""
    named, count = jax.tree.leaves_with_path(threat), shape[0]
    if not jnp.ndim(threat.eps):
        return (False,) * len(named)
    if jnp.shape(threat.eps) != (count,):
        raise InputError(
            f"the radii have shape {jnp.shape(threat.eps)}; pass one radius, or one for each of "
            f"{count} images"
        )
    rows = [jnp.shape(leaf)[:1] == (count,) for _, leaf in named]
    for (path, leaf), has_rows in zip(named, rows, strict=True):
        like_an_image = jnp.shape(leaf) in (shape[1:3], (*shape[1:3], 1), shape[1:])
        if has_rows and not _is_eps(path) and (like_an_image or not all(rows)):
            raise InputError(
                f"{type(threat).__name__}{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, "
                f"and may be shared by the {count} images or have a row for each; stack a whole "
                "threat for each image, so that every field has a row"
            )
    return tuple(rows)


def with_leaves(threat: Threat, own: list[Any]) -> Threat:
    """The threat, with those of its leaves replaced that are not None in `own`."""
    shared, form = jax.tree.flatten(threat)
    return jax.tree.unflatten(
        form, [a if b is None else b for a, b in zip(shared, own, strict=True)]
    )


def _to_float(images: Array) -> Array:
    if images.dtype == jnp.uint8:
        # XLA would multiply by 1/255, which rounds some levels otherwise than NumPy's division.
        return jnp.asarray(np.arange(256, dtype=np.float32) / np.float32(255))[images]
    return images.astype(jnp.float32)


class Batch(Pytree):
    """All that `perturb` was given about the images, as one argument for its jitted function."""

    key: Array
    images: Array
    labels: Array
    threat: Threat
    targets: Array | None
    starts: tuple[Array, Array] | None
    per_image: tuple[bool, ...] = static()
    """For each of the threat's leaves, whether it has a row for each image."""

    @classmethod
    def of(
        cls,
        key: Any,
        images: Any,
        labels: Any,
        threat: Threat,
        targets: Any,
        starts: Any,
        classes: int,
        soft: bool,
    ) -> Self:
        """Check all but `images`, which are checked already. A user's loss allows `soft` labels."""
        count = len(images)
        if not _traced(labels):
            labels = np.asarray(labels)
        is_soft = labels.shape == (count, classes) and jnp.issubdtype(labels.dtype, jnp.floating)
        if is_soft and not soft:
            raise InputError("soft labels need a loss; pass loss=, or labels.argmax(-1)")
        if not is_soft:
            labels = _checked_labels(labels, count, classes, "labels")
        if targets is not None:
            targets = _checked_labels(targets, count, classes, "targets")
            if not _traced(labels, targets):
                make_goals(labels.argmax(-1) if is_soft else labels, targets, count, classes)
        if starts is not None:
            if not isinstance(starts, tuple | list) or len(starts) != 2:
                raise InputError("starts must be a pair of images and their labels")
            pool = checked_images(starts[0])
            starts = pool, _checked_labels(starts[1], len(pool), classes, "starts")
            if pool.shape[1:] != images.shape[1:]:
                raise InputError(
                    f"starts have shape {pool.shape[1:]} and images {images.shape[1:]}; "
                    "take both from the same data"
                )
        key, per_image = _checked_key(key, count), _per_image(threat, images.shape)
        return cls(key, images, labels, threat, targets, starts, per_image)

    def pixels(self) -> Array:
        return _to_float(self.images)

    def keys(self) -> Array:
        """A key of JAX's default kind for each image."""
        keys, numbers = self.key, jnp.arange(len(self.images))
        if not keys.ndim:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(keys, numbers)
        usual = jax.eval_shape(jax.random.key, 0)
        if keys.dtype == usual.dtype:
            return keys
        # A lane stores its key as plain numbers and reads them as the default kind, so convert.
        shape = jax.eval_shape(jax.random.key_data, usual).shape
        return jax.random.wrap_key_data(jax.vmap(lambda x: jax.random.bits(x, shape, "u4"))(keys))

    def goals(self) -> Goal:
        labels = self.labels if self.labels.ndim == 1 else self.labels.argmax(-1).astype(jnp.int32)
        return Untargeted(labels) if self.targets is None else Targeted(labels, self.targets)

    def own_leaves(self) -> list[Any]:
        """The threat's leaves that have a row for each image, with None for the shared ones."""
        leaves = zip(jax.tree.leaves(self.threat), self.per_image, strict=True)
        return [leaf if has_rows else None for leaf, has_rows in leaves]

    def draw_starts(self, keys: Array, count: int) -> Array:
        """For each image, `count` random images whose label meets its goal, or else itself."""
        images, goals = self.pixels(), self.goals()
        if not count:
            return images[:, None][:, :0]
        pool, labels = self.starts or (self.images, goals.label)

        def draw(key: Array, image: Array, goal: Goal) -> Array:
            suits = goal.achieved(labels)
            # Shuffle, with the suitable images first.
            noise = jax.random.uniform(jax.random.fold_in(key, _STARTS_STREAM), labels.shape)
            order = jax.lax.top_k(noise + 2 * suits, min(count, len(labels)))[1]
            chosen = order[jnp.arange(count) % jnp.maximum(suits.sum(), 1)]
            return jnp.where(suits.any(), _to_float(pool[chosen]), image)

        return jax.vmap(draw)(keys, images, goals)

    def _reach_grid(self) -> Array:
        def one(own: list[Any], image: Array) -> Array:
            return reaches_grid(with_leaves(self.threat, own), image)

        return jax.vmap(one)(self.own_leaves(), self.pixels())

    def check_eight_bit(self) -> None:
        """Refuse known images that have no 8-bit image within the radius."""
        if self.images.dtype == np.uint8 or _traced(self.images, *jax.tree.leaves(self.threat)):
            return
        with jax.ensure_compile_time_eval():
            reaches = self._reach_grid()
        if not _traced(reaches):  # A user's threat may close over traced values.
            refuse_unreachable_grid(np.asarray(reaches))

    def valid(self, classes: int, may_be_unbounded: bool, eight_bit: bool) -> Array:
        """For each image, whether its values would have passed the checks, had they been known."""
        rows, goals = self.pixels().reshape(len(self.images), -1), self.goals()
        valid = ((rows >= -_ROUNDING) & (rows <= 1 + _ROUNDING)).all(1)
        if eight_bit:
            valid &= self._reach_grid()
        for numbers in jax.tree.leaves(goals):
            valid &= (numbers >= 0) & (numbers < classes)
        if self.targets is not None:
            valid &= self.targets != goals.label
        eps = jnp.asarray(self.threat.eps)
        if isinstance(self.threat, Linf):  # As when 8 is passed for 8/255.
            valid &= (eps <= 1) | jnp.isinf(eps)
        return valid & (eps >= 0) & (may_be_unbounded | jnp.isfinite(eps))
