"""The model that a search runs on. Verdicts never come from it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.black_box import muted
from jaxdef.adapters.detached import has_detached_part
from jaxdef.adapters.hosted import Hosted, with_hosted_replaced
from jaxdef.adapters.logits import BehindSoftmax, ScoredBy, ends_in_softmax
from jaxdef.adapters.pytorch.search_copies import ModulePath, compile_modules
from jaxdef.attacks.cascade import Cascade
from jaxdef.compiler import has_hard_steps_between_layers
from jaxdef.compiler.cost import estimate_flops
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.images import to_float
from jaxdef.core.pytree import as_arrays
from jaxdef.core.stateful import Memory, fresh_memory, keeps_state
from jaxdef.search.gradients import has_gradient_path
from jaxdef.search.predict import map_images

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


def _with_members_on_logits(defense: Defense, images: np.ndarray) -> Defense | None:
    """A committee takes a softmax of each member's scores, which hides the member's own."""

    def is_committee(part: object) -> bool:
        return isinstance(part, Defense) and bool(part._polled())

    def gives_probabilities(member: Defense) -> bool:
        try:
            return ends_in_softmax(_trace(member, images))
        except Exception:  # A step before the committee changes the images' size.
            return False

    committees = filter(is_committee, jax.tree.leaves(defense, is_leaf=is_committee))
    chosen = {
        id(x) for committee in committees for x in committee._polled() if gives_probabilities(x)
    }
    if not chosen:
        return None
    return jax.tree.map(
        lambda x: BehindSoftmax(x) if id(x) in chosen else x,
        defense,
        is_leaf=lambda x: id(x) in chosen,
    )


def _on_logits(defense: Defense, traced: ClosedJaxpr, images: np.ndarray) -> Defense | None:
    """The defense with the logits behind its final softmax as scores, if it has one."""
    if ends_in_softmax(traced):
        return BehindSoftmax(defense)
    if counts_queries(defense):  # `ScoredBy` would ask a service twice.
        return None
    opened = with_hosted_replaced(defense, lambda part: part._without_softmax())
    if isinstance(defense, Hosted):
        return opened
    opened = _with_members_on_logits(opened or defense, images) or opened
    return opened and ScoredBy(defense, opened)


class Searched(NamedTuple):
    defense: Defense
    rewrite: bool
    paths: tuple[ModulePath, ...] = ()
    flops: float = 0
    """Of one image's forward pass."""
    on_logits: bool = False
    """Whether its scores are the logits behind the model's final softmax."""
    has_gradient_path: bool = True
    has_detached_part: bool = False

    @classmethod
    def optimised(cls, defense: Defense, images: np.ndarray) -> Self:
        twin, paths = _compiled(defense, images)
        traced = _trace(twin, images)
        opened = _on_logits(twin, traced, images)
        return cls(
            opened or twin,
            _survives_rewriting(twin, traced, images),
            tuple(paths),
            estimate_flops(traced.jaxpr),
            on_logits=opened is not None,
            has_gradient_path=has_gradient_path(traced),
            has_detached_part=has_detached_part(traced),
        )

    @classmethod
    def as_given(cls, defense: Defense, images: np.ndarray) -> Self:
        """With no twin and no rewriting, so that its labels are exactly the judge's."""
        opened = _on_logits(defense, _trace(defense, images), images)
        return cls(opened or defense, rewrite=False)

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
