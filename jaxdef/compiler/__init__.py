"""Turns a traced JAX program into a faster one that computes the same values, up to rounding."""

from jaxdef.compiler.cost import estimate_flops, operations
from jaxdef.compiler.hard_steps import has_hard_steps_between_layers
from jaxdef.compiler.kernels.machine import has_cpu_kernels
from jaxdef.compiler.loop import until_finished
from jaxdef.compiler.program import Program, optimised, program_for, run_training_step, type_of

__all__ = [
    "Program",
    "estimate_flops",
    "has_cpu_kernels",
    "has_hard_steps_between_layers",
    "operations",
    "optimised",
    "program_for",
    "run_training_step",
    "type_of",
    "until_finished",
]
