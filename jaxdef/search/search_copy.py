"""The search copy: the form of a model that attacks run on. Verdicts never come from it.

In the copy, PyTorch modules are compiled to JAX, and a final softmax is taken off so that gradients
do not underflow. The compiler may also rewrite its layers. Since the model as given is the judge, a
copy that is slightly wrong can cost an attack a success, but can never invent one.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.black_box import mask_black_boxes
from jaxdef.adapters.detached import has_detached_part
from jaxdef.adapters.hosted import Hosted, with_hosted_replaced
from jaxdef.adapters.logits import BehindSoftmax, ScoredBy, ends_in_softmax
from jaxdef.adapters.onnx import convert_graphs
from jaxdef.adapters.pytorch import ModulePath, is_wrapped_module
from jaxdef.adapters.refresh import refresh_gradient
from jaxdef.adapters.search_copies import compile_hosted
from jaxdef.attacks.cascade import map_members
from jaxdef.compiler import (
    estimate_flops,
    has_cpu_kernels,
    has_hard_steps_between_layers,
    key_of,
    operations,
    remembered,
)
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.images import to_float
from jaxdef.core.precision import Precision, Rounded
from jaxdef.core.pytree import as_arrays, digest_of_leaves
from jaxdef.core.runtime import disk_cache
from jaxdef.core.stateful import Memory, fresh_memory, keeps_state
from jaxdef.search.gradients import has_gradient_path
from jaxdef.search.predict import call_defense, map_images

_CHECKED_IMAGES = 4
# Scores are the same if they differ by less than this share of the largest. Rounding is far less.
_SAME_SCORES = 1e-3


def _compiled(defense: Defense, images: np.ndarray) -> tuple[Defense, list[ModulePath]]:
    """The defense with its PyTorch and ONNX models compiled to JAX, and how each of them fared."""
    sample = to_float(images[:_CHECKED_IMAGES])
    compiled, paths = compile_hosted(defense, call_defense, sample, once_a_run=True)
    if is_wrapped_module(compiled):
        refresh_gradient(compiled, sample.shape[1:])
    # Move the weights to the device once, so that all attacks share the compiler's work on them.
    return as_arrays(compiled), paths


def _survives_rewriting(defense: Defense, images: np.ndarray) -> bool:
    """Whether the compiler's rewrites leave the model's scores as they are.

    Rewrites round differently, which matters only at a hard step such as a sign. By chance that
    flips on a rare image. If the model relies on exact arithmetic, it flips on most. A model
    that passed on every image is not checked again until its operations or weights change.
    """
    sample, key = to_float(images[:_CHECKED_IMAGES]), jax.random.key(0)
    if counts_queries(defense):
        return False
    name = key_of(_survives_rewriting, defense, images.shape[1:])
    name = name and name + digest_of_leaves(defense)
    if name and disk_cache.read(name):
        return True
    given, rewritten = (
        np.nan_to_num(map_images(defense, sample, key, like=images, rewrite=x).scores)
        for x in (False, True)
    )
    differs = np.abs(rewritten - given).max(1) > _SAME_SCORES * np.abs(given).max(1)
    if name and len(sample) == _CHECKED_IMAGES and not differs.any():
        disk_cache.write(name, True)
    return differs.mean() < 0.5


class _Facts(NamedTuple):
    """What a trace of a defense on one image shows."""

    flops: float
    ends_in_softmax: bool
    has_hard_steps: bool
    has_gradient_path: bool
    has_detached_part: bool
    keeps_state: bool
    quantises: bool
    draws_at_random: bool
    has_gates: bool


@remembered
def _inspect(defense: Defense, image_shape: tuple[int, ...]) -> _Facts:
    image = jax.ShapeDtypeStruct((1, *image_shape), np.float32)
    # Use the search's precision, so that the search reuses the traces of inner functions.
    with jax.default_matmul_precision("highest"):
        call = jax.jit(call_defense).trace(defense, jax.random.key(0), image)
    traced = call.jaxpr
    return _Facts(
        estimate_flops(traced.jaxpr),
        ends_in_softmax(traced),
        has_hard_steps_between_layers(traced),
        has_gradient_path(traced),
        has_detached_part(traced),
        keeps_state(traced),
        quantises=has_hard_steps_between_layers(traced, comparisons=False),
        draws_at_random=any(x.primitive.name == "random_bits" for x in operations(traced.jaxpr)),
        has_gates=isinstance(call.out_info, Verdict) and call.out_info.margins.size > 0,
    )


def _with_members_on_logits(defense: Defense, images: np.ndarray) -> Defense | None:
    """The defense with each ensemble member's final softmax taken off; None if none has one.

    An ensemble takes a softmax of its members' scores, so theirs do not show in its output.
    """

    def is_ensemble(part: object) -> bool:
        return isinstance(part, Defense) and bool(part._polled())

    def gives_probabilities(member: Defense) -> bool:
        try:
            return _inspect(member, images.shape[1:]).ends_in_softmax
        except Exception:  # A step before the ensemble changes the images' size.
            return False

    ensembles = filter(is_ensemble, jax.tree.leaves(defense, is_leaf=is_ensemble))
    chosen = {id(x) for ensemble in ensembles for x in ensemble._polled() if gives_probabilities(x)}
    if not chosen:
        return None
    return jax.tree.map(
        lambda x: BehindSoftmax(x) if id(x) in chosen else x,
        defense,
        is_leaf=lambda x: id(x) in chosen,
    )


def _on_logits(defense: Defense, facts: _Facts, images: np.ndarray) -> Defense | None:
    """The defense with the logits behind its final softmax as scores; None if it has none."""
    if facts.ends_in_softmax:
        return BehindSoftmax(defense)
    if counts_queries(defense):  # `ScoredBy` would ask a service twice.
        return None
    on_logits = with_hosted_replaced(defense, lambda part: part._without_softmax())
    if isinstance(defense, Hosted):
        return on_logits
    on_logits = _with_members_on_logits(on_logits or defense, images) or on_logits
    return on_logits and ScoredBy(defense, on_logits)


class SearchCopy(NamedTuple):
    """The model that a search runs on, with what its trace shows about it."""

    defense: Defense
    rewrite: bool
    """Whether the compiler may rewrite its layers."""
    paths: tuple[ModulePath, ...] = ()
    """For each PyTorch module and ONNX model, whether it was compiled."""
    flops: float = 0
    """Of one image's forward pass."""
    on_logits: bool = False
    """Whether its scores are the logits behind the model's final softmax."""
    has_gradient_path: bool = True
    """Whether derivatives can flow from the scores to the image."""
    has_detached_part: bool = False
    """Whether some of that flow is cut, as by `stop_gradient`."""
    is_surrogate: bool = False
    """Whether it only stands in for the model, so that its labels may be far from the judge's."""
    quantises: bool = False
    """Whether it rounds or ranks values between its layers, which magnifies rounding errors."""
    draws_at_random: bool = False
    """Whether its trace makes random draws."""
    has_gates: bool = False
    """Whether its verdicts have the margins of gates."""

    @classmethod
    def optimised(cls, defense: Defense, images: np.ndarray) -> Self:
        """The quickest copy that agrees with the model on the first few of `images`."""
        compiled, paths = _compiled(defense, images)
        facts = _inspect(compiled, images.shape[1:])
        on_logits = _on_logits(compiled, facts, images)
        is_tolerant = not facts.has_hard_steps or any(x.is_approximate for x in paths)
        return cls(
            on_logits or compiled,
            is_tolerant or _survives_rewriting(compiled, images),
            tuple(paths),
            facts.flops,
            on_logits=on_logits is not None,
            has_gradient_path=facts.has_gradient_path,
            has_detached_part=facts.has_detached_part,
            quantises=facts.quantises,
            draws_at_random=facts.draws_at_random,
            has_gates=facts.has_gates,
        )

    @classmethod
    def as_given(cls, defense: Defense, images: np.ndarray) -> Self:
        """Neither compiled nor rewritten, so that its labels are exactly the judge's."""
        # An ONNX model takes its gradients from its converted graph. Rewrites change only those.
        defense, paths = convert_graphs(defense, call_defense, images.shape[1:], exact=True)
        on_logits = _on_logits(defense, _inspect(defense, images.shape[1:]), images)
        return cls(on_logits or defense, rewrite=any(x.is_approximate for x in paths))

    @classmethod
    def of_surrogate(cls, surrogate: Defense, images: np.ndarray) -> Self:
        """A stand-in that is already compiled. It need not agree with the model."""
        facts = _inspect(surrogate, images.shape[1:])
        return cls(surrogate, not facts.has_hard_steps, flops=facts.flops, is_surrogate=True)

    def describe(self) -> tuple[str, ...]:
        """A sentence for each PyTorch module and ONNX model."""
        return tuple(
            f"{x.name} was compiled to JAX for the search, and judged in {x.runtime}."
            if x.compiled
            else f"{x.name} ran in {x.runtime}, which {x.drawback}. It was not compiled because "
            f"{x.reason.rstrip('.')}."
            for x in self.paths
        )


def is_rounded(attack: Attack, precision: Precision) -> bool:
    """Whether a search with this setting runs in less than float32.

    Only gradient attacks get less precision. Its rounding would drown a query attack's small gains.
    `auto` counts as float32 here: only a caller that checks the result turns it into anything less.
    """
    return precision not in ("auto", "float32") and isinstance(attack, GradientAttack)


def in_search_precision(
    attack: Attack, defense: Defense, precision: Precision, rewrite: bool
) -> tuple[Defense, bool]:
    """The defense to search on, and whether the compiler is to use its bfloat16 kernels."""
    if not is_rounded(attack, precision):
        return defense, False
    if precision == "bfloat16" and rewrite and has_cpu_kernels():
        return defense, True
    return Rounded(defense, precision), False


def initial_memory(defense: Defense, image_shape: tuple[int, ...]) -> Memory:
    """A stateful defense's state for a new attacker; empty if it keeps none."""
    if not _inspect(defense, image_shape).keeps_state:
        return ()
    return fresh_memory(mask_black_boxes(defense, jnp.array(True)), image_shape)


def memory_for(attack: Attack, defense: Defense, image_shape: tuple[int, ...]) -> Memory:
    """The state that a lane carries. A gradient attack owns a copy of the defense, and has none."""
    return initial_memory(defense, image_shape) if isinstance(attack, QueryAttack) else ()


def with_compiled_surrogate(attack: Attack, images: np.ndarray) -> Attack:
    """The attack, with PyTorch modules compiled in any surrogate model that it holds."""

    def compile_surrogate(surrogate: Defense) -> Defense:
        return _compiled(surrogate, images)[0]

    return map_members(attack, lambda member: member.map_surrogate(compile_surrogate))
