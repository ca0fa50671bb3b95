"""Table 3: FRD on amplitudes, seen through supervised, SimCLR and MAE extractors."""

from pathlib import Path

import tyro

import jaxdef
from jaxdef import detectors, studies


def main(data: str, preset: str, out: Path, vaes: Path | None = None) -> None:
    study = studies.DetectionStudy(data, preset, cache=out, vaes=vaes)
    sizes, images = study.preset, study.train[: study.preset.side_images]
    trainers = {
        "supervised": (jaxdef.train, images.labels, sizes.supervised_arch, sizes.side_recipe),
        "simclr": (detectors.train_simclr, sizes.simclr_arch, sizes.side_recipe),
        "mae": (detectors.train_mae, sizes.mae_arch, sizes.mae_recipe),
    }
    rows = {name: study.detectors[name] for name in ("frd-online-amp", "control-online")}
    for name, (trainer, *arguments) in trainers.items():
        extractor = study.cached(f"train-{name}", trainer, images.pixels, *arguments, seed=8)
        compare = "signed" if sizes.extended else sizes.compare
        rows[f"frd-{name}-amp"] = detectors.FRD(extractor, study.vae("amplitude"), compare)
        rows[f"control-{name}"] = detectors.Activations(extractor)
    results = studies.compare_detectors(study, rows)

    table = results.select(metric="auc", attack="all").pivot(
        "subject", "threat_model", title="Extractors"
    )
    table.save(out / "tables" / "extractors")
    print(table, *results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
