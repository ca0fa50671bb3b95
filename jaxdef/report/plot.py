"""Making matplotlib figures, and turning them into PNG. No global matplotlib state is used."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from jaxdef.core.output.text import printable_lines

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GREEN, GRAY, RED = "#1b9e77", "#b8b8b8", "#d95f02"
SHARE_LIMITS = -0.02, 1.02
"""The limits of an axis of shares, with a margin so that lines at 0 and 1 show."""

_COLOURS = "#333333", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
_MARKERS = "osD^v"


class Plot(NamedTuple):
    """A finished figure.

    Attributes:
        name: The stem of its file in a run folder's `report/`.
        caption: The sentences below it.
        png: The picture.
        width: Its width on the page, in CSS pixels.
        words: All the text in the picture, so that the page can define its terms.
    """

    name: str
    caption: str
    png: bytes
    width: int
    words: str


def new_panels(
    count: int, width: float, height: float, columns: int = 5
) -> tuple["Figure", list["Axes"]]:
    """A figure with `count` panels, each of `width` by `height` inches, in rows of `columns`."""
    from matplotlib.figure import Figure

    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def series_style(number: int) -> tuple[str, str]:
    """A colour and a marker. With seven of one and five of the other, 35 series all differ."""
    return _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]


def legend_below(figure: "Figure", handles: Mapping[str, "Artist"], columns: int) -> None:
    """Add one legend for all the panels, from each label's line or patch."""
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
    )


def as_plot(name: str, caption: str, figure: "Figure") -> Plot:
    """Render a figure."""
    from matplotlib.text import Text

    # Labels hold users' names, so stop matplotlib from reading $...$ in them as maths. Numeric
    # ticks are still empty here, and keep their maths.
    for text in figure.findobj(Text):
        if label := text.get_text():
            text.set(text=printable_lines(label), parse_math=False, usetex=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    words = " ".join(text.get_text() for text in figure.findobj(Text))
    return Plot(name, caption, png.getvalue(), round(96 * figure.get_figwidth()), words)
