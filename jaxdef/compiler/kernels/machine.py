"""Describes the host's processor, and compiles LLVM IR for it."""

import functools
import os
import platform
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm

from jaxdef.core.runtime import disk_cache
from jaxdef.core.runtime.backend import on_cpu

_COMPILING = threading.Lock()
# A generated function is never freed, and takes two of the process's 65,530 memory mappings.
# A small network with new activations adds about three functions.
_MOST_FUNCTIONS = 8192
_DECLARATION = re.compile(r"^declare ptr @(jaxdef_\w+)", re.MULTILINE)


class Function(NamedTuple):
    """A generated function's machine code, which any process on this processor can load."""

    name: str
    object_file: bytes
    calls: tuple[str, ...]
    """The generated functions that it refers to, which must be loaded first."""


_functions: dict[str, Function] = {}
_addresses: dict[str, int] = {}
_names: dict[int, str] = {}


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
    """As `host`, but None once the process has generated as many functions as it may."""
    return host() if len(_functions) < _MOST_FUNCTIONS else None


def processor_name() -> str:
    return llvm.get_host_cpu_name()


@functools.cache
def processor() -> tuple[str, str]:
    """The processor's name and features, as LLVM spells them."""
    return processor_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _compiler() -> tuple[Any, Any]:
    """LLVM's target machine and JIT engine, which are made once."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple().create_target_machine(*processor(), opt=2, jit=True)
    return target, llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)


def _translate(name: str, source: str) -> Function:
    target, _ = _compiler()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # The only pass: it moves variables into registers.
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return Function(name, target.emit_object(module), tuple(_DECLARATION.findall(source)))


def load_function(function: Function) -> int:
    """Load a function, unless it is loaded, and return its address. It is never unloaded."""
    with _COMPILING:
        if function.name not in _functions:
            _, engine = _compiler()
            engine.add_object_file(llvm.ObjectFileRef.from_data(function.object_file))
            engine.finalize_object()
            address = engine.get_function_address(function.name)
            _addresses[function.name], _names[address] = address, function.name
            _functions[function.name] = function
    return _addresses[function.name]


def compile_function(name: str, source: str) -> int:
    """Compile IR, and return the address of its function `name`, which is a digest of the IR."""
    key = f"{name} {processor()}"
    function = _functions.get(name) or disk_cache.read(key)
    if function is None:
        with _COMPILING:
            function = _translate(name, source)
        disk_cache.write(key, function)
    return load_function(function)


def name_at(address: int) -> str | None:
    """The name of the generated function at this address, if there is one."""
    return _names.get(address)


def with_callees(names: Iterable[str]) -> list[Function]:
    """These loaded functions and all that they refer to, in an order in which they can load."""
    found: list[Function] = []
    for name in names:
        found += [*with_callees(_functions[name].calls), _functions[name]]
    return found
