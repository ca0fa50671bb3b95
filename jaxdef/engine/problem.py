"""A user's images, goals and attack, checked and laid out for the lanes."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.backend import on_cpu
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal, Targeted, Untargeted
from jaxdef.core.images import check_images, check_labels, to_float
from jaxdef.core.threats import Threat
from jaxdef.engine.lane import Found, Job, Search
from jaxdef.engine.predict import Stream, batch_width, stream_key
from jaxdef.engine.schedule import run_lanes

_CURVE_POINTS = 32


def check_pairing(attack: Attack, threat: Threat) -> None:
    name = type(attack).__name__
    if not isinstance(attack, GradientAttack | QueryAttack):
        raise InputError(f"the attack is a {name}; pass an instance such as attacks.PGD()")
    if not isinstance(threat, Threat):
        raise InputError(f"the threat is a {type(threat).__name__}; pass one such as Linf(8 / 255)")
    if threat.name not in attack.norms:
        raise InputError(f"{name} does not work in {threat.name}; use {' or '.join(attack.norms)}")
    if not attack.minimal and np.isinf(threat.eps):
        raise InputError(f"{name} needs a finite radius; set eps")


def make_goals(labels: ArrayLike, targets: ArrayLike | None, count: int, classes: int) -> Goal:
    """The goals of all images, as one tree of NumPy arrays."""
    labels = check_labels(labels, count, classes)
    if targets is None:
        return Untargeted(labels)  # type: ignore[arg-type]
    targets = check_labels(targets, count, classes, "targets")
    if (same := np.flatnonzero(targets == labels)).size:
        raise InputError(f"the target of image {same[0]} is its own label; choose a wrong class")
    return Targeted(labels, targets)  # type: ignore[arg-type]


def random_targets(labels: np.ndarray, num_classes: int, seed: int) -> np.ndarray:
    """A uniformly drawn wrong class for each image."""
    offsets = np.random.default_rng(seed).integers(1, num_classes, len(labels))
    return ((labels + offsets) % num_classes).astype(np.int32)


def _check_eight_bit(images: np.ndarray) -> None:
    for image in () if images.dtype == np.uint8 else images:
        if np.abs(image * 255 - np.round(image * 255)).max() > 1e-3:
            raise InputError("8-bit examples need 8-bit images; pass uint8, or multiples of 1/255")


@dataclasses.dataclass
class Problem:
    attack: Attack
    defense: Defense
    threat: Threat
    images: np.ndarray
    goals: Goal
    starts: tuple[ArrayLike, ArrayLike] | None
    num_classes: int
    eight_bit: bool
    seed: int

    def __post_init__(self) -> None:
        check_pairing(self.attack, self.threat)
        if self.eight_bit:
            _check_eight_bit(self.images)
        pool, pool_labels = self.starts or (self.images, self.goals.label)
        self._pool = pool if pool is self.images else check_images(pool)
        self._pool_labels = check_labels(pool_labels, len(self._pool), self.num_classes, "starts")
        if self._pool.shape[1:] != self.images.shape[1:]:
            raise InputError(
                f"starts have shape {self._pool.shape[1:]} and images {self.images.shape[1:]}; "
                "take both from the same data"
            )
        budget = int(self.attack.queries) if isinstance(self.attack, QueryAttack) else 0
        points = np.geomspace(1, budget, _CURVE_POINTS) if budget else np.zeros(0)
        self.curve_queries = points.round().astype(np.int32)

    def _starts_for(self, number: int) -> np.ndarray:
        count = self.attack.num_starts
        goal = jax.tree.map(lambda leaf: leaf[number], self.goals)
        suitable = np.flatnonzero(goal.achieved(self._pool_labels))
        if not len(suitable):
            return to_float(self.images[np.full(count, number)])
        generator = np.random.default_rng([self.seed, number])
        chosen = generator.choice(suitable, min(count, len(suitable)), replace=False)
        return to_float(self._pool[np.resize(chosen, count)])

    def _jobs_for(self, numbers: np.ndarray) -> Job:
        starts = np.zeros((len(numbers), 0, *self.images.shape[1:]), np.float32)
        if self.attack.num_starts:
            starts = np.stack([self._starts_for(number) for number in numbers])
        goals = jax.tree.map(lambda leaf: leaf[numbers], self.goals)
        return Job(numbers.astype(np.int32), to_float(self.images[numbers]), goals, starts)

    def search(
        self,
        numbers: np.ndarray,
        batch_size: int | None,
        *,
        stop_early: bool = False,
        stretch: bool = False,
    ) -> Iterator[tuple[np.ndarray, Found]]:
        bounded = bool(np.isfinite(self.threat.eps))
        search = Search(
            self.attack,
            self.defense,
            self.threat,
            stream_key(self.seed, Stream.SEARCH),
            stop_early and bounded,
            stretch and bounded,
            self.curve_queries,
            self.num_classes,
            self.eight_bit,
        )
        if batch_size is None and on_cpu():
            batch_size = self.attack._cpu_lanes
        return run_lanes(search, self._jobs_for, numbers, batch_width(batch_size, len(self.images)))
