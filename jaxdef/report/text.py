"""Formatting figures, counts and lists for tables and sentences."""

import math
from collections.abc import Iterable

from jaxdef.storage.runs.rows import Row

MISSING = "–"
"""What a table shows where it has no figure."""

_MOST_PERCENT_DIGITS = 5


def radius_text(eps: float) -> str:
    """A radius as papers write it: "8/255" if that is exact and shorter, and otherwise "0.03"."""
    levels = round(255 * eps, 1) if 0 < eps < 1 else 0
    exact = math.isclose(levels, 255 * eps, rel_tol=1e-6)
    is_short = math.isclose(round(eps, 4), eps, rel_tol=1e-6)
    return f"{levels:g}/255" if exact and not is_short else f"{eps:.6g}"


def figure_text(
    row: Row | None, *, interval: bool = False, paper: bool = False, digits: int = 2
) -> str:
    """A row's figure for a table, as `value [low, high] (paper's value)`."""
    if row is None or math.isnan(row.value):
        return MISSING
    text = f"{row.value:z.{digits}f}"
    if row.is_inconclusive:
        return f"inconclusive ({text})"
    if interval:
        text += f" [{row.low:z.{digits}f}, {row.high:z.{digits}f}]"
    if paper and row.paper is not None:
        text += f" ({row.paper:.2f})"
    return text


def percent(share: float) -> str:
    """A percentage, with enough digits that only exactly 0 and 1 show as 0% and 100%."""
    digits = 1
    while 0 < share < 1 and round(100 * share, digits) in (0, 100):
        if digits == _MOST_PERCENT_DIGITS:
            break
        digits += 1
    return f"{share:.{digits}%}"


def percent_with_interval(row: Row) -> str:
    return f"{percent(row.value)} (95% interval {row.low:.1%} to {row.high:.1%})"


def range_text(counts: Iterable[int]) -> str:
    """The range of some counts, such as "200 to 1,000", or one count if all are equal."""
    counts = list(counts) or [0]
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def image_counts(rows: Iterable[Row]) -> str:
    """How many images the rows' figures are measured on."""
    return range_text(row.n for row in rows)


def listed(names: Iterable[str]) -> str:
    """Join one or more names as "a, b and c"."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
