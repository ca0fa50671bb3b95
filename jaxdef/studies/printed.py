"""The figures that the papers print, and the data that they belong to."""

import csv
import re
from importlib.resources import files


def printed_rows(study: str) -> list[dict[str, str]]:
    text = (files(f"jaxdef.studies.{study}") / "paper.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def paper_data(name: str) -> str | None:
    """The data set of either paper that a file's or folder's name suggests."""
    if name == "sample" or "fashion" in name.lower():
        return "fashion-mnist"
    cifar = re.search(r"cifar.?(100?)", name.lower())
    return f"cifar{cifar[1]}" if cifar else None
