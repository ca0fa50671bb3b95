"""Table 6: FRD fitted to PGD of each strength, to all of them, and to a CTR-balanced sample."""

from pathlib import Path

import tyro

import jaxdef
from jaxdef import studies


def main(data: str, preset: str, out: Path, vaes: Path | None = None) -> None:
    study = studies.DetectionStudy(data, preset, cache=out, vaes=vaes)
    results = studies.compare_detectors(study, ["frd-base-pha"], analyses=["strengths"])

    areas = results.select(metric=["strength_auc", "control_strength_auc"])
    training_sets = {row.attack for row in areas.rows} - {"all"}
    areas = areas.select(attack=training_sets)
    table = areas.pivot(("subject", "attack"), "threat_model", title="Strengths")
    table.save(out / "tables" / "strengths")
    print(table, *results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
