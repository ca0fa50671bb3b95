"""The figures that the papers print, to set beside ours.

BUZZ's are Tables 6–11 of its supplement, with Table 6's Odds row put in its header's order. The
detection paper's are Tables 2–9, less the rows of Tables 4 and 5 whose variants are not named.
"""

import csv
import re
from collections.abc import Collection
from importlib.resources import files

from jaxdef.storage.runs.rows import Row

Figures = dict[tuple[str, ...], float]
"""By subject, threat model, attack and metric."""


def printed_rows(study: str) -> list[dict[str, str]]:
    """The rows of `paper.csv` in the package `buzz` or `detection`."""
    text = (files(f"jaxdef.studies.{study}") / "paper.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def _papers_name_for(data_name: str) -> str | None:
    """The papers' data set that a file's or folder's name suggests, if any."""
    name = data_name.lower()
    if name == "sample" or "fashion" in name:
        return "fashion-mnist"
    cifar = re.search(r"cifar.?(100?)", name)
    return f"cifar{cifar[1]}" if cifar else None


def _rows_about(study: str, data_name: str) -> list[dict[str, str]]:
    """The paper's rows for these data, without their `data` and `table` columns."""
    data = _papers_name_for(data_name)
    return [
        {column: cell for column, cell in row.items() if column not in ("data", "table")}
        for row in printed_rows(study)
        if row["data"] == data and row["table"]
    ]


def buzz_figures(data_name: str) -> Figures:
    """The BUZZ paper's figures for these data; empty for data that it does not use."""
    figures: Figures = {}
    for row in _rows_about("buzz", data_name):
        subject, threat_model = map(row.pop, ("subject", "threat_model"))
        values = {column: float(text) for column, text in row.items() if text}
        for metric in ("clean_accuracy", "gamma"):
            figures.setdefault((subject, "clean", "none", metric), values.pop(metric))
        figures[subject, threat_model, "all", "delta"] = values.pop("delta")
        values["all"] = values.pop("min_beta")
        figures |= {(subject, threat_model, x, "defense_accuracy"): y for x, y in values.items()}
    return figures


def detection_figures(data_name: str) -> Figures:
    """The detection paper's figures for these data; empty for data that it does not use."""
    figures: Figures = {}
    for row in _rows_about("detection", data_name):
        subject, attack, metric = map(row.pop, ("subject", "attack", "metric"))
        figures |= {(subject, x, attack, metric): float(cell) for x, cell in row.items() if cell}
    return figures


def beside(rows: list[Row], figures: Figures, unlike: Collection[str]) -> list[Row]:
    """Attach the paper's figure to each row that has one.

    `unlike` names the subjects, threat models and attacks that mean something else here than in the
    paper. Their rows get no figure.
    """
    return [x if set(x[:3]) & set(unlike) else x._replace(paper=figures.get(x[:4])) for x in rows]
