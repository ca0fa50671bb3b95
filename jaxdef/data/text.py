"""Reads small text files as editors and spreadsheets save them, and tidies Unicode in names."""

import re
import unicodedata
from pathlib import Path

import charset_normalizer

from jaxdef.core.errors import InputError
from jaxdef.core.output.text import encodable
from jaxdef.data.safe_reading import MAX_TEXT_BYTES

_SPREADSHEETS = ".xlsx", ".xls", ".ods", ".numbers", ".json", ".mat"
_SPACES = re.compile(r"[ \xa0\u2000-\u200a\u202f\u205f\u3000]+")
# Padding, soft hyphens, spaces of no width, and marks of direction.
_INVISIBLE = re.compile(r"[\x00\xad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")


def composed(text: str) -> str:
    """Text in Unicode's composed form (NFC), which can be encoded as UTF-8.

    macOS stores an accent as a separate code point, and a file's name may hold invalid bytes.
    """
    return unicodedata.normalize("NFC", encodable(text))


def as_seen(name: str) -> str:
    """A name without the differences that a reader cannot see, such as a no-break space."""
    return _SPACES.sub(" ", _INVISIBLE.sub("", composed(name))).strip(" ")


def read_text(path: Path) -> str:
    """Read a file in UTF-8, UTF-16 or Windows-1252. Call it inside `naming(path)`."""
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path.suffix} files are not read; save it as CSV or plain text")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"it is past the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1).best()
    if text is None:
        raise InputError("it is not text; save it as UTF-8")
    return composed(str(text)).removeprefix("\ufeff")
