"""Changing a search, where the one that was asked for would flatter the model."""

import dataclasses

import numpy as np

from jaxdef.adapters.access import counts_queries, why_no_gradient
from jaxdef.adapters.detached import Reattached
from jaxdef.adapters.hosted import with_hosted_replaced
from jaxdef.adapters.logits import Logarithms
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.cascade import Cascade, members
from jaxdef.attacks.gradient.adaptive import over_draws
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.diagnostics.outputs import are_probabilities
from jaxdef.search.attempt import Baseline
from jaxdef.search.gradients import step_gain
from jaxdef.search.problem import Problem

# Allowing one of these changes the search. Allowing any other kind only lifts a refusal.
NAIVE_SEARCHES = frozenset({"one-draw", "zero-gradient"})
# The share by which a gradient through the model's cuts must beat the model's own.
_CLEAR_GAIN = 0.01


def _with_draws(attack: Attack) -> Attack:
    """The attack itself, if no gradient in it rests on one draw."""
    if isinstance(attack, Cascade) and attack.attacks:
        passes = attack._passes()
        averaged = {x.name: _with_draws(x.attack) for x in passes}
        if any(averaged[x.name] is not x.attack for x in passes):
            return Cascade(averaged)
    elif isinstance(attack, GradientAttack) and getattr(attack, "draws", 1) == 1:
        return over_draws(attack, Auto.draws)
    return attack


def _averaging(problem: Problem) -> tuple[Problem, list[Diagnostic]]:
    attack = _with_draws(problem.attack)
    if attack is problem.attack:
        return problem, []
    if "one-draw" in problem.allow:
        return problem, [Diagnostic("one-draw", handling="warned")]
    averaged = dataclasses.replace(problem, attack=attack)
    return averaged, [Diagnostic("one-draw", {}, {"draws": Auto.draws})]


def _searching(problem: Problem, defense: Defense) -> Problem:
    return dataclasses.replace(problem, searched=problem.searched._replace(defense=defense))


def _uses_gradients(attack: Attack) -> bool:
    if isinstance(attack, Auto):
        return attack.access == "all"
    return isinstance(attack, GradientAttack) and getattr(attack, "surrogate", None) is None


def _reattached(problem: Problem) -> Defense | None:
    """The searched model without its cuts, if that has the more useful gradient.

    A cut may be meant, as where it gives a hard step a smooth gradient, so both are tried.
    """
    given = problem.searched.defense
    if counts_queries(given) or not any(map(_uses_gradients, members(problem.attack))):
        return None
    whole = with_hosted_replaced(given, lambda part: part._reattached())
    if problem.searched.has_detached_part:
        whole = Reattached(whole or given)
    if whole is None or any(why_no_gradient(x, problem.images.shape[1:]) for x in (given, whole)):
        return None
    before, after = (step_gain(x, problem.images, problem.batch_size) for x in (given, whole))
    return whole if after > before + _CLEAR_GAIN * abs(before) else None


def check_logits(problem: Problem) -> list[Diagnostic]:
    if not problem.searched.on_logits:
        return []
    return [Diagnostic("probabilities", {}, {"searched": "the logits behind them"})]


def corrected(problem: Problem, baseline: Baseline) -> tuple[Problem, list[Diagnostic]]:
    """The problem to search, and a diagnostic for each correction."""
    found = check_logits(problem)
    if not found and problem.has_scores and are_probabilities(np.asarray(baseline.clean.scores)):
        problem = _searching(problem, Logarithms(problem.searched.defense))
        found.append(Diagnostic("probabilities", {}, {"searched": "their logarithms"}))
    if "zero-gradient" not in problem.allow and (whole := _reattached(problem)):
        problem = _searching(problem, whole)
        found.append(Diagnostic("detached"))
    if baseline.random:
        problem, more = _averaging(problem)
        found += more
    return problem, found
