"""Table 5: CD-VAE's reconstruction in place of FreqVAE's."""

from pathlib import Path

import tyro

import jaxdef
from jaxdef import detectors, studies


def main(data: str, preset: str, out: Path, vaes: Path | None = None) -> None:
    study = studies.DetectionStudy(data, preset, cache=out, vaes=vaes)
    sizes, images = study.preset, study.train[: study.preset.side_images]
    inputs = images.pixels, images.labels, sizes.cd_arch, sizes.cd_recipe
    options = {"latent": sizes.cd_latent, "shortcut": sizes.shortcut, "seed": study.seed}
    cd_vae = study.cached("train-cd-vae", detectors.train_cd_vae, *inputs, **options)

    frd = study.method("frd-online-amp")
    rows = {
        "frd-online-amp": study.detectors["frd-online-amp"],
        "cd-vae-online": detectors.PRD(study.extractor, cd_vae, frd.compare, frd.three_way),
        "control-online": study.detectors["control-online"],
    }
    results = studies.compare_detectors(study, rows)

    table = results.select(metric="auc", attack="all").pivot(
        "subject", "threat_model", title="CD-VAE"
    )
    table.save(out / "tables" / "cd-vae")
    print(table, *results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
