"""One optimiser for every traced model. It rewrites a whole step, after `grad` and `vmap`."""

from jaxdef.compiler.hard_steps import has_hard_steps_between_layers
from jaxdef.compiler.loop import until_finished
from jaxdef.compiler.program import Program, optimised, program_for, run_training_step

__all__ = [
    "Program",
    "has_hard_steps_between_layers",
    "optimised",
    "program_for",
    "run_training_step",
    "until_finished",
]
