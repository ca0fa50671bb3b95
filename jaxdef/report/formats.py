"""A table for a terminal, or as CSV, Markdown or LaTeX."""

import csv
import io
import re
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console

from jaxdef.core.files import write_text
from jaxdef.report.cells import Table

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"β": r"$\beta$", "γ": r"$\gamma$", "δ": r"$\delta$", "·": r"$\cdot$", "−": "$-$", "–": "--"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
)


def print_table(table: Table) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:  # A log has no edge to wrap at.
        console.width = 160
    grid = rich.table.Table(*table.header, box=rich.box.SIMPLE_HEAD)
    for row in table.rows:
        grid.add_row(*row)
    console.print(f"\n{table.title}", style="bold")
    console.print(grid, table.note)


def inert(text: str) -> str:
    """A user's text, marked so that a spreadsheet does not run it as a formula."""
    return "'" + text if text.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else text


def csv_text(rows: list[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def write_users_csv(path: Path, rows: list[list[str]]) -> None:
    write_text(path, csv_text([[*map(inert, row)] for row in rows]))


def as_csv(table: Table) -> str:
    return csv_text([table.header, *table.rows])


def as_markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\|<*`])", r"\\\1", cell) for cell in cells) + " |\n"

    body = map(line, [table.header, ["---"] * len(table.header), *table.rows])
    return "".join(body) + f"\n{table.note}\n"


def as_latex(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

    lines = [
        r"% Needs the booktabs and adjustbox packages.",
        r"\begin{table}",
        rf"\caption{{{f'{table.title}. {table.note}'.translate(_LATEX)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
        *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"


FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
