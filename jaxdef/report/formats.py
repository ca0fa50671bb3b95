"""A table for a terminal, or as CSV, Markdown or LaTeX."""

import html
import re
import textwrap

import rich.box
import rich.table
from rich.console import Console

from jaxdef.core.text import printable
from jaxdef.report.cells import Table
from jaxdef.storage.runs.spreadsheet import csv_text, inert
from jaxdef.storage.runs.spreadsheet import write_users_csv as write_users_csv

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"β": r"$\beta$", "γ": r"$\gamma$", "δ": r"$\delta$", "·": r"$\cdot$", "−": "$-$", "–": "--"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
    | {"∞": r"$\infty$", "ε": r"$\varepsilon$", "`": r"\textasciigrave{}"}
)
# A cell's own figures may be negative, and are no formula.
_FIGURES = re.compile(r"-?[\d.]+( \[[-\d., ]+\])?( \([-\d.]+\))?")
# An underscore inside a word marks nothing, and a bracket marks nothing but a link or a footnote.
_MARKDOWN = re.compile(r"[\\|<*`&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|(?<=\[)\^")
# What would make a paragraph a heading, a quotation or a list.
_MARKDOWN_BLOCK = re.compile(r"^(\d*)([#>+\-.)])")


def _printable(table: Table) -> Table:
    """Each cell on one line, and with no control characters."""
    header, *rows = ([*map(printable, row)] for row in (table.header, *table.rows))
    return Table(table.name, printable(table.title), printable(table.note), header, rows)


def print_table(table: Table) -> None:
    table, console = _printable(table), Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # A log has no edge to wrap at.
        console.width = 160
    grid = rich.table.Table(*table.header, box=rich.box.SIMPLE_HEAD)
    for row in table.rows:
        grid.add_row(*row)
    console.print(f"\n{table.title}", style="bold")
    console.print(grid, table.note)


def as_text(table: Table) -> str:
    table = _printable(table)
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    rows = table.header, ["-" * width for width in widths], *table.rows
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*filter(None, [table.title]), *lines, *textwrap.wrap(table.note, 100)])


def tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def as_html(table: Table) -> str:
    rows = [("th", table.header), *(("td", row) for row in table.rows)]
    body = "".join(f"<tr>{''.join(tag(kind, x) for x in row)}</tr>" for kind, row in rows)
    return f"<table>{tag('caption', table.title)}{body}</table>{tag('p', table.note)}"


def as_csv(table: Table) -> str:
    rows = table.header, *table.rows
    return csv_text([[x if _FIGURES.fullmatch(x) else inert(x) for x in row] for row in rows])


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def as_markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(map(_markdown, cells)) + " |\n"

    body = map(line, [table.header, ["---"] * len(table.header), *table.rows])
    note = _MARKDOWN_BLOCK.sub(r"\1\\\2", _markdown(table.note).strip())
    return "".join(body) + f"\n{note}\n"


def _latex(text: str) -> str:
    # TeX would join a user's two hyphens into a dash.
    return "-{}".join(x.translate(_LATEX) for x in re.split(r"-(?=-)", printable(text)))


def as_latex(table: Table) -> str:
    def line(cells: list[str]) -> str:
        text = " & ".join(map(_latex, cells))
        # These would be read as arguments of the line break or the rule before them.
        guard = "{}" if text.lstrip().startswith(("[", "*")) else ""
        return guard + text + r" \\"

    caption = f"{table.title}. {table.note}" if table.title else table.note
    lines = [
        r"% Needs the booktabs and adjustbox packages.",
        r"\begin{table}",
        rf"\caption{{{_latex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
        *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"


FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
