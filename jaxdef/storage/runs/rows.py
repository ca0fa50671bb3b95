"""One figure of a run, as a line of `results.csv`."""

import re
from typing import NamedTuple

PLAIN = "results"
"""The `command` of rows that were selected or assembled by hand, and are no whole run."""

INCONCLUSIVE = "inconclusive_"
"""Goes before the metric of a figure whose attack was shown to be too weak.

So a script that selects `correct_rate` cannot take such a figure for robust accuracy.
"""

THREAT_COLUMNS = "threat", "norm", "eps"
"""The columns that tell a grid's threats apart. Format version 1 does not have them."""


class Row(NamedTuple):
    """One line of `results.csv`: a figure over `n` images, and its 95% interval."""

    subject: str
    threat_model: str
    attack: str
    metric: str
    value: float
    n: int
    low: float
    high: float
    paper: float | None = None
    """The same figure as the paper prints it, for its own networks and budgets."""
    threat: str | None = None
    """In an evaluation, the threat's name. `norm` and `eps` are its kind and its radius."""
    norm: str | None = None
    eps: float | None = None

    @property
    def is_inconclusive(self) -> bool:
        return self.metric.startswith(INCONCLUSIVE)


def subject_name(text: str) -> str:
    """Turn a user's name into lower case with hyphens, which is safe in paths and spreadsheets."""
    return re.sub(r"[\W_]+", "-", text.lower()).strip("-") or "model"
