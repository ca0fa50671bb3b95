"""Whether an attack is blind on a model, so that its figure would say nothing of robustness."""

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.cascade import members
from jaxdef.attacks.query.drift import Drift, ScoreDrift
from jaxdef.attacks.query.repeated import Repeated
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.defense import Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.pytree import is_built_in
from jaxdef.diagnostics.outputs import carry_only_labels
from jaxdef.search.gradients import check_gradient, follows_true_gradient, is_flat_everywhere
from jaxdef.search.problem import Problem


def _needs_true_gradient(problem: Problem) -> bool:
    return all(map(follows_true_gradient, members(problem.attack)))


def check_gradient_attack(problem: Problem) -> list[Diagnostic]:
    """What can be known before the search, without compiling the model's gradient."""
    searched = problem.searched
    if not _needs_true_gradient(problem):
        return []
    if not searched.has_gradient_path:
        return [Diagnostic("zero-gradient")]
    if hosted_parts(searched.defense):
        check_gradient(searched.defense, problem.images.shape[1:])
        if is_flat_everywhere(searched.defense, problem.images, problem.batch_size):
            return [Diagnostic("zero-gradient")]
    return []


def confirmed(problem: Problem, found: Diagnostic, unbroken: int) -> Diagnostic:
    """A search that was flat on all of a few images is refused if the model is flat elsewhere."""
    was_flat = found.kind == "masked-gradient" and found.counts["flat"] >= unbroken
    if not (was_flat and _needs_true_gradient(problem)):
        return found
    is_blind = is_flat_everywhere(problem.searched.defense, problem.images, problem.batch_size)
    return Diagnostic("zero-gradient") if is_blind else found


def _trusts_single_answers(attack: Attack) -> bool:
    """Of a user's own attack, that is not known."""
    if isinstance(attack, Drift | ScoreDrift | Repeated) or not is_built_in(type(attack)):
        return False
    base = getattr(attack, "base", None)
    return isinstance(attack, QueryAttack) and (base is None or _trusts_single_answers(base))


def check_luck(attack: Attack, random: bool) -> list[Diagnostic]:
    """Repeating queries is no correction, since on a short budget it can be the weaker."""
    attacks = members(attack)
    if random and all(map(_trusts_single_answers, attacks)):
        return [Diagnostic("lucky-answers", {}, {"attack": type(attacks[0]).__name__})]
    return []


def check_score_attack(problem: Problem, clean: Verdict) -> list[Diagnostic]:
    follows_scores = all(getattr(x, "needs_scores", False) for x in members(problem.attack))
    if follows_scores and carry_only_labels(problem, clean):
        return [Diagnostic("blind-scores")]
    return []
