"""Table 5: CD-VAE's reconstruction in place of FreqVAE's."""

from pathlib import Path

import tyro

import jaxdef
from jaxdef import studies


def main(data: str, preset: str, out: Path, vaes: Path | None = None) -> None:
    study = studies.DetectionStudy(data, preset, cache=out, vaes=vaes)
    rows = ["frd-online-amp", "control-online", "cd-vae-online"]
    results = studies.compare_detectors(study, rows)

    table = results.select(metric="auc", attack="all").pivot(
        "subject", "threat_model", title="CD-VAE"
    )
    table.save(out / "tables" / "cd-vae")
    print(table, *results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
