"""From a prepared problem to its outcome or its examples. `run`, `craft` and `evaluate` come here.

Nothing here issues a warning. Diagnostics are returned, so that they can be stored with a result.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.cascade import Cascade, members
from jaxdef.auto.hidden_randomness import with_hidden_randomness
from jaxdef.auto.planted import run_attack_test
from jaxdef.auto.run import OnVerdict, run_auto, run_users_cascade
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.diagnostic import Diagnostic, allowing, enforce
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.core.output.run_progress import aside, attacking
from jaxdef.core.output.warnings import announce
from jaxdef.diagnostics.blind_attack import (
    check_gradient_is_usable,
    check_scores_are_usable,
    check_trust_in_single_answers,
    confirm_masked_gradient,
)
from jaxdef.diagnostics.corrections import correct_search, note_search_on_logits
from jaxdef.diagnostics.purity import check_answers_repeat
from jaxdef.engine.suite import protocol, suites_in, with_suites_listed
from jaxdef.search.attempt import attempt
from jaxdef.search.cascade import check_later_gradients, craft_in_turn
from jaxdef.search.compatibility import check_geometry
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem
from jaxdef.search.reduced_precision import (
    CHECKED_IMAGES,
    SeenScores,
    first_precision,
    in_precision,
)
from jaxdef.search.step import Found
from jaxdef.search.warning_signs import check_flat_search, check_ignored_gates, check_vanished


def solve(problem: Problem, on_verdict: OnVerdict | None = None) -> Outcome:
    """Attack and judge. An attack that is known to be useless on this model is refused first.

    Refusals that only the search shows stay among the outcome's diagnostics, as do those that were
    allowed. The caller enforces them, so that a stored outcome serves with any `allow`. If side
    work follows the attack, `on_verdict` first gets the outcome without it, unless that is refused.
    """
    judge, allow = problem.judge, problem.settings.allow
    as_given, problem = problem, with_suites_listed(problem)
    before = [
        *check_gradient_is_usable(problem),
        *check_scores_are_usable(problem),
        *problem.threat_diagnostics,
    ]
    enforce(before, allow)
    problem, corrections = correct_search(problem)
    before += corrections + check_trust_in_single_answers(problem.attack, judge.is_random)
    announce(allowing(before, allow))

    @functools.cache
    def check_repeats() -> list[Diagnostic]:
        is_hosted = hosted_parts(problem.search_copy.defense)
        return check_answers_repeat(judge, judge.is_random) if is_hosted else []

    def concluded(outcome: Outcome) -> Outcome:
        after = _check_outcome(problem, outcome) + check_repeats()
        outcome = outcome.replace(
            modules=problem.search_copy.describe(), precision=problem.rounding.precision
        )
        outcome = outcome._diagnosed(before + after)._concluded()
        return outcome.replace(protocol=protocol(as_given, outcome))

    def is_refused(outcome: Outcome) -> bool:
        return any(x.handling == "refused" for x in allowing(outcome.diagnostics, allow))

    def tell(outcome: Outcome) -> None:
        if on_verdict and not is_refused(outcome := concluded(outcome)):
            on_verdict(outcome)

    with attacking(len(judge.open)):
        outcome = _attack(problem, tell)
        # `Auto` looks for this by itself, before its side work.
        if not isinstance(problem.attack, Auto) and (
            as_random := with_hidden_randomness(as_given, outcome.x_adv)
        ):
            return solve(as_random)
        outcome = concluded(outcome)
        # A figure that will be refused needs no test. `Auto` runs the test by itself.
        is_by_gradients = all(isinstance(x, GradientAttack) for x in members(problem.attack))
        is_suite = bool(suites_in(as_given.attack)) and outcome.attack_test is None
        if (is_by_gradients or is_suite) and not is_refused(outcome):
            with aside("the attack test"):
                outcome = _with_attack_test(problem, outcome)._concluded()
    return outcome


def _attack(problem: Problem, on_verdict: OnVerdict | None = None) -> Outcome:
    match problem.attack:
        case Auto() as auto:
            return run_auto(auto, problem, on_verdict)
        case Cascade():
            return run_users_cascade(problem)
        case attack:
            outcome = attempt(problem, problem.judge.open)
            geometry = check_geometry([attack], problem.threat)
            return outcome._diagnosed([*outcome.diagnostics, *geometry])


def _with_attack_test(problem: Problem, outcome: Outcome) -> Outcome:
    """Test a user's gradient attack, if images survive it and the model's gradient is cut."""
    if not outcome.correct.any():
        return outcome
    search_copy, inspection = problem.search_copy, problem.judge.inspection
    findings = inspection.findings
    was_flat = any(x.kind in ("zero-gradient", "masked-gradient") for x in outcome.diagnostics)
    is_cut = not search_copy.has_gradient_path or search_copy.has_detached_part
    if not (was_flat or is_cut or inspection.failure or any(x.cuts_gradient for x in findings)):
        return outcome
    steps = int(outcome.queries.sum())
    test = run_attack_test(problem, outcome, _attack, has_cut=True, steps=steps)
    return outcome.replace(findings=tuple(x.sentence for x in findings), attack_test=test)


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
    return found


def check_can_craft(attack: Attack) -> None:
    # An attack of the wrong type is refused later, with a better message.
    if any(isinstance(x, Attack) and x._chooses_attacks for x in members(attack)):
        raise InputError(
            "auto, like autoattack, needs the verdicts of its target; to transfer, use mim or taig"
        )


def _checked_search(problem: Problem, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Found]]:
    """As `Problem.search`. If its precision proves too coarse, the images come again from float32.

    That is known once the first few images have finished, so only the first batch is repeated.
    """
    if (precision := first_precision(problem, len(numbers))) != "float32":
        seen, unchecked = SeenScores(problem, CHECKED_IMAGES), numbers[:CHECKED_IMAGES]
        with contextlib.closing(in_precision(problem, precision).search(numbers)) as results:
            for done, found in results:
                yield done, found
                if len(unchecked):
                    seen.add(done, found)
                    unchecked = np.setdiff1d(unchecked, done)
                    if not len(unchecked) and seen.misled():
                        break
            else:
                return
    yield from problem.search(numbers)


def craft_examples(problem: Problem) -> tuple[np.ndarray, list[Diagnostic]]:
    """Run the whole attack on every image. Return the unjudged examples, and diagnostics."""
    check_can_craft(problem.attack)
    attacks, images = members(problem.attack), problem.images
    check_later_gradients(problem, attacks)
    flat = np.ones(len(images), bool)  # Where only gradient attacks ran, and none had a gradient.

    def search(turn: int, settled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = problem.replace(attack=attacks[turn], turn=turn)
        points, moved = np.array(to_float(images)), np.zeros(len(images), bool)
        for done, found in _checked_search(own, np.flatnonzero(~settled)):
            moved[done] = (found.point != to_float(images[done])).any((1, 2, 3))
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
