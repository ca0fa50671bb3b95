"""Ensembles, guarded classifiers and BUZZ behind FRD, ranked by δ under every kind of attack.

`out` may be a copy of a `jaxdef buzz` run, whose stages it then reuses.
"""

from pathlib import Path

import tyro

import jaxdef
from jaxdef import attacks, detectors, studies


def vae(study: studies.BuzzStudy, domain: str, kl_weight: float) -> jaxdef.Transform:
    """Train a small VAE in the BUZZ study, which has none of its own."""
    images, options = study.train.pixels[:20_000], {"latent": 64, "kl_weight": kl_weight}
    return study.cached(f"train-vae-{domain}", detectors.train_vae, images, domain, **options)


def sid(study: studies.BuzzStudy) -> detectors.Method:
    design, train = (study.preset.arch, study.preset.recipe), study.train
    inputs = detectors.SID.of, study.victim, train.pixels, train.labels, *design
    return study.cached("train-sid", *inputs, ranked=True, seed=3)


def prd(study: studies.BuzzStudy) -> detectors.Method:
    return detectors.PRD(study.victim, vae(study, "pixel", 0.0), "signed")


def frd(study: studies.BuzzStudy) -> detectors.Method:
    return detectors.FRD(study.fit("extractor", seed=4), vae(study, "phase", 0.1), "signed")


def buzz_behind_frd(study: studies.BuzzStudy) -> jaxdef.Defense:
    """BUZZ-8 behind the detector that was fitted to guard the victim."""
    guarded_victim = study.defense(frd(study), "frd-online-pha")
    return guarded_victim.replace(defense=study.defense("buzz-8"))


# A method is fitted to white-box examples against the victim, and then guards it.
ROWS = {
    **{name: name for name in ("vanilla", "madry", "adp", "buzz-4", "buzz-8", "anchored-buzz-2")},
    "sid": studies.FromStudy(sid),
    "prd-base": studies.FromStudy(prd),
    "frd-online-pha": studies.FromStudy(frd),
    "buzz-8-frd": studies.FromStudy(buzz_behind_frd),
}


def main(data: str, preset: str, out: Path, rows: tuple[str, ...] = ()) -> None:
    study = studies.BuzzStudy(data, preset, cache=out)
    chosen = {name: ROWS[name] for name in rows or ROWS}
    results = studies.rank_defenses(study, chosen, ["paper"], ["pure", "mixed", "boundary"])

    # This attacker holds the weights, the secrets and the detector. Only `auto` aims at gates.
    auto = attacks.Auto(queries=study.preset.queries, sweep_images=32)
    inside = studies.rank_defenses(
        study, chosen, {"pgd": attacks.PGD(), "auto": auto}, ["white-box"]
    )
    results.rows += inside.select(threat_model=["white-box", "adaptive"]).rows
    results.warnings += inside.warnings
    results.details |= inside.details
    results.save(out)
    print(results)


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
