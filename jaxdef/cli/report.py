"""`jaxdef report`: rebuild the reports of finished runs, and compare them."""

import sys
from pathlib import Path

import tyro

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import refuse_to_replace
from jaxdef.core.output.text import printable


def report(
    folders: tyro.conf.Positional[tuple[Path, ...]], out: Path = Path("comparison.html")
) -> None:
    """Rebuild finished runs' reports, and compare several on one page.

    Args:
        folders: Folders that hold a run.json and a results.csv.
        out: The page that compares them, if there are several. Its tables and plots are saved
            beside it, as in comparison-files/.
    """
    from jaxdef.report.comparison import comparison_tables, labelled
    from jaxdef.report.kinds import headline_tables
    from jaxdef.report.page import COMPARISON_MARK, write_comparison
    from jaxdef.report.terminal import print_table
    from jaxdef.report.workspace import print_ending, rebuild_report
    from jaxdef.storage.runs.folder import read_run

    if not folders:
        raise InputError("name at least one run folder")
    if out.suffix.lower() != ".html":
        raise InputError(f"--out is {out}; name a file that ends in .html")
    if len(folders) > 1:
        refuse_to_replace(out, COMPARISON_MARK)
    runs = [read_run(folder) for folder in folders]
    for folder, run in zip(folders, runs, strict=True):
        rebuild_report(folder, run)
        for warning in run.warnings:  # They may say that figures were withheld.
            print(f"Warning: {printable(str(warning))}", file=sys.stderr)
        for table in headline_tables(run):
            print_table(table)
        print_ending(run.details, folder)
    if len({folder.resolve() for folder in folders}) > 1:
        named = labelled(folders, runs)
        files = write_comparison(out, named)
        for table in comparison_tables(named):
            print_table(table)
        print(f"\nComparison: {printable(str(out))}")
        print(f"Its tables and plots: {printable(str(files))}")
