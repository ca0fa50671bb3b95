"""Estimates of work, in operations. Work is counted and not timed, so that runs repeat exactly."""

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.wrapper import innermost
from jaxdef.core.attack import Attack
from jaxdef.core.runtime.policy import policy
from jaxdef.search.problem import Problem, forward_flops, step_flops

# A network is small if thousands of images' short attacks take less time than compiling one.
_SMALL_FLOPS = 1e7
# Beyond this size a network takes longer to compile, up to this many times as long.
_LARGE_FLOPS, _LONGEST_COMPILING = 1e8, 5


def search_flops(problem: Problem, attack: Attack) -> float:
    """Of a whole search on one image, if it does not stop early."""
    return innermost(attack).estimate_steps() * step_flops(problem, attack)


def is_small(problem: Problem) -> bool:
    """Whether each further program to compile matters more than the steps that it takes."""
    search_copy = problem.search_copy
    return not hosted_parts(search_copy.defense) and search_copy.flops < _SMALL_FLOPS


def unit_flops(problem: Problem) -> float:
    """Of one gradient of the defense's inner network, which is the unit of `Surrogate.cost`."""
    return problem.judge.inspection.unit_flops or 2 * forward_flops(problem)


def call_flops(problem: Problem, access: str) -> float:
    """Of one call of the model as given. Only with `all` access has a module been watched."""
    if access != "all" or not problem.judge.inspection.findings:
        return forward_flops(problem)
    return problem.judge.inspection.forward_cost * unit_flops(problem)


def compile_flops(problem: Problem) -> float:
    """The operations that could be done while one attack on the search copy is compiled."""
    size = (problem.search_copy.flops / _LARGE_FLOPS) ** (1 / 3)
    return policy().idle_flops * min(max(size, 1), _LONGEST_COMPILING)
