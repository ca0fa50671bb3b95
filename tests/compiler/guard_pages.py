"""Running each kernel on buffers that lie against unreadable pages, where a stray access crashes.

XLA's buffers are neighbours in one block, so there such an access would go unnoticed.
"""

import contextlib
import ctypes
import mmap
from unittest import mock

import jax
import numpy as np

from jaxdef.compiler.kernels import libraries
from jaxdef.compiler.kernels.epilogue import generate_epilogue
from jaxdef.compiler.kernels.plan import Plan
from jaxdef.compiler.kernels.runtime import Header

_GUARD = 256 * mmap.PAGESIZE
_NO_ACCESS = 0
_Driver = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 4)


def address_of(function):
    libraries.compile_functions([function])
    return libraries.address_of(function.name)


def guarded(array, at_end, writable):
    """A copy that touches the guard after it, or the one before. The slack is filled with NaN."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * _GUARD, mmap.MAP_PRIVATE), np.uint8)
    memory[_GUARD : _GUARD + size] = 0xFF
    start = _GUARD + (size - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    protections = [(0, _GUARD, _NO_ACCESS), (_GUARD + size, _GUARD, _NO_ACCESS)]
    if not writable:
        protections.append((_GUARD, size, mmap.PROT_READ))
    for offset, length, access in protections:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(length), access) == 0
    return copy


def _filled(shape, dtype, byte):
    return np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, byte, np.uint8).view(dtype)


def _run_tasks(driver, epilogue, results, overwrites, buffers, at_end):
    """The two placements also differ in the tasks' order, and in what the outputs held before."""
    byte, header = 0xFF if at_end else 0, Header(*buffers[0][: len(Header._fields)].tolist())
    inputs = [guarded(x, at_end, i in overwrites) for i, x in enumerate(buffers)]
    outputs = [guarded(_filled(x.shape, x.dtype, byte), at_end, True) for x in results]
    for operand, output in overwrites.items():
        outputs[output] = inputs[operand]
    scratch = guarded(_filled(header.scratch, np.float32, byte), at_end, True)
    addresses = np.array([x.ctypes.data for x in (*inputs, *outputs, scratch)], np.uint64)
    addresses = guarded(addresses, at_end, False)
    for number in range(header.task_count)[:: 1 if at_end else -1]:
        task = inputs[0].ctypes.data + 4 * (header.task_start + number * header.task_size)
        _Driver(driver)(addresses.ctypes.data, task, scratch.ctypes.data, epilogue)
    return [x.reshape(result.shape).copy() for x, result in zip(outputs, results, strict=True)]


@contextlib.contextmanager
def guarding_kernels():
    """Programs that are made in the block get guard pages. Yields the drivers that they call."""
    drivers = set()

    def run(plan, machine, epilogue, results, *buffers, overwrites=None):
        last = generate_epilogue(machine.width, epilogue, plan.prefetch_distance)
        functions = [*map(address_of, (plan.driver(), last))]
        results = [jax.ShapeDtypeStruct(*x) for x in results]
        function = plan.driver.function
        drivers.add(f"{function.__module__.rpartition('.')[2]}.{function.__name__}")

        def on_host(*buffers):
            settings = *functions, results, overwrites or {}, [*map(np.asarray, buffers)]
            first, second = (_run_tasks(*settings, at_end) for at_end in (True, False))
            for one, other in zip(first, second, strict=True):
                assert one.tobytes() == other.tobytes(), "it depends on memory that it never wrote"
            return first

        return jax.pure_callback(on_host, results, *buffers)

    with mock.patch.object(Plan, "run", run):
        yield drivers
