"""Converting a table to terminal text, HTML, CSV, Markdown and LaTeX.

Cells may hold users' names, so each format escapes whatever it would take for markup, and control
characters are shown as escapes.
"""

import html
import re
import textwrap
from typing import Protocol

from jaxdef.core.output.text import printable
from jaxdef.storage.runs.spreadsheet import csv_text, inert

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"β": r"$\beta$", "γ": r"$\gamma$", "δ": r"$\delta$", "·": r"$\cdot$", "−": "$-$", "–": "--"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
    | {"∞": r"$\infty$", "ε": r"$\varepsilon$", "`": r"\textasciigrave{}"}
)
# The output of `figure_text`. It needs no apostrophe in CSV, though it may start with a minus.
_FIGURE = re.compile(r"-?[\d.]+( \[[-\d., ]+\])?( \([-\d.]+\))?")
# Markdown's inline markup. Underscores inside words and brackets outside links need no escape.
_MARKDOWN_INLINE = re.compile(r"[\\|<*`&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|(?<=\[)\^")
# The start of a paragraph that would make it a heading, a quotation or a list.
_MARKDOWN_BLOCK = re.compile(r"^(\d*)([#>+\-.)])")


class TableText(Protocol):
    """The fields of a `Table`. That class imports this module for its own methods."""

    @property
    def title(self) -> str: ...
    @property
    def note(self) -> str: ...
    @property
    def header(self) -> list[str]: ...
    @property
    def rows(self) -> list[list[str]]: ...


def _printable_rows(table: TableText) -> list[list[str]]:
    """The header and the rows, with each cell on one line and free of control characters."""
    return [[printable(cell) for cell in row] for row in (table.header, *table.rows)]


def print_table(table: TableText) -> None:
    """Print a table to standard output, fitted to the terminal's width."""
    import rich.box
    import rich.console
    import rich.table

    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160  # rich would wrap a log file at 80 columns.
    header, *rows = _printable_rows(table)
    grid = rich.table.Table(*header, box=rich.box.SIMPLE_HEAD)
    for row in rows:
        grid.add_row(*row)
    console.print(f"\n{printable(table.title)}", style="bold")
    console.print(grid, printable(table.note))


def as_text(table: TableText) -> str:
    """Plain text with aligned columns."""
    header, *rows = _printable_rows(table)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = [printable(table.title)] if table.title else []
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, rule, *rows)]
    return "\n".join(lines + textwrap.wrap(printable(table.note), 100))


def tag(name: str, text: str) -> str:
    """An HTML element that holds escaped text."""
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def as_html(table: TableText) -> str:
    """Unstyled HTML, for a notebook. The report's page has its own template."""

    def line(cell_tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(tag(cell_tag, cell) for cell in cells) + "</tr>"

    body = line("th", table.header) + "".join(line("td", row) for row in table.rows)
    return f"<table>{tag('caption', table.title)}{body}</table>{tag('p', table.note)}"


def as_csv(table: TableText) -> str:
    rows = table.header, *table.rows
    return csv_text(
        [cell if _FIGURE.fullmatch(cell) else inert(cell) for cell in row] for row in rows
    )


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_INLINE.sub(r"\\\g<0>", printable(text))


def as_markdown(table: TableText) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(map(_escape_markdown, cells)) + " |\n"

    body = map(line, [table.header, ["---"] * len(table.header), *table.rows])
    note = _MARKDOWN_BLOCK.sub(r"\1\\\2", _escape_markdown(table.note).strip())
    return "".join(body) + f"\n{note}\n"


def _escape_latex(text: str) -> str:
    # Put {} between two hyphens, which TeX would otherwise join into a dash.
    parts = re.split(r"-(?=-)", printable(text))
    return "-{}".join(part.translate(_LATEX_ESCAPES) for part in parts)


def as_latex(table: TableText) -> str:
    def line(cells: list[str]) -> str:
        text = " & ".join(map(_escape_latex, cells))
        # A leading [ or * would be read as an argument of the line break or rule before it.
        guard = "{}" if text.lstrip().startswith(("[", "*")) else ""
        return guard + text + r" \\"

    caption = f"{table.title}. {table.note}" if table.title else table.note
    alignment = "l" + "r" * (len(table.header) - 1)
    lines = [
        r"% Needs the booktabs and adjustbox packages.",
        r"\begin{table}",
        rf"\caption{{{_escape_latex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
"""The formats in which a table is saved, by file suffix."""
