"""FarSide beside RayS, ADBA and white-box `auto`, against defenses that abstain.

    python -m experiments.attacks.abstentions buzz-8 anchored-buzz-2 --out runs/fm

The defenses are rows of the BUZZ study's `cpu` preset, or `mrd` for that detector in front of the
study's plain network. The networks of a `jaxdef buzz` run in `--out` are reused.
"""

import warnings
from argparse import ArgumentParser
from pathlib import Path

import numpy as np

import jaxdef
from jaxdef import attacks, detectors, studies

LABEL_ONLY = {"rays": attacks.RayS, "adba": attacks.ADBA, "far-side": attacks.FarSide}
NAMES = [*LABEL_ONLY, "far-side+surrogate"]
ATTACKER_SEED, FITTING_IMAGES = 1_000_003, 1500


def build(name: str, study: studies.BuzzStudy, queries: int) -> jaxdef.QueryAttack:
    if name in LABEL_ONLY:
        return LABEL_ONLY[name](queries=queries)
    preset = study.preset
    surrogate = study.fit(
        "pure-substitute",
        arch=preset.substitute_arch,
        recipe=preset.pure_recipe,
        seed=ATTACKER_SEED,
    )
    return attacks.FarSide(queries=queries, surrogate=surrogate)


def fit_mrd(
    victim: jaxdef.Defense, images: np.ndarray, labels: np.ndarray, radius: float
) -> jaxdef.Detector:
    made = detectors.mixed_triples(victim, images, labels, radius)
    return detectors.fit(detectors.MRD(victim), made.clean, made.adversarial, noisy=made.noisy)


def guarded(study: studies.BuzzStudy, radius: float) -> jaxdef.Defense:
    """MRD in front of the plain network. The study sets its threshold on other held-out images."""
    fitting = study.held_out[-FITTING_IMAGES:]
    given = study.victim, fitting.pixels, fitting.labels, radius
    return study.defense(study.cached("detector-mrd-mixed", fit_mrd, *given), "mrd")


def describe(outcome: jaxdef.Outcome, white_box: np.ndarray, radius: float) -> str:
    """The breaks and stalls. Distances count as the radius on broken images, where a search stops.

    An attack that is seldom refused never counts as stalled. So this also gives the unbroken images
    that came under 5% closer in the later half of the queries, however many were refused.
    """
    broken, closest = outcome.success, outcome.curve[:, -1]
    halfway = np.searchsorted(outcome.curve_queries, outcome.curve_queries[-1] // 2, "right") - 1
    settled = ~broken & ~(closest < 0.95 * outcome.curve[:, halfway])
    return (
        f"broke {broken.sum()}, {(broken & white_box).sum()} of them among auto's; "
        f"stalled {outcome.stalled.sum()}, no start {outcome.no_start.sum()}, "
        f"under 5% closer in the later half {settled.sum()}; "
        f"median queries {np.median(np.where(broken, outcome.queries, np.inf)):g}; "
        f"median distance {np.median(np.maximum(closest, radius)):.3f}; "
        f"{outcome.abstained_queries.sum() / outcome.queries.sum():.0%} of "
        f"{outcome.queries.sum()} queries refused"
    )


def beaten_stalls(
    outcome: jaxdef.Outcome, defense: jaxdef.Defense, images: np.ndarray, labels: np.ndarray
) -> int:
    """How many stalled images a white-box attack breaks at 90% of the distance that was reached.

    A search that has come near the closest example cannot gain any more, and counts as stalled too.
    """
    attack, count = attacks.Adaptive(base=attacks.APGDT(steps=40, classes=4), draws=1), 0
    for row in np.flatnonzero(outcome.stalled):
        threat = jaxdef.Linf(0.9 * float(outcome.curve[row, -1]))
        count += jaxdef.run(attack, defense, images[[row]], labels[[row]], threat).success.sum()
    return count


def main(arguments: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("defenses", nargs="+")
    parser.add_argument("--attacks", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--data", default="fashion_mnist")
    parser.add_argument("--images", type=int, default=30, help="the first correct test images")
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--eps", type=float, help="the radius; by default, the study's")
    parser.add_argument("--eight-bit", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args(arguments)

    warnings.simplefilter("ignore", jaxdef.EvaluationWarning)  # The stalls are counted below.
    study = studies.BuzzStudy(options.data, "cpu", cache=options.out)
    radius = options.eps or study.preset.radius
    shared = {"starts": (study.train.pixels[:1000], study.train.labels[:1000])}
    shared["eight_bit"] = options.eight_bit
    for row in options.defenses:
        defense = guarded(study, radius) if row == "mrd" else study.defense(row, row)
        test = study.test[: 4 * options.images]
        correct = jaxdef.predict(defense, test.pixels).label == test.labels
        rows = np.flatnonzero(correct)[: options.images]
        task = defense, test.pixels[rows], test.labels[rows], jaxdef.Linf(radius)
        white_box = jaxdef.run(attacks.Auto(side_work="none"), *task, **shared).success
        print(f"{row}: white-box auto broke {white_box.sum()} of {len(rows)}", flush=True)
        for name in options.attacks:
            outcome = jaxdef.run(build(name, study, options.queries), *task, **shared)
            print(f"  {name}: {describe(outcome, white_box, radius)}", flush=True)
            print(f"    white-box is 10% closer on {beaten_stalls(outcome, *task[:3])} stalls")


if __name__ == "__main__":
    main()
