"""Fits `AutoAttack` to a problem, and says which version ran and what was not standard."""

from collections.abc import Iterator

import numpy as np

from jaxdef.attacks.autoattack import (
    CLASSES,
    DRAWS,
    QUERIES,
    RUNS_IN_L1,
    STEPS,
    AutoAttack,
    Version,
    attacks_of,
)
from jaxdef.attacks.cascade import map_members, members
from jaxdef.core.attack import Attack
from jaxdef.core.defense import ABSTAIN
from jaxdef.core.goals import Targeted
from jaxdef.core.masked import unmasked
from jaxdef.core.threats import L1, L2, Linf
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import Problem
from jaxdef.search.reduced_precision import in_precision

# What each correction of the search changes, by its kind of diagnostic.
_CORRECTIONS = {
    "probabilities": "the attacks followed logits in place of the model's probabilities",
    "detached": "gradients passed through the model's detached parts",
    "one-draw": "each gradient was averaged over several draws",
}


def _version(suite: AutoAttack, problem: Problem) -> Version:
    return suite.version or ("rand" if problem.judge.is_random else "standard")


def suites_in(attack: Attack) -> list[AutoAttack]:
    """The attack itself if it is an `AutoAttack`, or else those in its cascade."""
    return [x for x in members(attack) if isinstance(x, AutoAttack)]


def with_suites_listed(problem: Problem) -> Problem:
    """The problem with a plain cascade for each `AutoAttack`. By default it searches in float32."""

    def listed(attack: Attack) -> Attack:
        if isinstance(attack, AutoAttack):
            return attacks_of(_version(attack, problem), problem.threat)
        return attack

    if not suites_in(problem.attack):
        return problem
    if problem.settings.precision == "auto":
        problem = in_precision(problem, "float32")
    return problem.replace(attack=map_members(problem.attack, listed))


def _budgets(version: Version, problem: Problem) -> str:
    if version == "rand":
        return f"APGD-CE and APGD-DLR, with {STEPS} steps each and {DRAWS} draws for each gradient"
    apgd = f"APGD-CE, APGD-T and FAB-T ({CLASSES} classes each)"
    if isinstance(unmasked(problem.threat), L1):
        apgd = f"APGD-CE ({RUNS_IN_L1} runs), APGD-T ({RUNS_IN_L1} classes) and FAB-T ({CLASSES})"
    return f"{apgd}, with {STEPS} steps a run, and Square with {QUERIES:,} queries"


def _differences(version: Version, problem: Problem, outcome: Outcome) -> Iterator[str]:
    """A clause for each way in which the model or the settings depart from the authors' case."""
    classes, threat, settings = problem.num_classes, problem.threat, problem.settings
    if not (threat._is_norm_ball and isinstance(threat, Linf | L2 | L1)):
        yield f"the threat is {threat!r}, for which the suite is not defined"
    if isinstance(problem.goals, Targeted):
        yield "every attack aimed at the given target"
    elif version == "standard" and classes <= CLASSES:
        yield f"the model has only {classes} classes to choose from"
    if classes < (4 if version == "standard" else 3):
        yield "the DLR loss needs more classes, so a plain margin took its place"
    if problem.judge.is_random:
        yield "each example was judged on one fresh draw, so chance errors do not add up"
        if version == "standard":
            yield "the model is random, for which the authors advise the rand version"
    has_abstained = any(ABSTAIN in x for x in (outcome.clean_prediction, outcome.prediction))
    if has_abstained or np.size(problem.judge.clean.margins) or np.any(outcome.abstained_queries):
        yield "the model can abstain, which is no success and which these attacks do not avoid"
    if settings.survive:
        yield f"the examples had to survive compression ({settings.survive})"
    elif settings.eight_bit:
        yield "the examples were limited to 8-bit images"
    if settings.precision not in ("auto", "float32"):
        yield f"the gradient attacks searched in {settings.precision}"
    for found in outcome.diagnostics:
        if found.handling == "corrected" and found.kind in _CORRECTIONS:
            yield _CORRECTIONS[found.kind]


def protocol(problem: Problem, outcome: Outcome) -> tuple[str, ...]:
    """Sentences on each `AutoAttack` of a problem that is as the user gave it."""
    sentences = []
    for version in dict.fromkeys(_version(x, problem) for x in suites_in(problem.attack)):
        sentences.append(f"AutoAttack ran in its {version} version: {_budgets(version, problem)}.")
        if differences := dict.fromkeys(_differences(version, problem, outcome)):
            sentences.append(f"Unlike in its authors' setting, {'; '.join(differences)}.")
    return tuple(sentences)
