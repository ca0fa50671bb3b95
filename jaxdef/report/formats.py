"""Converting a table to HTML, CSV and Markdown. `latex` and `terminal` have the other formats.

Cells may hold users' names, so each format escapes whatever it would take for markup, and control
characters are shown as escapes.
"""

import html
import re

from jaxdef.core.output.text import printable
from jaxdef.report.latex import as_latex
from jaxdef.report.shown import Entry, TableText, ViewColumn, view_of
from jaxdef.storage.runs.spreadsheet import csv_text, inert

# The output of `figure_text`. It needs no apostrophe in CSV, though it may start with a minus.
_FIGURE = re.compile(r"-?[\d.]+( \[[-\d., ]+\])?( \([-\d.]+\))?")
# Markdown's inline markup. Underscores inside words and brackets outside links need no escape.
_MARKDOWN_INLINE = re.compile(r"[\\|<*`&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|(?<=\[)\^")
# The start of a paragraph that would make it a heading, a quotation or a list.
_MARKDOWN_BLOCK = re.compile(r"^(\d*)([#>+\-.)])")


def tag(name: str, text: str) -> str:
    """An HTML element that holds escaped text."""
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def _html_cell(column: ViewColumn, entry: Entry) -> str:
    text = tag("strong", entry.text) if entry.is_bold else html.escape(entry.text)
    if entry.interval:
        text += " " + tag("small", entry.interval)
    return f'<td class="figure">{text}</td>' if column.is_numeric else f"<td>{text}</td>"


def as_html(table: TableText) -> str:
    """The table with its caption, and then its note. The report's page adds the style."""
    view = view_of(table)
    header = "".join(
        f'<th scope="col" class="{"figure" if x.is_numeric else "text"}">'
        f"{html.escape(x.heading)}</th>"
        for x in view.columns
    )
    body = "".join(
        f'<tr><th scope="row">{html.escape(name.text)}</th>'
        f"{''.join(map(_html_cell, view.columns[1:], entries))}</tr>\n"
        for name, *entries in view.lines()
    )
    return (
        f'<div class="scroll" tabindex="0"><table id="tab-{view.label}">\n'
        f"{tag('caption', view.title)}\n<thead><tr>{header}</tr></thead>\n"
        f'<tbody>\n{body}</tbody></table></div>\n<p class="note">{html.escape(view.note)}</p>'
    )


def as_csv(table: TableText) -> str:
    rows = table.header, *table.rows
    return csv_text(
        [cell if _FIGURE.fullmatch(cell) else inert(cell) for cell in row] for row in rows
    )


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_INLINE.sub(r"\\\g<0>", printable(text))


def _markdown_cell(entry: Entry) -> str:
    text = _escape_markdown(entry.text)
    return (f"**{text}**" if entry.is_bold else text) + f" {entry.interval}".rstrip()


def as_markdown(table: TableText) -> str:
    view = view_of(table)
    lines = [
        [_escape_markdown(column.heading) for column in view.columns],
        ["---:" if column.is_numeric else "---" for column in view.columns],
        *([*map(_markdown_cell, entries)] for entries in view.lines()),
    ]
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    if title := _escape_markdown(view.title).strip():
        text = f'<a id="tab-{view.label}"></a>\n\n**{title}**\n\n{text}'
    note = _MARKDOWN_BLOCK.sub(r"\1\\\2", _escape_markdown(view.note).strip())
    return f"{text}\n{note}\n"


FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
"""The formats in which a table is saved, by file suffix."""
