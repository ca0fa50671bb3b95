"""`report.html`: one file that needs no other."""

import base64
import json
from pathlib import Path
from typing import Any

import jinja2

from jaxdef.core.files import replacing, write_text
from jaxdef.report import detection_figures, detection_tables
from jaxdef.report.comparison import comparison_plots, comparison_tables
from jaxdef.report.figures import plots
from jaxdef.report.folder import Run
from jaxdef.report.formats import FORMATS
from jaxdef.report.tables import detailed_tables, headline_tables

_PARTS = (
    *("delta", "pure", "mixed", "boundary", "adaptive", "white-box", "detection", "evaluation"),
    *("accuracy", "passes", "zones", "roc", "radii", "curves", "images"),
    *detection_tables.NAMES,
    *detection_figures.NAMES,
)
REPORT_FILES = tuple(Path("report", f"{name}.{x}") for name in _PARTS for x in (*FORMATS, "png"))


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxdef.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(template).render(values)


def write_report(folder: Path, run: Run) -> None:
    """Write the page, and each table and figure as a file for a paper."""
    headlines, details, figures = headline_tables(run), detailed_tables(run), plots(run)
    settings = json.dumps(run.settings, indent=2, ensure_ascii=False)
    parts = {"headlines": headlines, "details": details, "figures": figures}
    write_text(folder / "report.html", _render("run.html", run=run, settings=settings, **parts))
    for table in headlines + details:
        for suffix, as_text in FORMATS.items():
            write_text(folder / "report" / f"{table.name}.{suffix}", as_text(table))
    for figure in figures:
        with replacing(folder / "report" / f"{figure.name}.png") as draft:
            draft.write_bytes(figure.png)


def write_comparison(path: Path, runs: dict[str, Run]) -> None:
    parts = {"tables": comparison_tables(runs), "figures": comparison_plots(runs)}
    write_text(path, _render("comparison.html", runs=runs, **parts))
