"""Assembling a report: a self-contained HTML page, and a file for each of its tables and plots."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxdef.core.output.files import write_text
from jaxdef.core.output.text import printable_lines
from jaxdef.report.comparison import comparison_plots, comparison_tables
from jaxdef.report.formats import FORMATS
from jaxdef.report.gallery import galleries
from jaxdef.report.glossary import Glossary
from jaxdef.report.kinds import glossary_for, kind_of
from jaxdef.storage.runs.folder import REPORT_FOLDER, REPORT_PAGE, as_json
from jaxdef.storage.runs.run import Run

COMPARISON_MARK = "jaxdef runs compared</title>"
"""Text near the start of every comparison page, by which an existing one is recognised."""

# A file's name may have 255 bytes, and a character takes up to four.
_LONGEST_STEM = 56


def _render(template: str, glossary: Glossary, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxdef.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.globals["glossary"] = glossary
    return printable_lines(environment.get_template(template).render(values))


def _safe_path(name: str, suffix: str, taken: Iterable[Path]) -> Path:
    """An unused path in `report/`. The name may come from `results.csv`, and so be any text."""
    stem = re.sub(r"[^\w+.-]+", "-", name)[:_LONGEST_STEM].strip("-.") or "table"
    used = {path.name.casefold() for path in taken}  # Some file systems ignore case.
    while f"{stem}.{suffix}".casefold() in used:
        stem += "_"
    return REPORT_FOLDER / f"{stem}.{suffix}"


def report_files(run: Run) -> dict[Path, bytes]:
    """The content of every file of a run's report, by its path in the run folder."""
    kind = kind_of(run)
    headlines, details = kind.headline_tables(run), kind.detail_tables(run)
    plots = [plot for plot in kind.plots(run) if plot is not None]
    page = _render(
        "run.html",
        glossary_for([run]),
        run=run,
        findings=kind.findings(run),
        headlines=headlines,
        figures=plots,
        galleries=galleries(run),
        details=details,
        settings=as_json(run.settings, 2),
    )
    files = {REPORT_PAGE: page.encode()}
    for name, content in kind.extra_files(run):
        files[REPORT_FOLDER / name] = content
    for table in headlines + details:
        for suffix, convert in FORMATS.items():
            files[_safe_path(table.name, suffix, files)] = convert(table).encode()
    for plot in plots:
        files[_safe_path(plot.name, "png", files)] = plot.png
    return files


def write_comparison(path: Path, runs: dict[str, Run]) -> None:
    """Write a page that compares runs, given by label."""
    page = _render(
        "comparison.html",
        glossary_for(list(runs.values()), labels=runs),
        runs=runs,
        findings={label: " ".join(kind_of(run).findings(run)) for label, run in runs.items()},
        tables=comparison_tables(runs),
        figures=comparison_plots(runs),
    )
    write_text(path, page)
