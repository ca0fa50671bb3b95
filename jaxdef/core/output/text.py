"""Users' text, such as a file's name, made safe to write and to show."""

import re

# Python reads a byte of a file name that is not UTF-8 as the surrogate U+DC00 plus that byte.
_SURROGATES = re.compile(r"[\ud800-\udfff]")
# Control characters, line separators, and the marks that reorder the text after them.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _escape(match: re.Match[str]) -> str:
    """One character as a backslash escape; an undecodable byte as that byte."""
    if "\udc80" <= match[0] <= "\udcff":
        return f"\\x{ord(match[0]) - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()


def encodable(text: str) -> str:
    r"""Text that UTF-8 can encode. A file name's undecodable byte becomes an escape like `\xff`."""
    return _SURROGATES.sub(_escape, text)


def printable(text: str) -> str:
    r"""One line that cannot steer a terminal. Control characters become escapes like `\r`."""
    return _CONTROLS.sub(_escape, encodable(text))


def printable_lines(text: str) -> str:
    """As `printable`, for a message of several lines."""
    return "\n".join(map(printable, text.split("\n")))
