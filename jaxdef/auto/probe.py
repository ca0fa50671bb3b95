"""What a model offers to `Auto`, learnt from a few clean images."""

import jax
import numpy as np

from jaxdef.adapters.access import NO_GRADIENT, counts_queries, why_no_gradient
from jaxdef.attacks.gradient.adaptive import _Softened
from jaxdef.attacks.gradient.bpda import has_hard_steps
from jaxdef.attacks.gradient.soft_relu import Softness, SoftReLUs
from jaxdef.auto.query_plan import Access
from jaxdef.core.attack import QueryAttack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.diagnostics.outputs import carry_only_labels
from jaxdef.search.attempt import Baseline
from jaxdef.search.gradients import GradientHealth
from jaxdef.search.predict import Stream, map_images, stream_key
from jaxdef.search.problem import Problem
from jaxdef.search.search_model import memory_for
from jaxdef.search.warning_signs import check_clean_gradients

_CHECKED_IMAGES = 8
_SOFTNESS = Softness(*np.ones(2, np.float32))


def query_access(problem: Problem, baseline: Baseline, allowed: str = "all") -> Access:
    """What an attacker without gradients has. `allowed` is `Auto.access`."""
    # The cascade and the weaker attackers both ask, and finding out may cost queries.
    known = vars(problem).setdefault("_query_access", {})
    if allowed not in known:
        known[allowed] = _query_access(problem, baseline, allowed)
    return known[allowed]


def _query_access(problem: Problem, baseline: Baseline, allowed: str) -> Access:
    scores = allowed != "labels" and problem.has_scores
    scores = scores and not carry_only_labels(problem, baseline.clean)
    memory = memory_for(QueryAttack(), problem.searched.defense, problem.images.shape[1:])
    gates = baseline.clean.margins.shape[1] > 0
    return Access(False, False, scores, baseline.random, gates, stateful=bool(memory))


def survey(
    problem: Problem, baseline: Baseline, allowed: str = "all"
) -> tuple[Access, list[Diagnostic]]:
    defense, images = problem.searched.defense, problem.images[:_CHECKED_IMAGES]
    access = query_access(problem, baseline, allowed)
    if allowed == "scores" and not problem.has_scores:
        raise InputError("auto's access is scores and the model gives only labels; use labels")
    if allowed != "all":
        return access, [Diagnostic("noisy-queries")] if baseline.random else []

    def health(model: Defense) -> tuple[np.ndarray, np.ndarray] | None:
        probe, key = GradientHealth(model), stream_key(problem.seed, Stream.CLEAN)
        try:
            jax.eval_shape(probe, key, to_float(images[:1]))
        except NO_GRADIENT:
            return None
        return map_images(probe, images, key, problem.batch_size, rewrite=True)

    def has_gradient(model: Defense) -> bool:
        return (found := health(model)) is not None and bool(found[1].any())

    true, bridged = health(defense), _Softened(defense)
    stepped = has_hard_steps(defense, images.shape[1:])
    gradients = true is not None and bool(true[1].any())
    hard_steps, asleep = stepped and has_gradient(bridged), False
    if not (gradients or hard_steps):  # `Anneal` sees past ReLUs that are all off.
        gradients = true is not None and has_gradient(SoftReLUs(defense, _SOFTNESS))
        hard_steps = stepped and has_gradient(SoftReLUs(bridged, _SOFTNESS))
        asleep = gradients or hard_steps
    access = access._replace(gradients=gradients, hard_steps=hard_steps, asleep=asleep)
    found = check_clean_gradients(*true, hard_steps or asleep) if true else []
    if not (true or hard_steps or counts_queries(defense)):
        cause = str(why_no_gradient(defense, images.shape[1:]))
        found.append(Diagnostic("queries-only", {}, {"cause": cause}))
    if baseline.random and not (gradients or hard_steps):
        found.append(Diagnostic("noisy-queries"))
    return access, found
