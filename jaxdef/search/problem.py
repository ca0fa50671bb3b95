"""A problem: an attack, a threat and a judge's images, checked and ready to be searched."""

import dataclasses
from collections.abc import Generator, Iterator
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.refresh import refresh_attack
from jaxdef.attacks.query.packed import kept_to_region
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal, Targeted, Untargeted
from jaxdef.core.images import check_labels, to_float
from jaxdef.core.precision import Precision
from jaxdef.core.runtime import hosts
from jaxdef.core.runtime.policy import policy
from jaxdef.core.threats import Linf, Threat
from jaxdef.search.compatibility import check_pairing, check_scores
from jaxdef.search.geometry import check_eight_bit, confined
from jaxdef.search.gradients import explaining_missing_gradient
from jaxdef.search.judge import Judge
from jaxdef.search.lane_group import ATTACK_FLOPS, search_bytes
from jaxdef.search.narrowing import cheapest_width, narrowest
from jaxdef.search.predict import Stream, batch_width, default_width, mesh_for, stream_key
from jaxdef.search.schedule import compile_ahead, count_groups, fewer_if_costly, run_lanes
from jaxdef.search.search_copy import (
    SearchCopy,
    in_search_precision,
    is_rounded,
    memory_for,
    with_compiled_surrogate,
)
from jaxdef.search.settings import Settings
from jaxdef.search.starts import Starts
from jaxdef.search.step import Found, Job, Search
from jaxdef.search.threat_check import check_threat

_CURVE_POINTS = 32
# Images fold their numbers into the key counting up from 0, so turns count down from here.
_LAST_NUMBER = 2**31 - 1
_USUAL_THREAT = Linf(8 / 255)
# A model outside JAX cannot be counted, and is taken for a ResNet: this much for each pixel value.
_HOSTED_FLOPS = 25_000


def make_goals(labels: ArrayLike, targets: ArrayLike | None, count: int, classes: int) -> Goal:
    """Check the labels and targets, and return all images' goals as one tree of NumPy arrays."""
    labels = check_labels(labels, count, classes)
    if targets is None:
        return Untargeted(labels)  # type: ignore[arg-type]
    targets = check_labels(targets, count, classes, "targets")
    same = np.flatnonzero(targets == labels)
    if same.size:
        raise InputError(f"the target of image {same[0]} is its own label; choose a wrong class")
    return Targeted(labels, targets)  # type: ignore[arg-type]


def random_targets(labels: np.ndarray, num_classes: int, seed: int) -> np.ndarray:
    """A uniformly drawn wrong class for each image."""
    offsets = np.random.default_rng(seed).integers(1, num_classes, len(labels))
    return ((labels + offsets) % num_classes).astype(np.int32)


@dataclasses.dataclass
class Rounding:
    """What a problem's searches have shown of less precision. Those derived from it share this."""

    used: Precision = "float32"
    """The precision below float32 that a search has had, if any has."""
    is_too_coarse: bool = False
    """Whether its scores were far from the judge's, so that float32 had to repeat the search."""
    was_tested: bool = False
    is_fragile: bool = False
    """Whether a test before the search showed that its backward pass would turn the gradient."""

    @property
    def precision(self) -> str:
        """The precision that the results rest on."""
        return "float32" if self.is_too_coarse else self.used


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The attacker's side of a run. It searches, and leaves every verdict to its judge.

    `prepare` makes one. Cascades, corrections and retries derive theirs with `replace`, which
    checks nothing again.
    """

    judge: Judge
    attack: Attack
    threat: Threat
    starts: Starts
    settings: Settings
    """The judge's, unless a retry or a weaker attacker has changed how the search runs."""
    search_copy: SearchCopy
    threat_diagnostics: tuple[Diagnostic, ...] = ()
    """Warnings about a user's own threat."""
    narrow: bool = False
    """Use no more lanes than there are images to search, at the price of compiling for them."""
    lanes: int = 0
    """If not 0, use no more lanes than this. Searches with the same number share a program."""
    brief_steps: int = 0
    """Searches are expected to end within this many steps, which get a quickly compiled program."""
    turn: int = 0
    """The attack's place in a cascade. Each place has random draws of its own."""
    rounding: Rounding = dataclasses.field(default_factory=Rounding)

    @classmethod
    def prepare(cls, judge: Judge, attack: Attack, threat: Threat, starts: Starts) -> Self:
        """Check that the attack, threat and model fit together, and make the search copy."""
        images, eight_bit = judge.images, judge.settings.eight_bit
        check_pairing(attack, threat)
        check_scores(attack, judge.defense)
        refresh_attack(attack, threat, images.shape[1:], judge.goals, starts.num_classes, eight_bit)
        diagnostics = tuple(check_threat(threat, images, eight_bit))
        if eight_bit:
            check_eight_bit(threat, images)
        search_copy = SearchCopy.optimised(judge.defense, images)
        attack = with_compiled_surrogate(attack, images)
        return cls(judge, attack, threat, starts, judge.settings, search_copy, diagnostics)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def images(self) -> np.ndarray:
        return self.judge.images

    @property
    def goals(self) -> Goal:
        return self.judge.goals

    @property
    def num_classes(self) -> int:
        return self.starts.num_classes

    @property
    def tunes_kernels(self) -> bool:
        """Whether XLA tunes the model for each number of lanes. `narrow` and `lanes` then yield."""
        return policy().tunes_kernels and not hosted_parts(self.search_copy.defense)

    @property
    def curve_queries(self) -> np.ndarray:
        """The query counts at which a query attack's progress is recorded, on a log scale."""
        budget = int(self.attack.traits().queries)
        points = np.geomspace(1, budget, _CURVE_POINTS) if budget else np.zeros(0)
        return points.round().astype(np.int32)

    def search(
        self, numbers: np.ndarray, stop_early: bool = False, stretch: bool = False
    ) -> Generator[tuple[np.ndarray, Found], None, None]:
        """Attack the images `numbers`. As some finish, yield their numbers and unjudged results.

        With several processes, each searches its share, and then all get every result.
        """
        if self.attack.num_starts:
            self.starts.prepare(self.judge, numbers)
        search = self._shared_by_lanes(stop_early, stretch)
        is_shared = hosts.share_work((search, self.images, self.goals, numbers))
        own = hosts.own_share(numbers) if is_shared else numbers
        width, fixed = self._width(max(len(own), 1)), bool(self.settings.batch_size)
        groups = 1 if fixed else count_groups(search, len(own), width, self.search_copy.flops)
        results = run_lanes(
            search,
            self._jobs_for,
            own,
            width,
            fixed=fixed,
            brief_steps=self.brief_steps,
            groups=groups,
        )
        defense, shape = self.search_copy.defense, self.images.shape[1:]
        with explaining_missing_gradient([self.attack], defense, shape):
            for done, found in _gathered(results) if is_shared else results:
                point, fallback = (
                    confined(self.threat, self.images[done], x, self.settings.eight_bit)
                    for x in (found.point, found.fallback)
                )
                yield done, found._replace(point=point, fallback=fallback)

    def compile_ahead(self, count: int) -> None:
        """Begin to compile for a search of `count` images, while the caller does other work."""
        if not self.attack.num_starts:  # Finding starts would query the model.
            search = self._shared_by_lanes(stop_early=True, stretch=False)
            compile_ahead(search, self._jobs_for, self._width(count))

    def _shared_by_lanes(self, stop_early: bool, stretch: bool) -> Search:
        defense, is_bounded = self.search_copy.defense, bool(np.isfinite(self.threat.eps))
        turn = [_LAST_NUMBER - self.turn] if self.turn else []
        key = stream_key(self.settings.seed, Stream.SEARCH, *turn)
        searched, bfloat16 = in_search_precision(
            self.attack, defense, self.settings.precision, self.search_copy.rewrite
        )
        return Search(
            attack=kept_to_region(self.attack, self.threat),
            defense=searched,
            bfloat16=bfloat16,
            threat=self.threat,
            key=key,
            stop_early=stop_early and is_bounded,
            stretch=stretch and is_bounded,
            curve_queries=self.curve_queries,
            num_classes=self.num_classes,
            eight_bit=self.settings.eight_bit,
            codec=self.settings.codec,
            mesh=mesh_for((defense, self.attack)),
            rewrite=self.search_copy.rewrite,
            memory=memory_for(self.attack, defense, self.images.shape[1:]),
        )

    def _jobs_for(self, numbers: np.ndarray) -> Job:
        """What the lanes need of these images, with a row for each."""
        starts = np.zeros((len(numbers), 0, *self.images.shape[1:]), np.float32)
        if count := self.attack.num_starts:
            starts = np.stack([self.starts.draw(self.judge, x, count) for x in numbers])
        goals = jax.tree.map(lambda leaf: leaf[numbers], self.goals)
        numbers_in_data = (self.judge.first + numbers).astype(np.int32)
        return Job(numbers_in_data, to_float(self.images[numbers]), goals, starts)

    def _width(self, count: int) -> int:
        """How many lanes to use for `count` images. The device's memory may still lower it."""
        mesh = mesh_for((self.search_copy.defense, self.attack))
        usual = default_width(self.images, mesh)
        usual = fewer_if_costly(usual, self.search_copy.flops, self.images[0].size)
        most = self.settings.batch_size or max(usual // self.attack.traits().images_per_lane, 1)
        if self.tunes_kernels:
            flops = step_flops(self, self.attack)
            if is_rounded(self.attack, self.settings.precision):
                flops /= policy().rounded_speed
            devices = mesh.size if mesh else 1
            rows, own = batch_width(most, self.images, mesh) // devices, -(-count // devices)
            most = devices * cheapest_width(rows, own, self.attack.estimate_steps(), flops)
        elif self.lanes:
            most = min(most, self.lanes)
        elif self.narrow:
            most = min(most, narrowest(count))
        return batch_width(most, self.images, mesh)

    def with_idle_lanes(self, count: int) -> int:
        """How many images can be searched in the time that `count` take, by filling idle lanes."""
        return max(count, self._width(count)) if count and self.tunes_kernels else count


def forward_flops(problem: Problem) -> float:
    """Of one query to the search copy."""
    search_copy, values = problem.search_copy, problem.images[0].size
    outside = _HOSTED_FLOPS * values if hosted_parts(search_copy.defense) else 0
    return search_copy.flops + outside + ATTACK_FLOPS * values


def step_flops(problem: Problem, attack: Attack) -> float:
    """Of one step or query of `attack`, for one image."""
    passes = 2 if isinstance(attack, GradientAttack) else 1
    return passes * attack.traits().images_per_lane * forward_flops(problem)


def _gathered(results: Iterator[tuple[np.ndarray, Found]]) -> list[tuple[np.ndarray, Found]]:
    """Finish this process's share of a search, and exchange results with all the others."""
    own = [(done, *found) for done, found in results]
    shares = hosts.gather([np.concatenate(column) for column in zip(*own, strict=True)])
    return [(share[0], Found(*share[1:])) for share in shares if share]


def estimated_bytes(
    attack: Attack,
    model: Model,
    image_shape: tuple[int, ...],
    lanes: int,
    threat: Threat = _USUAL_THREAT,
) -> int:
    """What one device holds while it searches `lanes` images. It compiles the step to see."""
    defense = as_defense(model)
    images, labels = np.zeros((1, *image_shape), np.float32), np.zeros(1, np.int32)
    classes = count_classes(defense, image_shape)
    judge = Judge(defense, images, make_goals(labels, None, 1, classes), Settings(batch_size=lanes))
    problem = Problem.prepare(judge, attack, threat, Starts(images, labels, image_shape, classes))
    numbers = np.arange(1)
    problem.starts.prepare(judge, numbers)
    search = problem._shared_by_lanes(stop_early=True, stretch=False).replace(mesh=None)
    return search_bytes(search, problem._jobs_for(numbers), lanes)
