"""Copy one defense's figures from one `jaxdef buzz` run into the stored results of another.

That lets one table hold rows that ran at different times, or on different machines. The row keeps
the δ of its own run, and has no lead that is paired with the other run's rows.
"""

import dataclasses
from pathlib import Path

import tyro

import jaxdef


def main(source: Path, defense: str, target: Path, /, name: str = "") -> None:
    """Replace the rows of `name` in `target`'s results.csv. By default `name` is `defense`."""
    name = name or defense
    kept = jaxdef.Results.load(target)
    copied = jaxdef.Results.load(source).select(subject=defense).rows
    rows = [row for row in kept.rows if row.subject != name]
    rows += [row._replace(subject=name) for row in copied]
    dataclasses.replace(kept, rows=rows).to_csv(target / "results.csv")


if __name__ == "__main__":
    tyro.cli(main)
