"""Reads the table that gives the class of each image in a folder (`--labels`).

Such tables come in many dialects. So the delimiter and the column of file names are found by trying
each against the folder's files, and the class column by its heading or by elimination.
"""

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

# Headings of the class column, without case or punctuation, in order of preference.
_HEADINGS = (
    *("truelabel", "label", "labels", "class", "classname", "classid", "labelname", "category"),
    *("wnid", "synset", "predictionstring", "y", "target"),
)
_FILE_HEADING = re.compile(r"(image|img|file|photo)?(id|name|path|file)|image|img")
_TRIED_ROWS = 200
# A file's name may hold spaces, and so may the class after it.
_NAME_THEN_CLASS = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s+(.*)", re.I)


def _normalised_cell(cell: str) -> str:
    """A cell's text, with a number stripped of leading zeros and of any `.0` after it.

    A spreadsheet may have changed either.
    """
    cell = as_seen(cell).strip()
    number = re.fullmatch(r"0*([0-9]+)([.,]0+)?", cell)
    return number[1] if number else cell


class _FileFinder:
    """Finds the images that a cell names, by a path or its end, with or without the suffix."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files = files
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for number, file in enumerate(files):
            path = PurePosixPath(file)
            for whole in {file, path.name, str(path.with_suffix("")), path.stem}:
                self._exact.setdefault(whole, []).append(number)
            for whole in {as_seen(path.name).casefold(), _normalised_cell(path.stem).casefold()}:
                self._loose.setdefault(whole, []).append(number)

    def matches(self, cell: str) -> list[int]:
        """The numbers of the files that match. If none does exactly, letter case is ignored."""
        parts = cell.strip().replace("\\", "/").split("/")
        for start in range(len(parts)):
            found = self._exact.get("/".join(parts[start:]))
            if found:
                # If only the file's name matches, rule out files that lie in another folder.
                if start and start == len(parts) - 1:
                    return [x for x in found if self._may_lie_in(x, parts[-2])]
                return found
        return (
            self._loose.get(_normalised_cell(parts[-1]).casefold(), []) if len(parts) == 1 else []
        )

    def _may_lie_in(self, number: int, folder: str) -> bool:
        return PurePosixPath(self._files[number]).parent.name in ("", folder) or folder == "."


def _split_at_spaces(line: str) -> list[str]:
    """Split a line such as `my photo.jpg tabby cat` after the file's suffix, if it has one."""
    found = _NAME_THEN_CLASS.fullmatch(line.strip())
    if not found:
        return line.split()
    name, rest = found.groups()
    id_then_box = re.fullmatch(r"(n[0-9]{8})(\s+[0-9.]+){4}", rest)
    return [name, id_then_box[1] if id_then_box else rest]


def _parsings(text: str) -> Iterator[Iterator[list[str]]]:
    """The table's rows, as parsed with each possible delimiter."""
    for delimiter in ",;\t|":
        yield csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
    yield map(_split_at_spaces, text.splitlines())


def _rows_and_file_column(text: str, finder: _FileFinder) -> tuple[list[list[str]], int]:
    """Choose the delimiter and column that name the most images. Return the rows and the column."""
    best: tuple[tuple[int, ...], list[list[str]], int] = (0, 0, 0), [], 0
    for parsed in _parsings(text):
        try:
            rows = [row for row in parsed if any(cell.strip() for cell in row)]
        except csv.Error:
            continue
        for column in range(max((len(row) for row in rows[:_TRIED_ROWS]), default=0)):
            cells = {row[column] for row in rows if len(row) > max(column, 1)}
            named = [cell for cell in cells if finder.matches(cell)]
            # Prefer matches that are not bare numbers, which might be row numbers or classes.
            whole = sum(not cell.strip().isdigit() for cell in named)
            above = (row[column] for row in rows[:10] if len(row) > column)
            headed = bool(named) and any(
                _FILE_HEADING.fullmatch(_simplified_heading(x)) for x in above
            )
            score = whole, headed, len(named)
            if score > best[0]:
                best = score, rows, column
    if not best[1]:
        raise InputError(
            "no row names one of the images beside a class; write a file's name and its class in "
            "each row"
        )
    return best[1:]


def _simplified_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _class_column(above: list[list[str]], first: list[str], file_column: int) -> tuple[int, str]:
    """The class column's index, and its heading or "" if it has none.

    `first` is the first row that names an image. The rows `above` it are titles, and perhaps a
    header.
    """
    for row in above:
        headings = [
            "" if i == file_column else _simplified_heading(cell) for i, cell in enumerate(row)
        ]
        if "x" in headings:  # Then "y" is a coordinate, and not the class.
            headings = ["" if heading == "y" else heading for heading in headings]
        known = next((x for x in _HEADINGS if x in headings), None)
        if known:
            return headings.index(known), known
    others = [i for i, cell in enumerate(first) if i != file_column and cell.strip()]
    # As in Tiny ImageNet, where a box follows the class.
    boxed = file_column == 0 and len(others) == 5 and WORDNET_ID.fullmatch(first[others[0]].strip())
    if len(others) != 1 and not boxed:
        raise InputError(
            f"{len(others)} columns could hold the class of {first[file_column].strip()}; add a "
            "header that calls one of them label"
        )
    return others[0], ""


def _class_in(cell: str, heading: str, headings: list[str]) -> str:
    """The class that a cell gives, allowing for the conventions of well-known tables."""
    # np.savetxt writes 3 as 3.000000e+00.
    if re.fullmatch(r"[0-9]\.[0-9]+e\+0[0-9]", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    wordnet_id = WORDNET_ID.match(cell)
    if heading == "predictionstring" and wordnet_id:  # In Kaggle's ImageNet, boxes follow the id.
        return wordnet_id[0]
    if heading == "truelabel" and "targetclass" in headings and cell.isdigit():
        # The NIPS 2017 set counts ImageNet's classes from 1.
        return imagenet_classes()[int(cell) - 1] if 1 <= int(cell) <= 1000 else cell
    return cell


class LabelTable(NamedTuple):
    """What a table says about a folder's files."""

    classes: dict[int, str]
    """The class of each listed file, by the file's number."""
    splits: dict[int, str]
    """The split of each, from a `split` column or else from the file's topmost folder."""
    notes: list[str]
    """Warnings about images without a row, and rows without an image."""


def read_label_table(table: Path, files: Sequence[str]) -> LabelTable:
    """Match a table's rows to `files`, which are paths within the images' folder."""
    finder = _FileFinder(files)
    rows, column = _rows_and_file_column(read_text(table), finder)
    found = [finder.matches(row[column]) if len(row) > column else [] for row in rows]
    start = next(i for i, matches in enumerate(found) if matches)
    place, heading = _class_column(rows[:start], rows[start], column)
    headings = [_simplified_heading(cell) for row in rows[: min(start, 10)] for cell in row]
    classes: dict[int, str] = {}
    splits: dict[int, str] = {}
    header = [_simplified_heading(cell) for cell in rows[max(start - 1, 0)]]
    split_column = header.index("split") if "split" in header else None
    for row, matches in zip(rows, found, strict=True):
        if len(matches) > 1:
            both = " and ".join(files[x] for x in matches[:2])
            raise InputError(f"{row[column]} could be {both}; write its whole path")
        for number in matches:
            cell = _class_in(
                _normalised_cell(row[place]) if len(row) > place else "", heading, headings
            )
            if split_column is not None and split_column < len(row):
                split = row[split_column]
            else:
                split = files[number].split("/")[0]
            splits[number] = split.strip().lower()
            if not cell:
                raise InputError(f"{files[number]} has no class; give it one, or remove its row")
            if classes.setdefault(number, cell) != cell:
                raise InputError(
                    f"{files[number]} has two classes, {classes[number]} and {cell}; keep one row"
                )
    notes = []
    unlisted = [file for number, file in enumerate(files) if number not in classes]
    if unlisted:
        notes.append(
            f"{table.name} has no row for {len(unlisted)} of {len(files)} images, such as "
            f"{unlisted[0]}. They were left out."
        )
    # An unmatched cell with a digit or a suffix names a missing file. Any other is a heading.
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
    return LabelTable(classes, splits, notes)
