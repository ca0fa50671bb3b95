"""Sizing a batch to an accelerator's memory.

A search or prediction is compiled for its usual width, and XLA's account of its memory is read. If
that is too much, it is compiled again for the power of two that should fit. The account covers the
model and the attack's state, but not what PyTorch or a `BlackBox` allocates. If the device runs
out all the same, the batch is halved.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxdef.compiler import Program
from jaxdef.core.output.progress import say
from jaxdef.core.runtime.devices import ROWS, WHOLE, is_out_of_memory, memory_limit
from jaxdef.core.runtime.policy import policy

# A program may take this share. The rest is for the queue, other models, and gaps between buffers.
_SHARE_OF_MEMORY = 0.75

_bytes_by_program: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()


def row_types(tree: Any, width: int, mesh: Mesh | None) -> Any:
    """The types of `width` rows like these, spread over the devices."""

    def rows(leaf: Any) -> jax.ShapeDtypeStruct:
        # XLA leaves an empty array whole, and other types would mean another compilation.
        sharding = NamedSharding(mesh, ROWS if leaf.size else WHOLE) if mesh else None
        return jax.ShapeDtypeStruct((width, *leaf.shape[1:]), leaf.dtype, sharding=sharding)

    return jax.tree.map(rows, tree)


def program_bytes(function: Any, program: Program, *arguments: Any) -> int:
    """What the `compiled` `function(program, *arguments)` holds on each device, with its weights.

    A later call with arguments of these types finds it compiled.
    """
    if program not in _bytes_by_program:
        used = function.jitted().lower(program, *arguments).compile().memory_analysis()
        _bytes_by_program[program] = 0  # A backend may give no account.
        if used is not None:
            held = used.argument_size_in_bytes + used.output_size_in_bytes
            _bytes_by_program[program] = held - used.alias_size_in_bytes + used.temp_size_in_bytes
    return _bytes_by_program[program]


def fitted(width: int, mesh: Mesh | None, bytes_for: Callable[[int], int]) -> int:
    """`width`, or the largest power of two for each device that is expected to fit."""
    devices = mesh.size if mesh else 1
    room = memory_limit() * _SHARE_OF_MEMORY
    while policy().sizes_by_memory and width > devices:
        try:
            needed = bytes_for(width)
        except (RuntimeError, ValueError) as error:
            # Compiling can itself run out: a TPU refuses what cannot fit, and a GPU tries kernels.
            if not is_out_of_memory(error):
                raise
            needed = int(2 * room)
        if needed <= room:
            break
        rows = max(int(width // devices * room / needed), 1)
        width = devices << (rows.bit_length() - 1)
    return width


def halved(width: int, mesh: Mesh | None, error: Exception) -> int:
    """The width with which to go on after `error`, which is raised if no width would help."""
    devices = mesh.size if mesh else 1
    if not (policy().sizes_by_memory and is_out_of_memory(error) and width > devices):
        raise error
    half = width // devices // 2 * devices
    say(f"The device ran out of memory with {width:,} images at once; going on with {half:,}")
    return half


def rule_out(program: Program) -> None:
    """Note that a program ran out of memory, so that `fitted` halves its width from now on."""
    _bytes_by_program[program] = int(1.5 * _SHARE_OF_MEMORY * memory_limit())
