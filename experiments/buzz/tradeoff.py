"""δ against clean accuracy, as VanillaT's threshold and BUZZ-8's votes rise; and other seeds.

`out` may be a `jaxdef buzz` run's folder.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import tyro

import jaxdef
from jaxdef import studies

FAMILIES = {
    "VanillaT": ("vanilla", *(f"vanillat-{x}" for x in (0.7, 0.95, 0.99))),
    "BUZZ-8": (*(f"buzz-8-needs-{x}" for x in (5, 6, 7)), "buzz-8"),
}
HEADLINE = "vanilla", "vanillat-0.95", "madry", "anchored-buzz-2", "buzz-8"
# The paper's other attacks are never the strongest against these rows.
ATTACKS, THREAT_MODELS = ["fgsm", "bim", "pgd", "mim"], ["pure", "mixed"]


def curve(data: str, preset: str, out: Path) -> None:
    """Plot both families, and print each one's δ at BUZZ-8's clean accuracy, by interpolation."""
    study = studies.BuzzStudy(data, preset, cache=out)
    rows = [name for family in FAMILIES.values() for name in family]
    results = studies.rank_defenses(study, rows, ATTACKS, THREAT_MODELS)
    figures = results.select(metric=["clean_accuracy", "delta"])
    table = figures.pivot("subject", ("metric", "threat_model"), title="Thresholds and votes")
    table.save(out / "tables" / "tradeoff")
    print(table, *results.warnings, sep="\n")

    found = {(x.subject, x.threat_model): x for x in figures.rows}
    figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
    for axes, threat_model in zip(panels, THREAT_MODELS, strict=True):
        for label, names in FAMILIES.items():
            clean = [found[x, "clean"].value for x in names]
            deltas = [found[x, threat_model] for x in names]
            value, low, high = np.transpose([(x.value, x.low, x.high) for x in deltas])
            axes.errorbar(clean, value, [value - low, high - value], fmt="o-", label=label)
            at = found["buzz-8", "clean"].value
            matched = np.interp(at, clean[::-1], value[::-1], np.nan, np.nan)
            print(f"{label}, {threat_model}: δ is {matched:.2f} at a clean accuracy of {at:.2f}")
        axes.set(title=f"{threat_model} attacks", xlabel="clean accuracy", ylabel="δ")
    panels[0].legend()
    (out / "figures").mkdir(exist_ok=True)
    figure.savefig(out / "figures" / "tradeoff.png", dpi=150)


def seeds(
    data: str,
    preset: str,
    out: Path,
    count: int = 3,
    defenses: tuple[str, ...] = HEADLINE,
    attacks: tuple[str, ...] = (),
    threat_models: tuple[str, ...] = (),
) -> None:
    """Repeat some rows under several seeds, each with its own secrets, networks and attackers.

    By default every attacker runs. The table is saved after each seed.
    """
    found = jaxdef.Results()
    for seed in range(count):
        study = studies.BuzzStudy(data, preset, cache=out, seed=seed, zone_points=1)
        results = studies.rank_defenses(study, defenses, attacks or None, threat_models or None)
        figures = [x for x in results.rows if x.metric in ("clean_accuracy", "delta", "lead")]
        found.rows += [x._replace(subject=f"{x.subject}, seed {seed}") for x in figures]
        found.rows.sort(key=lambda row: row.subject)
        found.warnings += results.warnings
        table = found.pivot("subject", ("metric", "threat_model"), title="Seeds")
        table.save(out / "tables" / "seeds")
    print(table, *found.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.extras.subcommand_cli_from_dict({"curve": curve, "seeds": seeds})
