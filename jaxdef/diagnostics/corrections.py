"""Changes a search where the one that was asked for would flatter the model.

Only the search is changed: the model as given still judges. There are three corrections.

- `probabilities`: search on the logits behind a final softmax, or else on the logarithms.
- `detached`: differentiate through `stop_gradient`, `detach` and `no_grad`.
- `one-draw`: average each gradient over several draws of a random model.
"""

import numpy as np

from jaxdef.adapters.access import counts_queries, why_no_gradient
from jaxdef.adapters.detached import Reattached
from jaxdef.adapters.logits import Logarithms
from jaxdef.adapters.pytorch import with_cuts_mended
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.cascade import map_members, members
from jaxdef.attacks.gradient.adaptive import over_draws
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.diagnostics.outputs import are_probabilities
from jaxdef.search.gradients import step_gain
from jaxdef.search.problem import Problem

# Allowing one of these kinds turns a correction off, and so changes the search. Allowing any other
# kind only lifts a refusal.
NAIVE_SEARCHES = frozenset({"one-draw", "zero-gradient"})
# A step along the reattached gradient must beat one along the model's own by this share.
_CLEAR_GAIN = 0.01


def _with_several_draws(attack: Attack) -> Attack:
    if isinstance(attack, GradientAttack) and attack.traits().draws == 1:
        return over_draws(attack, Auto.draws)
    return attack


def _average_over_draws(problem: Problem) -> tuple[Problem, list[Diagnostic]]:
    """Make each gradient attack that takes one draw a step take several, unless that is allowed."""
    attack = map_members(problem.attack, _with_several_draws)
    if attack is problem.attack:
        return problem, []
    if "one-draw" in problem.settings.allow:
        return problem, [Diagnostic("one-draw", handling="warned")]
    return problem.replace(attack=attack), [Diagnostic("one-draw", {}, {"draws": Auto.draws})]


def _searching_on(problem: Problem, defense: Defense) -> Problem:
    return problem.replace(search_copy=problem.search_copy._replace(defense=defense))


def _reattached(problem: Problem) -> Defense | None:
    """The search copy with gradients through its detached parts, if that helps the attacker.

    A part may be detached on purpose, as in a straight-through estimator. So a step along each of
    the two gradients is tried.
    """
    given = problem.search_copy.defense
    differentiates = any(x.traits().differentiates_model for x in members(problem.attack))
    if counts_queries(given) or not differentiates:
        return None
    attached = with_cuts_mended(given, problem.images.shape[1:], hard_steps=False)
    if problem.search_copy.has_detached_part:
        attached = Reattached(attached or given)
    if attached is None:
        return None
    if any(why_no_gradient(model, problem.images.shape[1:]) for model in (given, attached)):
        return None
    before = step_gain(given, problem.images, problem.settings.batch_size)
    after = step_gain(attached, problem.images, problem.settings.batch_size)
    return attached if after > before + _CLEAR_GAIN * abs(before) else None


def reattach(problem: Problem) -> tuple[Problem, list[Diagnostic]]:
    """The problem with gradients through the model's detached parts, if they help."""
    attached = None if "zero-gradient" in problem.settings.allow else _reattached(problem)
    if attached is None:
        return problem, []
    return _searching_on(problem, attached), [Diagnostic("detached")]


def note_search_on_logits(problem: Problem) -> list[Diagnostic]:
    """Say so if the model's final softmax was removed when its search copy was made."""
    if not problem.search_copy.on_logits:
        return []
    return [Diagnostic("probabilities", {}, {"searched": "the logits behind them"})]


def correct_search(problem: Problem) -> tuple[Problem, list[Diagnostic]]:
    """The problem to search in place of this one, and a diagnostic for each correction."""
    judge, found = problem.judge, note_search_on_logits(problem)
    # Where the softmax cannot be seen, as behind a callback, its outputs give it away.
    if not found and judge.has_scores and are_probabilities(np.asarray(judge.clean.scores)):
        problem = _searching_on(problem, Logarithms(problem.search_copy.defense))
        found.append(Diagnostic("probabilities", {}, {"searched": "their logarithms"}))
    # `Auto` tries a module's surrogates first, and reattaches only if images survive those.
    auto = problem.attack
    if not (isinstance(auto, Auto) and auto.access == "all" and judge.inspection.surrogates):
        problem, detached = reattach(problem)
        found += detached
    if judge.is_random:
        problem, averaged = _average_over_draws(problem)
        found += averaged
    return problem, found
