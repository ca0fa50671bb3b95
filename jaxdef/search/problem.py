"""A user's images, goals and attack, checked and laid out for the lanes."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes, gives_scores
from jaxdef.adapters.identity import refresh_attack
from jaxdef.attacks.cascade import members
from jaxdef.core import hosts
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic, RefusalError
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal, Targeted, Untargeted
from jaxdef.core.images import check_labels, to_float
from jaxdef.core.precision import InBfloat16, Precision, check_precision
from jaxdef.core.threats import Linf, Threat
from jaxdef.search.compatibility import check_pairing
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.geometry import check_eight_bit, confined
from jaxdef.search.gradients import check_gradient
from jaxdef.search.narrowing import bounds_waste, narrowest
from jaxdef.search.predict import (
    Stream,
    batch_width,
    default_width,
    mesh_for,
    stream_key,
)
from jaxdef.search.schedule import fewer_if_costly, run_lanes, search_bytes
from jaxdef.search.search_model import Searched, memory_for, with_compiled_surrogate
from jaxdef.search.starts import Starts
from jaxdef.search.step import Found, Job, Search
from jaxdef.search.threat_check import check_threat

_CURVE_POINTS = 32
# Images' keys count up from 0, and a cascade's count down from here.
_LAST_NUMBER = 2**31 - 1
_THREAT = Linf(8 / 255)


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


def check_scores(attack: Attack, defense: Defense) -> None:
    for member in members(attack):
        if getattr(member, "needs_scores", False) and not gives_scores(defense):
            raise RefusalError(Diagnostic("no-scores", {}, {"attack": type(member).__name__}))


@dataclasses.dataclass
class Problem(Evaluator):
    attack: Attack
    threat: Threat
    starts: Starts
    num_classes: int
    eight_bit: bool
    precision: Precision
    searched: Searched = None  # type: ignore[assignment]
    """By default the optimised twin, which is made once the settings have been checked."""
    narrow: bool = False
    """Size the lanes to the images that are searched, at the price of compiling for them."""
    turn: int = 0
    """The attack's place in a user's cascade. Each place has random draws of its own."""
    allow: frozenset[str] = frozenset()
    """The kinds of diagnostic that the user wants neither refused nor corrected."""
    diagnostics: tuple[Diagnostic, ...] = ()
    """Doubts about the threat."""

    def __post_init__(self) -> None:
        check_pairing(self.attack, self.threat)
        check_precision(self.precision)
        self.has_scores = gives_scores(self.defense)
        check_scores(self.attack, self.defense)
        budget = int(self.attack.queries) if isinstance(self.attack, QueryAttack) else 0
        points = np.geomspace(1, budget, _CURVE_POINTS) if budget else np.zeros(0)
        self.curve_queries = points.round().astype(np.int32)
        if self.searched is None:
            task = self.images.shape[1:], self.goals, self.num_classes, self.eight_bit
            refresh_attack(self.attack, self.threat, *task)
            self.diagnostics = tuple(check_threat(self.threat, self.images, self.eight_bit))
            if self.eight_bit:
                check_eight_bit(self.threat, self.images)
            self.searched = Searched.optimised(self.defense, self.images)
            self.attack = with_compiled_surrogate(self.attack, self.images)

    def _jobs_for(self, numbers: np.ndarray) -> Job:
        starts = np.zeros((len(numbers), 0, *self.images.shape[1:]), np.float32)
        if self.attack.num_starts:
            starts = np.stack([self.starts.draw(self, x, self.attack.num_starts) for x in numbers])
        goals = jax.tree.map(lambda leaf: leaf[numbers], self.goals)
        keys = (self.first + numbers).astype(np.int32)
        return Job(keys, to_float(self.images[numbers]), goals, starts)

    def _width(self, searched: int) -> int:
        mesh = mesh_for((self.searched.defense, self.attack))
        usual = default_width(self.images, mesh)
        usual = fewer_if_costly(usual, self.searched.flops, self.images[0].size)
        most = self.batch_size or max(usual // self.attack._images_per_lane(), 1)
        if self.narrow or bounds_waste(self.attack):
            most = min(most, narrowest(searched))
        return batch_width(most, self.images, mesh)

    def _search_here(
        self, search: Search, numbers: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Found]]:
        width = self._width(max(len(numbers), 1))
        try:
            yield from run_lanes(
                search, self._jobs_for, numbers, width, fixed=bool(self.batch_size)
            )
        except Exception as error:
            differentiated = isinstance(self.attack, GradientAttack)
            if differentiated and not isinstance(error, InputError):
                check_gradient(self.searched.defense, self.images.shape[1:])
            raise

    def search(
        self, numbers: np.ndarray, stop_early: bool = False, stretch: bool = False
    ) -> Iterator[tuple[np.ndarray, Found]]:
        for done, found in self._search(numbers, stop_early, stretch):
            point, fallback = (
                confined(self.threat, self.images[done], x, self.eight_bit)
                for x in (found.point, found.fallback)
            )
            yield done, found._replace(point=point, fallback=fallback)

    def _shared(self, stop_early: bool, stretch: bool) -> Search:
        bounded = bool(np.isfinite(self.threat.eps))
        # A query attack lives on the boundary or on small gains, which rounding would drown.
        halved = self.precision == "bfloat16" and isinstance(self.attack, GradientAttack)
        defense, key = self.searched.defense, stream_key(self.seed, Stream.SEARCH)
        return Search(
            self.attack,
            InBfloat16(defense) if halved else defense,
            self.threat,
            jax.random.fold_in(key, _LAST_NUMBER - self.turn) if self.turn else key,
            stop_early and bounded,
            stretch and bounded,
            self.curve_queries,
            self.num_classes,
            self.eight_bit,
            mesh_for((defense, self.attack)),
            self.searched.rewrite,
            memory_for(self.attack, defense, self.images.shape[1:]),
        )

    def _search(
        self, numbers: np.ndarray, stop_early: bool, stretch: bool
    ) -> Iterator[tuple[np.ndarray, Found]]:
        if self.attack.num_starts:
            self.starts.prepare(self, numbers)
        search = self._shared(stop_early, stretch)
        if not hosts.share_work((search, self.images, self.goals, numbers)):
            yield from self._search_here(search, numbers)
            return
        own = [
            (done, *found) for done, found in self._search_here(search, hosts.own_share(numbers))
        ]
        for share in hosts.gather([np.concatenate(column) for column in zip(*own, strict=True)]):
            if share:
                yield share[0], Found(*share[1:])


def estimated_bytes(
    attack: Attack, model: Model, image_shape: tuple[int, ...], lanes: int, threat: Threat = _THREAT
) -> int:
    """What one device holds while it searches `lanes` images. It compiles the step to see."""
    defense, images = as_defense(model), np.zeros((1, *image_shape), np.float32)
    classes, labels = count_classes(defense, image_shape), np.zeros(1, np.int32)
    goals, starts = (
        make_goals(labels, None, 1, classes),
        Starts(images, labels, image_shape, classes),
    )
    settings = attack, threat, starts, classes, False, "float32"
    problem = Problem(defense, images, goals, 0, lanes, *settings)  # type: ignore[arg-type]
    starts.prepare(problem, labels)
    search = problem._shared(True, False).replace(mesh=None)
    return search_bytes(search, problem._jobs_for(labels), lanes)
