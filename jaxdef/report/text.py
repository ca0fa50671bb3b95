"""Formatting figures, counts and lists for tables and sentences."""

import math
import re
from collections.abc import Iterable

from jaxdef.report.metrics import is_share
from jaxdef.report.shown import Shown, shown
from jaxdef.storage.runs.rows import Row

MISSING = "–"
"""What a table shows where it has no figure."""

_MOST_PERCENT_DIGITS = 5
# How the name of a threat with a mask begins.
MASKED = "masked-"


def radius_text(eps: float) -> str:
    """A radius as papers write it: "8/255" if that is exact and shorter, and otherwise "0.03"."""
    levels = round(255 * eps, 1) if 0 < eps < 1 else 0
    exact = math.isclose(levels, 255 * eps, rel_tol=1e-6)
    is_short = math.isclose(round(eps, 4), eps, rel_tol=1e-6)
    return f"{levels:g}/255" if exact and not is_short else f"{eps:.6g}"


def norm_text(norm: str) -> str:
    """A norm as papers write it, such as "L∞". Any other threat keeps its name."""
    if norm.startswith(MASKED):
        return f"masked {norm_text(norm.removeprefix(MASKED))}"
    return "L∞" if norm == "linf" else re.sub(r"^l(\d)$", r"L\1", norm)


def radius_label(norm: str) -> str:
    """What a threat's radius measures, for a plot's axis."""
    special = {"l0": "Changed pixels (L0)", "patch": "Side of the patch, in pixels"}
    return special.get(norm, f"{norm_text(norm)} radius")


def threat_text(norm: str, radius: str) -> str:
    """A threat in a few words, such as "L∞ 8/255" or "20×20 patch"."""
    if norm.startswith(MASKED):
        return f"masked {threat_text(norm.removeprefix(MASKED), radius)}"
    if radius.lower() == "inf":
        return f"unbounded {norm_text(norm)}"
    return f"{radius}×{radius} patch" if norm == "patch" else f"{norm_text(norm)} {radius}"


def threat_of(row: Row) -> str:
    """A row's threat as a cell. A name that the user gave it stays as it is."""
    name, radius = row.threat or MISSING, radius_text(row.eps or 0)
    is_default = row.norm is not None and name == f"{row.norm} {radius}"
    return Shown(name, threat_text(row.norm or "", radius)) if is_default else name


def cell_title(row: Row) -> str:
    """The model and the threat of an evaluation's row, such as "resnet at L∞ 8/255"."""
    return f"{row.subject} at {shown(threat_of(row))}"


def _figure(row: Row, value: str, ends: str | None, paper: str | None) -> str:
    if row.is_inconclusive:
        return f"inconclusive ({value})"
    return value + (f" [{ends}]" if ends else "") + (f" ({paper})" if paper else "")


def figure_text(
    row: Row | None, *, interval: bool = False, paper: bool = False, digits: int = 2
) -> str:
    """A row's figure for a table, as `value [low, high] (paper's value)`.

    People see a share in per cent, with at least one decimal place.
    """
    if row is None or math.isnan(row.value):
        return MISSING
    theirs = row.paper if paper else None
    plain = _figure(
        row,
        f"{row.value:z.{digits}f}",
        f"{row.low:z.{digits}f}, {row.high:z.{digits}f}" if interval else None,
        None if theirs is None else f"{theirs:.2f}",
    )
    if not is_share(row.metric):
        return Shown(plain, plain, row)
    digits = max(digits - 2, 1)
    in_per_cent = _figure(
        row,
        percent(row.value, digits),
        f"{100 * row.low:z.{digits}f}, {100 * row.high:z.{digits}f}" if interval else None,
        None if theirs is None else f"{round(100 * theirs, 1):g}%",
    )
    return Shown(plain, in_per_cent, row)


def percent(share: float, digits: int = 1) -> str:
    """A percentage, with enough digits that only exactly 0 and 1 show as 0% and 100%."""
    while 0 < share < 1 and round(100 * share, digits) in (0, 100):
        if digits >= _MOST_PERCENT_DIGITS:
            break
        digits += 1
    return f"{share:z.{digits}%}"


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
