"""What fine-tuning from shared weights does to transfer, on a small case and held-out images.

Two seeds each have a start and a BUZZ-2. Swapping a member between them gives votes of the same
networks, whose members share no weights.
"""

from pathlib import Path

import numpy as np
import tyro

import jaxdef
from experiments.buzz.held_out import held_out_study
from jaxdef import studies
from jaxdef.defenses import Vote

SAME, CROSSED = ((1, 1), (2, 2)), ((1, 2), (2, 1))
# For each line of the summary, its cells with a shared start and with separate ones.
MEANS = {
    "β of one member, under the other's examples": [
        [(f"large-member-{a}", f"small-member-{b}") for a, b in pairs] for pairs in (SAME, CROSSED)
    ],
    **{
        name: [[(f"{kind}-{x}", source) for x in (1, 2)] for kind in ("shared", "separate")]
        for name, source in (("BUZZ-2's clean accuracy", "clean"), ("BUZZ-2's pure β", "pure"))
    },
    "BUZZ-2's β under a plain network's examples": [
        [(f"shared-{a}", f"vanilla-{b}") for a, b in pairs] for pairs in (SAME, CROSSED)
    ],
}


def main(data: str, preset: str, out: Path, images: int = 8000) -> None:
    small = {"arch": "fast-cnn-narrow", "train_images": images, "fine_tune": True}
    one, two = (held_out_study(data, preset, out, seed=x, **small) for x in (0, 1))
    (a1, b1), (a2, b2) = (x.defense("buzz-2").members for x in (one, two))
    rows = {
        "large-member-1": b1,
        "large-member-2": b2,
        "shared-1": Vote([a1, b1]),
        "shared-2": Vote([a2, b2]),
        "separate-1": Vote([a1, b2]),
        "separate-2": Vote([a2, b1]),
    }
    sources = {
        "pure": "pure",
        "vanilla-1": one.victim,
        "vanilla-2": two.victim,
        "small-member-1": a1,
        "small-member-2": a2,
    }
    results = studies.rank_defenses(one, rows, ["fgsm", "mim"], sources)
    figures = results.select(metric=["clean_accuracy", "defense_accuracy"], attack=["none", "all"])
    table = figures.pivot("subject", "threat_model", title="Clean accuracy, and min β by source")
    table.save(out / "tables" / "shared-start")
    print(table, *results.warnings, sep="\n")
    found = {(x.subject, x.threat_model): x.value for x in figures.rows}
    for name, cells in MEANS.items():
        shared, separate = (np.mean([found[cell] for cell in side]) for side in cells)
        print(f"{name}: {shared:.2f} with a shared start, {separate:.2f} with separate ones")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
