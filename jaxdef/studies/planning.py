"""`--dry-run`: entries are built from stand-ins, and their work is counted in forward passes."""

import copy
import functools
import inspect
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.devices import lanes_per_device
from jaxdef.defenses import Barrage, Preprocess
from jaxdef.models.network import Blueprint, Network
from jaxdef.search.predict import map_images
from jaxdef.studies.study import Study, train_own

# In forward passes.
GRADIENT, TRAINING_STEP = 2.5, 4.0
# In seconds; the second is for one of BaRT's transforms on one channel.
_COMPILATION, _TRANSFORM = 2.0, 7e-5
# Long enough that a call's fixed cost is lost in it.
_TIMED = 0.1


def _timed(model: Defense, shape: tuple[int, ...]) -> float:
    """Seconds an image, as a search runs the model."""
    count = jax.local_device_count() * lanes_per_device(math.prod(shape))
    images = np.zeros((count, *shape), np.float32)
    run = functools.partial(map_images, model, images, jax.random.key(0), rewrite=True)
    run()
    batches, seconds = 0, 0.0
    while seconds < _TIMED:
        batches, started = 4 * batches or 1, time.perf_counter()
        run(indices=np.zeros(batches * count, np.int32))
        seconds = time.perf_counter() - started
    return seconds / (batches * count)


@functools.cache
def _timed_arch(arch: str, shape: tuple[int, ...], classes: int) -> float:
    blueprint = Blueprint(arch, shape, classes)
    shapes = jax.eval_shape(blueprint.fold, blueprint.init(0)).params
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return _timed(Network(blueprint, zeros), shape)


class _StandIn(Defense):
    """Takes the place of whatever a stage would make."""

    seconds: float
    classes: np.ndarray

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(self.classes + images.mean((1, 2, 3))[:, None])


def passes_of(attack: Attack) -> float:
    """For one image, if it does not stop early."""
    if len(parts := members(attack)) > 1:
        return sum(map(passes_of, parts))
    steps = math.prod(getattr(attack, x, 1) for x in ("steps", "searches", "segments"))
    return getattr(attack, "queries", 0) or steps * GRADIENT


def _duration(seconds: float) -> str:
    if math.isnan(seconds):
        return "unknown"
    units = ("days", 86_400), ("h", 3600), ("min", 60), ("s", 0.5)
    unit, size = next((unit, size) for unit, size in units if seconds >= 2 * size)
    return f"{seconds / max(size, 1):.0f} {unit}"


class Plan:
    """The seconds of each stage, in the order of the run."""

    def __init__(self, study: Study) -> None:
        self.stages: dict[str, float] = {}
        self.study: Any = copy.copy(study)
        self._asked: list[float] = []
        vars(self.study)["cached"] = self._pretend

    def add(self, stage: str, seconds: float) -> None:
        self.stages.setdefault(stage, seconds + _COMPILATION)

    def forward(self, arch: Any) -> float:
        arch = arch if isinstance(arch, str) else self.study.preset.arch  # A guess, for a module.
        return _timed_arch(arch, self.study.data.image_shape, self.study.data.num_classes)

    def _pretend(self, name: str, function: Callable[..., Any], *given: Any, **more: Any) -> Any:
        if (
            not getattr(function, "func", function).__module__.startswith("jaxdef.")
            or function is train_own
        ):
            self.stages.setdefault(name, math.nan)
            return self._stand_in(self.forward(self.study.preset.arch), True)
        (call := inspect.signature(function).bind(*given, **more)).apply_defaults()
        found, preset = call.arguments, self.study.preset
        images = max((len(x) for x in found.values() if np.ndim(x) == 4), default=0)
        # What trains with no named architecture is taken for an autoencoder.
        trains, arch = "recipe" in found, found.get("arch")
        seconds = self.forward(arch or "small-wrn") * (1 if arch else 2) * found.get("members", 1)
        if secret := found.get("secret"):  # The small networks' stride undoes the resizing.
            area = math.prod(secret._shape) / math.prod(self.study.data.image_shape[:2])
            seconds *= 1.3 if arch in ("small-cnn", "medium-cnn") else area
        passes = TRAINING_STEP + GRADIENT * found.get("steps", "sources" in found)
        step = passes * seconds + self._seconds(found.get("transform")) / 2
        seconds = seconds if trains else self.forward(preset.arch)
        self.add(name, images * (found["recipe"].epochs * step if trains else seconds))
        made = self._stand_in(seconds, trains)
        return Preprocess(secret, made) if secret else made

    def _stand_in(self, seconds: float, is_network: bool) -> _StandIn:
        self._asked.append(seconds * is_network)
        return _StandIn(seconds, np.zeros(self.study.data.num_classes, np.float32))

    def _seconds(self, part: Any) -> float:
        if isinstance(part, Barrage):
            return _TRANSFORM * part.count * self.study.data.image_shape[-1]
        if isinstance(part, _StandIn):
            return part.seconds
        parts = jax.tree.leaves(part, is_leaf=lambda x: isinstance(x, _StandIn | Barrage))
        if isinstance(part, Defense) and not any(isinstance(x, _StandIn) for x in parts):
            return _timed(part, self.study.data.image_shape)
        return sum(self._seconds(x) for x in parts if isinstance(x, _StandIn | Barrage))

    def build(self, make: Callable[..., Any], *entry: Any) -> tuple[Any, float]:
        """List what `make(study, *entry)` trains. Return the result, and its seconds an image."""
        self._asked, self.study._built = [], {}
        try:
            with warnings.catch_warnings(action="ignore"):
                built = make(self.study, *entry)
        except Exception:  # A stand-in may be refused. By then the stages have been listed.
            if not self._asked:
                raise
            built = None
        seconds = self._seconds(built) or sum(self._asked)
        passes = getattr(entry[0], "_passes", 1) if entry else 1
        return built, passes * (seconds or self._seconds(self.study.victim))

    def __str__(self) -> str:
        lines = [f"{name:<40}{_duration(seconds):>10}" for name, seconds in self.stages.items()]
        known = _duration(np.nansum([*self.stages.values()]))
        total = f"{len(lines)} stages, roughly {known} on this device."
        return "\n".join(
            [*lines, total, "This assumes an empty folder, and that no attack stops early."]
        )
