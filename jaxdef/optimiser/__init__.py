"""One optimiser for every traced model. It rewrites a whole step, after `grad` and `vmap`."""

from jaxdef.optimiser.program import Program, optimised, program_for

__all__ = ["Program", "optimised", "program_for"]
