"""Figure 2: each training attack's detector, across the threat models."""

from pathlib import Path

import matplotlib.pyplot as plt
import tyro

import jaxdef
from jaxdef import studies


def main(
    data: str,
    preset: str,
    out: Path,
    detectors: tuple[str, ...] = ("lid", "mahalanobis", "sid"),
    vaes: Path | None = None,
) -> None:
    study = studies.DetectionStudy(data, preset, cache=out, vaes=vaes)
    results = studies.compare_detectors(study, detectors)
    areas = results.select(metric="auc", threat_model=study.threat_models)
    attacks = dict.fromkeys(row.attack for row in areas.rows if row.attack != "all")

    size = 4 * len(detectors), 3.5
    figure, (panels,) = plt.subplots(1, len(detectors), figsize=size, sharey=True, squeeze=False)
    for axes, subject in zip(panels, detectors, strict=True):
        for attack in attacks:
            rows = areas.select(subject=subject, attack=attack).rows
            axes.plot([x.threat_model for x in rows], [x.value for x in rows], "o-", label=attack)
        axes.set(title=subject, ylabel="AUC")
    panels[0].legend(frameon=False)
    (out / "figures").mkdir(exist_ok=True)
    figure.savefig(out / "figures" / "settings.png", dpi=150)
    print(*results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
