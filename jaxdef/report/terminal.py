"""Laying a table out as text that fits a terminal, without ever cutting or wrapping a figure.

Headings and long names wrap. If the table is still too wide, its columns are shared among several
blocks, each of which repeats the columns that name the lines.
"""

import shutil
import sys
from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING

from jaxdef.core.output.text import printable
from jaxdef.report.shown import TableText, View, ViewColumn, view_of

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_USUAL_WIDTH = 80
_GAP = 2
# Text is wrapped to fewer columns than this only if the table cannot fit otherwise.
_NARROWEST_TEXT = 20


def _cells(column: ViewColumn) -> list["Text"]:
    """A column's cells. Figures are padded so that their values line up."""
    from rich.text import Text

    widest = max((len(entry.interval) for entry in column.entries), default=0)
    cells = []
    for text, interval, is_bold in column.entries:
        is_aligned = widest and not text.startswith("inconclusive")
        rest = f" {interval:<{widest}}" if is_aligned else ""
        cells.append(Text.assemble((text, "bold" if is_bold else ""), rest))
    return cells


def _blocks(widths: list[int], naming: int, room: int) -> list[list[int]]:
    """The columns of each block, which starts with the `naming` ones and takes as many as fit."""
    blocks = [list(range(naming))]
    for column in range(naming, len(widths)):
        if len(blocks[-1]) > naming and _width_of([*blocks[-1], column], widths) > room:
            blocks.append(list(range(naming)))
        blocks[-1].append(column)
    return blocks


def _width_of(block: list[int], widths: list[int]) -> int:
    return sum(widths[column] + _GAP for column in block) - _GAP


def _widths(view: View, cells: list[list["Text"]], naming: int, room: int) -> list[int]:
    """Each column's width: the widest with which the table fits in the fewest blocks."""
    from rich.cells import cell_len

    bodies = [max((cell.cell_len for cell in own), default=1) for own in cells]

    def limited(most: int, wraps_headings: bool) -> list[int]:
        widths = []
        for column, body in zip(view.columns, bodies, strict=True):
            parts = column.heading.split() if wraps_headings else [column.heading]
            heading = min(max(map(cell_len, parts), default=1), most)
            widths.append(max(heading, body if column.is_numeric else min(body, most), 2))
        return widths

    def cost(choice: tuple[int, bool]) -> tuple[int, bool, int]:
        widths = limited(*choice)
        blocks = _blocks(widths, naming, room)
        excess = max(max(_width_of(block, widths) for block in blocks) - room, 0)
        return excess, choice[0] < _NARROWEST_TEXT, len(blocks)

    choices = [(most, wraps) for most in range(max(room, 5), 3, -1) for wraps in (False, True)]
    widths = limited(*min(choices, key=cost))

    # Give the room that is left to headings that would wrap, the shortest first.
    blocks = _blocks(widths, naming, room)
    for length, number in sorted((cell_len(x.heading), i) for i, x in enumerate(view.columns)):
        wider = [max(x, length) if i == number else x for i, x in enumerate(widths)]
        if all(_width_of(block, wider) <= room for block in blocks):
            widths = wider
    return widths


def _lines(table: TableText, console: "Console", has_bold: bool) -> Iterator["Text"]:
    from rich.text import Text

    def wrapped(text: Text, width: int) -> list[Text]:
        lines = list(text.wrap(console, width, overflow="fold"))
        for line in lines:
            line.rstrip()
        return lines

    view, room = view_of(table, has_bold=has_bold), console.width
    cells = [_cells(column) for column in view.columns]
    naming = min(table.naming_columns, len(cells))
    widths = _widths(view, cells, naming, room)

    def line(block: list[int], parts: list[list[Text]]) -> Iterator[Text]:
        for pieces in zip_longest(*parts):
            padded = [piece or Text() for piece in pieces]
            for column, piece in zip(block, padded, strict=True):
                pad = piece.pad_left if view.columns[column].is_numeric else piece.pad_right
                pad(widths[column] - piece.cell_len)
            joined = Text(" " * _GAP).join(padded)
            joined.rstrip()
            yield joined

    def body_of(column: int, number: int) -> list[Text]:
        cell = cells[column][number]
        return [cell] if view.columns[column].is_numeric else wrapped(cell.copy(), widths[column])

    if view.title:
        yield from wrapped(Text(view.title, "bold"), room)
    for count, block in enumerate(_blocks(widths, naming, room)):
        if count:
            yield Text()
        yield from line(block, [wrapped(Text(view.columns[x].heading), widths[x]) for x in block])
        yield from line(block, [[Text("-" * widths[x])] for x in block])
        for number in range(len(table.rows)):
            yield from line(block, [body_of(x, number) for x in block])
    if view.note:
        yield from wrapped(Text(view.note), room)


def as_text(table: TableText) -> str:
    """Plain text of the usual width."""
    from rich.console import Console

    return "\n".join(x.plain for x in _lines(table, Console(width=_USUAL_WIDTH), has_bold=False))


def _console() -> "Console":
    """Standard output. A log or a pipe gets the usual width, unless COLUMNS gives another."""
    from rich.console import Console

    return Console(width=shutil.get_terminal_size((_USUAL_WIDTH, 24)).columns, soft_wrap=True)


def _print(console: "Console", line: "Text") -> None:
    """Print a line. A character that the output's encoding lacks becomes a question mark."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    line.plain = line.plain.encode(encoding, "replace").decode(encoding)
    console.print(line)


def print_table(table: TableText) -> None:
    """Print a table to standard output, fitted to the terminal's width."""
    console = _console()
    console.print()
    for line in _lines(table, console, has_bold=console.is_terminal):
        _print(console, line)


def print_paragraphs(paragraphs: list[str]) -> None:
    """Print sentences to standard output, wrapped to the terminal's width."""
    from rich.text import Text

    console = _console()
    console.print()
    for paragraph in paragraphs:
        for line in Text(printable(paragraph)).wrap(console, console.width, overflow="fold"):
            line.rstrip()
            _print(console, line)
