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

# Each attack, with the share of the radius that it uses. A smaller change is harder to detect.
ATTACKS = {
    "adaptive-mim": (attacks.Adaptive(base=attacks.MIM(), bpda=False), 1.0),
    "coarse": (PastGates(steps=40, slack=2.0, first_step=0.6), 1.0),
    "past-gates": (PastGates(), 1.0),
    "past-gates-0.8": (PastGates(), 0.8),
    "past-gates-0.6": (PastGates(), 0.6),
    "past-gates-0.45": (PastGates(), 0.45),
    "fine-0.6": (PastGates(steps=200, slack=6.0, first_step=0.07), 0.6),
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
    accepted = (margins >= 0).all(-1) & (margins[:, 0] >= least_lead)
    return np.where(accepted, verdict.scores.argmax(-1), jaxdef.ABSTAIN)


def compare(study: Study, copy: jaxdef.Defense, images: int, out: Path) -> None:
    """Write each candidate's clean accuracy, and its β under each attack on the copy."""
    radius, held_out = study.preset.fgsm_radius, study.test
    defense = study.defense("guarded-anchor").replace(least_lead=0.0)
    attacked, shown = held_out[:images], {}
    for name, (attack, share) in ATTACKS.items():
        inputs = attack, copy, attacked.pixels, attacked.labels, Linf(share * radius)
        examples = study.cached(f"examples-{name}", jaxdef.craft, *inputs, precision="float32")
        shown[name] = jaxdef.predict(defense, examples, seed=1)
        own = jaxdef.predict(copy, examples, seed=1).label
        fooled = (own != attacked.labels) & (own != jaxdef.ABSTAIN)
        print(f"{name} fools the attacker's own copy on {fooled.mean():.0%}", flush=True)

    clean = jaxdef.predict(defense, held_out.pixels)
    plain = (jaxdef.predict(study.victim, held_out.pixels).label == held_out.labels).mean()
    lines = [",".join(["gates", "doubt", "clean accuracy", "δ", *(f"β {x}" for x in shown)])]
    for (name, gates), doubt in itertools.product(GATES.items(), DOUBTS):
        least_lead = np.quantile(clean.margins[:, 0], doubt)
        correct = answers(clean, gates, least_lead) == held_out.labels
        labels = np.array([answers(x, gates, least_lead) for x in shown.values()])
        held = (labels == attacked.labels) | (labels == jaxdef.ABSTAIN)
        betas = held[:, correct[:images]].mean(1)
        figures = doubt, correct.mean(), plain - correct.mean() * betas.min(), *betas
        lines.append(",".join([name, *(f"{x:.3f}" for x in figures)]))
    (out / "candidates.csv").write_text("\n".join([*lines, ""]), encoding="utf-8")
    print(*lines, sep="\n")


def confirm(study: Study, copy: defenses.GuardedAnchor, out: Path) -> None:
    """Show the chosen design to the study's other attackers, and to one who has its weights."""
    known = study.attacks | study.newer_attacks
    names = "fgsm", "pgd", "mim", "rays", "adba", "drift", "far-side", "past-gates"
    chosen = {name: known[name] for name in names}
    far_side, ball = chosen["far-side"]
    chosen["far-side"] = far_side.replace(surrogate=copy.anchor), ball
    lines = ["threat model,attack,metric,value,images"]
    for threat_model in "white-box", "boundary", "pure", "mixed":
        some = {"past-gates": known["past-gates"]} if threat_model == "white-box" else chosen
        results = studies.rank_defenses(study, ["guarded-anchor"], some, [threat_model])
        for row in results.select(metric=["defense_accuracy", "delta", "stalled"]).rows:
            lines.append(f"{row.threat_model},{row.attack},{row.metric},{row.value:.3f},{row.n}")
            print(lines[-1], flush=True)
        (out / "chosen.csv").write_text("\n".join([*lines, ""]), encoding="utf-8")


def main(data: str, preset: str, out: Path, images: int = 160, queried: int = 24) -> None:
    sizes = {"sign_images": images, "white_box_images": images, "boundary_images": queried}
    study = held_out_study(data, preset, out, **sizes)
    defense, ball = study.defense("guarded-anchor"), Linf(study.preset.fgsm_radius)
    given = {"model": defense.model, "anchor": defense.anchor, "threat": ball}
    recipe = study.preset.anchor_recipe
    copy = study.fit("informed", defenses.train_guarded_anchor, **given, recipe=recipe, seed=1)
    compare(study, copy, images, out)
    confirm(study, copy, out)


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
