"""Finds randomness that a model shows only on some images, such as those that it flags.

Taken for deterministic, such a model would end each search at a chance success that the final
verdict may not repeat, and so look more robust than it is.
"""

import dataclasses

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.pytorch import is_wrapped_module
from jaxdef.auto.candidates import is_compiled
from jaxdef.compiler import operations
from jaxdef.core.images import to_float
from jaxdef.core.output.progress import say
from jaxdef.search.problem import Problem
from jaxdef.search.search_copy import call_defense

# The operations of a JAX program that draw random numbers, or that call code which may.
_MAY_DRAW = {"random_bits", "random_gamma", "rng_bit_generator", "pure_callback", "io_callback"}


def _may_hide_draws(problem: Problem) -> bool:
    """Whether the model could draw random numbers that the judge does not allow for."""
    judge, defense = problem.judge, problem.search_copy.defense
    if judge.random_on is not None or counts_queries(defense):
        return False
    if judge.is_random:  # A module must also be known to draw, or its images share one seed.
        if not is_wrapped_module(judge.defense) or is_compiled(problem):
            return False
        return not any(x.kind == "random" for x in judge.inspection.findings)
    if hosted_parts(defense):
        return True
    traced = jax.jit(call_defense).trace(defense, jax.random.key(0), to_float(problem.images[:1]))
    return any(x.primitive.name in _MAY_DRAW for x in operations(traced.jaxpr.jaxpr))


def with_hidden_randomness(problem: Problem, examples: np.ndarray) -> Problem | None:
    """The problem with a judge that knows of the model's randomness on `examples`.

    None if there is no such randomness, or if it is known already.
    """
    if not _may_hide_draws(problem):
        return None
    numbers = problem.judge.answered_at_random(examples)
    if not len(numbers):
        return None
    say("  The model is random on some images, and is attacked as a random defense")
    random_on = to_float(problem.judge.compressed(examples[numbers]))
    judge = dataclasses.replace(problem.judge, random_on=random_on)
    judge.inspection  # noqa: B018  Watching the modules on those images gives each image its seed.
    return problem.replace(judge=judge)
