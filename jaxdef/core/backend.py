"""Everything that is tuned to the hardware."""

import functools
import platform
from collections.abc import Callable
from typing import Any

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def searches_with_onednn() -> bool:
    """Whether hot programs use oneDNN's convolutions. JAX 0.10 is built without them."""
    return on_cpu() and platform.machine() == "x86_64" and jax.__version_info__[:2] == (0, 12)


def _compiler_options(hot: bool) -> dict[str, Any]:
    """These are experimental, so each goes only to the versions on which it was measured."""
    options: dict[str, Any] = {}
    if on_cpu() and jax.__version_info__ < (0, 13):
        options["xla_cpu_experimental_ynn_fusion_type"] = ""  # They slow small convolutions.
    if on_cpu() and jax.__version_info__ < (0, 11) and not hot:
        options["xla_cpu_use_fusion_emitters"] = False  # Halves the time to compile.
    if hot and searches_with_onednn():
        options |= {"xla_cpu_use_onednn": True, "xla_cpu_experimental_onednn_custom_call": True}
    return options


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
