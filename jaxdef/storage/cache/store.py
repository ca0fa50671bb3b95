"""The stage cache's files: a checkpoint for each finished stage, and journals for unfinished ones.

With several JAX processes, only the first touches the cache's folder, so they need no shared disk.
It sends what it reads to the others, which keep their journals in the user's cache folder.
"""

import json
import secrets
import shutil
from pathlib import Path
from typing import Any

import jax
import platformdirs

from jaxdef.core.output.files import DRAFT_PREFIX, refuse_links
from jaxdef.core.runtime import hosts
from jaxdef.storage.checkpoints.folder import Encoded, read_encoded, write_encoded
from jaxdef.storage.fingerprints.digests import digest_of_text
from jaxdef.storage.paths import require_inside


class StageStore:
    """Reads and writes encoded stages in `folder`, by their full names."""

    def __init__(self, folder: Path) -> None:
        hosts.on_first(lambda: refuse_links(folder))
        self.folder = folder

    def read(self, stage: str) -> Encoded | None:
        """The stored stage, or None if there is none. Every process must call it."""
        if not hosts.are_several():
            return self._read_here(stage)

        def read_as_arrays() -> list[Any]:
            stored = self._read_here(stage)
            if stored is None:
                return []
            header = json.dumps([stored.structure, list(stored.arrays), stored.notes])
            return [header, *stored.arrays.values()]

        message = hosts.from_first(read_as_arrays)
        if not message:
            return None
        structure, names, notes = json.loads(str(message[0]))
        return Encoded(structure, dict(zip(names, message[1:], strict=True)), notes)

    def write(self, stage: str, encoded: Encoded) -> None:
        """Store a stage. An earlier result under this name stays until the new one is whole."""
        path = self._path(stage)
        if not path.exists():
            write_encoded(path, encoded)
            return
        new, old = self._draft_path(), self._draft_path()
        write_encoded(new, encoded)
        path.rename(old)
        new.rename(path)
        shutil.rmtree(old)

    def journal_folder(self, stage: str) -> Path:
        """Where this process keeps its progress inside a stage."""
        if hosts.is_first():
            return self._path(".unfinished", stage)
        run = digest_of_text(str(self.folder.resolve()))[:16]
        cache = platformdirs.user_cache_path("jaxdef")
        return cache / f"process-{jax.process_index()}" / run / stage

    def _read_here(self, stage: str) -> Encoded | None:
        path = self._path(stage)
        return read_encoded(path) if path.exists() else None

    def _draft_path(self) -> Path:
        return self._path(f"{DRAFT_PREFIX}{secrets.token_hex(8)}")

    def _path(self, *names: str) -> Path:
        path = self.folder.joinpath(*names)
        require_inside(self.folder.parent, path)
        return path
