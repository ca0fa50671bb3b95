"""Keeping a copy of a run's figures before a later run replaces them.

The cached stages cannot always reproduce those figures: the model may have been edited since, or
may have had no digest to cache it under.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from jaxdef.core.output.files import DRAFT_PREFIX, sync
from jaxdef.storage.paths import require_inside
from jaxdef.storage.runs.folder import HALF_WRITTEN, PREDICTIONS, RUN_FILES

EARLIER_RUNS = Path("stages", "earlier-runs")


def _run_digest(folder: Path) -> str | None:
    """A digest of a run's settings and figures, or None if the folder holds no complete run."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        request = [record[key] for key in ("command", "data", "seed", "settings")]
        figures = (folder / "results.csv").read_bytes()
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return hashlib.sha256(json.dumps(request).encode() + figures).hexdigest()[:16]


def keep_earlier_run(folder: Path, draft: Path) -> None:
    """Copy the run in `folder` to `EARLIER_RUNS`, unless the new run in `draft` is the same."""
    digest = _run_digest(folder)
    if digest is None or digest == _run_digest(draft) or (folder / HALF_WRITTEN).exists():
        return
    destination = folder / EARLIER_RUNS / digest
    require_inside(folder, destination)
    if destination.exists():
        return
    destination.parent.mkdir(exist_ok=True)
    # Copy and then rename, so that the copy is never partial. If this process is killed, the next
    # run removes the scratch folder, which it knows by its prefix.
    scratch = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=folder / "stages"))
    copy = scratch / "run"
    copy.mkdir()
    for file in (*RUN_FILES, PREDICTIONS):
        if (folder / file).is_file() and not (folder / file).is_symlink():
            shutil.copy2(folder / file, copy / file)
            sync(copy / file)
    copy.rename(destination)
    scratch.rmdir()
