"""Where adversarial examples are kept: compressed, once, and never all in memory.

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
from jaxdef.core.files import replacing
from jaxdef.storage.paths import require_inside
from jaxdef.storage.runs.folder import EXAMPLES, WAITING_EXAMPLES

# The share that compression leaves. In L∞ most values lie at the radius, and so repeat.
_SHARES = {"linf": 0.5}
_BLOCK = 1 << 22
_DAMAGED = OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error


def _write(
    path: Path, columns: Mapping[str, np.ndarray], shape: tuple[int, ...], blocks: Iterable | None
) -> None:
    """An .npz file whose `x_adv`, if there are `blocks`, passes through memory in pieces."""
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
    with zipfile.ZipFile(path) as archive, archive.open("x_adv.npy") as file:
        npy.read_magic(file)
        npy.read_array_header_1_0(file)
        yield file


class _Contents(NamedTuple):
    stages: frozenset[str]
    has_examples: bool


def _contents(path: Path) -> _Contents:
    """Of a joined file. One that is damaged, or from the first release, names no stages."""
    with contextlib.suppress(*_DAMAGED), np.load(path) as arrays:
        return _Contents(frozenset(arrays["stages"].tolist()), "x_adv" in arrays)
    return _Contents(frozenset(), False)


def _joined_files(out: Path, place: str) -> list[Path]:
    """The published one is last. Releases kept a left-out attack's file beside the folder."""
    folder = out / WAITING_EXAMPLES / place
    files = [*folder.glob("joined-*.npz"), *folder.glob("earlier-*.npz")]
    files += [out / parent / f"{place}.npz" for parent in (WAITING_EXAMPLES, EXAMPLES)]
    return [path for path in files if path.is_file()]


class Examples:
    """One attack's, in one cell. Each chunk has a file of its own until they are joined.

    `place` is the attack's name, or in a grid MODEL/THREAT/ATTACK. The other of the two is the
    `former` place, whose work is taken over when a single run grows into a grid or the reverse.
    With no folder `out`, nothing is kept.
    """

    def __init__(
        self, out: Path | None, place: str, shape: tuple[int, ...], keep: bool, former: str = ""
    ) -> None:
        self.name, self._shape, self.keep = EXAMPLES / f"{place}.npz", shape, keep and bool(out)
        self._out, self._place, self._former = out, place, former
        self._row_bytes = 4 * math.prod(shape[1:])
        self._places = [place, former] if former else [place]
        if out:
            self._folders = [out / WAITING_EXAMPLES / x for x in self._places]

    @cached_property
    def _joined(self) -> dict[Path, _Contents]:
        """The files of earlier runs, read once this run holds the folder."""
        assert self._out
        return {x: _contents(x) for place in self._places for x in _joined_files(self._out, place)}

    def _own_file(self, name: str) -> Path:
        """A path to write to, which no symbolic link leads out of the run's folder."""
        assert self._out
        require_inside(self._out, path := self._folders[0] / f"{name}.npz")
        return path

    def stage_name(self, stage: str, place: str = "") -> str:
        """A stage's name on disk. Each cell of a grid has its own."""
        return "_".join([*(place or self._place).split("/")[:-1], stage])

    def take_over(self, stage: str) -> None:
        """Rename the stage, if it was finished in the former place."""
        if self._out and self._former:
            old, new = (
                self._out / "stages" / self.stage_name(stage, x) for x in (self._former, "")
            )
            if old.is_dir() and not new.exists():
                require_inside(self._out, old)
                old.rename(new)

    def remove_copies(self) -> None:
        """Once the run is published, delete the files that hold nothing beyond its own."""
        if not self._out:
            return
        published = _contents(self._out / self.name)
        for place in self._places:
            for path in _joined_files(self._out, place):
                if not path.is_relative_to(self._out / WAITING_EXAMPLES):
                    continue
                stages, has_examples = _contents(path)
                is_covered = bool(stages) and stages <= published.stages
                if is_covered and (published.has_examples or not has_examples):
                    require_inside(self._out, path)
                    path.unlink()

    def _source(self, stage: str) -> Path | None:
        """The file with a stage's examples. If the stage was computed twice, the later one."""
        pieces = [x / f"{stage}.npz" for x in self._folders]
        joined = [x for x, y in self._joined.items() if y.has_examples and stage in y.stages]
        files = [path for path in (*pieces, *joined) if path.exists()]
        if pieces[0] in files:
            return pieces[0]
        return max(files, key=lambda path: path.stat().st_mtime_ns, default=None)

    def lacks(self, stage: str) -> bool:
        return self.keep and not self._source(stage)

    def add(self, stage: str, x_adv: np.ndarray) -> None:
        # Unwanted examples are written too if older ones would otherwise pass for them.
        if self.keep or (self._out and self._source(stage)):
            rows = (np.ascontiguousarray(row, "<f4").data for row in x_adv)
            _write(self._own_file(stage), {}, x_adv.shape, rows)

    def bytes_needed(self, norm: str) -> float:
        """Less what a stopped run has written. A finished run's may be of other settings."""
        whole = self._shape[0] * self._row_bytes * _SHARES.get(norm, 0.95) * self.keep
        written = (x for x in self._folders[0].glob("*.npz") if not x.name.startswith("earlier-"))
        return max(whole - sum(x.stat().st_size for x in written), 0)

    def _blocks(self, chunks: Mapping[str, range]) -> Iterator[bytes]:
        with contextlib.ExitStack() as stack:
            joined: dict[Path, tuple[IO[bytes], int]] = {}
            for stage, rows in chunks.items():
                path = self._source(stage)
                assert path
                try:
                    with contextlib.ExitStack() as own:
                        if path not in self._joined:
                            file = own.enter_context(_examples_in(path))
                        else:
                            if path not in joined:
                                file = stack.enter_context(_examples_in(path))
                                joined[path] = file, file.tell()
                            file, start = joined[path]
                            file.seek(start + rows.start * self._row_bytes)
                        for left in range(len(rows) * self._row_bytes, 0, -_BLOCK):
                            yield file.read(min(left, _BLOCK))
                except _DAMAGED as error:
                    raise InputError(f"{path} is damaged; delete it to redo that part") from error

    def _is_current(self, path: Path, columns: Mapping[str, np.ndarray]) -> bool:
        with contextlib.suppress(*_DAMAGED), np.load(path) as old:
            same = all(np.array_equal(old[name], column) for name, column in columns.items())
            return same and ("x_adv" in old) == self.keep
        return False

    def join(self, chunks: Mapping[str, range], columns: Mapping[str, np.ndarray]) -> Path:
        """The whole file, which may be the one that is already published."""
        columns = {**columns, "stages": np.array([*chunks])}
        pieces = [x / f"{stage}.npz" for x in self._folders for stage in chunks]
        pieces = [path for path in pieces if self.keep and path.exists()]
        assert self._out
        if not pieces:
            for path in reversed(_joined_files(self._out, self._place)):
                is_source = not self.keep or all(self._source(x) == path for x in chunks)
                if is_source and self._is_current(path, columns):
                    return path
        path = self._own_file(f"joined-{secrets.token_hex(8)}")
        _write(path, columns, self._shape, self._blocks(chunks) if self.keep else None)
        for piece in pieces:
            require_inside(self._out, piece)
            piece.unlink()
        return path


def check_disk(out: Path, kept: Iterable[tuple[Examples, str]]) -> None:
    """Each comes with its norm. Joining one attack's pieces takes their room once more."""
    sizes = [examples.bytes_needed(norm) for examples, norm in kept]
    needed, free = sum(sizes) + max(sizes), shutil.disk_usage(out).free
    if needed > free:
        raise InputError(
            f"the examples need about {needed / 1e9:.3g} GB of disk, and {out} has "
            f"{free / 1e9:.3g} GB free; pass --examples none, a --limit, or another --out"
        )
