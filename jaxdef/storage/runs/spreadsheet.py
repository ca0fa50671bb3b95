"""Writing CSV so that a spreadsheet never runs a user's text as a formula.

A name such as `=cmd()` gets a leading apostrophe when it is written, and loses it when it is read.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxdef.core.output.files import write_text
from jaxdef.core.output.text import encodable

# Leading apostrophes are skipped, so that `unmarked` can tell a user's own from the added one.
# Spreadsheets in East Asian locales also take the full-width forms of = + - @.
_FORMULA = re.compile(r"'*\s*[=+\-@\t\r\n\uff1d\uff0b\uff0d\uff20]")
# Spreadsheets may split at a semicolon or a tab too. Before Python 3.13, the csv module would
# leave a carriage return unquoted.
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return "'" + text if _FORMULA.match(text) else text


def unmarked(text: str) -> str:
    """Remove the apostrophe that `inert` added, if it added one."""
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _field(value: Any) -> str:
    text = "" if value is None else encodable(str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Rows as CSV text that UTF-8 can encode. Pass users' text through `inert` first."""
    return "".join(",".join(map(_field, row)) + "\n" for row in rows)


def write_users_csv(path: Path, rows: list[list[str]]) -> None:
    """Write a CSV file in which any cell may be a user's text."""
    write_text(path, csv_text([inert(text) for text in row] for row in rows))
