"""`--dry-run`: work is counted in forward passes, and one batch of each network is timed."""

import functools
import math
import time

import jax
import numpy as np

from jaxdef.core.devices import lanes_per_device
from jaxdef.engine.predict import predict
from jaxdef.models.network import Blueprint, Network

# In forward passes.
GRADIENT, TRAINING_STEP = 2.5, 4.0
# In seconds.
COMPILATION = 2.0

Stage = tuple[str, float]


@functools.cache
def forward_seconds(arch: str, shape: tuple[int, ...], classes: int) -> float:
    blueprint = Blueprint(arch, shape, classes)
    shapes = jax.eval_shape(blueprint.fold, blueprint.init(0)).params
    network = Network(blueprint, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
    images = np.zeros(
        (jax.local_device_count() * lanes_per_device(math.prod(shape)), *shape), np.float32
    )
    predict(network, images)
    started = time.perf_counter()
    predict(network, images)
    return (time.perf_counter() - started) / len(images)


def _duration(seconds: float) -> str:
    units = ("days", 86_400), ("h", 3600), ("min", 60), ("s", 0.5)
    unit, size = next((unit, size) for unit, size in units if seconds >= 2 * size)
    return f"{seconds / max(size, 1):.0f} {unit}"


def describe(stages: dict[str, float]) -> str:
    lines = [f"{name:<40}{_duration(seconds):>10}" for name, seconds in stages.items()]
    total = f"{len(stages)} stages, roughly {_duration(sum(stages.values()))} on this device."
    return "\n".join(
        [*lines, total, "This assumes an empty folder, and that no attack stops early."]
    )
