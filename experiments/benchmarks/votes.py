"""What label-only attacks gain when a unanimous vote stops at the first disagreement.

A vote that is given its threshold asks every member, and gives the same answers. `out` may be a
`jaxdef buzz` run's folder.
"""

import time
from pathlib import Path

import numpy as np
import tyro

import jaxdef
from jaxdef import Linf, attacks, studies


def main(data: str, preset: str, out: Path, images: int = 32, queries: int = 300) -> None:
    study = studies.BuzzStudy(data, preset, cache=out)
    vote, test = study.defense("buzz-8"), study.test[:images]
    given = test.pixels, test.labels, Linf(study.preset.radius)
    for attack in attacks.RayS(queries=queries), attacks.HopSkipJump(queries=queries):
        seconds, outcomes = [], []
        for defense in vote, vote.replace(threshold=len(vote.members)):
            jaxdef.run(attack, defense, *given)  # Compiles it.
            started = time.perf_counter()
            outcomes.append(jaxdef.run(attack, defense, *given))
            seconds.append(time.perf_counter() - started)
        early, whole = seconds
        same = np.mean(outcomes[0].prediction == outcomes[1].prediction)
        print(
            f"{type(attack).__name__}: {early:.1f} s, and {whole:.1f} s with every member "
            f"({whole / early:.2f}×); the same final answer on {same:.0%} of the images"
        )


if __name__ == "__main__":
    tyro.cli(main)
