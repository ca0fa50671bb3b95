"""The model that a search runs on. Verdicts never come from it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.black_box import muted
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.logits import BehindSoftmax, ends_in_softmax
from jaxdef.adapters.twins import ModulePath, compile_modules
from jaxdef.attacks.cascade import Cascade
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.images import to_float
from jaxdef.core.pytree import as_arrays
from jaxdef.core.stateful import Memory, fresh_memory, keeps_state
from jaxdef.engine.gradients import has_gradient_path
from jaxdef.engine.predict import map_images
from jaxdef.optimiser import has_hard_steps_between_layers
from jaxdef.optimiser.cost import estimate_flops

_CHECKED_IMAGES = 4
# As a share of the largest score. Rounding alone stays far below it.
_SAME_SCORES = 1e-3


def _answer(defense: Defense, key: jax.Array, images: jax.Array) -> Verdict:
    return defense(key, images)


def _compiled(defense: Defense, images: np.ndarray) -> tuple[Defense, list[ModulePath]]:
    sample = to_float(images[:_CHECKED_IMAGES])
    twin, paths = compile_modules(defense, _answer, sample)
    # On the device once, so that every attack finds the optimiser's weights ready.
    return as_arrays(twin), paths


def _survives_rewriting(defense: Defense, traced: ClosedJaxpr, images: np.ndarray) -> bool:
    """A hard step flips on a rare image by chance, and on most where the arithmetic was exact."""
    sample, key = to_float(images[:_CHECKED_IMAGES]), jax.random.key(0)
    if not has_hard_steps_between_layers(traced):
        return True
    if counts_queries(defense):
        return False
    given, rewritten = (
        np.nan_to_num(map_images(defense, sample, key, like=images, rewrite=x).scores)
        for x in (False, True)
    )
    differs = np.abs(rewritten - given).max(1) > _SAME_SCORES * np.abs(given).max(1)
    return differs.mean() < 0.5


def _trace(defense: Defense, images: np.ndarray) -> ClosedJaxpr:
    return jax.jit(_answer).trace(defense, jax.random.key(0), to_float(images[:1])).jaxpr


def _on_logits(defense: Defense, traced: ClosedJaxpr) -> Defense | None:
    """The defense with the logits behind its final softmax as scores, if it has one."""
    if ends_in_softmax(traced):
        return BehindSoftmax(defense)
    # A module on the bridge gives logits in place of its output, which a gate or a mean over
    # several modules would read otherwise.
    hosted, gates = hosted_parts(defense), traced.out_avals[-1].shape[1]
    if len(hosted) != 1 or gates or not (opened := hosted[0]._without_softmax()):
        return None
    return jax.tree.map(
        lambda x: opened if x is hosted[0] else x, defense, is_leaf=lambda x: x is hosted[0]
    )


class Searched(NamedTuple):
    defense: Defense
    rewrite: bool
    paths: tuple[ModulePath, ...] = ()
    flops: float = 0
    """Of one image's forward pass."""
    on_logits: bool = False
    """Whether its scores are the logits behind the model's final softmax."""
    has_gradient_path: bool = True

    @classmethod
    def optimised(cls, defense: Defense, images: np.ndarray) -> Self:
        twin, paths = _compiled(defense, images)
        traced = _trace(twin, images)
        rewrite, opened = _survives_rewriting(twin, traced, images), _on_logits(twin, traced)
        return cls(
            opened or twin,
            rewrite,
            tuple(paths),
            estimate_flops(traced.jaxpr),
            on_logits=opened is not None,
            has_gradient_path=has_gradient_path(traced),
        )

    @classmethod
    def as_given(cls, defense: Defense, images: np.ndarray) -> Self:
        """With no twin and no rewriting, so that its labels are exactly the judge's."""
        return cls(_on_logits(defense, _trace(defense, images)) or defense, rewrite=False)

    def describe(self) -> tuple[str, ...]:
        """A sentence for each PyTorch module."""
        return tuple(
            f"{x.name} was compiled to JAX for the search, and judged in PyTorch."
            if x.compiled
            else f"{x.name} ran in PyTorch, which is slower and gives hard steps no surrogate "
            f"gradient. It was not compiled because {x.reason.rstrip('.')}."
            for x in self.paths
        )


def memory_for(attack: Attack, defense: Defense, image_shape: tuple[int, ...]) -> Memory:
    """What a search starts with. A gradient attack has its own copy of the defense."""
    if not isinstance(attack, QueryAttack):
        return ()
    image = jax.ShapeDtypeStruct((1, *image_shape), np.float32)
    if not keeps_state(jax.jit(_answer).trace(defense, jax.random.key(0), image).jaxpr):
        return ()
    return fresh_memory(muted(defense, jnp.array(True)), image_shape)


def with_compiled_surrogate(attack: Attack, images: np.ndarray) -> Attack:
    if isinstance(attack, Cascade) and attack.attacks:
        inner = [with_compiled_surrogate(x, images) for x in attack.attacks]  # type: ignore[arg-type]
        return attack.replace(attacks=inner)
    if not isinstance(surrogate := getattr(attack, "surrogate", None), Defense):
        return attack
    return attack.replace(surrogate=_compiled(surrogate, images)[0])
