"""Keeping the figures of a run whose folder a later run takes over.

Its stages may not bring them back: the model may have been edited, or have had no identity.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from jaxdef.core.files import DRAFT_PREFIX, sync
from jaxdef.storage.paths import require_inside
from jaxdef.storage.runs.folder import HALF_WRITTEN, PREDICTIONS, RUN_FILES

EARLIER_RUNS = Path("stages", "earlier-runs")


def _name_of_run(folder: Path) -> str | None:
    """A digest of its settings and figures, or None if the folder holds no whole run."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        asked = [record[key] for key in ("command", "data", "seed", "settings")]
        figures = (folder / "results.csv").read_bytes()
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return hashlib.sha256(json.dumps(asked).encode() + figures).hexdigest()[:16]


def keep_earlier_run(folder: Path, draft: Path) -> None:
    """Copy the run's files to `EARLIER_RUNS`, unless the one in `draft` only repeats it."""
    name = _name_of_run(folder)
    if name in (None, _name_of_run(draft)) or (folder / HALF_WRITTEN).exists():
        return
    require_inside(folder, kept := folder / EARLIER_RUNS / str(name))
    if kept.exists():
        return
    kept.parent.mkdir(exist_ok=True)
    # The next run removes a draft that a stop leaves behind.
    copy = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=kept.parents[1]), "run")
    copy.mkdir()
    for file in (*RUN_FILES, PREDICTIONS):
        if (folder / file).is_file() and not (folder / file).is_symlink():
            shutil.copy2(folder / file, copy / file)
            sync(copy / file)
    copy.rename(kept)
    copy.parent.rmdir()
