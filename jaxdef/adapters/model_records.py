"""Describes a user's model for a checkpoint, which cannot hold the model's code.

The description, or record, is the content of the model's placeholder. It lets `model_matching`
recognise the model later. A checkpoint must open on other hardware and with other versions of JAX,
so a record holds numbers that can be compared within a tolerance, and no digest of a trace.

Released checkpoints hold records with these keys, so their meanings must not change:

    number        tells the tree's distinct models apart
    name          for error messages
    probe         an image shape, and the scores of two fixed images; None for a random model
    trained       for a Flax module that jaxdef trained, or that was saved by itself: its weights
                  and an image shape. The keys below are then absent
    weights       the norm of each array of weights
    versions      the version, number of classes and `returns` of each `BlackBox` inside
    reads         a random projection of each array that it holds or reads. The oldest lack this
    seeded_probe  for a random model: as `probe` under a fixed seed, and the source of its draws
    named         for a timm or Hugging Face model: the spec that opens it, and its preprocessing
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.conversion import as_defense
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.named import Source, source_of
from jaxdef.adapters.probing import answers, call_model
from jaxdef.core.defense import Defense
from jaxdef.core.pytree import Pytree, nodes_of
from jaxdef.storage.checkpoints.codec import cannot_be_saved, is_key
from jaxdef.storage.fingerprints.contents import is_from
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.storage.fingerprints.traces import fresh_trace, uncached

Shape = tuple[int, ...]

# The saved name of the class that holds a Flax module whose weights are saved.
TRAINED_MODULE = "jaxdef.trained-module"
_USUAL_SHAPES = (32, 32, 3), (28, 28, 1), (64, 64, 3), (224, 224, 3)
_PROBED_SCORES = 32
_TWO_SEEDS = (0, 1)
# Enough repeats that a model whose draws ignore the seed will not agree with itself by chance.
_REPEATED_SEED = (0,) * 12


def _torch_module_in(node: Any) -> Any:
    """The module behind a PyTorch-backed defense or extractor, and otherwise None."""
    return getattr(vars(node).get("_bridge"), "module", None) if isinstance(node, Pytree) else None


def _torch_modules(model: Any) -> list[Any]:
    return [module for module in map(_torch_module_in, nodes_of(model)) if module is not None]


def named_sources(tree: Any) -> list[Source]:
    """Where each timm or Hugging Face model in a tree came from."""
    return [source for source in map(source_of, _torch_modules(tree)) if source]


def is_users_model(node: Any) -> bool:
    """Whether a node is a defense or a feature extractor that a checkpoint cannot hold whole."""
    if not isinstance(node, Pytree):
        return is_from("torch.nn", "Module", node)
    is_model = isinstance(node, Defense) or hasattr(node, "activations")
    return is_model and node._saved_name in (None, TRAINED_MODULE)


def holds_users_model(tree: Any) -> bool:
    return any(map(is_users_model, nodes_of(tree)))


def black_boxes(model: Any) -> list[Any]:
    return [x for x in nodes_of(model) if isinstance(x, BlackBox)]


def _display_name(model: Any) -> str:
    module = _torch_module_in(model)
    if module is not None:
        return f"the PyTorch module {type(module).__name__}"
    if model._saved_name == TRAINED_MODULE:
        return f"the Flax module {model.apply.name}"
    return f"a {type(model).__name__}".replace("a Function", "a function").replace("Keyed", "")


def probe_scores(model: Any, shape: Sequence[int], seeds: Sequence[int] = (0,)) -> list[np.ndarray]:
    """The leading scores of two fixed images, a fine and a coarse pattern, under each seed."""
    places = np.arange(np.prod(shape)).reshape(shape)
    images = 0.5 + 0.5 * np.sin([places**2 % 1009, 20 * places / places.size + places % shape[-1]])
    with uncached():
        verdicts = [answers(model, images.astype(np.float32), seed) for seed in seeds]
    return [np.asarray(x.scores, np.float64)[:, :_PROBED_SCORES] for x in verdicts]


def _are_close(one: np.ndarray, other: np.ndarray) -> bool:
    noise = 1e-6 + 1e-5 * np.abs(one).max()  # A GPU's order of summation varies.
    return bool(np.isfinite(one).all() and np.allclose(one, other, 1e-4, noise))


def _probe(model: Any, shapes: Sequence[Shape], seeds: Sequence[int]) -> dict[str, Any] | None:
    """The model's scores on the first of `shapes` that it takes.

    The result is None if it takes none, if its scores differ between the seeds, or if it holds a
    `BlackBox`, whose queries may cost money.
    """
    if not isinstance(model, Defense) or black_boxes(model):
        return None
    for shape in shapes:
        with contextlib.suppress(Exception):  # The model does not take this shape.
            first, *others = probe_scores(model, shape, seeds)
            repeats = all(_are_close(first, other) for other in others)
            return {"shape": shape, "scores": first.tolist()} if repeats else None
    return None


def source_of_draws(model: Any) -> list[str]:
    """The versions and hardware that decide which random numbers a seed gives the model."""
    source = [jax.__version__, np.__version__, str(jax.random.bits(jax.random.key(0), (2,)))]
    for module in _torch_modules(model):
        torch = sys.modules["torch"]
        devices = {x.device for x in module.parameters()}
        names = (torch.cuda.get_device_name(x) if x.type == "cuda" else x.type for x in devices)
        source += [str(torch.__version__), torch.backends.cpu.get_cpu_capability(), *sorted(names)]
    return source


def weight_arrays(model: Any, captured: bool) -> list[Any]:
    """The model's distinct floating-point arrays.

    A plain function holds none. With `captured`, those that its code can reach count as its own.
    """
    found: list[Any] = [*nodes_of(model), *jax.tree.leaves(model)]
    for module in _torch_modules(model):
        found += module.state_dict().values()
    found += (x for part in hosted_parts(model) for x in part._weights())
    if captured and not any(map(_is_weight, found)):
        identity = Identity()
        identity.of(model)
        found = list(identity.by_digest().values())
    return [x for x in {id(x): x for x in found}.values() if _is_weight(x)]


def weight_norms(model: Any, captured: bool) -> list[float]:
    """The distinct norms of `weight_arrays`, sorted."""
    return sorted({x for x in map(_shifted_norm, weight_arrays(model, captured)) if np.isfinite(x)})


def values_read(model: Any, shapes: Sequence[Shape]) -> dict[str, Any]:
    """Summarise each array that the model holds or reads, on the first shape that it takes."""
    arrays, taken = None, None
    for shape in shapes if isinstance(model, Defense) else ():
        images = jax.ShapeDtypeStruct((1, *shape), np.float32)
        trace = fresh_trace(call_model, model, jax.random.key(0), images)
        if trace.digest:
            arrays = [*weight_arrays(model, captured=False), *filter(_is_weight, trace.constants)]
            taken = shape
            break
    arrays = arrays or weight_arrays(model, captured=True)
    summaries = [_summary(x) for x in arrays if len(x.shape)]
    return {"shape": taken, "arrays": [x for x in summaries if np.isfinite(x["norm"])]}


def _summary(array: Any) -> dict[str, Any]:
    """An array's shape, norm and random projection. Only the last shows a permutation."""
    values = _in_float64(array).ravel()
    # NumPy promises that this generator's stream never changes.
    direction = np.random.RandomState(0).uniform(-1, 1, len(values))
    norm, projection = float(np.linalg.norm(values)), float(values @ direction)
    return {"shape": list(array.shape), "norm": norm, "projection": projection}


def _is_weight(item: Any) -> bool:
    if is_from("torch", "Tensor", item):
        return item.is_floating_point()
    is_array = isinstance(item, np.ndarray | jax.Array) and not is_key(item)
    return is_array and jax.dtypes.issubdtype(item.dtype, np.floating)


def _in_float64(array: Any) -> np.ndarray:
    if is_from("torch", "Tensor", array):
        return array.detach().to_dense().cpu().double().numpy()
    return np.asarray(array, np.float64)


def _shifted_norm(array: Any) -> float:
    """A norm that weighs positive values more than negative ones, so that a sign flip shows."""
    values = _in_float64(array)
    return float(np.linalg.norm(values + 0.5 * np.abs(values)))


def black_box_versions(model: Any) -> list[Any]:
    return [[box.version, box.num_classes, box.returns] for box in black_boxes(model)]


def _describe(model: Any, shapes: Sequence[Shape]) -> dict[str, Any]:
    """The part of a record that identifies a model whose weights are not saved."""
    probe = _probe(model, shapes, _TWO_SEEDS)
    record = {
        "probe": probe,
        "weights": weight_norms(model, captured=not probe),
        "versions": black_box_versions(model),
        "reads": values_read(model, [probe["shape"]] if probe else shapes),
    }
    seeded_probe = None if probe else _probe(model, shapes, _REPEATED_SEED)
    if seeded_probe:
        record["seeded_probe"] = seeded_probe | {"draws": source_of_draws(model)}
    if source := source_of(_torch_module_in(model)):
        record["named"] = {"spec": source.spec, "preprocessing": source.card.preprocessing}
    return record


class ModelRecorder:
    """The hook for `codec.encode`. A model that appears several times in `tree` gets one record."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._identity = Identity()
        self._records: dict[str, dict[str, Any]] = {}

    def _shapes(self) -> list[Shape]:
        """The image shapes to probe with: any that the tree records, and then the usual ones."""
        fields = (vars(x) for x in nodes_of(self._tree) if isinstance(x, Pytree))
        known = (x.get("_image_shape") or x.get("image_shape") for x in fields)
        return list(dict.fromkeys([*map(tuple, filter(None, known)), *_USUAL_SHAPES]))

    def __call__(self, node: Any, visit: Callable[[Any], Any]) -> Any:
        if not is_users_model(node):
            return None
        is_trained = getattr(node, "_saved_name", None) == TRAINED_MODULE
        if node is self._tree and not is_trained:  # Nothing would be left to save.
            raise cannot_be_saved(node)
        model: Any = node if isinstance(node, Pytree) else as_defense(node)
        digest = self._identity.of(model)
        if digest not in self._records:
            record = {"number": len(self._records), "name": _display_name(model)}
            if is_trained:
                record["probe"] = _probe(model, [model._image_shape], _TWO_SEEDS)
                record["trained"] = visit((model.params, model._image_shape))
            else:
                record |= _describe(model, self._shapes())
            self._records[digest] = record
        return self._records[digest]
