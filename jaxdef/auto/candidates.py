"""The surrogates that `Auto` may attack in a defense's place.

A PyTorch module's come from watching it run, in `jaxdef.adapters.pytorch`. A JAX defense has some
if it plainly wraps one classifier, as `Preprocess` and `Smoothing` do.
"""

import jax

from jaxdef.adapters.access import count_classes, why_no_gradient
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.normalisation import normalisations_in
from jaxdef.adapters.pytorch import COSTLY, Surrogate, with_shared_draws
from jaxdef.attacks.gradient.adaptive import _WithGradientsOf
from jaxdef.auto.probe import Findings, has_gradient
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.search.problem import Problem
from jaxdef.search.search_copy import SearchCopy

INNER = "inner"
"""The name of the surrogate that leaves the defense out."""
VIEWS = "views"
"""The name of the one that keeps only the defense's flips, crops and shuffles."""
# In a module with only these kinds of finding, the mended gradient is the module's own.
_NOTHING_TO_MEND = {"random", "purifier", "ensemble"}
# Autograd keeps every step of a purifier in memory, so a costlier one gets only the mends.
_MOST_COST_TO_UNROLL = 100


def is_compiled(problem: Problem) -> bool:
    """Whether the whole search copy runs in JAX."""
    return not hosted_parts(problem.search_copy.defense)


def _own_gradient(problem: Problem) -> Surrogate:
    """The module as it is. Its author may have written a better gradient than any mend."""

    def build() -> Defense | None:
        defense = with_shared_draws(problem.search_copy.defense)
        return defense if has_gradient(problem, defense) else None

    cost = 3 * problem.judge.inspection.forward_cost
    sentence = "followed the model's own gradient"
    return Surrogate("own-gradient", sentence, cost, problem.judge.is_random, build)


def module_surrogates(problem: Problem) -> list[Surrogate]:
    """The surrogates for a defense that holds PyTorch modules; none if those are healthy."""
    inspection = problem.judge.inspection
    kinds = {finding.kind for finding in inspection.findings}
    if is_compiled(problem):
        # The usual passes differentiate all of it, and faster. But their rules for hard steps are
        # not the tape's, so if no other surrogate includes the defense, `mended` stays.
        others = [x for x in inspection.surrogates if x.name != "mended"]
        is_needed = "hard-step" in kinds and {x.name for x in others} <= {INNER, VIEWS}
        return list(inspection.surrogates) if is_needed else others
    is_mended = any(x.name == "mended" for x in inspection.surrogates)
    # A purifier that detaches its steps is not unrolled by its own gradient either.
    most_cost = COSTLY if "detached" in kinds else _MOST_COST_TO_UNROLL
    is_redundant = kinds <= _NOTHING_TO_MEND or inspection.forward_cost > most_cost
    if not kinds or (is_mended and is_redundant):
        return list(inspection.surrogates)
    return [*inspection.surrogates, _own_gradient(problem)]


def _wrapped_by(defense: Defense) -> list[Defense]:
    def is_part(node: object) -> bool:
        return isinstance(node, Defense) and node is not defense

    return list(filter(is_part, jax.tree.leaves(defense, is_leaf=is_part)))


def inner_classifier(problem: Problem) -> Defense | None:
    """The innermost model that a JAX defense wraps, with the same inputs and classes."""
    outer, shape, found = problem.judge.defense, problem.images.shape[1:], None
    while len(parts := _wrapped_by(found or outer)) == 1:
        # A model's normalisation is no defense, and the model is useless without it.
        if len(normalisations_in(parts[0])) < len(normalisations_in(outer)):
            break
        try:
            if count_classes(parts[0], shape) != problem.num_classes:
                break
        except InputError:  # The defense changes the images' size.
            break
        found = parts[0]
    return None if found is None or why_no_gradient(found, shape) else found


def wrapper_surrogates(problem: Problem, findings: Findings) -> list[Surrogate]:
    """The surrogates for a JAX defense around one classifier; none for any other model."""
    # Around gates alone, the pass that ignores them has attacked the classifier already.
    if findings.gates and not (findings.random or findings.hard_steps):
        return []
    inner = inner_classifier(problem)
    if inner is None:
        return []
    whole, alone = problem.search_copy, SearchCopy.optimised(inner, problem.images)
    by_itself = "attacked the inner network alone, with the defense left out"
    surrogates = [Surrogate(INNER, by_itself, 1, False, lambda: alone.defense)]
    if findings.scores:
        combined = _WithGradientsOf(whole.defense, alone.defense)
        cost = 1 + whole.flops / max(2 * alone.flops, 1)
        sentence = "took the scores from the defense, and the gradient from its inner network"
        surrogates.append(
            Surrogate("inner-gradient", sentence, cost, findings.random, lambda: combined)
        )
    return surrogates
