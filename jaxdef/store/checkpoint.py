"""A checkpoint is a folder: `jaxdef.json` describes a tree, and Orbax holds its arrays."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from jaxdef.core.errors import InputError
from jaxdef.store.codec import decode, encode

FORMAT_VERSION = 1
MANIFEST = "jaxdef.json"


def check_writable(folder: Path, *, replace: bool) -> None:
    """Only a checkpoint is ever replaced, and only on request."""
    in_use = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if in_use and not (replace and (folder / MANIFEST).is_file()):
        raise InputError(f"{folder} already exists; save to a new folder")


def write_checkpoint(
    folder: str | os.PathLike[str], tree: Any, notes: dict[str, Any], *, replace: bool = False
) -> None:
    """Write `tree` so that `folder` appears whole or not at all."""
    import orbax.checkpoint as ocp

    folder = Path(folder).resolve()
    check_writable(folder, replace=replace)
    structure, arrays = encode(tree)
    manifest = {"format_version": FORMAT_VERSION, "notes": notes, "tree": structure}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder.parent) as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        if arrays:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(draft / "arrays", arrays)
        (draft / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        draft.rename(folder)


def read_checkpoint(folder: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """Return the tree and the notes that were written with it."""
    import orbax.checkpoint as ocp

    folder = Path(folder).resolve()
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a checkpoint: it has no {MANIFEST}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"it has format version {manifest['format_version']} and this jaxdef reads up to "
                f"{FORMAT_VERSION}; upgrade jaxdef"
            )
        arrays = {}
        if (folder / "arrays").exists():
            with ocp.StandardCheckpointer() as checkpointer:
                arrays = checkpointer.restore(folder / "arrays")
        return decode(manifest["tree"], arrays), manifest["notes"]
    except InputError as error:
        raise InputError(f"cannot open the checkpoint {folder}: {error}") from None
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception too.
        raise InputError(
            f"the checkpoint {folder} is damaged ({type(error).__name__}); restore it from a "
            "copy, or delete it to compute it again"
        ) from error
