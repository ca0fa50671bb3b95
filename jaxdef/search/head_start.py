"""Compiles the search on a new PyTorch module while its compiled form is still being verified.

Each of the two takes seconds, and leaves a core idle for much of them. Nothing is searched before
the verification has passed, so a draft that fails it has only wasted some compiling.
"""

import dataclasses
from functools import partial

from jaxdef.adapters.pytorch import is_wrapped_module, showing_drafts
from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.runtime.threads import rehearse
from jaxdef.core.threats import Threat
from jaxdef.search.judge import Judge
from jaxdef.search.problem import Problem
from jaxdef.search.reduced_precision import first_precision, in_precision
from jaxdef.search.schedule import can_rehearse
from jaxdef.search.starts import Starts


def prepare_with_head_start(
    judge: Judge, attack: Attack, threat: Threat, starts: Starts
) -> Problem:
    """`Problem.prepare`, for a caller that goes on to search with this very attack."""

    def compile_search(first: Attack, draft: Defense) -> None:
        problem = Problem.prepare(dataclasses.replace(judge, defense=draft), first, threat, starts)
        count = len(judge.images)
        in_precision(problem, first_precision(problem, count)).compile_ahead(count)

    def begin(draft: Defense) -> None:
        first = members(attack)[0]
        is_known = is_wrapped_module(judge.defense) and not first._chooses_attacks
        if is_known and can_rehearse(first, threat):
            rehearse(partial(compile_search, first, draft))

    with showing_drafts(begin):
        return Problem.prepare(judge, attack, threat, starts)
