"""Finds randomness that a PyTorch module shows only on some images, such as those that it flags.

Taken for deterministic, such a module would end each search at a chance success that the final
verdict may not repeat, and so look more robust than it is.
"""

import dataclasses

import numpy as np

from jaxdef.adapters.pytorch import is_wrapped_module
from jaxdef.auto.candidates import is_compiled
from jaxdef.core.images import to_float
from jaxdef.core.output.progress import say
from jaxdef.search.problem import Problem


def with_hidden_randomness(problem: Problem, examples: np.ndarray) -> Problem | None:
    """The problem with a judge that knows of the module's randomness on `examples`.

    None if there is no such randomness, or if watching the module has shown it already.
    """
    judge = problem.judge
    # A module that branches on its input is never compiled.
    if not is_wrapped_module(judge.defense) or is_compiled(problem) or judge.random_on is not None:
        return None
    if any(x.kind == "random" for x in judge.inspection.findings):
        return None
    numbers = judge.answered_at_random(examples)
    if not len(numbers):
        return None
    say("  The model is random on some images, and is attacked as a random defense")
    return problem.replace(judge=dataclasses.replace(judge, random_on=to_float(examples[numbers])))
