"""`report.html`: one file that needs no other."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from jaxdef.core.files import replacing, write_text
from jaxdef.core.text import printable_lines
from jaxdef.report.comparison import comparison_findings, comparison_plots, comparison_tables
from jaxdef.report.figures import plots
from jaxdef.report.findings import findings
from jaxdef.report.formats import FORMATS
from jaxdef.report.gallery import galleries, gallery_plot
from jaxdef.report.glossary import Glossary
from jaxdef.report.grids import cells_of
from jaxdef.report.radius_plot import least_files
from jaxdef.report.tables import detailed_tables, headline_tables
from jaxdef.storage.runs.folder import Run, as_json

COMPARISON_MARK = "jaxdef runs compared</title>"
# A character takes up to four of the 255 bytes that a file's name may have.
_LONGEST_STEM = 56


def _render(template: str, glossary: Glossary, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxdef.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.globals["definitions"] = glossary.definitions
    return printable_lines(environment.get_template(template).render(values))


def _file_in_report(name: str, suffix: str, taken: Iterable[Path]) -> Path:
    """A table may be named after a cell of `results.csv`, which can hold any text."""
    stem = re.sub(r"[^\w+.-]+", "-", name)[:_LONGEST_STEM].strip("-.") or "table"
    used = {path.name.casefold() for path in taken}  # Some file systems ignore case.
    while f"{stem}.{suffix}".casefold() in used:
        stem += "_"
    return Path("report", f"{stem}.{suffix}")


def report_files(run: Run) -> dict[Path, bytes]:
    """The page, and each table and figure as a file for a paper."""
    headlines, details, figures = headline_tables(run), detailed_tables(run), plots(run)
    settings = as_json(run.settings, 2)
    parts = {"headlines": headlines, "details": details, "figures": figures}
    opening = {"findings": findings(run), "galleries": galleries(run)}
    page = _render(
        "run.html", Glossary(cells_of(run)), run=run, settings=settings, **parts, **opening
    )
    files = {Path("report.html"): page.encode(), **dict(least_files(run))}
    for table in headlines + details:
        for suffix, as_text in FORMATS.items():
            files[_file_in_report(table.name, suffix, files)] = as_text(table).encode()
    for figure in filter(None, (*figures, gallery_plot(run))):
        files[_file_in_report(figure.name, "png", files)] = figure.png
    return files


def write_report(folder: Path, run: Run) -> None:
    for name, content in report_files(run).items():
        with replacing(folder / name) as draft:
            draft.write_bytes(content)


def write_comparison(path: Path, runs: dict[str, Run]) -> None:
    parts = {"tables": comparison_tables(runs), "figures": comparison_plots(runs)}
    opening, glossary = comparison_findings(runs), Glossary(runs.values(), labels=runs)
    write_text(path, _render("comparison.html", glossary, runs=runs, findings=opening, **parts))
