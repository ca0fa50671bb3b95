"""How XLA calls a kernel, and how the kernel's tasks are shared among XLA's threads.

A kernel's buffers are, in order: its settings, its index table, its sources (the layer's inputs),
its epilogue's operands, its outputs, and scratch memory. The settings hold a `Header`, an `Access`
for each source and operand, the tasks, and a run of zeros.

The handler for XLA's foreign function interface (FFI) is generated too, so nothing here needs a C
compiler. It reads XLA's C structures by position, copies the buffers' addresses into a "job" record
on the heap, and asks XLA's thread pool to help with that job's tasks.
"""

import ctypes
import functools
import mmap
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdef.compiler.kernels import libraries
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import BFLOAT, FLOAT, INT, POINTER, Code, Pointer, Value
from jaxdef.compiler.kernels.tiles import Prefetcher

# The index of the first source among a kernel's buffers, after the settings and the index table.
FIRST_INPUT = 2

# Offsets into XLA's C structures, in words of eight bytes: XLA_FFI_CallFrame, then XLA_FFI_Buffer,
# then XLA_FFI_Api. A count of arguments or results is followed, two words on, by their list.
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS = 1, 2, 3, 7, 12
_DATA, _RANK, _SHAPE = 3, 4, 5
_FIRST_FUNCTION = 6
# The offset of a buffer's dtype, in words of four bytes, and the codes for the types of floats.
_TYPE, _FLOAT32, _BFLOAT16 = 4, 11, 16
_HUGE_PAGE = 1 << 21
# In bytes. For a smaller output, the system call would take too large a share of the kernel's time.
_WORTH_HUGE_PAGES = 1 << 19
# Offsets into a job. Each thread's cursor counts the claimed tasks of its share, and has a cache
# line of `_LINE` words to itself.
_REFERENCES, _DONE, _JOINED, _THREADS, _TASKS, _DRIVER, _EPILOGUE, _BUFFER_COUNT = range(8)
_CURSORS = 8
_LINE = 8

_registering = threading.Lock()
# The custom calls that XLA knows. Each has the name of its handler.
_registered: set[str] = set()


class Kernels(NamedTuple):
    """The machine code that a program needs."""

    names: tuple[str, ...]
    """Of its custom calls."""
    code: list[libraries.Library]


class Header(NamedTuple):
    """The start of a kernel's settings. Fields are integers in Python, and `Value`s in a kernel."""

    threads: Any
    scratch: Any
    """How many floats of scratch memory each thread has."""
    task_count: Any
    task_start: Any
    task_size: Any
    zeros: Any
    """Where in the settings the zeros start, which are read for pixels outside the image."""
    sources: Any
    """How many sources there are."""
    channels: Any
    """How many channels the outputs have."""
    prefetched_operand: Any
    """The buffer index of an operand as large as the outputs, or else `first_output` again."""
    first_output: Any
    """The buffer index of the first float output."""
    operand_bytes: Any = 4
    """The size of an element of the prefetched operand."""
    output_bytes: Any = 4
    """The same, for the first float output."""


class Access(NamedTuple):
    """Where a buffer holds each pixel's channels: from `offset + pixel * stride` on.

    A stride of 0 gives every pixel the same vector.
    """

    stride: Any
    offset: Any = 0


def load_record(record: Any, place: Pointer) -> Any:
    """Load a named tuple of type `record` from consecutive integers in memory."""
    return record(*(place[i] for i in range(len(record._fields))))


def access_of(buffers: Pointer, number: Any) -> Access:
    """Load the `Access` of an input. The sources are numbered first, and then the operands."""
    return load_record(Access, buffers[0].at("i32") + len(Header._fields) + number * 2)


class Driver:
    """A function that does one task, with its arguments unpacked. A kernel emits the rest.

    The function takes the list of buffers, the task, the thread's scratch memory, and the
    epilogue's address. `rounded` lists the sources that are stored in bfloat16.
    """

    def __init__(self, width: int, rounded: tuple[int, ...] = ()) -> None:
        self._rounded = rounded
        self.code = Code(width, POINTER, POINTER, POINTER, POINTER)
        buffers, task, scratch, self._epilogue = self.code.arguments
        self.buffers = buffers.at(POINTER)
        self.task = task.at("i32")
        self.scratch = scratch.at(FLOAT)
        settings, self.table = self.buffers[0].at("i32"), self.buffers[1].at("i32")
        self.header = load_record(Header, settings)
        self.zeros = (settings + self.header.zeros).address.at(FLOAT)

    def source(self, number: Any) -> tuple[Pointer, Value]:
        """A pointer to a source's first pixel, and the stride between its pixels."""
        stride, offset = access_of(self.buffers, number)
        element = BFLOAT if number in self._rounded else FLOAT
        return self.buffers[number + FIRST_INPUT].at(element) + offset, stride

    def output_prefetchers(self, pixel: Value, step: Value) -> list[Prefetcher]:
        """Prefetchers for the epilogue's main operand and first output, from this pixel on.

        `step` is the bytes to advance in an array of float32.
        """
        header, prefetchers = self.header, []
        for number, size in (
            (header.prefetched_operand, header.operand_bytes),
            (header.first_output, header.output_bytes),
        ):
            start = self.buffers[number].at("i8") + pixel * header.channels * size
            prefetchers.append(Prefetcher(start, (step * size).apply("ashr", "", 2)))
        return prefetchers

    def run_epilogue(
        self, tile: Pointer, stride: Any, pixels: Pointer, rows: Any, first: Any, columns: Any
    ) -> None:
        """Call the epilogue on a tile of results, whose `rows` lie `stride` floats apart.

        `pixels` lists each row's pixel. The tile holds `columns` channels, from channel `first` on.
        """
        arguments = self.buffers, tile, stride, pixels, rows, first, columns
        self.code.call(self._epilogue, POINTER, *arguments)


@functools.cache
def _interface() -> tuple[dict[str, int], int, int]:
    """The position of each function in XLA_FFI_Api, and the API's version, from its C header."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    names = re.findall(r"^\s+_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header, re.MULTILINE)
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    return {name: _FIRST_FUNCTION + i for i, name in enumerate(names)}, major, minor


def _buffers_of(job: Pointer) -> Pointer:
    """The job's list of buffer addresses, which follows the threads' cursors."""
    return (job + job[_THREADS] * _LINE + _CURSORS).address.at(POINTER)


def _run_tasks(job: Pointer, thread: Value) -> None:
    """Emit a thread's work: its own share of the tasks, and then what is left of the others'.

    A thread gets the same share in each layer, so its cache may still hold those pixels.
    """
    code, threads, tasks = thread.code, job[_THREADS], job[_TASKS]
    buffers, functions = _buffers_of(job), job.address.at(POINTER)
    with code.loop(thread, thread + threads) as turn:
        owner = turn.apply("srem", "", threads)
        start, stop = (tasks * x / threads for x in (owner, owner + 1))
        cursor = job + owner * _LINE + _CURSORS
        claimed = code.variable(start + cursor.add_atomically(1))
        # Read buffers only after claiming a task: if all are done, XLA may have freed them.
        with code.while_(lambda: claimed[0] < stop):
            header = load_record(Header, buffers[0].at("i32"))
            task = buffers[0].at("i32") + header.task_start + claimed[0] * header.task_size
            scratch = buffers[job[_BUFFER_COUNT] - 1].at(FLOAT) + thread * header.scratch
            code.call(functions[_DRIVER], POINTER, buffers, task, scratch, functions[_EPILOGUE])
            (job + _DONE).add_atomically(1)
            claimed[0] = start + cursor.add_atomically(1)


def _release(job: Pointer) -> None:
    """Drop one thread's reference to the job. The last to do so frees it."""
    code = job.address.code
    with code.when((job + _REFERENCES).add_atomically(-1).equals(1)):
        code.call("free", "void", job)


@functools.cache
def _worker_thread() -> Function:
    """The function that each thread of XLA's pool runs on a job."""
    code = Code(1, POINTER)
    job = code.arguments[0].at(INT)
    _run_tasks(job, (job + _JOINED).add_atomically(1) + 1)
    _release(job)
    return code.finish()


def _call_xla(frame: Pointer, name: str, *fields: Value) -> Value:
    """Call a function of XLA's API, whose argument is a struct: its size, null, then `fields`."""
    code = frame.address.code
    arguments = code.array(POINTER, 2 + len(fields))
    for place, field in enumerate([8 * (2 + len(fields)), 0, *fields]):
        arguments[place] = field
    return code.call(frame[_API].at(POINTER)[_interface()[0][name]], POINTER, arguments)


def _request_huge_pages(frame: Pointer) -> None:
    """Ask Linux for huge pages under each large output.

    XLA maps its working memory anew for each call, and would otherwise fault it in 4 KiB at a time.
    Its buffers are neighbours in one block, so the range is widened to whole huge pages.
    """
    code = frame.address.code
    with code.loop(0, frame.address.at(INT)[_RESULTS]) as number:
        result = frame[_RESULTS + 2].at(POINTER)[number]
        dtype = result.at("i32")[_TYPE]
        bytes_if_not_float32 = dtype.equals(_BFLOAT16).where(code.constant(2), 1)
        size = code.variable(dtype.equals(_FLOAT32).where(4, bytes_if_not_float32))
        with code.loop(0, result.at(INT)[_RANK]) as axis:
            size[0] = size[0] * result.at(POINTER)[_SHAPE].at(INT)[axis]
        with code.when(size[0] >= _WORTH_HUGE_PAGES):
            data = result.at(INT)[_DATA]
            ends = data, data + size[0] + (_HUGE_PAGE - 1)
            start, stop = (x.apply("and", "", -_HUGE_PAGE) for x in ends)
            code.call(
                "madvise", "i32", start, stop - start, code.constant(mmap.MADV_HUGEPAGE, "i32")
            )


def _new_job(frame: Pointer, driver: Value, epilogue: Value) -> Pointer:
    """Allocate and fill the record that the threads share, from XLA's call frame."""
    code, sizes = driver.code, frame.address.at(INT)

    def data(kind: int, number: Any) -> Value:
        return frame[kind + 2].at(POINTER)[number].at(POINTER)[_DATA]

    header = load_record(Header, data(_ARGUMENTS, 0).at("i32"))
    count = sizes[_ARGUMENTS] + sizes[_RESULTS]
    job = code.call("calloc", POINTER, header.threads * _LINE + count + _CURSORS, 8).at(INT)
    job[_REFERENCES] = job[_THREADS] = header.threads
    job[_TASKS], job[_BUFFER_COUNT] = header.task_count, count
    job[_DRIVER], job[_EPILOGUE] = driver, epilogue
    for kind, first in ((_ARGUMENTS, 0), (_RESULTS, sizes[_ARGUMENTS])):
        with code.loop(0, sizes[kind]) as number:
            _buffers_of(job)[number + first] = data(kind, number)
    _request_huge_pages(frame)
    return job


@functools.cache
def _dispatcher() -> Function:
    """The FFI handler that all kernels share. It takes a call frame, a driver and an epilogue."""
    code = Code(1, POINTER, POINTER, POINTER)
    frame, (_, major, minor) = code.arguments[0].at(POINTER), _interface()
    # A frame with an extension is XLA's query for the handler's API version. Answer only that.
    with code.when(frame[_EXTENSION].compare("ne", "", 0)):
        metadata = frame[_EXTENSION].at(POINTER)[3]
        metadata.at(INT)[1] = 24  # The size in bytes of XLA_FFI_Api_Version.
        metadata.at("i32")[6], metadata.at("i32")[7] = major, minor
    with code.when(frame[_EXTENSION].equals(0)):
        job = _new_job(frame, *code.arguments[1:])
        with code.loop(1, job[_THREADS]):
            task = code.constant(_worker_thread(), POINTER), job.address
            error = _call_xla(frame, "ThreadPool_Schedule", frame[_CONTEXT], *task)
            with code.when(error.compare("ne", "", 0)):  # No pool: this thread does it all.
                _call_xla(frame, "Error_Destroy", error)
                _release(job)
        _run_tasks(job, code.constant(0))
        with code.while_(lambda: (job + _DONE).add_atomically(0) < job[_TASKS]):
            code.call("sched_yield", "i32")
        _release(job)
    return code.finish()


@functools.cache
def generate_handler(driver: Function, epilogue: Function) -> Function:
    """Generate a kernel's handler, which passes the call frame and the pair to the dispatcher."""
    code = Code(1, POINTER)
    addresses = (code.constant(x, POINTER) for x in (driver, epilogue))
    code.call(_dispatcher(), POINTER, code.arguments[0], *addresses)
    return code.finish()


def _register_loaded(names: Iterable[str]) -> None:
    with _registering:  # Two threads may trace one kernel, and XLA rejects a repeated name.
        for name in set(names) - _registered:
            address = ctypes.c_void_p(libraries.address_of(name))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), "cpu")
            _registered.add(name)


def register(handlers: Sequence[Function]) -> None:
    """Compile whichever of these handlers are new, and make each a custom call of its own name."""
    if new := [x for x in handlers if x.name not in _registered]:
        libraries.compile_functions(new)
        _register_loaded(x.name for x in new)


def export_kernels(names: Iterable[str]) -> Kernels | None:
    """The machine code of these custom calls, or None if one of them is not a kernel."""
    distinct = tuple(dict.fromkeys(names))
    if not _registered.issuperset(distinct):
        return None
    return Kernels(distinct, libraries.needed_for(distinct))


def load_kernels(kernels: Kernels) -> None:
    """Register the custom calls that `export_kernels` gave, in this process or another."""
    if not _registered.issuperset(kernels.names):
        for library in kernels.code:
            libraries.load(library)
        _register_loaded(kernels.names)
