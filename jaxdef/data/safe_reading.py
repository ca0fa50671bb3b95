"""Helps to read untrusted files: limits on sizes, and errors that name the file at fault."""

import gzip
import io
import math
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxdef.core.errors import InputError

MAX_SIDE = 8192
MAX_CLASSES = 100_000
# ImageNet's validation set at 224×224 takes 28 GiB as float32.
MAX_BYTES = 32 * 2**30
MAX_IMAGES = 20_000_000
MAX_TEXT_BYTES = 256 * 2**20
MAX_ROW_GROUP_BYTES = 4 * 2**30
# The official archives unpack to less than 200 MB.
MAX_CIFAR_BYTES = 512 * 2**20

_DAMAGED = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


def check_side(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise InputError(
            f"a size of {width}×{height} is past the limit of {MAX_SIDE} pixels a side; "
            "shrink the images"
        )


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise InputError(f"there are more than {MAX_IMAGES:,} images; pass a part of them")


def check_bytes(shape: Sequence[int], itemsize: int = 1) -> None:
    """Refuse an array from its declared shape, before anything is allocated."""
    size = math.prod(shape) * itemsize
    if size > MAX_BYTES:
        raise InputError(
            f"an array of shape {tuple(shape)} takes {size // 2**30} GiB, past the limit of "
            f"{MAX_BYTES // 2**30} GiB; pass fewer or smaller images"
        )


def check_cifar_bytes(size: int) -> None:
    if size > MAX_CIFAR_BYTES:
        raise InputError(
            f"the content is past the limit of {MAX_CIFAR_BYTES // 2**20} MiB for CIFAR files; "
            "pass the official files, an .npz or class folders"
        )


@contextmanager
def gunzipped(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file, gzipped or not. Its content decides, since browsers unzip but keep ".gz"."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


@contextmanager
def naming(source: object, *damaged: type[Exception]) -> Iterator[None]:
    """Turn a failure into a one-line `InputError` that starts with `source`.

    `damaged` lists further exceptions by which a decoder reports a bad file.
    """
    caught: tuple[type[Exception], ...] = (MemoryError, *_DAMAGED, *damaged)
    try:
        yield
    except caught as error:
        raise InputError(" ".join(f"{source}: {_explain(error)}".splitlines())) from error


def _explain(error: Exception) -> str:
    """The cause of a failure to read, and its remedy."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "the data does not fit in memory; pass fewer or smaller images"
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read ({os.strerror(error.errno)}); check the path and its permissions"
    return f"the file is truncated or damaged ({error}); download or save it again"
