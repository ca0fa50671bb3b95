"""Changing a search, where the one that was asked for would flatter the model."""

import dataclasses

import numpy as np

from jaxdef.adapters.logits import Logarithms
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.cascade import Cascade
from jaxdef.attacks.gradient.adaptive import over_draws
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.diagnostics import Diagnostic
from jaxdef.engine.attempt import Baseline
from jaxdef.engine.checks.outputs import are_probabilities
from jaxdef.engine.problem import Problem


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


def _on_logarithms(problem: Problem) -> Problem:
    searched = problem.searched._replace(defense=Logarithms(problem.searched.defense))
    return dataclasses.replace(problem, searched=searched)


def about_logits(problem: Problem) -> list[Diagnostic]:
    if not problem.searched.on_logits:
        return []
    return [Diagnostic("probabilities", {}, {"searched": "the logits behind them"})]


def corrected(problem: Problem, baseline: Baseline) -> tuple[Problem, list[Diagnostic]]:
    """The problem to search, and a diagnostic for each correction."""
    found = about_logits(problem)
    if not found and problem.has_scores and are_probabilities(np.asarray(baseline.clean.scores)):
        problem = _on_logarithms(problem)
        found.append(Diagnostic("probabilities", {}, {"searched": "their logarithms"}))
    if baseline.random:
        problem, more = _averaging(problem)
        found += more
    return problem, found
