"""Checks that a model is a pure function of one image and one key.

The engine relies on that when it batches images and draws keys. Three faults are looked for: an
answer that depends on the rest of the batch, a NumPy draw that tracing froze into a constant, and
a model outside JAX whose answers change over time. For a JAX model, traces are compared first,
which compiles nothing, and only what they suggest is then tested on images.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxdef.adapters.access import counts_queries, users_parts
from jaxdef.adapters.hosted import Hosted, hosted_parts
from jaxdef.compiler import operations
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.images import to_float
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream

_ASKED_AGAIN = 8
# A gap in the scores, as a share of the largest, that rounding cannot explain.
_CLEAR_GAP = 1e-3
# A random model with few answers repeats a pattern of this length once in 30,000 trials at most.
_ALTERNATIONS = 8
# The parameter that names the axis along which each of these operations mixes values.
_MIXING_AXES = {"sort": "dimension", "concatenate": "dimension", "rev": "dimensions"}
_MIXING_AXES |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")
# Two functions, so that JAX traces the model twice, and then remembers both traces.
_CALLS = (
    jax.jit(lambda defense, key, images: defense(key, images)),
    jax.jit(lambda defense, key, images: defense(key, images)),
)


def _trace(call: Any, defense: Defense, shape: tuple[int, ...]) -> ClosedJaxpr:
    return call.trace(defense, jax.random.key(0), jax.ShapeDtypeStruct(shape, np.float32)).jaxpr


def _constants(traced: ClosedJaxpr) -> list[Any]:
    """The numeric constants and literals of a trace. Keys are left out."""
    inputs = (x for operation in operations(traced.jaxpr) for x in operation.invars)
    found = [*traced.consts, *(x.val for x in inputs if isinstance(x, Literal))]
    return [x for x in found if isinstance(getattr(x, "dtype", np.dtype(float)), np.dtype)]


def _same_constants(one: ClosedJaxpr, other: ClosedJaxpr) -> bool:
    ours, theirs = _constants(one), _constants(other)
    return len(ours) == len(theirs) and all(
        a is b or np.asarray(a).tobytes() == np.asarray(b).tobytes()
        for a, b in zip(ours, theirs, strict=True)
    )


def _differ(one: Any, other: Any) -> bool:
    """Whether the scores or the margins of two verdicts' first images clearly differ."""
    for ours, theirs in ((one.scores, other.scores), (one.margins, other.margins)):
        ours, theirs = (np.nan_to_num(x[0], posinf=0, neginf=0) for x in (ours, theirs))
        if np.abs(ours - theirs).max(initial=0) > _CLEAR_GAP * np.abs(ours).max(initial=0):
            return True
    return False


def _batch_axes(narrow: Any, wide: Any) -> set[int]:
    """The axes of one value that grew with the batch, going by the same value in two traces."""
    shapes = (getattr(x.aval, "shape", ()) for x in (narrow, wide))
    return {axis for axis, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b}


def _may_mix(narrow: Any, wide: Any) -> bool:
    """Whether an operation reduces over a batch axis, or moves values along one."""
    inputs = [*map(_batch_axes, narrow.invars, wide.invars)]
    outputs = [*map(_batch_axes, narrow.outvars, wide.outvars)]
    name = narrow.primitive.name
    if not any(inputs):
        return False
    if name in _MIXING_AXES:
        return bool(set().union(*inputs) & {*np.ravel(narrow.params[_MIXING_AXES[name]])})
    if name == "gather":
        return any(narrow.params["slice_sizes"][axis] == 1 for axis in inputs[0])
    return max(map(len, outputs), default=1) != max(map(len, inputs))


def _may_mix_its_batch(narrow: ClosedJaxpr, wide: ClosedJaxpr) -> bool:
    """Whether traces on two batch sizes leave it possible that images affect one another."""
    ours, theirs = [*operations(narrow.jaxpr)], [*operations(wide.jaxpr)]
    if [x.primitive for x in ours] != [x.primitive for x in theirs]:
        return True
    return any(map(_may_mix, ours, theirs))


def _companions(images: np.ndarray) -> list[np.ndarray]:
    """Two images whose means, minima and maxima differ, from each other's and from most."""
    noise = np.random.default_rng(0).random(images.shape[1:], np.float32)
    return [noise.round(), 0.4 + 0.1 * noise]


def _mixes_its_batch(defense: Defense, images: np.ndarray) -> bool:
    """Whether an image's verdict changes with the other image in its batch.

    The image keeps its place and the key stays the same, so its random draws do too.
    """
    image = 0.25 + 0.5 * to_float(images[0])  # Its own extremes must not decide the batch's.
    for place in (0, 1):
        verdicts = []
        for companion in _companions(images):
            batch = np.roll([image, companion], place, 0)
            verdict = jax.device_get(_CALLS[0](defense, jax.random.key(0), batch))
            label, scores, margins = (x[place:] for x in verdict)
            # Adding one number to all of an image's logits changes no answer.
            verdicts.append(Verdict(label, scores - scores.max(1, keepdims=True), margins))
        if _differ(*verdicts):
            return True
    return False


def _freezes_draws(defense: Defense, images: np.ndarray) -> bool:
    """Whether two traces of the model give different verdicts for one batch and one key."""
    batch = to_float(images[[0, -1]])
    return _differ(*(jax.device_get(call(defense, jax.random.key(0), batch)) for call in _CALLS))


def _host_mixes_its_batch(judge: Judge) -> bool:
    """Whether a model outside JAX that seems random in fact depends on the rest of its batch.

    An image is shown in two batches by turns. If its answer differs between them and never within
    either, the batch is the cause.
    """
    image = to_float(judge.images[0])
    batches = [np.stack([image, x]) for x in _companions(judge.images)]
    first, second = (judge.verdicts(x, Stream.REPEAT, narrow=True) for x in batches)
    if not _differ(first, second):
        return False
    for _ in range(_ALTERNATIONS - 1):
        for batch, earlier in zip(batches, (first, second), strict=True):
            if _differ(judge.verdicts(batch, Stream.REPEAT, narrow=True), earlier):
                return False
    return True


def _check_traces(defense: Defense, images: np.ndarray) -> list[Diagnostic]:
    """Trace a JAX model three times, and test on images whatever the differences suggest."""
    shape = images.shape[1:]
    try:
        one, again = (_trace(call, defense, (2, *shape)) for call in _CALLS)
        wider = _trace(_CALLS[0], defense, (3, *shape))
    except Exception:  # It takes only batches of one, which is all that it gets.
        return []
    # A service may charge for each image, so what the traces suggest is not tested on it.
    if counts_queries(defense):
        return []
    if not _same_constants(one, again) and _freezes_draws(defense, images):
        return [Diagnostic("frozen-draw")]
    if _may_mix_its_batch(one, wider) and _mixes_its_batch(defense, images):
        return [Diagnostic("mixed-batch")]
    return []


def check_model_is_pure(judge: Judge, random: bool) -> list[Diagnostic]:
    """Find a model that mixes the images of a batch, or whose random draws tracing has frozen."""
    defense, hosted = judge.defense, hosted_parts(judge.defense)
    found = [x for part in hosted for x in part._diagnostics()]
    if any(x.kind == "mixed-batch" for x in found):
        return found
    if random and hosted and _host_mixes_its_batch(judge):
        return [*found, Diagnostic("mixed-batch")]
    if all(isinstance(part, Hosted) for part in users_parts(defense)):
        return found
    return found + _check_traces(defense, judge.images)


def check_answers_repeat(judge: Judge, random: bool) -> list[Diagnostic]:
    """Ask a model outside JAX about a few clean images again, to find state or a spent quota."""
    clean = judge.clean
    rows = np.flatnonzero(np.asarray(clean.label) != ABSTAIN)[:_ASKED_AGAIN]
    if not (hosted_parts(judge.defense) and len(rows)):
        return []
    now = judge.verdicts(judge.images, Stream.CLEAN, rows, narrow=True).label
    if judge.has_module and (now != np.asarray(clean.label)[rows]).any():
        now = judge.verdicts(judge.images, Stream.CLEAN, rows).label  # Rule out rounding.
    changed = int((now != np.asarray(clean.label)[rows]).sum())
    if not changed or (random and changed < max(4, 0.75 * len(rows))):
        return []
    kind = "quota" if (now == ABSTAIN).sum() == changed else "changed-answers"
    return [Diagnostic(kind, {"changed": changed, "checked": len(rows)})]
