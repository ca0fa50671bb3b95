"""`jaxdef report`."""

from pathlib import Path

import tyro


def report(folders: tyro.conf.Positional[tuple[Path, ...]]) -> None:
    """Print finished runs' tables, and write each one's report.html again.

    Args:
        folders: Folders that hold a run.json and a results.csv.
    """
    from jaxdef.core.errors import InputError
    from jaxdef.report.folder import read_run
    from jaxdef.report.formats import print_table
    from jaxdef.report.page import write_report
    from jaxdef.report.tables import headline_tables

    if not folders:
        raise InputError("name at least one run folder")
    for folder, run in [(folder, read_run(folder)) for folder in folders]:
        write_report(folder, run)
        for table in headline_tables(run):
            print_table(table)
        print(f"\nReport: {folder / 'report.html'}")
