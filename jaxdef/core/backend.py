"""Everything that is tuned to the hardware."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def default_lanes() -> int:
    """Images in flight at once. On a CPU, more than this leave the cache."""
    return 32 if on_cpu() else 256


def compiled(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit` for a top-level program, with compiler options that touch no other program."""

    @functools.cache
    def jitted() -> Callable[..., Any]:
        # YNN fusions slow small convolutions. The option is experimental, so it is passed only
        # to the versions on which it was measured.
        measured = on_cpu() and jax.__version_info__ < (0, 13)
        options = {"xla_cpu_experimental_ynn_fusion_type": ""} if measured else None
        return jax.jit(function, compiler_options=options, **jit_options)

    return functools.wraps(function)(lambda *arguments: jitted()(*arguments))
