"""`Auto`'s first step: learning from a few clean images what the model offers to an attacker."""

from typing import NamedTuple

import jax
import numpy as np

from jaxdef.adapters.access import NO_GRADIENT, counts_queries, why_no_gradient
from jaxdef.attacks.gradient.adaptive import WithBPDA
from jaxdef.attacks.gradient.bpda import has_hard_steps
from jaxdef.attacks.gradient.soft_relu import Softness, SoftReLUs
from jaxdef.auto.work import is_small
from jaxdef.compiler import remembered
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.diagnostics.outputs import scores_give_only_labels
from jaxdef.search.gradients import GradientHealth
from jaxdef.search.predict import Stream, map_images, stream_key
from jaxdef.search.problem import Problem
from jaxdef.search.search_copy import initial_memory
from jaxdef.search.warning_signs import check_clean_gradients

_CHECKED_IMAGES = 8
_SOFTNESS = Softness(*np.ones(2, np.float32))


class Findings(NamedTuple):
    """What a model offers to an attacker. The defaults describe one that gives only labels."""

    gradients: bool = False
    """Its true gradient is of some use."""
    hard_steps: bool = False
    """It has steps such as rounding, and replacing their derivatives (BPDA) gives a gradient."""
    scores: bool = False
    """Its scores say more than its labels."""
    random: bool = False
    gates: bool = False
    """It has gates that can abstain, and gives their margins."""
    stateful: bool = False
    """It remembers an attacker's queries."""
    dead_relus: bool = False
    """Its gradient showed only once its ReLUs were softened."""
    surrogates: bool = False
    """A surrogate of a PyTorch module, with the defense in it, has given gradients."""
    obstructed: bool = False
    """A part of it is detached, or watching its modules found an obstacle or failed."""
    honest_scores: bool = False
    """Its labels were seen to change where its scores lead."""
    masked: bool = False
    """A query attack has done better than its gradients, on more images than chance explains."""
    small: bool = False
    """It is so cheap to call that compiling another attack would outlast running it."""
    compressed: bool = False
    """Its examples must survive a codec, whose rounding gives the loss many local optima."""
    refuses: bool = False
    """It has abstained on a query of the short query attacks."""
    draws: int = 0
    """The draws that its gradient's variance calls for; 0 if that was not measured."""

    @property
    def own_gradients(self) -> bool:
        """Whether gradient attacks on the search copy are worth running."""
        return self.gradients or self.hard_steps

    @property
    def differentiable(self) -> bool:
        """Whether any gradient allows for the defense, so that queries are only a check."""
        return self.own_gradients or self.surrogates

    @property
    def hindered(self) -> bool:
        """Whether it has anything that could mislead a gradient, or the margins that one leaves."""
        obstacles = self.hard_steps, self.random, self.gates, self.stateful, self.dead_relus
        is_plain = self.gradients and self.scores and not (self.obstructed or self.surrogates)
        return any(obstacles) or not is_plain

    def clauses(self) -> list[str]:
        """For the report, those findings that hinder a plain attack."""
        found = {
            "it has hard steps, such as rounding, which have no gradient": self.hard_steps,
            "its answers are random": self.random,
            "it has gates that can abstain": self.gates and self.differentiable,
            "it remembers an attacker's queries": self.stateful,
        }
        return [clause for clause, holds in found.items() if holds]


@remembered
def _can_be_traced(health: GradientHealth, key: jax.Array, images: np.ndarray) -> bool:
    try:
        with jax.default_matmul_precision("highest"):  # As the search, which reuses this trace.
            jax.eval_shape(health, key, images)
    except NO_GRADIENT:
        return False
    return True


def _gradient_health(problem: Problem, model: Defense) -> tuple[np.ndarray, np.ndarray] | None:
    """For each checked image, whether the gradient is finite and whether it is non-zero.

    None if the model cannot be differentiated at all.
    """
    images, settings = problem.images[:_CHECKED_IMAGES], problem.settings
    health, key = GradientHealth(model), stream_key(settings.seed, Stream.CLEAN)
    if not _can_be_traced(health, key, to_float(images[:1])):
        return None
    return map_images(health, images, key, settings.batch_size, rewrite=True, effort="brief")


def has_gradient(problem: Problem, model: Defense) -> bool:
    """Whether the model's gradient is non-zero at any of the first few images."""
    health = _gradient_health(problem, model)
    return health is not None and bool(health[1].any())


def probe_gradients(problem: Problem, findings: Findings) -> tuple[Findings, list[Diagnostic]]:
    """Try the true gradient and BPDA's. If both are zero, try them with softened ReLUs."""
    defense, shape = problem.search_copy.defense, problem.images.shape[1:]
    health = _gradient_health(problem, defense)
    has_steps, with_bpda = has_hard_steps(defense, shape), WithBPDA(defense)
    gradients = health is not None and bool(health[1].any())
    hard_steps = has_steps and has_gradient(problem, with_bpda)
    dead_relus = False
    if not (gradients or hard_steps):  # `Anneal` sees past ReLUs that are all off.
        gradients = health is not None and has_gradient(problem, SoftReLUs(defense, _SOFTNESS))
        hard_steps = has_steps and has_gradient(problem, SoftReLUs(with_bpda, _SOFTNESS))
        dead_relus = gradients or hard_steps

    diagnostics = []
    if health is not None:
        diagnostics = check_clean_gradients(*health, has_surrogate=hard_steps or dead_relus)
    elif not (hard_steps or counts_queries(defense)):
        cause = str(why_no_gradient(defense, shape))
        diagnostics = [Diagnostic("queries-only", {}, {"cause": cause})]
    findings = findings._replace(gradients=gradients, hard_steps=hard_steps, dead_relus=dead_relus)
    return findings, diagnostics


def probe_answers(problem: Problem, access: str) -> Findings:
    """What the model's answers offer within `Auto.access`. This takes no gradient."""
    judge = problem.judge
    if access == "scores" and not judge.has_scores:
        raise InputError("auto's access is scores and the model gives only labels; use labels")
    sees_scores = access != "labels" and judge.has_scores
    return Findings(
        scores=sees_scores and not scores_give_only_labels(judge),
        random=judge.is_random,
        gates=judge.clean.margins.shape[1] > 0,
        small=is_small(problem),
        compressed=problem.settings.survive is not None,
        stateful=bool(initial_memory(problem.search_copy.defense, problem.images.shape[1:])),
    )


def check_query_only(findings: Findings) -> list[Diagnostic]:
    """Warn if only queries can attack a random defense."""
    return [Diagnostic("noisy-queries")] if findings.random and not findings.differentiable else []
