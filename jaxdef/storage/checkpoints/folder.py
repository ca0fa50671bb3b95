"""Writes and reads a checkpoint's folder.

A checkpoint holds no code, so opening one runs none. Its folder contains:

- `jaxdef.json`, the manifest, with these keys:
    - `format_version`: 1 or 2, as described below.
    - `tree`: the saved object's classes and settings, in the JSON form that `codec` describes.
    - `notes`: facts about the object that are no part of it: its `class_names`, and under
      `photos` any resizing and cropping that a user chose for its data.
    - `files`: the start of each other file's SHA-256, which is checked on reading. The oldest
      checkpoints lack this key.
- `arrays/`, an Orbax checkpoint of the arrays that `tree` refers to. It is absent if there is none.

Format 1 holds arrays, plain values, containers and classes that were declared with `saved_as`.
Format 2 also holds JAX's random keys, and placeholders for objects that contain code, such as a
user's model. Format 1 is written whenever it is enough. Every later release must open both
(`tests/fixtures` has samples), and a newer format is refused with advice to upgrade.

The folder appears whole or not at all. If it may hold a secret, only its owner can read it, from
the moment that it is created. Otherwise it follows the umask. On Windows it inherits its parent's
permissions.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import DRAFT_PREFIX, sync
from jaxdef.core.runtime.forks import check_not_forked
from jaxdef.storage.checkpoints.codec import Arrays, format_of, may_hold_secrets
from jaxdef.storage.fingerprints.digests import sha256_of_file

FORMAT_VERSION = 2
MANIFEST = "jaxdef.json"
_REMEDY = "restore it from a copy, or delete the checkpoint to compute it again"


class Encoded(NamedTuple):
    """A checkpoint's contents: the two results of `codec.encode`, and the manifest's notes."""

    structure: Any
    arrays: Arrays
    notes: dict[str, Any]


def _checkpointer() -> Any:
    """A synchronous Orbax checkpointer that does not coordinate with other JAX processes."""
    check_not_forked()  # In a forked child, Orbax's TensorStore would abort the process.
    import orbax.checkpoint as ocp

    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _digest(path: Path) -> str:
    """A file's entry in the manifest."""
    return sha256_of_file(path)[:16]


def _write_draft(draft: Path, encoded: Encoded) -> None:
    """Create `draft`, write all of the checkpoint's files into it, and sync them to disk."""
    draft.mkdir()
    if encoded.arrays:
        with _checkpointer() as checkpointer:
            checkpointer.save(draft / "arrays", encoded.arrays)
    # Orbax writes the folder's absolute path here, which a shared checkpoint should not reveal.
    for marker in draft.glob("arrays/commit_success.txt"):
        marker.write_text("committed")
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    manifest = {
        "format_version": format_of(encoded.structure),
        "notes": encoded.notes,
        "tree": encoded.structure,
        "files": {path.relative_to(draft).as_posix(): _digest(path) for path in files},
    }
    (draft / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    # Setting the permissions only now is safe: the draft's temporary parent has mode 700.
    is_private = may_hold_secrets(encoded.structure)
    for path in (*draft.rglob("*"), draft):
        if is_private:
            path.chmod(0o700 if path.is_dir() else 0o600)
        sync(path)


def write_encoded(folder: str | os.PathLike[str], encoded: Encoded) -> None:
    """Write a checkpoint to a new or empty folder, by renaming a finished draft."""
    folder = Path(folder).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; save to a new folder")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=DRAFT_PREFIX, dir=folder.parent, ignore_cleanup_errors=True
        ) as scratch:
            draft = Path(scratch, "new")
            _write_draft(draft, encoded)
            draft.rename(folder)
            sync(folder.parent)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
    except ValueError as error:  # TensorStore reports a failed write, even a full disk, this way.
        cause = str(error).partition(" [")[0].rpartition(": ")[2]
        raise InputError(f"cannot write {folder}: {cause}; is the disk full?") from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a checkpoint: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged; {_REMEDY}") from error
    if is_newer:
        raise InputError(
            f"{folder} has format version {manifest['format_version']} and this jaxdef reads up "
            f"to {FORMAT_VERSION}; upgrade jaxdef"
        )
    return manifest


def _check_files(folder: Path, digests: dict[str, str]) -> None:
    # Names are looked up among the folder's files, so that a manifest cannot point outside it.
    present = {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}
    for name, digest in digests.items():
        if name not in present or _digest(folder / name) != digest:
            raise InputError(f"its file {name} is damaged or missing; {_REMEDY}")


@contextlib.contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    """Turn any error in the block into an `InputError` that names the checkpoint."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot open the checkpoint {folder}: {error}") from None
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception too.
        raise InputError(
            f"the checkpoint {folder} is damaged ({type(error).__name__}); {_REMEDY}"
        ) from error


def read_encoded(folder: Path) -> Encoded:
    """Read a checkpoint, after checking its format version and its files' digests."""
    folder = folder.resolve()
    manifest = _read_manifest(folder)
    with naming_damage(folder):
        _check_files(folder, manifest.get("files", {}))
        arrays = {}
        if (folder / "arrays").exists():
            with _checkpointer() as checkpointer:
                arrays = checkpointer.restore(folder / "arrays")
        return Encoded(manifest["tree"], arrays, manifest["notes"])
