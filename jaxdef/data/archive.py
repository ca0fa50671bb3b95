"""Reads chosen files from a CIFAR tar archive into memory. Nothing is written to disk."""

import io
import tarfile
from collections.abc import Container
from pathlib import Path, PurePosixPath

from jaxdef.core.errors import InputError
from jaxdef.data.safe_reading import MAX_CIFAR_BYTES, check_cifar_bytes, gunzipped

_MAX_MEMBERS = 1000


class _Capped(io.RawIOBase):
    """A stream that fails once more bytes have been decompressed than CIFAR can need."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size if size >= 0 else MAX_CIFAR_BYTES)
        check_cifar_bytes(self._file.tell())
        return data


def read_members(path: Path, wanted: Container[str]) -> dict[str, bytes]:
    """Return the content of the regular files whose base names are `wanted`."""
    contents, declared = {}, 0
    with gunzipped(path) as file:
        stream = _Capped(file)
        with tarfile.open(fileobj=stream, mode="r|", bufsize=2**16) as archive:
            for count, member in enumerate(archive):
                declared += max(member.size, 0)
                check_cifar_bytes(declared)
                if count == _MAX_MEMBERS:
                    raise InputError(
                        f"there are more than {_MAX_MEMBERS} files, so this is not CIFAR; "
                        "unpack it and pass the folder"
                    )
                name = PurePosixPath(member.name).name
                is_wanted = name in wanted and member.isfile()
                content = archive.extractfile(member) if is_wanted else None
                if content:
                    if name in contents:
                        raise InputError(f"{name} is there twice; pass one data set an archive")
                    contents[name] = content.read()
        # Read to the end, which tarfile does not, since only then does gzip verify its checksum.
        while stream.read(2**20):
            pass
    return contents
