"""The whole of `Auto`: its passes, and then the figures that go with their result."""

from functools import partial

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.pgd import BIM
from jaxdef.auto.costs import SideBudget
from jaxdef.auto.hidden_randomness import with_hidden_randomness
from jaxdef.auto.naive import naive_figure
from jaxdef.auto.passes import Passes
from jaxdef.auto.planted import run_attack_test
from jaxdef.auto.sweep import accuracy_by_radius, images_to_sweep, sweep_radii, sweep_surrogate
from jaxdef.auto.weaker_attackers import with_weaker_attackers
from jaxdef.search.attempt import attempt
from jaxdef.search.cascade import CascadeRun, run_cascade
from jaxdef.search.outcome import SUBMISSIONS, Outcome
from jaxdef.search.problem import Problem


def run_plan(auto: Auto, cascade: CascadeRun, prefix: str = "", turn: int = 0) -> Passes:
    """Add all of `Auto`'s passes to `cascade`. The arguments are those of `Passes`."""
    passes = Passes(auto, cascade, prefix, turn)
    passes.run_gradients()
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


def _explained(passes: Passes, outcome: Outcome) -> Outcome:
    """The outcome, with what the passes found in the model and did about it."""
    findings = (*outcome.findings, *_clauses(passes), *passes.shortfalls())
    remedies = (*outcome.remedies, *passes.remedies.items())
    return outcome.replace(findings=tuple(dict.fromkeys(findings)), remedies=remedies)


def _tested(passes: Passes, outcome: Outcome) -> Outcome:
    """The outcome, with the result of the gradient passes on planted breaks, if any pass ran."""
    if not (steps := passes.cascade.gradient_steps):
        return outcome
    inspection = passes.problem.judge.inspection
    has_cut = bool(inspection.findings or inspection.failure) or passes.is_gradient_cut()
    attack = partial(run_gradient_passes, passes.auto)
    test = run_attack_test(passes.problem, outcome, attack, has_cut=has_cut, steps=steps)
    return outcome.replace(attack_test=test)


def run_users_cascade(problem: Problem) -> Outcome:
    """Run a user's list of attacks. An `Auto` in it is explained and tested, as when alone."""
    runs: list[Passes] = []
    outcome = run_cascade(problem, lambda *arguments: runs.append(run_plan(*arguments)))
    for passes in runs:
        outcome = _explained(passes, outcome)
    with_gradients = [passes for passes in runs if passes.auto.access == "all"]
    return _tested(with_gradients[-1], outcome) if with_gradients else outcome


def run_auto(auto: Auto, problem: Problem) -> Outcome:
    """Run the passes, and then the side work: the sweep, the naive figure and weaker attackers."""
    looks_inside = auto.access == "all"
    if looks_inside and problem.judge.is_random:
        problem = with_hidden_randomness(problem, problem.images) or problem
    cascade, judge = CascadeRun(problem), problem.judge
    swept = images_to_sweep(cascade, auto.sweep_images)
    passes = run_plan(auto, cascade)
    if looks_inside and (as_random := with_hidden_randomness(problem, cascade.best.x_adv)):
        return run_auto(auto, as_random)

    budget = None
    if passes.on_surrogates and judge.inspection.findings:
        budget = SideBudget.after(problem, passes.surrogate_cost)
    # The naive figure is another program to compile, unless the budget has allowed for that.
    wants_naive = passes.remedies and judge.first == 0 and (budget or auto.effort != "quick")
    naive = naive_figure(cascade, budget) if wants_naive else ()
    count = int(auto.sweep_images)
    if passes.began_on_surrogate:
        leader, _ = max(passes.on_surrogates, key=lambda entry: entry[1])
        count, predictions, diagnostics = sweep_surrogate(cascade, leader, swept, count, budget)
    else:
        predictions, diagnostics = sweep_radii(cascade, swept, passes.problem.search_copy)

    outcome = _explained(passes, cascade.outcome(diagnostics))
    outcome = outcome.replace(naive=naive, broken_at=cascade.best.broken_at)
    if predictions:
        outcome = outcome.replace(sweep=accuracy_by_radius(problem, outcome, predictions, count))
    if judge.is_random:
        resubmitted = judge.resubmitted(outcome.x_adv, outcome.success, SUBMISSIONS)
        outcome = outcome.replace(resubmitted=resubmitted)
    outcome = _tested(passes, outcome)
    return with_weaker_attackers(auto, passes.findings, problem, outcome, budget)
