"""A small text file, as an editor or a spreadsheet saved it."""

import unicodedata
from pathlib import Path

import charset_normalizer

from jaxdef.core.errors import InputError
from jaxdef.data.guards import MAX_TEXT_BYTES

_SPREADSHEETS = ".xlsx", ".xls", ".ods", ".numbers", ".json", ".mat"


def composed(text: str) -> str:
    """macOS spells an accent as a second code point, and a file's name need not be UTF-8."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def read_text(path: Path) -> str:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path.suffix} files are not read; save it as CSV or plain text")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"it is past the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1).best()
    if text is None:
        raise InputError("it is not text; save it as UTF-8")
    return composed(str(text)).removeprefix("\ufeff")
