"""Ways to improve on BUZZ, compared on the held-out training images.

`out` may be a `jaxdef buzz` run's folder.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro

import jaxdef
from experiments.buzz.held_out import held_out_study
from jaxdef import Linf, attacks, defenses, detectors, studies
from jaxdef.defenses import Vote

Study = studies.BuzzStudy


def robust(study: Study, radius: float, attacker: bool = False) -> jaxdef.Defense:
    """A network trained from scratch on two steps of PGD, with the seed of the study's anchor."""
    name, seed = ("own-anchor", 400) if attacker else ("anchor", 200)
    options = {"threat": Linf(radius), "steps": 2, "seed": study.seed + seed}
    return study.fit(f"{name}-{radius:g}", defenses.train_madry, **options)


def secret(study: Study, count: int) -> tuple[jaxdef.Defense, ...]:
    """The members of BUZZ-`count`."""
    return tuple(study.defense(f"buzz-{count}").members)


def other_family(study: Study) -> jaxdef.Defense:
    """A member behind a secret of the family that the paper uses for the other data set."""
    family = "offset" if study.data.image_shape[-1] == 1 else "affine"
    transform = defenses.SecretTransform.draw(study.data.image_shape, 36, family=family, seed=1)
    return defenses.Preprocess(transform, study.fit("other-family", transform=transform, seed=101))


def own_plain(study: Study) -> jaxdef.Defense:
    """The attacker's own undefended network."""
    return study.fit("own-plain", seed=201)


def disagreeing(study: Study, shift: int, attacker: bool = False) -> jaxdef.Defense:
    """A network that learns to add `shift` to the label of an image that has been attacked."""
    train, radii = study.train, study.preset.radius * np.array([0.5, 1, 1.5])
    source = own_plain(study) if attacker else study.victim
    parts = [train[shift + 3 * i :: 12] for i in range(len(radii))]
    examples = [
        jaxdef.craft(attacks.MIM(steps=2), source, x.pixels, x.labels, Linf(float(radius)))
        for x, radius in zip(parts, radii, strict=True)
    ]
    labels = [train.labels, *((x.labels + shift) % study.data.num_classes for x in parts)]
    inputs = np.concatenate([train.images, *examples]), np.concatenate(labels)
    design = study.preset.arch, study.preset.recipe.replace(epochs=2)
    owner, seed = ("own-", shift + 300) if attacker else ("", shift)
    stage = f"train-{owner}disagreeing-{shift}"
    return study.cached(stage, jaxdef.train, *inputs, *design, seed=seed)


def guarded(study: Study, defense: jaxdef.Defense) -> jaxdef.Defense:
    """Put MRD in front. It learns from training images, since the held-out ones measure it."""
    images, victim, radius = study.train[:1500], study.victim, study.preset.radius
    inputs = detectors.mixed_triples, victim, images.pixels, images.labels, radius
    made = study.cached("examples-mixture", *inputs, surrogates=[robust(study, radius)])
    inputs = detectors.fit, detectors.MRD(victim), made.clean, made.adversarial
    detector = study.cached("train-mrd", *inputs, noisy=made.noisy)
    return defenses.Guard.calibrated(defense, detector, study.train.pixels[-1000:], 0.01)


def with_robust(study: Study, *others: jaxdef.Defense, wide: bool = False) -> jaxdef.Defense:
    """A vote that includes an adversarially trained network; if `wide`, at FGSM's radius."""
    return Vote([robust(study, study.preset.fgsm_radius if wide else study.preset.radius), *others])


ROWS: dict[str, Callable[[Study], jaxdef.Defense]] = {
    "robust": lambda x: robust(x, x.preset.radius),
    "robust-plain": lambda x: with_robust(x, x.victim),
    "robust-buzz-1": lambda x: with_robust(x, *secret(x, 1)),
    "robust-buzz-2": lambda x: with_robust(x, *secret(x, 2)),
    "wider-robust-buzz-1": lambda x: with_robust(x, *secret(x, 1), wide=True),
    "wider-robust-buzz-2": lambda x: with_robust(x, *secret(x, 2), wide=True),
    "robust-mrd": lambda x: guarded(x, robust(x, x.preset.radius)),
    "buzz-2-mrd": lambda x: guarded(x, Vote(secret(x, 2))),
    "disagreeing": lambda x: Vote([x.victim, disagreeing(x, 1), disagreeing(x, 2)]),
    "two-families": lambda x: Vote([x.victim, other_family(x), *secret(x, 2)]),
    "wider-robust-disagreeing": lambda x: with_robust(x, disagreeing(x, 1), wide=True),
    "madry": lambda x: x.defense("madry"),
    "madry-disagreeing": lambda x: Vote([x.defense("madry"), disagreeing(x, 1)]),
}


# The attacker's guesses at these designs.
SOURCES: dict[str, Callable[[Study], jaxdef.Defense]] = {
    "own-robust-vote": lambda x: Vote([robust(x, x.preset.radius, attacker=True), own_plain(x)]),
    "own-disagreeing": lambda x: Vote(
        [robust(x, x.preset.radius, attacker=True), disagreeing(x, 1, attacker=True)]
    ),
}


def main(data: str, preset: str, out: Path, rows: tuple[str, ...] = (*ROWS,)) -> None:
    study = held_out_study(data, preset, out, sign_images=300, boundary_images=32, queries=2000)
    sources = {name: studies.FromStudy(build) for name, build in SOURCES.items()}
    threat_models = {x: x for x in ("pure", "mixed", "boundary")} | sources
    chosen = {name: studies.FromStudy(ROWS[name]) for name in rows}
    results = studies.rank_defenses(study, chosen, ["fgsm", "mim", "ead", "adba"], threat_models)
    figures = results.select(metric=["clean_accuracy", "delta"])
    table = figures.pivot("subject", ("metric", "threat_model"), title="Candidates")
    table.save(out / "tables" / "candidates")
    print(table, *results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
