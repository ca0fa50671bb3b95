"""An evaluation's result for a script: what `--json` prints, and the command's exit status."""

import json
import math
from pathlib import Path
from typing import Any

from jaxdef.report.gate import gate_in
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.folder import REPORT_PAGE, as_json
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run

EXIT_STATUSES = {"measured": 0, "passed": 0, "failed": 3, "inconclusive": 4}


def status_of(run: Run) -> str:
    """A key of `EXIT_STATUSES`: the gate's verdict, or with no gate, whether all figures stand."""
    gate = gate_in(run.details)
    if gate is not None:
        return gate.status
    has_gaps = run.details.get("withheld") or any(row.is_inconclusive for row in run.rows)
    return "inconclusive" if has_gaps else "measured"


def _share(value: float) -> float:
    """Rounded as in `results.csv`, so that a run gives the same text once it is read back."""
    return round(value, 8)


def _accuracy(row: Row) -> dict[str, Any]:
    """An attack's figure. An inconclusive one is null, so that no script takes it for a result."""
    return {
        "robust_accuracy": None if row.is_inconclusive else _share(row.value),
        "interval": None if row.is_inconclusive else [_share(row.low), _share(row.high)],
        "inconclusive": row.is_inconclusive,
        "left_correct": round(row.value * row.n),
        "images": row.n,
        "threat_model": row.threat_model,
    }


def _cell(cell: Run) -> dict[str, Any]:
    (worst,) = cell.figures("correct_rate", attack="all")
    (clean,) = cell.where(metric="clean_accuracy")
    attacks = [x for x in cell.figures("correct_rate") if x.attack in cell.settings["attacks"]]
    return {
        "model": worst.subject,
        "threat": worst.threat,
        "norm": worst.norm,
        "eps": worst.eps if math.isfinite(worst.eps or 0) else None,
        "clean_accuracy": _share(clean.value),
        **_accuracy(worst),
        "attacks": {row.attack: _accuracy(row) for row in attacks},
        "protocols": cell.details.get("protocols", {}),
        "settings": cell.settings,
    }


def summary_json(run: Run, folder: Path | None) -> str:
    """An evaluation's result as strict JSON in ASCII. `folder` is where it is stored, if it is."""
    gate, status = gate_in(run.details), status_of(run)
    summary = {
        "status": status,
        "exit_status": EXIT_STATUSES[status],
        "data": run.data,
        "seed": run.seed,
        "results": [_cell(cell) for cell in cells_of(run)],
        "gate": None if gate is None else {"status": gate.status, **vars(gate)},
        "withheld": run.details.get("withheld", []),
        "warnings": run.warnings,
        "folder": folder and str(folder),
        "report": folder and str(folder / REPORT_PAGE),
        "version": run.versions["jaxdef"],
    }
    # JSON has no infinity and no NaN, which an attack's settings may hold, so they become null.
    return json.dumps(json.loads(as_json(summary, 0), parse_constant=lambda _: None), indent=2)
