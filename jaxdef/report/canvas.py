"""What every plot is made of. No global matplotlib state is used."""

import io
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from jaxdef.core.text import printable_lines
from jaxdef.storage.runs.folder import Run

GREEN, GRAY, RED = "#1b9e77", "#b8b8b8", "#d95f02"


class Plot(NamedTuple):
    name: str
    caption: str
    png: bytes
    width: int
    """In CSS pixels, at which its text has the size that it was set in."""
    words: str
    """Its titles and labels, whose terms the page defines."""


def as_plot(name: str, caption: str, figure: Figure) -> Plot:
    # Labels hold users' names, which are no formulas. Numeric ticks get their text only when drawn.
    for text in figure.findobj(Text):
        if label := text.get_text():
            text.set(text=printable_lines(label), parse_math=False, usetex=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    words = " ".join(text.get_text() for text in figure.findobj(Text))
    return Plot(name, caption, png.getvalue(), round(96 * figure.get_figwidth()), words)


def new_panels(
    count: int, width: float, height: float, columns: int = 5
) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def arrays_of(run: Run, kind: str) -> dict[str, np.ndarray]:
    arrays = run.results.arrays.items()
    return {name.removeprefix(f"{kind}/"): x for name, x in arrays if name.startswith(f"{kind}/")}
