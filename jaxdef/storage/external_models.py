"""Users' models in a checkpoint. It holds no code, so it holds only what will recognise them.

As in a stage's key, that is a model's answers on probe images and the values that it reads. But a
checkpoint must open on other hardware and with other versions of JAX, so both are compared within a
tolerance, and the trace's operations are not compared.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdef.core.defense import Defense
from jaxdef.core.errors import EvaluationWarning, InputError, cause_of
from jaxdef.core.pytree import SAVED_CLASSES, Pytree, nodes_of
from jaxdef.storage.behaviour import answers, call_model, fresh_trace, uncached
from jaxdef.storage.codec import cannot_be_saved, is_key
from jaxdef.storage.contents import is_from
from jaxdef.storage.identity import Identity
from jaxdef.storage.placeholders import as_defense

Shape = tuple[int, ...]

_TRAINED = "jaxdef.trained-module"
_USUAL_SHAPES = (32, 32, 3), (28, 28, 1), (64, 64, 3), (224, 224, 3)
_PROBED_SCORES = 32
# Often enough that a model whose draws ignore the seed will not repeat itself by chance.
_ONE_SEED = (0,) * 12
# Scores may come from TF32 or bfloat16 elsewhere; weights are summed in float64 on the host.
_SCORES_APART, _WEIGHTS_APART = 0.02, 1e-5


def _torch_module_in(node: Any) -> Any:
    """The module behind a PyTorch-backed defense, and otherwise None."""
    return getattr(vars(node).get("_bridge"), "module", None) if isinstance(node, Pytree) else None


def is_left_out(node: Any) -> bool:
    if not isinstance(node, Pytree):
        return is_from("torch.nn", "Module", node)
    is_model = isinstance(node, Defense) or hasattr(node, "activations")
    return is_model and node._saved_name in (None, _TRAINED)


def holds_users_model(tree: Any) -> bool:
    return any(map(is_left_out, nodes_of(tree)))


def _black_boxes(model: Any) -> list[Any]:
    return [x for x in nodes_of(model) if is_from("jaxdef.adapters.black_box", "BlackBox", x)]


def _name(model: Any) -> str:
    if (module := _torch_module_in(model)) is not None:
        return f"the PyTorch module {type(module).__name__}"
    if model._saved_name == _TRAINED:
        return f"the Flax module {model.apply.name}"
    return f"a {type(model).__name__}".replace("a Function", "a function")


def _scores(model: Any, shape: Sequence[int], seeds: Sequence[int] = (0,)) -> list[np.ndarray]:
    """Under each seed, for two fixed images: a fine pattern and a coarse one."""
    places = np.arange(np.prod(shape)).reshape(shape)
    images = 0.5 + 0.5 * np.sin([places**2 % 1009, 20 * places / places.size + places % shape[-1]])
    with uncached():
        verdicts = [answers(model, images.astype(np.float32), seed) for seed in seeds]
    return [np.asarray(x.scores, np.float64)[:, :_PROBED_SCORES] for x in verdicts]


def _is_steady(one: np.ndarray, other: np.ndarray) -> bool:
    noise = 1e-6 + 1e-5 * np.abs(one).max()  # A GPU's sums come in any order.
    return bool(np.isfinite(one).all() and np.allclose(one, other, 1e-4, noise))


def _probe(model: Any, shapes: Sequence[Shape], seeds: Sequence[int]) -> dict[str, Any] | None:
    """None if its scores differ between the seeds, or if its queries may cost something."""
    for shape in shapes if isinstance(model, Defense) and not _black_boxes(model) else ():
        with contextlib.suppress(Exception):  # It takes images of another shape.
            first, *others = _scores(model, shape, seeds)
            is_steady = all(_is_steady(first, other) for other in others)
            return {"shape": shape, "scores": first.tolist()} if is_steady else None
    return None


def _source_of_draws(model: Any) -> list[str]:
    """All that decides which numbers a seed gives the model."""
    source = [jax.__version__, np.__version__, str(jax.random.bits(jax.random.key(0), (2,)))]
    for module in filter(lambda x: x is not None, map(_torch_module_in, nodes_of(model))):
        torch = sys.modules["torch"]
        devices = {x.device for x in module.parameters()}
        names = (torch.cuda.get_device_name(x) if x.type == "cuda" else x.type for x in devices)
        source += [str(torch.__version__), torch.backends.cpu.get_cpu_capability(), *sorted(names)]
    return source


def _arrays(model: Any, captured: bool) -> list[Any]:
    """Its weights. With `captured`, a function's are those that its code can reach."""
    found: list[Any] = [*nodes_of(model), *jax.tree.leaves(model)]
    for module in filter(lambda x: x is not None, map(_torch_module_in, nodes_of(model))):
        found += module.state_dict().values()
    if captured and not any(map(_is_weight, found)):
        (walk := Identity()).of(model)
        found = list(walk.by_digest().values())
    return [x for x in {id(x): x for x in found}.values() if _is_weight(x)]


def _weights(model: Any, captured: bool) -> list[float]:
    """Each array's norm."""
    return sorted({x for x in map(_norm, _arrays(model, captured)) if np.isfinite(x)})


def _values_read(model: Any, shapes: Sequence[Shape]) -> dict[str, Any]:
    """A summary of each array that it holds or reads, on the first shape that it takes."""
    arrays, taken = None, None
    for shape in shapes if isinstance(model, Defense) else ():
        images = jax.ShapeDtypeStruct((1, *shape), np.float32)
        if (trace := fresh_trace(call_model, model, jax.random.key(0), images)).digest:
            arrays, taken = [*_arrays(model, False), *filter(_is_weight, trace.constants)], shape
            break
    summaries = [_summary(x) for x in arrays or _arrays(model, True) if len(x.shape)]
    return {"shape": taken, "arrays": [x for x in summaries if np.isfinite(x["norm"])]}


def _summary(array: Any) -> dict[str, Any]:
    """Unlike a norm, a random projection changes when values change places."""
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


def _norm(array: Any) -> float:
    """It is shifted, so that a change of sign shows."""
    values = _in_float64(array)
    return float(np.linalg.norm(values + 0.5 * np.abs(values)))


def _versions(model: Any) -> list[Any]:
    return [[box.version, box.num_classes, box.returns] for box in _black_boxes(model)]


class LeavingOut:
    """`encode`'s hook. A model that a tree holds several times is described once."""

    def __init__(self, tree: Any) -> None:
        self._tree, self._walk = tree, Identity()
        self._described: dict[str, dict[str, Any]] = {}

    def _shapes(self) -> list[Shape]:
        fields = (vars(x) for x in nodes_of(self._tree) if isinstance(x, Pytree))
        known = (x.get("_image_shape") or x.get("image_shape") for x in fields)
        return list(dict.fromkeys([*map(tuple, filter(None, known)), *_USUAL_SHAPES]))

    def __call__(self, node: Any, visit: Callable[[Any], Any]) -> Any:
        if not is_left_out(node):
            return None
        is_trained = getattr(node, "_saved_name", None) == _TRAINED
        if node is self._tree and not is_trained:  # Nothing would be left to save.
            raise cannot_be_saved(node)
        model: Any = node if isinstance(node, Pytree) else as_defense(node)
        if (digest := self._walk.of(model)) not in self._described:
            probe = _probe(model, [model._image_shape] if is_trained else self._shapes(), (0, 1))
            hole = {"number": len(self._described), "name": _name(model), "probe": probe}
            if is_trained:
                hole["trained"] = visit((model.params, model._image_shape))
            else:
                hole |= {"weights": _weights(model, not probe), "versions": _versions(model)}
                hole["reads"] = _values_read(model, [probe["shape"]] if probe else self._shapes())
                if not probe and (seeded := _probe(model, self._shapes(), _ONE_SEED)):
                    hole["seeded_probe"] = seeded | {"draws": _source_of_draws(model)}
            self._described[digest] = hole
        return self._described[digest]


class _AnotherModelError(Exception):
    """The text says how it differs."""


def _compare_scores(model: Any, probe: dict[str, Any]) -> float:
    expected = np.array(probe["scores"])
    if _black_boxes(model):
        raise _AnotherModelError("it is a BlackBox")
    try:
        (found,) = _scores(model, probe["shape"])
    except Exception as error:
        raise _AnotherModelError(f"it fails on a test image ({cause_of(error)})") from error
    if found.shape != expected.shape:
        raise _AnotherModelError("it has another number of classes")
    gap = float(np.abs(found - expected).max() / (np.ptp(expected) + 1e-6))
    if not gap <= _SCORES_APART:
        raise _AnotherModelError("its scores on a test image differ")
    return gap


def _compare_weights(model: Any, hole: dict[str, Any]) -> None:
    ours, theirs = _weights(model, not hole["probe"]), hole["weights"]
    if hole["probe"] and not (ours and theirs):  # A function's weights cannot be listed.
        return
    # A function's code may reach more arrays now than an earlier release could find in it.
    is_function = not _arrays(model, captured=False)
    for some, others in [(theirs, ours)] if is_function else [(theirs, ours), (ours, theirs)]:
        if not all(np.isclose(x, others, _WEIGHTS_APART, 0).any() for x in some):
            raise _AnotherModelError("its weights differ")


def _unmatched_shapes(some: list[dict[str, Any]], others: list[dict[str, Any]]) -> set[Shape]:
    def match(one: dict[str, Any], other: dict[str, Any]) -> bool:
        gap = abs(one["projection"] - other["projection"])
        return one["shape"] == other["shape"] and gap <= _WEIGHTS_APART * one["norm"]

    return {tuple(x["shape"]) for x in some if not any(match(x, other) for other in others)}


def _compare_values_read(model: Any, saved: dict[str, Any]) -> None:
    """An array that only one side has is no proof, since JAX's own constants vary by version."""
    shapes = [saved["shape"]] if saved["shape"] else []
    ours, theirs = _values_read(model, shapes)["arrays"], saved["arrays"]
    if _unmatched_shapes(ours, theirs) & _unmatched_shapes(theirs, ours):
        raise _AnotherModelError("its weights differ")


class Filling:
    """`decode`'s hook. Each hole takes the model that fits it, so their order does not matter."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._models = models
        self.filled: dict[int, Any] = {}

    def _as_in(self, hole: dict[str, Any], given: Any, visit: Callable[[Any], Any]) -> Any:
        try:
            if "trained" in hole:
                return SAVED_CLASSES[_TRAINED]._of(given, *visit(hole["trained"]))  # type: ignore[attr-defined]
            is_extractor = isinstance(given, Pytree) and hasattr(given, "activations")
            model = given if is_extractor else as_defense(given)
        except InputError as error:
            raise _AnotherModelError(str(error)) from error
        if _versions(model) != hole["versions"]:
            raise _AnotherModelError("it is not a BlackBox of the same version and classes")
        _compare_weights(model, hole)
        if "reads" in hole:  # Earlier releases recorded only the norms.
            _compare_values_read(model, hole["reads"])
        if (seeded := hole.get("seeded_probe")) and seeded["draws"] == _source_of_draws(model):
            _compare_scores(model, seeded)
        return model

    def _choose(self, hole: dict[str, Any], visit: Callable[[Any], Any]) -> Any:
        fitting, causes = [], []
        for place, given in enumerate(self._models):
            try:
                model = self._as_in(hole, given, visit)
                gap = _compare_scores(model, hole["probe"]) if hole["probe"] else 0
                fitting.append((gap, place != hole["number"], place, model))
            except _AnotherModelError as cause:
                causes.append(str(cause))
        if fitting:
            return min(fitting, key=lambda entry: entry[:3])[-1]
        wanted = f"it leaves out {hole['name']}, since checkpoints hold no code"
        if not causes:
            raise InputError(
                f"{wanted}; pass that, as in jaxdef.load(folder, model=...) or predict --victim"
            )
        which = "the model that was given is another" if len(causes) == 1 else "none given is that"
        raise InputError(
            f"{wanted}, and {which}: {'; '.join(dict.fromkeys(causes))}. Pass the model that it "
            "was saved with, or a list if there were several"
        )

    def __call__(self, hole: dict[str, Any], visit: Callable[[Any], Any]) -> Any:
        if "number" not in hole:
            raise InputError("it is a stage's result, which only its own run can read")
        if hole["number"] not in self.filled:
            self.filled[hole["number"]] = self._choose(hole, visit)
            versions = [version for version, *_ in hole.get("versions", ())]
            known = all(versions) if versions else hole["probe"] or hole.get("weights", True)
            if not known:
                warnings.warn(
                    f"The checkpoint cannot tell whether it was saved with this model "
                    f"({hole['name']}). If it was not, its detector and threshold do not fit.",
                    EvaluationWarning,
                    stacklevel=2,
                )
        return self.filled[hole["number"]]
