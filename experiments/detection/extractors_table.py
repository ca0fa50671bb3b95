"""Table 3: FRD on amplitudes, seen through supervised, SimCLR and MAE extractors."""

from pathlib import Path

import tyro

import jaxdef
from jaxdef import studies


def main(data: str, preset: str, out: Path, vaes: Path | None = None) -> None:
    study = studies.DetectionStudy(data, preset, cache=out, vaes=vaes)
    extractors = "online", "supervised", "simclr", "mae"
    rows = [row for name in extractors for row in (f"frd-{name}-amp", f"control-{name}")]
    results = studies.compare_detectors(study, rows)

    table = results.select(metric="auc", attack="all").pivot(
        "subject", "threat_model", title="Extractors"
    )
    table.save(out / "tables" / "extractors")
    print(table, *results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
