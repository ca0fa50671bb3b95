"""How XLA calls a kernel: its C interface, and sharing the tasks among XLA's own threads.

A kernel's buffers are its settings, a table of pixels, its sources, its epilogue's operands and
outputs, and scratch memory. The settings are a `Header`, the operands' `Access`, and the tasks.
"""

import ctypes
import functools
import mmap
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdef.compiler.kernels.code import FLOAT, INT, POINTER, Code, Pointer, Value
from jaxdef.compiler.kernels.product import Stream

# Places of eight bytes in XLA_FFI_CallFrame, XLA_FFI_Buffer and XLA_FFI_Api.
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS = 1, 2, 3, 7, 12
_DATA, _RANK, _SHAPE, _FIRST_FUNCTION = 3, 4, 5, 6
# A buffer's type is at this place of four bytes.
_TYPE, _FLOAT32 = 4, 11
_LARGE_PAGE = 1 << 21
# Places in the record that the threads share. Each thread's cursor has a cache line to itself.
_HOLDERS, _DONE, _JOINED, _THREADS, _TASKS, _DRIVER, _EPILOGUE, _BUFFER_COUNT, _CURSORS = range(9)
_LINE = 8

_registering, _registered = threading.Lock(), set[str]()


class Header(NamedTuple):
    threads: Any
    scratch: Any
    """Floats for each thread."""
    task_count: Any
    task_start: Any
    task_size: Any
    zeros: Any
    """Where a run of zeros starts, which stands in for pixels outside the image."""
    sources: Any
    channels: Any
    """Of the outputs."""
    largest_operand: Any
    """Its buffer's number; that of the first output if there is none."""
    first_output: Any


class Access(NamedTuple):
    """Where a pixel's channels lie in a buffer. A vector that serves all pixels has no stride."""

    stride: Any
    offset: Any = 0


def read(record: Any, place: Pointer) -> Any:
    """A named tuple of integers, from memory."""
    return record(*(place[i] for i in range(len(record._fields))))


def access_of(buffers: Pointer, number: Any) -> Access:
    """That of a source, or of an operand counted on from the sources."""
    return read(Access, buffers[0].at("i32") + len(Header._fields) + number * 2)


class Driver:
    """The start of a function that does one task, and hands its results to the epilogue."""

    def __init__(self, width: int) -> None:
        self.code = Code(width, POINTER, POINTER, POINTER, POINTER)
        buffers, task, scratch, self._epilogue = self.code.arguments
        self.buffers, self.task, self.scratch = (
            buffers.at(POINTER),
            task.at("i32"),
            scratch.at(FLOAT),
        )
        settings, self.table = self.buffers[0].at("i32"), self.buffers[1].at("i32")
        self.header = read(Header, settings)
        self.zeros = (settings + self.header.zeros).address.at(FLOAT)

    def source(self, number: Any) -> tuple[Pointer, Value]:
        """Its first pixel, and the stride between pixels."""
        stride, offset = access_of(self.buffers, number)
        return self.buffers[number + 2].at(FLOAT) + offset, stride

    def output_streams(self, pixel: Value, step: Value) -> list[Stream]:
        """What the epilogue reads and writes from this pixel on."""
        buffers = self.header.largest_operand, self.header.first_output
        return [
            Stream(self.buffers[x].at(FLOAT) + pixel * self.header.channels, step) for x in buffers
        ]

    def finish(self, tile: Pointer, stride: Any, pixels: Pointer, rows: Any, *columns: Any) -> None:
        """Run the epilogue on a tile: its rows' pixels, its first channel and its channels."""
        self.code.call(self._epilogue, POINTER, self.buffers, tile, stride, pixels, rows, *columns)


@functools.cache
def _interface() -> tuple[dict[str, int], int, int]:
    """The places of XLA's functions, and the interface's version, from jaxlib's own header."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    names = re.findall(r"^\s+_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header, re.MULTILINE)
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    return {name: _FIRST_FUNCTION + i for i, name in enumerate(names)}, major, minor


def _buffers_of(job: Pointer) -> Pointer:
    return (job + job[_THREADS] * _LINE + _CURSORS).address.at(POINTER)


def _work(job: Pointer, thread: Value) -> None:
    """Take this thread's own tasks, whose pixels its cache may hold, and then help the others."""
    code, threads, tasks = thread.code, job[_THREADS], job[_TASKS]
    buffers, functions = _buffers_of(job), job.address.at(POINTER)
    with code.loop(thread, thread + threads) as turn:
        owner = turn.apply("srem", "", threads)
        start, stop = (tasks * x / threads for x in (owner, owner + 1))
        cursor = job + owner * _LINE + _CURSORS
        claimed = code.variable(start + cursor.add_atomically(1))
        # A thread that comes late reads no buffer, as XLA may have freed them all.
        with code.while_(lambda: claimed[0] < stop):
            header = read(Header, buffers[0].at("i32"))
            task = buffers[0].at("i32") + header.task_start + claimed[0] * header.task_size
            scratch = buffers[job[_BUFFER_COUNT] - 1].at(FLOAT) + thread * header.scratch
            code.call(functions[_DRIVER], POINTER, buffers, task, scratch, functions[_EPILOGUE])
            (job + _DONE).add_atomically(1)
            claimed[0] = start + cursor.add_atomically(1)


def _release(job: Pointer) -> None:
    code = job.address.code
    with code.when((job + _HOLDERS).add_atomically(-1).equals(1)):
        code.call("free", "void", job)


@functools.cache
def _helper() -> int:
    code = Code(1, POINTER)
    job = code.arguments[0].at(INT)
    _work(job, (job + _JOINED).add_atomically(1) + 1)
    _release(job)
    return code.compile()


def _ask_xla(frame: Pointer, name: str, *fields: Value) -> Value:
    code = frame.address.code
    arguments = code.array(POINTER, 2 + len(fields))
    for place, field in enumerate([8 * (2 + len(fields)), 0, *fields]):
        arguments[place] = field
    return code.call(frame[_API].at(POINTER)[_interface()[0][name]], POINTER, arguments)


def _ask_for_large_pages(frame: Pointer) -> None:
    """XLA maps its working memory anew for each call, and would fault it in 4 KiB at a time."""
    code, result = frame.address.code, frame[_RESULTS + 2].at(POINTER)[0]
    size = code.variable(code.constant(4))
    with code.loop(0, result.at(INT)[_RANK]) as axis:
        size[0] = size[0] * result.at(POINTER)[_SHAPE].at(INT)[axis]
    with code.when(
        (size[0] >= _LARGE_PAGE).apply("and", "", result.at("i32")[_TYPE].equals(_FLOAT32))
    ):
        start = result.at(INT)[_DATA].apply("and", "", -mmap.PAGESIZE)
        code.call("madvise", "i32", start, size[0], code.constant(mmap.MADV_HUGEPAGE, "i32"))


def _new_job(frame: Pointer, driver: Value, epilogue: Value) -> Pointer:
    code, sizes = driver.code, frame.address.at(INT)

    def data(kind: int, number: Any) -> Value:
        return frame[kind + 2].at(POINTER)[number].at(POINTER)[_DATA]

    header, count = read(Header, data(_ARGUMENTS, 0).at("i32")), sizes[_ARGUMENTS] + sizes[_RESULTS]
    job = code.call("calloc", POINTER, header.threads * _LINE + count + _CURSORS, 8).at(INT)
    job[_HOLDERS] = job[_THREADS] = header.threads
    job[_TASKS], job[_BUFFER_COUNT] = header.task_count, count
    job[_DRIVER], job[_EPILOGUE] = driver, epilogue
    for kind, first in ((_ARGUMENTS, 0), (_RESULTS, sizes[_ARGUMENTS])):
        with code.loop(0, sizes[kind]) as number:
            _buffers_of(job)[number + first] = data(kind, number)
    _ask_for_large_pages(frame)
    return job


@functools.cache
def _dispatcher() -> int:
    code = Code(1, POINTER, POINTER, POINTER)
    frame, (_, major, minor) = code.arguments[0].at(POINTER), _interface()
    with code.when(frame[_EXTENSION].compare("ne", "", 0)):  # XLA asks only for our version.
        metadata = frame[_EXTENSION].at(POINTER)[3]
        metadata.at(INT)[1] = 24
        metadata.at("i32")[6], metadata.at("i32")[7] = major, minor
    with code.when(frame[_EXTENSION].equals(0)):
        job = _new_job(frame, *code.arguments[1:])
        with code.loop(1, job[_THREADS]):
            task = code.constant(_helper(), POINTER), job.address
            error = _ask_xla(frame, "ThreadPool_Schedule", frame[_CONTEXT], *task)
            with code.when(error.compare("ne", "", 0)):  # With no pool, this thread does it all.
                _ask_xla(frame, "Error_Destroy", error)
                _release(job)
        _work(job, code.constant(0))
        with code.while_(lambda: (job + _DONE).add_atomically(0) < job[_TASKS]):
            code.call("sched_yield", "i32")
        _release(job)
    return code.compile()


def register(name: str, driver: int, epilogue: int) -> None:
    """Make a pair of functions known to XLA. Programs cached on disk find them by `name`."""
    with _registering:  # XLA refuses a name that it has, and threads may trace the same kernel.
        if name not in _registered:
            _register(name, driver, epilogue)
            _registered.add(name)


def _register(name: str, driver: int, epilogue: int) -> None:
    code = Code(1, POINTER)
    addresses = (code.constant(x, POINTER) for x in (driver, epilogue))
    code.call(_dispatcher(), POINTER, code.arguments[0], *addresses)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(code.compile())), "cpu")
