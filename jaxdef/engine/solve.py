"""From a prepared problem to its outcome or its examples. `run`, `craft` and `evaluate` come here.

Nothing here issues a warning. Diagnostics are returned, so that they can be stored with a result.
"""

import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.cascade import Cascade, members
from jaxdef.auto.run import run_auto, run_plan
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.diagnostic import Diagnostic, allowing, enforce
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.core.output.warnings import announce
from jaxdef.diagnostics.blind_attack import (
    check_gradient_is_usable,
    check_scores_are_usable,
    check_trust_in_single_answers,
    confirm_masked_gradient,
)
from jaxdef.diagnostics.corrections import correct_search, note_search_on_logits
from jaxdef.diagnostics.purity import check_answers_repeat
from jaxdef.search.attempt import attempt
from jaxdef.search.cascade import check_later_gradients, craft_in_turn, run_cascade
from jaxdef.search.compatibility import check_geometry
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem
from jaxdef.search.warning_signs import check_flat_search, check_ignored_gates, check_vanished


def solve(problem: Problem) -> Outcome:
    """Attack and judge. An attack that is known to be useless on this model is refused first.

    Refusals that only the search shows stay among the outcome's diagnostics, as do those that were
    allowed. The caller enforces them, so that a stored outcome serves with any `allow`.
    """
    judge, allow = problem.judge, problem.settings.allow
    before = [
        *check_gradient_is_usable(problem),
        *check_scores_are_usable(problem),
        *problem.threat_diagnostics,
    ]
    enforce(before, allow)
    problem, corrections = correct_search(problem)
    before += corrections + check_trust_in_single_answers(problem.attack, judge.is_random)
    announce(allowing(before, allow))

    match problem.attack:
        case Auto() as auto:
            outcome = run_auto(auto, problem)
        case Cascade():
            outcome = run_cascade(problem, run_plan)
        case attack:
            outcome = attempt(problem, judge.open)
            geometry = check_geometry([attack], problem.threat)
            outcome = outcome._diagnosed([*outcome.diagnostics, *geometry])

    after = _check_outcome(problem, outcome)
    return outcome.replace(modules=problem.search_copy.describe())._diagnosed(before + after)


def _check_outcome(problem: Problem, outcome: Outcome) -> list[Diagnostic]:
    """The search's own diagnostics, and those that only its finished outcome gives cause for."""
    judge = problem.judge
    unbroken = (~outcome.success).sum()
    found = [confirm_masked_gradient(problem, x, unbroken) for x in outcome.diagnostics]
    if outcome.threat_model == "white-box":
        found += check_ignored_gates(outcome.clean_prediction, outcome.prediction)
    # A gradient attack on a random defense sees many chance successes, and relies on none.
    only_asks = isinstance(problem.attack, QueryAttack) or counts_queries(judge.defense)
    if only_asks or not judge.is_random:
        broken = (outcome.success & (outcome.clean_prediction == outcome.label)).sum()
        found += check_vanished(np.asarray(outcome.vanished).sum(), broken)
    if hosted_parts(problem.search_copy.defense):
        found += check_answers_repeat(judge, judge.is_random)
    return found


def check_can_craft(attack: Attack) -> None:
    # An attack of the wrong type is refused later, with a better message.
    if any(isinstance(x, Attack) and x._chooses_attacks for x in members(attack)):
        raise InputError("auto needs the verdicts of its target; to transfer, use mim or taig")


def craft_examples(problem: Problem) -> tuple[np.ndarray, list[Diagnostic]]:
    """Run the whole attack on every image. Return the unjudged examples, and diagnostics."""
    check_can_craft(problem.attack)
    attacks, images = members(problem.attack), problem.images
    check_later_gradients(problem, attacks)
    flat = np.ones(len(images), bool)  # Where only gradient attacks ran, and none had a gradient.

    def search(turn: int, settled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = problem.replace(attack=attacks[turn], turn=turn)
        points, moved = np.array(to_float(images)), np.zeros(len(images), bool)
        for done, found in own.search(np.flatnonzero(~settled)):
            moved[done] = (found.point != points[done]).any((1, 2, 3))
            points[done] = found.point
            flat[done] &= False if isinstance(own.attack, QueryAttack) else ~found.had_gradient
        return points, moved

    def settle(turn: int, examples: np.ndarray, settled: np.ndarray) -> np.ndarray:
        numbers, answers = np.flatnonzero(~settled), np.array(problem.goals.label)
        if len(numbers):
            answers[numbers] = problem.judge.verdicts(examples, Stream.REPEAT, numbers, turn).label
        return settled | np.asarray(problem.goals.achieved(answers))

    settled = np.zeros(len(images), bool)
    examples = craft_in_turn(len(attacks), settled, search, settle, np.where)
    return examples, [
        *problem.threat_diagnostics,
        *note_search_on_logits(problem),
        *check_geometry(attacks, problem.threat),
        *check_flat_search(flat, ~flat),
    ]
