"""What BUZZ-8's δ under the mixed attack depends on. One thing changes in each row.

Figures are from the held-out training images. `out` may be a `jaxdef buzz` run's folder.
"""

from pathlib import Path
from typing import Any

import tyro

import jaxdef
from experiments.buzz.held_out import held_out_study
from jaxdef import Recipe, defenses, studies

PAPERS_SUBSTITUTE = {
    "substitute_arch": "substitute",
    "round_recipe": Recipe(2, 128, "adam", 1e-4, "constant"),
}
# The paper's Algorithm 1 at a small size, from which each row differs.
BASE = {
    "refine": False,
    "seed_images": 6000,
    "rounds": 4,
    "round_recipe": Recipe(1, 128, learning_rate=0.02, weight_decay=0.5),
}
ROWS: dict[str, dict[str, Any]] = {
    "base": {},
    "step-added": {"jacobian_step": 0.1},
    "fgsm-radius-0-1": {"fgsm_radius": 0.1},
    "iterative-radius-0-15": {"radius": 0.15},
    "one-round": {"rounds": 1, "seed_images": None},
    "two-rounds": {"rounds": 2, "seed_images": None},
    "quarter-of-the-images": {"seed_images": 1500},
    "four-times-the-images": {"seed_images": 24_000},
    "defenders-architecture": {
        "substitute_arch": "fast-cnn-narrow",
        "round_recipe": Recipe.fast(1, shift=0, flip=False),
    },
    "papers-substitute": PAPERS_SUBSTITUTE,
    "papers-substitute-step-added": PAPERS_SUBSTITUTE | {"jacobian_step": 0.1},
    "shallow-members": {
        "arch": "small-cnn",
        "member_recipe": Recipe(3, 128, learning_rate=0.02, weight_decay=0.15),
        "largest_member": 104,
    },
    "one-size": {},
}


def one_size(study: studies.BuzzStudy) -> jaxdef.Defense:
    """Eight secrets, all at the smallest size."""
    members = [study.defense("buzz-1").members[0]]
    for seed in range(study.seed + 1, study.seed + 8):
        secret = defenses.SecretTransform.draw(study.data.image_shape, 32, seed=seed)
        network = study.fit(f"one-size-{seed}", transform=secret, seed=seed)
        members.append(defenses.Preprocess(secret, network))
    return defenses.Vote(members)


def main(data: str, preset: str, out: Path, rows: tuple[str, ...] = (*ROWS,)) -> None:
    # Every row has the same victim, whatever it changes of the members' architecture.
    usual = studies.BuzzStudy(data, preset, cache=out)
    victim = studies.FromStudy(lambda _: usual.victim)
    found = jaxdef.Results()
    for name in rows:
        study = held_out_study(data, preset, out, victim=victim, **(BASE | ROWS[name]))
        entry = studies.FromStudy(one_size) if name == "one-size" else "buzz-8"
        results = studies.rank_defenses(study, {name: entry}, ["fgsm", "mim"], ["mixed"])
        found.rows += results.rows
        found.warnings += results.warnings
        kept = found.select(
            metric=["clean_accuracy", "agreement", "defense_accuracy", "delta"],
            attack=["none", "fgsm", "mim", "all"],
        )
        table = kept.pivot("subject", ("metric", "attack"), title="BUZZ-8 under the mixed attack")
        table.save(out / "tables" / "ablation")
    print(table, *found.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
