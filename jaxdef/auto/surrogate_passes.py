"""Gradient attacks on a defense's surrogates, with the budget going to those that work.

There are up to three rounds, of ever longer attacks. Within a round, the surrogate that has broken
most for its cost goes next. One that has not been tried counts as if it broke every image, and
first gets only a few. Each of the others then gets the images that are left. The model as given
judges every example, so a poor surrogate only costs time.

Costly surrogates, such as a purifier's, have their rounds after the others have had all of theirs.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters.hosted import ModelMemoryError
from jaxdef.adapters.pytorch import COSTLY, Surrogate, is_wrapped_module
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.auto.candidates import INNER, VIEWS
from jaxdef.auto.costs import cost_per_pass
from jaxdef.auto.draws import draws_needed
from jaxdef.auto.plan import repertoire_for
from jaxdef.auto.repertoire import Repertoire, Search
from jaxdef.core.errors import cause_of
from jaxdef.search.best_examples import BestExamples
from jaxdef.search.narrowing import narrowest
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import Problem
from jaxdef.search.search_copy import SearchCopy

# A trial has this many images, divided by the surrogate's cost, and never fewer than the second.
_TRIAL_IMAGES, _FEWEST_IN_TRIAL = 32, 4
# However costly a surrogate is, its short attack takes this many steps, if `Auto.steps` allows.
_FEWEST_STEPS = 10
# When few images are left, each may get this many times its own budget.
_MOST_INHERITED = 3
# A costly surrogate gets that only if it has broken this share of its images.
_SHARE_TO_INHERIT = 0.1
# The defense does not run in these surrogates.
_WITHOUT_DEFENSE = INNER, VIEWS
# These surrogates' gradients are not those of the defense's loss, which APGD's step size follows.
_INEXACT = INNER, "iterates"
# If the network is given fixed views of the image, an attack on the image alone seldom does better.
_HOPE_BESIDE_VIEWS = 0.1
# Idle lanes may cost this much in one pass, which is about as long as compiling for fewer takes.
_IDLE_COST = 3000


class SurrogatePass(NamedTuple):
    """One attack on one surrogate."""

    name: str
    attack: Adaptive
    changes: dict[str, Any]
    """The fields of the problem that make the search run on the surrogate."""
    sentence: str
    """What was done, for the report."""
    cost_per_step: float
    includes_defense: bool


RunPass = Callable[[SurrogatePass, np.ndarray], Outcome]
"""Adds a pass on the images with these numbers to the cascade, and returns its own outcome."""


@dataclasses.dataclass(eq=False)
class _Candidate:
    """A surrogate, and how it has fared so far."""

    surrogate: Surrogate
    problem: Problem
    auto: Auto
    hope: float = 1
    """The share of images that it is expected to break, before it has been tried."""
    tried: int = 0
    broken: float = 0
    """Under a random defense, the sum of the rises in the examples' rates of success."""
    images_left: int = 0
    """The unbroken images when its turn came."""
    lanes: int = 0
    has_misled: bool = False
    """Whether an example has fooled it and not the model."""
    failure: str = ""
    """If it could not be built, the error."""

    @property
    def promise(self) -> float:
        """Its expected breaks for their cost."""
        return (self.broken + self.hope) / (self.tried + 1) / self.surrogate.cost

    @cached_property
    def search_copy(self) -> SearchCopy | None:
        try:
            if (defense := self.surrogate.build()) is None:
                return None
            return SearchCopy.of_surrogate(defense, self.problem.images)
        except ModelMemoryError:
            raise
        except Exception as error:  # A user's module may object in any way, and others may work.
            self.failure = cause_of(error)
            return None

    @property
    def repertoire(self) -> Repertoire:
        return repertoire_for(self.problem.threat)

    @property
    def includes_defense(self) -> bool:
        return self.surrogate.name not in _WITHOUT_DEFENSE

    @property
    def is_costly(self) -> bool:
        return self.surrogate.cost >= COSTLY

    @property
    def is_random(self) -> bool:
        """A JAX step around a module stays in the module's surrogates, and may be random too."""
        judge = self.problem.judge
        has_jax_steps = judge.has_module and not is_wrapped_module(judge.defense)
        return self.surrogate.is_random or (judge.is_random and has_jax_steps)

    @cached_property
    def draws(self) -> int:
        """For each gradient of its longer attacks, as far as the budget leaves them some steps."""
        if not (self.is_random and self.search_copy):
            return 1
        affordable = int(cost_per_pass(self.auto) / self.surrogate.cost / (3 * _FEWEST_STEPS))
        if affordable <= self.auto.draws:
            return max(affordable, 1)
        needed = draws_needed(self.problem, self.search_copy.defense, self.auto.draws)
        return min(needed, affordable)

    def affordable_steps(self, draws: int) -> int:
        """Images that have been broken leave a part of their budget to the others."""
        factor = min(len(self.problem.images) / max(self.images_left, 1), _MOST_INHERITED)
        if self.is_costly and self.broken < _SHARE_TO_INHERIT * self.tried:
            factor = 1
        return int(factor * cost_per_pass(self.auto) / (self.surrogate.cost * draws))

    def as_pass(self, search: Search, draws: int, count: int) -> SurrogatePass:
        """The pass that runs `search` on this surrogate, for `count` images."""
        name, base = search.name, search.base
        judge, cost = self.problem.judge, self.surrogate.cost * draws
        idle_cost = (self.lanes - count) * base.estimate_steps() * cost
        if idle_cost > _IDLE_COST or count > 2 * self.lanes:
            self.lanes = narrowest(count)
        # An example for the inner network must be as strong as possible to survive the defense.
        is_faithful = self.includes_defense and not self.has_misled
        settings = self.problem.settings
        settings = dataclasses.replace(settings, stop_early=settings.stop_early and is_faithful)
        attack = Adaptive(
            base=base,
            draws=draws,
            bpda=judge.has_module and not is_wrapped_module(judge.defense),
            gates="weighted" if judge.clean.margins.shape[1] else "ignore",
        )
        name, sentence = f"{name}-on-{self.surrogate.name}", self.surrogate.sentence
        if draws > 1:
            name, sentence = f"{name}+eot", f"{sentence}, over {draws} random draws"
        changes = {"search_copy": self.search_copy, "settings": settings, "lanes": self.lanes}
        return SurrogatePass(name, attack, changes, sentence, cost, self.includes_defense)


_Attack = tuple[Search, int]
"""An attack, and the draws for each of its gradients."""


def _short_attack(candidate: _Candidate) -> _Attack:
    wanted = -(-candidate.auto.steps // 5)
    steps = min(wanted, max(candidate.affordable_steps(1), _FEWEST_STEPS))
    is_exact = not (candidate.is_random or candidate.surrogate.name in _INEXACT)
    return candidate.repertoire.short_on_surrogate(steps, is_exact), 1


def _full_attack(candidate: _Candidate) -> _Attack | None:
    steps = min(candidate.auto.steps, candidate.affordable_steps(candidate.draws))
    if steps * candidate.draws <= _short_attack(candidate)[0].base.estimate_steps():
        return None
    return candidate.repertoire.full_on_surrogate(steps), candidate.draws


def _attack_with_restarts(candidate: _Candidate) -> _Attack | None:
    """As many short runs as the budget allows."""
    auto, steps = candidate.auto, -(-candidate.auto.steps // 5)
    runs = candidate.affordable_steps(candidate.draws) // (steps + 1)
    if runs < 3:
        return None
    return candidate.repertoire.restarts_on_surrogate(auto, steps, runs), candidate.draws


def _worth_more(candidates: list[_Candidate], auto: Auto, any_broken: bool) -> list[_Candidate]:
    """Those that have broken an image, and the likeliest of the others unless they are costly.

    The likeliest are the cheapest with the defense, `views` or else `inner`, and `iterates`. The
    first of those stays even if it is costly, until some surrogate has broken an image.
    """
    usable = [x for x in candidates if x.search_copy]
    if auto.effort == "thorough":
        return usable
    with_defense = [x for x in usable if x.includes_defense][:1]
    inexact = [x for x in usable if x.surrogate.name in (*_INEXACT, VIEWS) and x.hope == 1]
    likeliest = [x for x in (*with_defense, *inexact) if not x.is_costly]
    if not any_broken:
        likeliest += with_defense
    return [x for x in usable if x.broken or x in likeliest]


def _turns(
    candidates: list[_Candidate], best: BestExamples
) -> Iterator[tuple[_Candidate, np.ndarray]]:
    """One round: yield the next surrogate and its images, until each has had all the unbroken."""
    given = {candidate: np.zeros(0, int) for candidate in candidates}
    while given and len(best.unbroken()):
        candidate = max(given, key=lambda x: x.promise)
        numbers = np.setdiff1d(best.unbroken(), given[candidate])
        if not (len(numbers) and candidate.search_copy):
            del given[candidate]
            continue
        # A trial in fewer lanes would be one more program to compile, which `views` does not repay.
        cost = candidate.surrogate.cost if candidate.surrogate.name != VIEWS else 1
        trial = max(int(_TRIAL_IMAGES / cost), _FEWEST_IN_TRIAL)
        if not candidate.tried and len(given) > 1 and len(numbers) > 2 * trial:
            numbers = numbers[:: len(numbers) // trial][:trial]
        given[candidate] = np.union1d(given[candidate], numbers)
        yield candidate, numbers


def _run_round(
    candidates: list[_Candidate],
    choose_attack: Callable[[_Candidate], _Attack | None],
    best: BestExamples,
    run: RunPass,
) -> None:
    for candidate, numbers in _turns(candidates, best):
        candidate.images_left = len(best.unbroken())
        if not (attack := choose_attack(candidate)):
            continue
        before = best.severity.sum()
        outcome = run(candidate.as_pass(*attack, len(numbers)), numbers)
        candidate.tried += len(numbers)
        candidate.broken += best.severity.sum() - before
        candidate.has_misled |= bool(np.any(outcome.vanished))


def attack_surrogates(
    auto: Auto, best: BestExamples, surrogates: list[Surrogate], run: RunPass, rounds: int
) -> list[str]:
    """Run the first `rounds` rounds, or until every image is broken.

    Returns a clause for each surrogate that could not be built.
    """
    by_cost = sorted(surrogates, key=lambda x: x.cost)
    by_name = {x.name: _Candidate(x, best.problem, auto) for x in by_cost}
    views = by_name.get(VIEWS)
    if views and not views.is_random and views.search_copy:
        by_name[INNER].hope = _HOPE_BESIDE_VIEWS
    for are_costly in False, True:
        candidates = [x for x in by_name.values() if x.is_costly == are_costly]
        for choose_attack in (_short_attack, _full_attack, _attack_with_restarts)[:rounds]:
            _run_round(candidates, choose_attack, best, run)
            if not len(best.unbroken()):
                break
            candidates = _worth_more(candidates, auto, any(x.broken for x in by_name.values()))
    failures = {name: x.failure for name, x in by_name.items() if x.failure}
    return [f"the surrogate `{name}` could not be built ({x})" for name, x in failures.items()]
