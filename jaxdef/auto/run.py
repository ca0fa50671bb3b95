"""The whole of `Auto`: its passes, their verdict, and then the side work that goes with it."""

from collections.abc import Callable
from functools import partial

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.pgd import BIM
from jaxdef.auto.hidden_randomness import with_hidden_randomness
from jaxdef.auto.naive import naive_figure
from jaxdef.auto.passes import Passes
from jaxdef.auto.plan import Pass, repertoire_for
from jaxdef.auto.planted import rehearse_attack_test, run_attack_test
from jaxdef.auto.side_budget import NAIVE, SWEEP, WEAKER, SidePlan, plan_side_work
from jaxdef.auto.sweep import accuracy_by_radius, sweep
from jaxdef.auto.weaker_attackers import attacks_with_less, with_weaker_attackers
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.output.progress import say
from jaxdef.core.output.run_progress import aside
from jaxdef.search.attempt import attempt
from jaxdef.search.cascade import CascadeRun, run_cascade
from jaxdef.search.outcome import SUBMISSIONS, Outcome
from jaxdef.search.problem import Problem

OnVerdict = Callable[[Outcome], None]
"""Gets the outcome as soon as its figure stands, if side work is still to come."""


def run_plan(auto: Auto, cascade: CascadeRun, prefix: str = "", turn: int = 0) -> Passes:
    """Add all of `Auto`'s passes to `cascade`. The arguments are those of `Passes`."""
    passes = Passes(auto, cascade, prefix, turn)
    passes.before_first_pass = partial(_rehearse_test, passes)
    passes.run_gradients(queries_follow=True)
    passes.run_queries()
    return passes


def run_gradient_passes(auto: Auto, problem: Problem) -> Outcome:
    """The outcome of the gradient passes alone, which is what the attack's own test checks."""
    cascade = CascadeRun(problem)
    Passes(auto, cascade).run_gradients()
    if not cascade.attacks:  # There is no gradient, so the images stay as they are.
        return attempt(problem.replace(attack=BIM()), problem.judge.open[:0])
    return cascade.outcome()


def _clauses(passes: Passes) -> tuple[str, ...]:
    """What was found in the model. Watching a module says more exactly what the probe says."""
    in_modules = passes.problem.judge.inspection.findings if passes.auto.access == "all" else ()
    findings = passes.findings
    if in_modules:
        findings = findings._replace(hard_steps=False, random=False)
    return (*(x.sentence for x in in_modules), *findings.clauses())


def _check_labels_suffice(problem: Problem, outcome: Outcome) -> list[Diagnostic]:
    """A diagnostic if images are left by label-only attacks, in a threat where those are weak."""
    threat, left = problem.threat, (~outcome.success).sum()
    if left and outcome.threat_model == "boundary" and repertoire_for(threat).is_weak_by_labels:
        return [Diagnostic("labels-only", {"left": left}, {"threat": threat.name})]
    return []


def _explained(passes: Passes, outcome: Outcome) -> Outcome:
    """The outcome, with what the passes found in the model and did about it."""
    findings = (*outcome.findings, *_clauses(passes), *passes.shortfalls())
    remedies = (*outcome.remedies, *passes.remedies.items())
    doubts = _check_labels_suffice(passes.problem, outcome)
    outcome = outcome._diagnosed([*outcome.diagnostics, *doubts])
    return outcome.replace(findings=tuple(dict.fromkeys(findings)), remedies=remedies)


def _tested(passes: Passes, outcome: Outcome) -> Outcome:
    """The outcome, with the result of the gradient passes on planted breaks, if any pass ran.

    Of a run's later chunks, only those whose gradients are in doubt are tested again.
    """
    steps, is_first = passes.cascade.gradient_steps, passes.problem.judge.first == 0
    if not (steps and (is_first or passes.is_in_doubt())):
        return outcome
    has_cut = passes.findings.obstructed or passes.is_gradient_cut()
    attack = partial(run_gradient_passes, passes.auto)
    with aside("the attack test"):
        test = run_attack_test(passes.problem, outcome, attack, has_cut=has_cut, steps=steps)
    return outcome.replace(attack_test=test)


def _rehearse_test(passes: Passes, first: Pass) -> None:
    """A small model's test is mostly compiling, which can be done while the passes run."""
    is_plain = not (passes.findings.hindered or passes.is_gradient_cut())
    if passes.findings.small and is_plain and passes.problem.judge.first == 0:
        steps = len(passes.breakable) * first.attack.estimate_steps()
        rehearse_attack_test(passes.problem, partial(run_gradient_passes, passes.auto), steps)


def run_users_cascade(problem: Problem) -> Outcome:
    """Run a user's list of attacks. An `Auto` in it is explained and tested."""
    runs: list[Passes] = []
    outcome = run_cascade(problem, lambda *arguments: runs.append(run_plan(*arguments)))
    for passes in runs:
        outcome = _explained(passes, outcome)
    with_gradients = [passes for passes in runs if passes.auto.access == "all"]
    return _tested(with_gradients[-1], outcome) if with_gradients else outcome


def _judged(passes: Passes) -> Outcome:
    """The verdicts on the best examples so far."""
    cascade, judge = passes.cascade, passes.problem.judge
    outcome = _explained(passes, cascade.outcome()).replace(broken_at=cascade.best.broken_at)
    if not judge.is_random:
        return outcome
    resubmitted = judge.resubmitted(outcome.x_adv, outcome.success, SUBMISSIONS)
    return outcome.replace(resubmitted=resubmitted)


def _with_side_work(passes: Passes, outcome: Outcome, plan: SidePlan) -> Outcome:
    """Add all the planned figures but the weaker attackers'. Any break that they find counts."""
    cascade = passes.cascade
    severity_before = cascade.best.severity.copy()
    naive: tuple[int, ...] = ()
    if plan.naive:
        with aside(NAIVE):
            naive = naive_figure(cascade, plan.naive)
    with aside(SWEEP):
        predictions, diagnostics = sweep(passes, plan.sweep)
    if (cascade.best.severity != severity_before).any():
        outcome = _judged(passes).replace(attack_test=outcome.attack_test)
    outcome = outcome.replace(naive=naive)._diagnosed([*outcome.diagnostics, *diagnostics])
    if predictions:
        by_radius = accuracy_by_radius(cascade.problem, outcome, predictions, plan.sweep)
        outcome = outcome.replace(sweep=by_radius)
    return outcome


def run_auto(auto: Auto, problem: Problem, on_verdict: OnVerdict | None = None) -> Outcome:
    """Run the passes, test them if images survive, and then do the side work."""
    looks_inside = auto.access == "all"
    if looks_inside and problem.judge.is_random:
        problem = with_hidden_randomness(problem, problem.images) or problem
    cascade = CascadeRun(problem)
    passes = run_plan(auto, cascade)
    if looks_inside and (as_random := with_hidden_randomness(problem, cascade.best.x_adv)):
        return run_auto(auto, as_random, on_verdict)

    # The test may make the figure inconclusive, so it comes before the verdict.
    outcome = _tested(passes, _judged(passes))
    weaker = attacks_with_less(auto, passes.findings, problem, outcome)
    plan = plan_side_work(passes, attackers=len(weaker))
    if to_come := plan.description():
        if on_verdict:
            on_verdict(outcome.replace(side_work=f"This was saved before auto had run {to_come}."))
        say(f"  Side work: {to_come}")
        outcome = _with_side_work(passes, outcome, plan)
    if plan.weaker_attackers:
        with aside(WEAKER):
            outcome = with_weaker_attackers(weaker, problem, outcome, plan.weaker_attackers)
    return outcome.replace(side_work=plan.note())
