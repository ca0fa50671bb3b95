"""Everything that is tuned to the hardware."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _compiler_options(hot: bool) -> dict[str, Any]:
    """These are experimental, so each goes only to the versions on which it was measured."""
    options: dict[str, Any] = {}
    if on_cpu() and jax.__version_info__ < (0, 13):
        # The other kinds slow small convolutions.
        options["xla_cpu_experimental_ynn_fusion_type"] = (
            "LIBRARY_FUSION_TYPE_REDUCE" if hot else ""
        )
    if on_cpu() and jax.__version_info__ < (0, 11) and not hot:
        options["xla_cpu_use_fusion_emitters"] = False  # Halves the time to compile.
    # Not JAX 0.12's oneDNN calls: on a network with folded normalisation, gradients were wrong.
    return options


def make_room_for_programs() -> None:
    """A CPU program takes up to thousands of memory mappings, and XLA crashes at Linux's limit."""
    if _MOST_MAPPINGS.exists():
        used = _MAPPINGS.read_bytes().count(b"\n")
        if used > int(_MOST_MAPPINGS.read_bytes()) // 2:
            jax.clear_caches()


def compiled(
    function: Callable[..., Any], *, hot: bool = False, **jit_options: Any
) -> Callable[..., Any]:
    """`jax.jit` for a top-level program, with compiler options that touch no other program.

    A `hot` program is worth a longer compilation for more speed.
    """

    @functools.cache
    def jitted() -> Callable[..., Any]:
        return jax.jit(function, compiler_options=_compiler_options(hot), **jit_options)

    return functools.wraps(function)(lambda *arguments: jitted()(*arguments))
