"""`--dry-run`: a list of a study's stages, each with an estimate of its time on this device.

A dry run executes the protocol itself, on a copy of the study that sends every stage to a `Plan`.
The plan turns the stage's declared forward passes into seconds, by timing the models, and returns
a placeholder for its result. Training has no declaration, since users' entries train through the
same `Study.cached`; its cost is read from the call's images, architecture and recipe.
"""

import functools
import inspect
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdef.core.defense import Defense
from jaxdef.core.pytree import Pytree
from jaxdef.core.runtime.devices import lanes_per_device
from jaxdef.defenses import Barrage, Preprocess
from jaxdef.detectors import FittedDetector, Triples
from jaxdef.detectors.reconstruction.autoencoder import PrincipalComponents, Reconstruction
from jaxdef.models.network import Blueprint, Network
from jaxdef.search.predict import map_images
from jaxdef.studies.entries import is_built_in_function, train_own
from jaxdef.studies.placeholders import (
    AUTOENCODER_ARCH,
    AUTOENCODER_PASSES,
    PlaceholderDetector,
    PlaceholderNetwork,
    PlaceholderVae,
    placeholder_triples,
)
from jaxdef.studies.stage import GRADIENT, TRAINING_STEP, Stage

_COMPILATION_SECONDS = 2.0
# For one of BaRT's transforms on one channel of one image.
_TRANSFORM_SECONDS = 7e-5
# A model's batches are timed for at least this long.
_TIMED_SECONDS = 0.1


def _timed(model: Defense, shape: tuple[int, ...]) -> float:
    """Measure the seconds that one image takes through a model's search copy."""
    count = jax.local_device_count() * lanes_per_device(math.prod(shape))
    images, key = np.zeros((count, *shape), np.float32), jax.random.key(0)

    def seconds_for(batches: int) -> float:
        started = time.perf_counter()
        map_images(model, images, key, indices=np.zeros(batches * count, np.int32), rewrite=True)
        return time.perf_counter() - started

    seconds_for(1)  # Compiles it.
    # Subtract a call's fixed cost, such as packing the weights, which can be that of many batches.
    fixed, batches, seconds = seconds_for(1), 1, 0.0
    while seconds < max(_TIMED_SECONDS, 2 * fixed):
        batches *= 4
        seconds = seconds_for(1 + batches) - fixed
    return seconds / (batches * count)


@functools.cache
def _timed_arch(arch: str, shape: tuple[int, ...], classes: int) -> float:
    """As `_timed`, for a built-in architecture with all of its weights zero."""
    blueprint = Blueprint(arch, shape, classes)
    shapes = jax.eval_shape(blueprint.fold, blueprint.init(0)).params
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return _timed(Network(blueprint, zeros), shape)


def _duration(seconds: float) -> str:
    """Format a time in the largest unit of which it has at least two."""
    if math.isnan(seconds):
        return "unknown"
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _parts_of(tree: Any) -> list[Pytree]:
    """The outermost `Pytree`s inside `tree`, itself excluded."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: x is not tree and isinstance(x, Pytree))
    return [x for x in leaves if isinstance(x, Pytree)]


def _holds_placeholder(tree: Any) -> bool:
    kinds = PlaceholderNetwork, PlaceholderVae, PlaceholderDetector
    return isinstance(tree, kinds) or any(map(_holds_placeholder, _parts_of(tree)))


class Plan:
    """The stages of a dry run. Printing it gives the list and the total.

    Args:
        image_shape: Of the study's images.
        classes: The number of the study's classes.
        arch: The preset's architecture, which stands for any network whose own is unknown.

    Attributes:
        stages: Each stage's seconds, in the order of the run; NaN for a user's own function.
    """

    def __init__(self, image_shape: tuple[int, ...], classes: int, arch: str) -> None:
        self.stages: dict[str, float] = {}
        self._shape, self._classes, self._arch = image_shape, classes, arch
        # Seconds an image by `id()`. Each model is held too, so that its id is not reused.
        self._rates: dict[int, tuple[Any, float]] = {}
        # For each call of `add_call`, the seconds an image of the network that it would train.
        self._trained: list[float] = []

    def add(self, stage: Stage[Any]) -> Any:
        """List a declared stage, and return its placeholder."""
        if stage.name not in self.stages:
            passes = sum(images * self._rate(model) for model, images in stage.cost)
            self.stages[stage.name] = _COMPILATION_SECONDS + stage.seconds + passes
        return stage.placeholder()

    def add_call(
        self, name: str, function: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        """List a call of `Study.cached`, and return a placeholder of the type that it returns."""
        if function is train_own or not is_built_in_function(function):
            self.stages.setdefault(name, math.nan)
            self._trained.append(self._rate(self._arch))
            return self.network()

        signature = inspect.signature(function)
        call = signature.bind(*arguments, **options)
        call.apply_defaults()
        given = call.arguments
        images = max((len(x) for x in given.values() if np.ndim(x) == 4), default=0)
        network = self._network_trained_by(given)
        rate = self._rate(network)
        if "recipe" in given:
            # Adversarial training adds a gradient for each step of PGD, or one for Tramèr's FGSM.
            gradients = given.get("steps", 1 if "sources" in given else 0)
            step = (TRAINING_STEP + GRADIENT * gradients) * rate
            step += self._rate(given.get("transform")) / 2  # BaRT trains on half of its count.
            seconds = images * given["recipe"].epochs * step
            self._trained.append(rate)
        else:
            seconds = images * rate
            self._trained.append(0.0)
        self.stages.setdefault(name, _COMPILATION_SECONDS + seconds)

        returns = signature.return_annotation
        if returns in (Reconstruction, PrincipalComponents):
            return PlaceholderVae.of(given.get("domain", "pixel"), self._shape)
        if returns is FittedDetector:
            return PlaceholderDetector()
        if returns is Triples:
            return placeholder_triples(images)
        return Preprocess(given["secret"], network) if "secret" in given else network

    def network(self) -> PlaceholderNetwork:
        """A placeholder for a network of the preset's architecture."""
        return PlaceholderNetwork(self._arch, self._classes)

    def _network_trained_by(self, given: Mapping[str, Any]) -> PlaceholderNetwork:
        """A placeholder that costs what the network made from these arguments would."""
        if "recipe" not in given:
            return self.network()
        if "arch" not in given:
            return PlaceholderNetwork(AUTOENCODER_ARCH, self._classes, AUTOENCODER_PASSES)
        arch = given["arch"] if isinstance(given["arch"], str) else self._arch
        passes = given.get("members", 1)
        if "secret" in given:
            # BUZZ's secret enlarges the image, which the small networks' first stride undoes.
            growth = math.prod(given["secret"]._shape) / math.prod(self._shape[:2])
            passes *= 1.3 if arch in ("small-cnn", "medium-cnn") else growth
        return PlaceholderNetwork(arch, self._classes, passes)

    def build(self, make: Callable[[], Any], fallback: Any, passes: float) -> Any:
        """Build an entry from placeholders, which lists the stages that it trains.

        An entry may use a stage's result in a way that a placeholder does not allow. Its stages are
        listed by then, so `fallback` takes its place, costed as the networks that it trained. An
        error before any stage is the entry's own, and is raised.

        Args:
            make: Builds the entry.
            fallback: A placeholder of the entry's type.
            passes: How many times an image passes through the entry's networks.
        """
        earlier = len(self._trained)
        try:
            built = make()
            rate = self._rate(built)
        except Exception:
            if len(self._trained) == earlier:
                raise
            built, rate = fallback, sum(self._trained[earlier:])
        self._rates[id(built)] = built, passes * (rate or self._rate(self._arch))
        return built

    def _rate(self, model: Any) -> float:
        """The seconds that one image takes through a model, a method or a named architecture."""
        if isinstance(model, str):
            return _timed_arch(model, self._shape, self._classes)
        if id(model) not in self._rates:
            self._rates[id(model)] = model, self._estimate(model)
        return self._rates[id(model)][1]

    def _estimate(self, model: Any) -> float:
        if isinstance(model, PlaceholderNetwork):
            return model.passes * self._rate(model.arch)
        if isinstance(model, PlaceholderVae):
            return AUTOENCODER_PASSES * self._rate(AUTOENCODER_ARCH)
        if isinstance(model, Barrage):
            return _TRANSFORM_SECONDS * model.count * self._shape[-1]
        if isinstance(model, Defense) and not _holds_placeholder(model):
            try:
                return _timed(model, self._shape)
            except Exception:  # A model inside another part may take images of another shape.
                return self._rate(self._arch)
        return sum(map(self._rate, _parts_of(model)))

    def __str__(self) -> str:
        width = max(38, *map(len, self.stages)) + 2
        lines = [f"{name:<{width}}{_duration(x):>10}" for name, x in self.stages.items()]
        known = _duration(np.nansum([*self.stages.values()]))
        total = f"{len(lines)} stages, roughly {known} on this device."
        return "\n".join(
            [*lines, total, "This assumes an empty folder, and that no attack stops early."]
        )
