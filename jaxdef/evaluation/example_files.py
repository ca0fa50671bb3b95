"""Keeps adversarial examples on disk: compressed, in one copy, and never all in memory.

The latest run's are published in `adversarial/`. Each attack in each cell also has a folder in
`stages/examples/`, which holds three kinds of file:

- `STAGE.npz`, one chunk's examples, until the run's chunks are joined;
- `joined-*.npz`, a whole run's, until it is published;
- `earlier-*.npz`, a published file that a run with other settings has displaced.

A file is deleted only once another holds the examples of all its stages.
"""

import contextlib
import math
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import replacing
from jaxdef.evaluation.layout import Place
from jaxdef.storage.paths import require_inside
from jaxdef.storage.runs.folder import EXAMPLES, WAITING_EXAMPLES

# The share of the bytes that compression leaves. In L∞ most values are at the radius, and repeat.
_COMPRESSED_SHARES = {"linf": 0.5}
# Bytes that are copied at a time.
_BLOCK = 1 << 22
_DAMAGED = OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error


def _write(
    path: Path, columns: Mapping[str, np.ndarray], shape: tuple[int, ...], blocks: Iterable | None
) -> None:
    """Write an .npz file of `columns` and, given `blocks` of its bytes, a float32 `x_adv`."""
    with (
        replacing(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, column in columns.items():
            with archive.open(f"{name}.npy", "w") as file:
                npy.write_array(file, np.asarray(column), allow_pickle=False)
        if blocks is not None:
            with archive.open("x_adv.npy", "w", force_zip64=True) as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(file, header)
                for block in blocks:
                    file.write(block)


@contextlib.contextmanager
def _examples_in(path: Path) -> Iterator[IO[bytes]]:
    """Open the `x_adv` of an .npz file as a stream, at its first example."""
    with zipfile.ZipFile(path) as archive, archive.open("x_adv.npy") as file:
        npy.read_magic(file)
        npy.read_array_header_1_0(file)
        yield file


class _Contents(NamedTuple):
    """The stages whose results a joined file holds, and whether it has their examples too."""

    stages: frozenset[str]
    has_examples: bool


def _contents(path: Path) -> _Contents:
    """What a joined file holds. One that is damaged, or from release 0.1.0, names no stages."""
    with contextlib.suppress(*_DAMAGED), np.load(path) as arrays:
        return _Contents(frozenset(arrays["stages"].tolist()), "x_adv" in arrays)
    return _Contents(frozenset(), False)


def _joined_files(out: Path, place: str) -> list[Path]:
    """The files at a place that each hold a whole run's results. The published one is last."""
    folder = out / WAITING_EXAMPLES / place
    files = [*folder.glob("joined-*.npz"), *folder.glob("earlier-*.npz")]
    files.append(out / EXAMPLES / f"{place}.npz")
    return [path for path in files if path.is_file()]


def published_name(place: Place) -> Path:
    """Where an attack's examples are published, within the run's folder."""
    return EXAMPLES / f"{place.path}.npz"


class ExampleFiles:
    """The files of one attack's examples in one cell. Make this while the run's folder is held.

    Args:
        out: The run's folder.
        place: Where the files lie in it. Those at its other path are reused too.
        shape: That of all the examples together.
        keep: If false, the published file has each image's results but not its example.
    """

    def __init__(self, out: Path, place: Place, shape: tuple[int, ...], keep: bool) -> None:
        self.name = published_name(place)
        self._out, self._shape, self._keep = out, shape, keep
        self._paths = place.path, place.other_path
        self._folders = [out / WAITING_EXAMPLES / path for path in self._paths]
        self._row_bytes = 4 * math.prod(shape[1:])

    def _all_joined_files(self) -> list[Path]:
        return [file for path in self._paths for file in _joined_files(self._out, path)]

    @cached_property
    def _earlier(self) -> dict[Path, _Contents]:
        """What the joined files of earlier runs hold. Only the first process reads them."""
        return {file: _contents(file) for file in self._all_joined_files()}

    def _own_file(self, name: str) -> Path:
        """A path to write to, which no symbolic link leads out of the run's folder."""
        path = self._folders[0] / f"{name}.npz"
        require_inside(self._out, path)
        return path

    def _file_with(self, stage: str) -> Path | None:
        """The file with a stage's examples. If the stage was computed twice, the later one."""
        pieces = [folder / f"{stage}.npz" for folder in self._folders]
        if pieces[0].exists():
            return pieces[0]
        joined = [
            file
            for file, contents in self._earlier.items()
            if contents.has_examples and stage in contents.stages
        ]
        files = [file for file in (*pieces, *joined) if file.exists()]
        return max(files, key=lambda file: file.stat().st_mtime_ns, default=None)

    def lacks(self, stage: str) -> bool:
        """Whether a stage's examples are wanted and missing, so that it must be computed again."""
        return self._keep and not self._file_with(stage)

    def add(self, stage: str, x_adv: np.ndarray) -> None:
        """Store the examples of a stage that has just been computed."""
        # Unwanted examples are written too, if older ones would otherwise be taken for them.
        if self._keep or self._file_with(stage):
            rows = (np.ascontiguousarray(row, "<f4").data for row in x_adv)
            _write(self._own_file(stage), {}, x_adv.shape, rows)

    def bytes_needed(self, norm: str) -> float:
        """An estimate of the disk that the examples will take, less what a stopped run wrote."""
        if not self._keep:
            return 0
        whole = self._shape[0] * self._row_bytes * _COMPRESSED_SHARES.get(norm, 0.95)
        # An earlier, finished run's examples may be of other settings, and so do not count.
        written = (x for x in self._folders[0].glob("*.npz") if not x.name.startswith("earlier-"))
        return max(whole - sum(file.stat().st_size for file in written), 0)

    def _read_rows(self, file: IO[bytes], count: int) -> Iterator[bytes]:
        for left in range(count * self._row_bytes, 0, -_BLOCK):
            yield file.read(min(left, _BLOCK))

    def _blocks(self, chunks: Mapping[str, range]) -> Iterator[bytes]:
        """The bytes of all the examples in order, from whichever file holds each stage's."""
        with contextlib.ExitStack() as stack:
            # A joined file stays open, since each seek from its start would decompress it again.
            opened: dict[Path, tuple[IO[bytes], int]] = {}
            for stage, rows in chunks.items():
                path = self._file_with(stage)
                assert path
                try:
                    if path not in self._earlier:
                        with _examples_in(path) as file:
                            yield from self._read_rows(file, len(rows))
                        continue
                    if path not in opened:
                        file = stack.enter_context(_examples_in(path))
                        opened[path] = file, file.tell()
                    file, start = opened[path]
                    file.seek(start + rows.start * self._row_bytes)
                    yield from self._read_rows(file, len(rows))
                except _DAMAGED as error:
                    raise InputError(f"{path} is damaged; delete it to redo that part") from error

    def _is_current(self, path: Path, columns: Mapping[str, np.ndarray]) -> bool:
        """Whether a joined file has just these columns, and has examples if they are wanted."""
        with contextlib.suppress(*_DAMAGED), np.load(path) as old:
            same = all(np.array_equal(old[name], column) for name, column in columns.items())
            return same and ("x_adv" in old) == self._keep
        return False

    def join(self, chunks: Mapping[str, range], columns: Mapping[str, np.ndarray]) -> Path:
        """Return one file with all the examples and `columns`, which is then to be published.

        `chunks` gives each stage's rows. If an earlier run left the very same file, as when the
        command is repeated, that one is returned and nothing is written.
        """
        columns = {**columns, "stages": np.array(list(chunks))}
        pieces = [folder / f"{stage}.npz" for folder in self._folders for stage in chunks]
        pieces = [piece for piece in pieces if piece.exists()] if self._keep else []
        if not pieces:
            for path in reversed(_joined_files(self._out, self._paths[0])):
                has_all = not self._keep or all(self._file_with(x) == path for x in chunks)
                if has_all and self._is_current(path, columns):
                    return path
        path = self._own_file(f"joined-{secrets.token_hex(8)}")
        _write(path, columns, self._shape, self._blocks(chunks) if self._keep else None)
        for piece in pieces:
            require_inside(self._out, piece)
            piece.unlink()
        return path

    def remove_copies(self) -> None:
        """Once the run is published, delete the waiting files that hold nothing beyond its own."""
        published = _contents(self._out / self.name)
        for path in self._all_joined_files():
            if not path.is_relative_to(self._out / WAITING_EXAMPLES):
                continue
            stages, has_examples = _contents(path)
            is_covered = bool(stages) and stages <= published.stages
            if is_covered and (published.has_examples or not has_examples):
                require_inside(self._out, path)
                path.unlink()
        vars(self).pop("_earlier", None)  # The files have moved, and may be published again.


def check_disk(out: Path, files: Iterable[tuple[ExampleFiles, str]]) -> None:
    """Refuse a run whose examples would not fit. Each of `files` comes with its threat's name."""
    sizes = [of_attack.bytes_needed(norm) for of_attack, norm in files]
    # Joining one attack's pieces takes their room a second time.
    needed, free = sum(sizes) + max(sizes), shutil.disk_usage(out).free
    if needed > free:
        raise InputError(
            f"the examples need about {needed / 1e9:.3g} GB of disk, and {out} has "
            f"{free / 1e9:.3g} GB free; pass --examples none, a --limit, or another --out"
        )
