"""A checkpoint is a folder: `jaxdef.json` describes a tree, and Orbax holds its arrays."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdef.core.errors import InputError
from jaxdef.core.files import DRAFT_PREFIX, sync
from jaxdef.core.forks import check_not_forked
from jaxdef.storage.codec import Arrays, decode, encode, format_of, holds_secrets
from jaxdef.storage.external_models import Filling, LeavingOut

FORMAT_VERSION = 2
MANIFEST = "jaxdef.json"
_REMEDY = "restore it from a copy, or delete the checkpoint to compute it again"


class Encoded(NamedTuple):
    structure: Any
    arrays: Arrays
    notes: dict[str, Any]


def _checkpointer() -> Any:
    """It works in this process alone, and has finished when it returns."""
    check_not_forked()  # TensorStore would abort the process.
    import orbax.checkpoint as ocp

    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _write(draft: Path, manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
    draft.mkdir()
    if arrays:
        with _checkpointer() as checkpointer:
            checkpointer.save(draft / "arrays", arrays)
    # Orbax notes here where it first wrote the checkpoint, which is nobody else's business.
    for note in draft.glob("arrays/commit_success.txt"):
        note.write_text("committed")
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    digests = {path.relative_to(draft).as_posix(): _digest(path) for path in files}
    (draft / MANIFEST).write_text(json.dumps(manifest | {"files": digests}), encoding="utf-8")
    is_private = holds_secrets(manifest["tree"])
    for path in (*draft.rglob("*"), draft):
        # Until now the draft's temporary parent, which only its owner can enter, has hidden it.
        if is_private:
            path.chmod(0o700 if path.is_dir() else 0o600)
        sync(path)


def write_checkpoint(folder: str | os.PathLike[str], tree: Any, notes: dict[str, Any]) -> None:
    """Write `tree` so that `folder` appears whole or not at all. Users' models are left out."""
    write_encoded(folder, Encoded(*encode(tree, LeavingOut(tree)), notes))


def write_encoded(folder: str | os.PathLike[str], encoded: Encoded) -> None:
    folder = Path(folder).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; save to a new folder")
    structure, arrays, notes = encoded
    manifest = {"format_version": format_of(structure), "notes": notes, "tree": structure}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=DRAFT_PREFIX, dir=folder.parent, ignore_cleanup_errors=True
        ) as scratch:
            _write(Path(scratch, "new"), manifest, arrays)
            Path(scratch, "new").rename(folder)
            sync(folder.parent)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
    except ValueError as error:  # TensorStore's kind, for a full disk too.
        cause = str(error).partition(" [")[0].rpartition(": ")[2]
        raise InputError(f"cannot write {folder}: {cause}; is the disk full?") from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a checkpoint: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged; {_REMEDY}") from error
    if newer:
        raise InputError(
            f"{folder} has format version {manifest['format_version']} and this jaxdef reads up "
            f"to {FORMAT_VERSION}; upgrade jaxdef"
        )
    return manifest


def _check_files(folder: Path, digests: dict[str, str]) -> None:
    present = {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}
    for name, digest in digests.items():
        if name not in present or _digest(folder / name) != digest:
            raise InputError(f"its file {name} is damaged or missing; {_REMEDY}")


@contextlib.contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot open the checkpoint {folder}: {error}") from None
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception too.
        raise InputError(
            f"the checkpoint {folder} is damaged ({type(error).__name__}); {_REMEDY}"
        ) from error


def read_encoded(folder: Path) -> Encoded:
    manifest = _read_manifest(folder := folder.resolve())
    with naming_damage(folder):
        _check_files(folder, manifest.get("files", {}))  # The first releases listed none.
        arrays = {}
        if (folder / "arrays").exists():
            with _checkpointer() as checkpointer:
                arrays = checkpointer.restore(folder / "arrays")
        return Encoded(manifest["tree"], arrays, manifest["notes"])


def read_checkpoint(
    folder: str | os.PathLike[str], models: Sequence[Any] = ()
) -> tuple[Any, dict[str, Any]]:
    """Return the tree and the notes that were written with it. `models` fill its holes."""
    structure, arrays, notes = read_encoded(folder := Path(folder).resolve())
    with naming_damage(folder):
        tree = decode(structure, arrays, fill := Filling(models))
        if models and not fill.filled:
            raise InputError(
                "it holds its own networks, and would not use yours; leave out `model`"
            )
        return tree, notes
