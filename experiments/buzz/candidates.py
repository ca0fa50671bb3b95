"""Chooses the settings of the guarded anchor, and of the attack on it, on held-out images.

The attacker here is given the defense's own anchor and victim, and trains only detectors of their
own. Each set of examples is shown to the defense once, and every candidate is then scored on the
margins of its gates. `out` may be a `jaxdef buzz` run's folder.
"""

import itertools
from pathlib import Path

import numpy as np
import tyro

import jaxdef
from experiments.buzz.held_out import held_out_study
from jaxdef import Linf, attacks, defenses, studies
from jaxdef.attacks import PastGates

Study = studies.BuzzStudy

ATTACKS = {
    "adaptive-mim": attacks.Adaptive(base=attacks.MIM(), bpda=False),
    "past-gates": PastGates(),
    "short-steps": PastGates(first_step=0.025, gate_weight=0.3),
    "less-slack": PastGates(first_step=0.07, slack=4.0),
    "long-steps": PastGates(first_step=0.15, gate_weight=0.3, slack=4.0, steps=100),
}
# The columns of the margins that each candidate heeds. The first is the anchor's lead.
GATES = {
    "anchor": [0],
    "anchor and victim": [0, 1],
    "with one detector": [0, 1, 2],
    "with two detectors": [0, 1, 2, 3],
}
DOUBTS = 0.0, 0.1, 0.15, 0.2


def answers(verdict: jaxdef.Verdict, gates: list[int], least_lead: float) -> np.ndarray:
    """The labels of a candidate that heeds only these gates, and needs this lead."""
    margins = verdict.margins[:, gates]
    accepted = (margins[:, 1:] >= 0).all(-1) & (margins[:, 0] >= least_lead)
    return np.where(accepted, verdict.scores.argmax(-1), jaxdef.ABSTAIN)


def compare(study: Study, copy: jaxdef.Defense, images: int, out: Path) -> None:
    """Write each candidate's clean accuracy, and its β under each attack on the copy.

    Its δ is under an attacker who submits all of these examples. The last column is the β of
    `past-gates` on the defense itself.
    """
    radius, held_out = study.preset.fgsm_radius, study.test
    defense = study.defense("guarded-anchor").replace(least_lead=0.0)
    attacked, shown = held_out[:images], {}
    searches = {name: (attack, copy) for name, attack in ATTACKS.items()}
    searches["white-box"] = ATTACKS["past-gates"], study.defense("guarded-anchor")
    for name, (attack, source) in searches.items():
        inputs = attack, source, attacked.pixels, attacked.labels, Linf(radius)
        examples = study.cached(f"examples-{name}", jaxdef.craft, *inputs, precision="float32")
        shown[name] = jaxdef.predict(defense, examples, seed=1)

    clean = jaxdef.predict(defense, held_out.pixels)
    plain = (jaxdef.predict(study.victim, held_out.pixels).label == held_out.labels).mean()
    header = "gates", "doubt", "clean accuracy", "δ", *(f"β {x}" for x in ("all", *shown))
    lines = [",".join(header)]
    for (name, gates), doubt in itertools.product(GATES.items(), DOUBTS):
        least_lead = np.quantile(clean.margins[:, 0], doubt)
        correct = answers(clean, gates, least_lead) == held_out.labels
        labels = np.array([answers(x, gates, least_lead) for x in shown.values()])
        held = (labels == attacked.labels) | (labels == jaxdef.ABSTAIN)
        betas = np.vstack([held[:-1].all(0), held])[:, correct[:images]].mean(1)
        figures = doubt, correct.mean(), plain - correct.mean() * betas[0], *betas
        lines.append(",".join([name, *(f"{x:.3f}" for x in figures)]))
    (out / "candidates.csv").write_text("\n".join([*lines, ""]), encoding="utf-8")
    print(*lines, sep="\n")


def main(data: str, preset: str, out: Path, images: int = 160) -> None:
    study = held_out_study(data, preset, out)
    defense, ball = study.defense("guarded-anchor"), Linf(study.preset.fgsm_radius)
    given = {"model": defense.model, "anchor": defense.anchor, "threat": ball}
    recipe = study.preset.anchor_recipe
    copy = study.fit("informed", defenses.train_guarded_anchor, **given, recipe=recipe, seed=1)
    compare(study, copy, images, out)


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
