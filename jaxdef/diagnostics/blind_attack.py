"""Finds attacks that get no signal from a model, so that their failure would not be robustness."""

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.diagnostics.outputs import scores_give_only_labels
from jaxdef.search.gradients import check_gradient, is_flat_everywhere
from jaxdef.search.problem import Problem


def _needs_gradient(attack: Attack) -> bool:
    """Whether the attack, or every attack of a cascade, relies on the model's own gradient."""
    return all(member.traits().needs_gradient for member in members(attack))


def _gradient_is_zero(problem: Problem) -> bool:
    defense = problem.search_copy.defense
    return is_flat_everywhere(defense, problem.images, problem.settings.batch_size)


def check_gradient_is_usable(problem: Problem) -> list[Diagnostic]:
    """Refuse a gradient attack on a model whose gradient is known to be zero before the search.

    For a JAX model only the trace is read, to avoid compiling its gradient. A model outside JAX has
    no trace to read, so its gradient is tried.
    """
    search_copy = problem.search_copy
    if not _needs_gradient(problem.attack):
        return []
    if not search_copy.has_gradient_path:
        return [Diagnostic("zero-gradient")]
    if hosted_parts(search_copy.defense):
        check_gradient(search_copy.defense, problem.images.shape[1:])
        if _gradient_is_zero(problem):
            return [Diagnostic("zero-gradient")]
    return []


def confirm_masked_gradient(problem: Problem, found: Diagnostic, unbroken: int) -> Diagnostic:
    """Turn a `masked-gradient` warning into a refusal if the model has no gradient anywhere.

    That is tested only if the search was flat on all of the `unbroken` images. They may be few, so
    they do not prove it by themselves. Any other diagnostic is returned as it is.
    """
    was_flat = found.kind == "masked-gradient" and found.counts["flat"] >= unbroken
    if was_flat and _needs_gradient(problem.attack) and _gradient_is_zero(problem):
        return Diagnostic("zero-gradient")
    return found


def check_scores_are_usable(problem: Problem) -> list[Diagnostic]:
    """Refuse an attack that follows the scores, if those say no more than the label."""
    follows_scores = all(member.needs_scores for member in members(problem.attack))
    if follows_scores and scores_give_only_labels(problem.judge):
        return [Diagnostic("blind-scores")]
    return []


def check_trust_in_single_answers(attack: Attack, random: bool) -> list[Diagnostic]:
    """Warn that a random model's chance answers may mislead a query attack.

    The attack is not made to repeat its queries, since on a short budget that can be weaker.
    """
    attacks = members(attack)
    if random and all(member.traits().trusts_single_answers for member in attacks):
        return [Diagnostic("chance-success", {}, {"attack": type(attacks[0]).__name__})]
    return []
