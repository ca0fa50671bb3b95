"""Converts each ONNX model in a defense to JAX, and verifies the result against ONNX Runtime."""

import collections
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters.detached import straight_through
from jaxdef.adapters.onnx.inputs import Shape
from jaxdef.adapters.onnx.model import OnnxModel, Session
from jaxdef.adapters.onnx.tensors import as_graph
from jaxdef.adapters.onnx.translation import translations
from jaxdef.adapters.pytorch import ModulePath
from jaxdef.adapters.pytorch.conversion.compiled_module import CompiledModule
from jaxdef.adapters.pytorch.graph import Graph, UntraceableError
from jaxdef.compiler import key_of, optimised
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import cause_of
from jaxdef.core.pytree import static
from jaxdef.core.runtime import disk_cache
from jaxdef.core.straight_through import with_gradient_of

T = TypeVar("T")

_TRIAL_IMAGES = 4
# The error that a copy's logits may have, relative to their spread. The second is for a graph with
# hard steps or half floats: a value that rounds the other way changes all that follows.
_TOLERANCE, _COARSE_TOLERANCE = 2e-3, 0.1
# Up to this error, such a graph's copy still gives useful gradients for ONNX Runtime's answers.
_MOST_ERROR_TO_GUIDE = 0.5
_HARD_STEPS = {"round", "floor", "ceil", "trunc", "sign", "gt", "ge", "lt", "le"}


class Conversion(NamedTuple):
    """What has become of a model, for images of one shape."""

    copy: CompiledModule | None = None
    only_guides: bool = False
    """Whether the copy's answers are too far from the model's to stand in for them."""
    failure: str = ""
    """Why there is no copy."""


class ConvertedModel(Defense):
    """An ONNX model's search copy. Like the model, it shows detectors no hidden layers."""

    copy: CompiledModule

    def __call__(self, key: Array, images: Array) -> Verdict:
        return self.copy(key, images)


class GuidedModel(Defense):
    """ONNX Runtime's answers, with the gradients of the search copy."""

    model: OnnxModel
    copy: CompiledModule

    def __call__(self, key: Array, images: Array) -> Verdict:
        exact = self.model(key, straight_through(images))
        return exact._replace(scores=with_gradient_of(exact.scores, self.copy(images)))


def _trial_images(shape: Shape) -> np.ndarray:
    """Noise with detail at every scale, as photos have. It moves a model more than white noise."""
    generator, (height, width, channels) = np.random.default_rng(0), shape
    total = np.zeros((_TRIAL_IMAGES, *shape))
    for level in range(max(height, width).bit_length()):
        noise = generator.standard_normal((_TRIAL_IMAGES, height, width, channels))
        total += noise[:, np.arange(height) >> level][:, :, np.arange(width) >> level]
    return (0.5 + 0.5 * np.tanh(0.5 * total / total.std())).astype(np.float32)


def _logits(copy: CompiledModule, images: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return copy(images)


def _has_any(graph: Graph, operators: set[str]) -> bool:
    return any(node.operator in operators for node in graph.nodes)


def _is_quantised(graph: Graph) -> bool:
    """Whether its hard steps are roundings. A sign is worse: its input is often exactly zero."""
    return _has_any(graph, {"round"}) and not _has_any(graph, {"sign"})


def _error_of(copy: CompiledModule, session: Session) -> float:
    """How far the copy's logits are from ONNX Runtime's, relative to their spread."""
    (graph,) = copy.graphs
    key = key_of(_error_of, graph, session.digest)
    if key and (known := disk_cache.read(key)) is not None:
        return known
    images = _trial_images(graph.input_shape)
    # The compiler's rewrites round differently, which a sign or a comparison would magnify.
    rewrite = _is_quantised(graph) or not _has_any(graph, _HARD_STEPS)
    run = optimised(_logits, effort="brief", rewrite=rewrite)
    ours = np.concatenate([run(copy, image[None]) for image in images]).astype(float)
    theirs = session.answer(images)[1].astype(float)
    is_finite = np.isfinite(theirs)  # A class may be ruled out by a logit of −∞.
    ours, theirs = np.where(is_finite, ours, 0), np.where(is_finite, theirs, 0)
    # Logits that are all alike have no spread, and are measured against their size.
    spread = np.linalg.norm(theirs - 0.99 * theirs.mean(1, keepdims=True))
    error = float(np.nan_to_num(np.linalg.norm(ours - theirs) / (spread + 1e-30), nan=np.inf))
    if key:
        disk_cache.write(key, error)
    return error


def _verified(copy: CompiledModule, session: Session) -> Conversion:
    try:
        error = _error_of(copy, session)
    except Exception as failure:  # Whatever failed, ONNX Runtime still gives the right answers.
        return Conversion(failure=f"its converted form fails ({cause_of(failure)})")
    weights = session.model.graph.initializer
    has_halves = session.input.dtype == np.float16 or any(x.data_type == x.FLOAT16 for x in weights)
    if error <= _TOLERANCE:
        return Conversion(copy)
    if (has_halves or _has_any(copy.graphs[0], _HARD_STEPS)) and error <= _MOST_ERROR_TO_GUIDE:
        return Conversion(copy, only_guides=error > _COARSE_TOLERANCE)
    return Conversion(failure=f"its converted logits differ from ONNX Runtime's by {error:.1%}")


def _convert(session: Session, shape: Shape) -> Conversion:
    try:
        for logits in translations(session, shape):
            graph, weights = as_graph(logits)
            conversion = _verified(
                CompiledModule((graph,), (jax.device_put((*weights,)),)), session
            )
            if conversion.copy and not conversion.only_guides:
                break
    except UntraceableError as error:
        return Conversion(failure=str(error))
    return conversion


def conversion_of(session: Session, shape: Shape) -> Conversion:
    """The model's conversion for images of this shape, which is made only once."""
    if shape not in session.conversions:
        # Work on another thread, which is outside any JAX trace that the caller is in.
        with ThreadPoolExecutor(1) as thread:
            session.conversions[shape] = thread.submit(_convert, session, shape).result()
    return session.conversions[shape]


class _Shapes:
    """A set of image shapes. It equals only itself, so no cached trace can hide a call from it."""

    def __init__(self) -> None:
        self.seen: set[Shape] = set()


class _NotingShapes(Defense):
    """A model that notes the shape of the images that it is given."""

    model: OnnxModel
    shapes: _Shapes = static()

    def __call__(self, key: Array, images: Array) -> Verdict:
        self.shapes.seen.add(images.shape[1:])
        return self.model(key, images)


def _is_model(node: Any) -> bool:
    return isinstance(node, OnnxModel)


def _search_copy(model: OnnxModel, shapes: set[Shape], exact: bool) -> tuple[Defense, ModulePath]:
    session = model._session
    path = ModulePath(session.name, True, "", "ONNX Runtime", "gives no gradients")
    conversions = [conversion_of(session, shape) for shape in sorted(shapes)]
    copies = [x.copy for x in conversions if x.copy]
    if not shapes or len(copies) < len(shapes):
        reasons = (x.failure for x in conversions if x.failure)
        return model, path._replace(compiled=False, reason=next(reasons, "it is never called"))
    copy = CompiledModule(tuple(x.graphs[0] for x in copies), tuple(x.weights[0] for x in copies))
    path = path._replace(is_approximate=_is_quantised(copy.graphs[0]))
    if exact or any(x.only_guides for x in conversions):
        return GuidedModel(model, copy), path
    return ConvertedModel(copy), path


def with_search_copies(
    tree: T, call: Callable[..., Any], image_shape: Shape, exact: bool
) -> tuple[T, list[ModulePath]]:
    """See `jaxdef.adapters.onnx.convert_graphs`."""

    def replaced(change: Callable[[OnnxModel], Defense]) -> T:
        return jax.tree.map(lambda x: change(x) if _is_model(x) else x, tree, is_leaf=_is_model)

    models = {x._session: x for x in jax.tree.leaves(tree, is_leaf=_is_model) if _is_model(x)}
    if not models:
        return tree, []
    shapes: dict[Session, _Shapes] = collections.defaultdict(_Shapes)
    noting = replaced(lambda model: _NotingShapes(model, shapes[model._session]))
    batch = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    jax.eval_shape(lambda tree, x: call(tree, jax.random.key(0), x), noting, batch)
    found = {x: _search_copy(model, shapes[x].seen, exact) for x, model in models.items()}
    return replaced(lambda model: found[model._session][0]), [path for _, path in found.values()]
