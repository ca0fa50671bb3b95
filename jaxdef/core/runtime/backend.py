"""`jax.jit` with the compiler options that jaxdef's programs need on each backend."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax

from jaxdef.core.errors import InputError
from jaxdef.core.runtime.forks import check_not_forked
from jaxdef.core.runtime.threads import usable_cores

Effort = Literal["brief", "light", "usual", "hot"]
"""How much compilation a program is worth. On a CPU, a `brief` one compiles in a fifth of the usual
time, and XLA's own arithmetic in it runs about five times slower. A `hot` one is an inner loop. A
`light` one compiles in half the time of that, and may run a little slower."""

# One entry for each open `deterministic()` block. A context variable would not do, since models
# outside JAX are called on other threads.
_deterministic_blocks: list[None] = []
_traces = 0


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def has_tensorfloat32() -> bool:
    """Whether JAX runs on an NVIDIA GPU that can multiply in TF32: Ampere or a later one."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    major = capability.partition(".")[0]  # AMD's cards give a name.
    return major.isdigit() and int(major) >= 8


def is_deterministic() -> bool:
    """Whether a GPU must give the same bits in every run, at a cost in speed."""
    value = os.environ.get("JAXDEF_DETERMINISTIC") or "0"
    if value not in ("0", "1"):
        raise InputError(f"JAXDEF_DETERMINISTIC is {value!r}; set it to 1 or 0")
    return value == "1" or bool(_deterministic_blocks)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Act as JAXDEF_DETERMINISTIC=1 does, for the programs that run in the block."""
    _deterministic_blocks.append(None)
    try:
        yield
    finally:
        _deterministic_blocks.pop()


def _compiler_options(effort: Effort) -> dict[str, Any]:
    """XLA's options for one program."""
    # Keep roundings to half precision. If XLA skipped them, it would run a different model.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if is_deterministic() and jax.default_backend() == "gpu":
        # No atomic sums, and no choice of kernels by timing them.
        options["xla_gpu_deterministic_ops"] = True
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    if jax.default_backend() == "gpu":
        # Leave matrix products to cuBLAS. Trying Triton's kernels for each takes seconds.
        options["xla_gpu_enable_triton_gemm"] = False
    if on_cpu() and effort == "brief":
        options["xla_backend_optimization_level"] = 0
    # The rest are experimental, so each goes only to the versions on which it was measured.
    if on_cpu() and jax.__version_info__ < (0, 13):
        # Allow YNN to fuse reductions at most, since its other fusions slow small convolutions.
        options["xla_cpu_experimental_ynn_fusion_type"] = (
            "LIBRARY_FUSION_TYPE_REDUCE" if effort in ("light", "hot") else ""
        )
    if on_cpu() and jax.__version_info__ < (0, 11) and effort != "hot":
        options["xla_cpu_use_fusion_emitters"] = False  # Halves the time to compile.
    if on_cpu() and jax.__version_info__ < (0, 11):
        # Each part sets LLVM up anew, so make no more than can be compiled at once.
        options["xla_cpu_parallel_codegen_split_count"] = usable_cores()
        if effort == "light":
            options["xla_backend_optimization_level"] = 1
    # Do not enable JAX 0.12's oneDNN calls: they give wrong gradients with folded normalisation.
    return options


def count_traces() -> int:
    """How many programs have been traced by `compiled` functions, or loaded in their place."""
    return _traces


def note_program() -> None:
    global _traces
    _traces += 1


def compiled(
    function: Callable[..., Any], *, effort: Effort = "usual", **jit_options: Any
) -> Callable[..., Any]:
    """`jax.jit` for a top-level program, with compiler options that touch no other program.

    Its float32 products are full float32, unless they ask for less. The result's `jitted()` can be
    traced and lowered.
    """

    @functools.wraps(function)
    def in_float32(*arguments: Any) -> Any:
        note_program()
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    @functools.cache
    def with_options(*options: tuple[str, Any]) -> Any:
        return jax.jit(in_float32, compiler_options=dict(options), **jit_options)

    def jitted() -> Any:
        check_not_forked()
        return with_options(*_compiler_options(effort).items())

    call = functools.wraps(function)(lambda *arguments: jitted()(*arguments))
    call.jitted = jitted  # type: ignore[attr-defined]
    return call
