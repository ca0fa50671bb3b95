"""Assembling a report: a self-contained HTML page, and a file for each of its tables and plots."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxdef.core.output.files import write_text
from jaxdef.core.output.text import printable_lines
from jaxdef.report import kinds
from jaxdef.report.comparison import comparison_plots, comparison_tables
from jaxdef.report.formats import FORMATS, as_html
from jaxdef.report.gallery import galleries
from jaxdef.report.gate import gate_in
from jaxdef.report.glossary import Glossary
from jaxdef.report.plot import Plot
from jaxdef.report.table import Table
from jaxdef.storage.runs.folder import REPORT_FOLDER, REPORT_PAGE, as_json
from jaxdef.storage.runs.publish import replace_files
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
    environment.filters["as_html"] = as_html
    environment.globals["glossary"] = glossary
    return printable_lines(environment.get_template(template).render(values))


def _safe_path(name: str, suffix: str, taken: Iterable[Path]) -> Path:
    """An unused file name. The name may come from `results.csv`, and so be any text."""
    stem = re.sub(r"[^\w+.-]+", "-", name)[:_LONGEST_STEM].strip("-.") or "table"
    used = {path.name.casefold() for path in taken}  # Some file systems ignore case.
    while f"{stem}.{suffix}".casefold() in used:
        stem += "_"
    return Path(f"{stem}.{suffix}")


def _add_files(files: dict[Path, bytes], tables: list[Table], plots: list[Plot]) -> None:
    """Add a file of each format for each table and plot."""
    for table in tables:
        for suffix, convert in FORMATS.items():
            files[_safe_path(table.name, suffix, files)] = convert(table).encode()
    for plot in plots:
        for suffix, content in plot.files().items():
            files[_safe_path(plot.name, suffix, files)] = content


def report_files(run: Run) -> dict[Path, bytes]:
    """The content of every file of a run's report, by its path in the run folder."""
    headlines, details, plots = (
        kinds.headline_tables(run),
        kinds.detail_tables(run),
        kinds.plots(run),
    )
    page = _render(
        "run.html",
        kinds.glossary_for([run]),
        run=run,
        gate=gate_in(run.details),
        findings=kinds.findings(run),
        headlines=headlines,
        figures=plots,
        galleries=galleries(run),
        details=details,
        conclusion=kinds.kind_of(run).conclusion(run),
        settings=as_json(run.settings, 2),
    )
    files = {Path(name): content for name, content in kinds.kind_of(run).extra_files(run)}
    _add_files(files, headlines + details, plots)
    return {REPORT_PAGE: page.encode()} | {REPORT_FOLDER / x: files[x] for x in files}


def write_comparison(path: Path, runs: dict[str, Run]) -> Path:
    """Write a page that compares runs, given by label. Return the folder of its tables' files."""
    tables, plots = comparison_tables(runs), comparison_plots(runs)
    page = _render(
        "comparison.html",
        kinds.glossary_for(list(runs.values()), labels=runs),
        runs=runs,
        findings={label: " ".join(kinds.findings(run)) for label, run in runs.items()},
        tables=tables,
        figures=plots,
    )
    files: dict[Path, bytes] = {}
    _add_files(files, tables, plots)
    folder = path.with_name(f"{path.stem}-files")
    replace_files(folder, files)
    write_text(path, page)
    return folder
