"""Describes the host's processor."""

import functools
import os
import platform
import sys
from typing import NamedTuple

import jax
import llvmlite.binding as llvm

from jaxdef.compiler.kernels import libraries
from jaxdef.core.runtime.backend import on_cpu


class Machine(NamedTuple):
    """What planning a kernel needs to know of a processor."""

    width: int
    """Floats in a vector register."""
    registers: int
    """How many vector registers there are."""
    threads: int
    bfloat16: bool = False
    """Whether this program's products, and the maps between its kernels, may be in bfloat16."""
    winograd: bool = True
    """Whether this program runs often enough to repay Winograd's larger weights."""
    brief: bool = False
    """Whether this kernel runs so seldom that it should be quick to compile, rather than to run."""

    def tiles(self) -> dict[int, int]:
        """The tile shapes that fit in the registers, as {vectors in a row: rows}."""
        return {4: 6, 3: 8, 2: 12, 1: 12} if self.registers >= 32 else {2: 6, 3: 4, 1: 12}


@functools.cache
def host() -> Machine | None:
    """This machine, or None if the kernels do not support it and XLA must run every layer."""
    # `runtime` relies on the layout of XLA's call frame, which is checked only for these versions.
    known = jax.__version_info__ < (0, 13) and sys.platform == "linux"
    if not (known and on_cpu() and platform.machine() == "x86_64"):
        return None
    features, threads = llvm.get_host_cpu_features(), len(os.sched_getaffinity(0))
    if features["avx512f"] and features["avx512bw"] and features["avx512vl"]:
        return Machine(16, 32, threads)
    return Machine(8, 16, threads) if features["avx2"] and features["fma"] else None


def has_cpu_kernels() -> bool:
    """Whether the compiler generates its own kernels on this machine."""
    return host() is not None


@functools.cache
def has_bfloat16_instructions() -> bool:
    """Whether the processor has AVX-512 BF16, which doubles the rate of products.

    Each such processor also has VNNI, for products of bytes, unless a virtual machine hides it.
    """
    features = llvm.get_host_cpu_features()
    return bool(features.get("avx512bf16") and features.get("avx512vnni"))


def has_bfloat16_kernels() -> bool:
    """Whether there are kernels on this machine that are quicker in bfloat16."""
    found = host()
    return found is not None and found.width == 16 and has_bfloat16_instructions()


def host_with_room() -> Machine | None:
    """As `host`, but None once the process has loaded as much generated code as it may."""
    return host() if libraries.has_room() else None
