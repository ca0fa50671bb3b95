"""A folder of images, with a table that gives each one's class."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from jaxdef.core.errors import InputError
from jaxdef.data.classes import WORDNET_ID, imagenet_classes
from jaxdef.data.listing import SUFFIXES
from jaxdef.data.text import as_seen, read_text

# Headings of the class column, without case or punctuation. The first that is there counts.
_HEADINGS = (
    *("truelabel", "label", "labels", "class", "classname", "classid", "labelname", "category"),
    *("wnid", "synset", "predictionstring", "y", "target"),
)
_FILE_HEADING = re.compile(r"(image|img|file|photo)?(id|name|path|file)|image|img")
_TRIED_ROWS = 200
# A file's name may hold spaces, and so may the class after it.
_NAME_THEN_CLASS = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s+(.*)", re.I)


def _plain(cell: str) -> str:
    """A spreadsheet drops a number's leading zeros, and may add decimals."""
    number = re.fullmatch(r"0*([0-9]+)([.,]0+)?", cell := as_seen(cell).strip())
    return number[1] if number else cell


class _Finder:
    """Which image a cell names: by its path or the end of that, with or without its suffix."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files = files
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for number, file in enumerate(files):
            path = PurePosixPath(file)
            for whole in {file, path.name, str(path.with_suffix("")), path.stem}:
                self._exact.setdefault(whole, []).append(number)
            for whole in {as_seen(path.name).casefold(), _plain(path.stem).casefold()}:
                self._loose.setdefault(whole, []).append(number)

    def matches(self, cell: str) -> list[int]:
        parts = cell.strip().replace("\\", "/").split("/")
        for start in range(len(parts)):
            if found := self._exact.get("/".join(parts[start:])):
                if start and start == len(parts) - 1:  # Another folder's file of the same name?
                    return [x for x in found if self._may_lie_in(x, parts[-2])]
                return found
        return self._loose.get(_plain(parts[-1]).casefold(), []) if len(parts) == 1 else []

    def _may_lie_in(self, number: int, folder: str) -> bool:
        return PurePosixPath(self._files[number]).parent.name in ("", folder) or folder == "."


def _split_at_spaces(line: str) -> list[str]:
    if found := _NAME_THEN_CLASS.fullmatch(line.strip()):
        name, rest = found.groups()
        numbered = re.fullmatch(r"(n[0-9]{8})(\s+[0-9.]+){4}", rest)
        return [name, numbered[1] if numbered else rest]
    return line.split()


def _parsings(text: str) -> Iterator[Iterator[list[str]]]:
    for delimiter in ",;\t|":
        yield csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
    yield map(_split_at_spaces, text.splitlines())


def _rows_and_file_column(text: str, finder: _Finder) -> tuple[list[list[str]], int]:
    """The delimiter and the column under which the most different images are named."""
    best: tuple[tuple[int, ...], list[list[str]], int] = (0, 0, 0), [], 0
    for parsed in _parsings(text):
        try:
            rows = [row for row in parsed if sum(bool(cell.strip()) for cell in row) > 0]
        except csv.Error:
            continue
        for column in range(max((len(row) for row in rows[:_TRIED_ROWS]), default=0)):
            cells = {row[column] for row in rows if len(row) > max(column, 1)}
            named = [cell for cell in cells if finder.matches(cell)]
            # Numbers may be rows' numbers, classes or names; whole names can only be names.
            whole = sum(not cell.strip().isdigit() for cell in named)
            above = (row[column] for row in rows[:10] if len(row) > column)
            headed = bool(named) and any(_FILE_HEADING.fullmatch(_bare(x)) for x in above)
            score = whole, headed, len(named)
            if score > best[0]:
                best = score, rows, column
    if not best[1]:
        raise InputError(
            "no row names one of the images beside a class; write a file's name and its class in "
            "each row"
        )
    return best[1:]


def _bare(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _class_column(above: list[list[str]], first: list[str], files: int) -> tuple[int, str]:
    """`above` are the rows before the `first` that names an image: titles, and perhaps a header."""
    for row in above:
        headings = ["" if i == files else _bare(cell) for i, cell in enumerate(row)]
        headings = [x * (x != "y" or "x" not in headings) for x in headings]  # A box's corner.
        if known := next((x for x in _HEADINGS if x in headings), None):
            return headings.index(known), known
    others = [i for i, cell in enumerate(first) if i != files and cell.strip()]
    # As in Tiny ImageNet, where a box follows the class.
    boxed = files == 0 and len(others) == 5 and WORDNET_ID.fullmatch(first[others[0]].strip())
    if len(others) != 1 and not boxed:
        raise InputError(
            f"{len(others)} columns could hold the class of {first[files].strip()}; add a header "
            "that calls one of them label"
        )
    return others[0], ""


def _class_in(cell: str, heading: str, headings: list[str]) -> str:
    if re.fullmatch(r"[0-9]\.[0-9]+e\+0[0-9]", cell) and float(cell).is_integer():  # np.savetxt's
        return str(int(float(cell)))
    if heading == "predictionstring" and (found := WORDNET_ID.match(cell)):  # Boxes follow.
        return found[0]
    if heading == "truelabel" and "targetclass" in headings and cell.isdigit():
        # The NIPS 2017 set counts ImageNet's classes from 1.
        return imagenet_classes()[int(cell) - 1] if 1 <= int(cell) <= 1000 else cell
    return cell


class Listing(NamedTuple):
    classes: dict[int, str]
    """Of each listed file, by its number."""
    splits: dict[int, str]
    """From a column of that name, or else the file's topmost folder."""
    notes: list[str]


def read_label_table(table: Path, files: Sequence[str]) -> Listing:
    finder = _Finder(files)
    rows, column = _rows_and_file_column(read_text(table), finder)
    found = [finder.matches(row[column]) if len(row) > column else [] for row in rows]
    start = next(i for i, matches in enumerate(found) if matches)
    place, heading = _class_column(rows[:start], rows[start], column)
    headings = [_bare(cell) for row in rows[: min(start, 10)] for cell in row]
    classes: dict[int, str] = {}
    splits, header = {}, [*map(_bare, rows[max(start - 1, 0)])]
    split_column = header.index("split") if "split" in header else len(max(rows, key=len))
    for row, matches in zip(rows, found, strict=True):
        if len(matches) > 1:
            both = " and ".join(files[x] for x in matches[:2])
            raise InputError(f"{row[column]} could be {both}; write its whole path")
        for number in matches:
            cell = _class_in(_plain(row[place]) if len(row) > place else "", heading, headings)
            split = row[split_column] if split_column < len(row) else files[number].split("/")[0]
            splits[number] = split.strip().lower()
            if not cell:
                raise InputError(f"{files[number]} has no class; give it one, or remove its row")
            if classes.setdefault(number, cell) != cell:
                raise InputError(
                    f"{files[number]} has two classes, {classes[number]} and {cell}; keep one row"
                )
    notes = []
    if unlisted := [file for number, file in enumerate(files) if number not in classes]:
        notes.append(
            f"{table.name} has no row for {len(unlisted)} of {len(files)} images, such as "
            f"{unlisted[0]}. They were left out."
        )
    absent = [
        row[column]
        for row, matches in zip(rows, found, strict=True)
        if not matches and len(row) > max(column, place) and re.search(r"\d|\.\w", row[column])
    ]
    if absent:
        notes.append(
            f"{table.name} lists files that are not there, such as {absent[0].strip()}. "
            f"{len(absent)} of its rows were left out."
        )
    return Listing(classes, splits, notes)
