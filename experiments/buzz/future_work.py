"""Beyond the paper: a BUZZ that draws its voters, and an attacker with a BUZZ of their own."""

from pathlib import Path

import tyro

import jaxdef
from jaxdef import studies


def main(data: str, preset: str, out: Path, members: int = 8) -> None:
    study = studies.BuzzStudy(data, preset, cache=out, own_members=members)
    name = f"buzz-{members}"
    # The attacker builds this row again on their own study. Voters are drawn for each query.
    drawn = studies.FromStudy(lambda x: x.defense(name).replace(voters=members // 2))
    rows = {name: name, "buzz-random": drawn}
    results = studies.rank_defenses(study, rows, None, ["pure", "mixed", "boundary", "own-copy"])

    figures = results.select(metric=["clean_accuracy", "delta"])
    table = figures.pivot("subject", ("metric", "threat_model"), title="Randomised BUZZ")
    table.save(out / "tables" / "future-work")
    print(table, *results.warnings, sep="\n")


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.cli(main)
