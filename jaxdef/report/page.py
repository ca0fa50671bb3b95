"""`report.html`: one file that needs no other."""

import base64
import json
from pathlib import Path

import jinja2

from jaxdef.report import detection_figures, detection_tables
from jaxdef.report.canvas import Plot
from jaxdef.report.figures import plots
from jaxdef.report.folder import Run, replacing, write_text
from jaxdef.report.formats import FORMATS
from jaxdef.report.tables import detailed_tables, headline_tables


def render(run: Run, figures: list[Plot]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxdef.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("page.html").render(
        run=run,
        headlines=headline_tables(run),
        details=detailed_tables(run),
        figures=figures,
        settings=json.dumps(run.settings, indent=2, ensure_ascii=False),
    )


def write_report(folder: Path, run: Run) -> None:
    """Write the page, and each table and figure as a file for a paper."""
    figures = plots(run)
    write_text(folder / "report.html", render(run, figures))
    written = set()
    for table in headline_tables(run) + detailed_tables(run):
        for suffix, as_text in FORMATS.items():
            written.add(path := folder / "report" / f"{table.name}.{suffix}")
            write_text(path, as_text(table))
    for figure in figures:
        written.add(path := folder / "report" / f"{figure.name}.png")
        with replacing(path) as draft:
            draft.write_bytes(figure.png)
    # An earlier run in this folder may have had other parts, which would pass for this one's.
    for name in _PARTS:
        for path in {folder / "report" / f"{name}.{x}" for x in (*FORMATS, "png")} - written:
            path.unlink(missing_ok=True)


_PARTS = (
    *("delta", "pure", "mixed", "boundary", "adaptive", "detection", "evaluation", "accuracy"),
    *("zones", "roc", "curves", "images"),
    *detection_tables.NAMES,
    *detection_figures.NAMES,
)
