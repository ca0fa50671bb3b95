"""Making matplotlib figures, and turning them into PNG, PDF and SVG. pyplot is never used."""

import dataclasses
import io
import textwrap
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from jaxdef.core.output.text import printable_lines

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GREEN, GRAY, RED = "#1b9e77", "#b8b8b8", "#d95f02"

_COLOURS = "#333333", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
_MARKERS = "osD^v"
# For the width of a legend: that of its text, and of the line or patch before each label.
_CHARACTERS_PER_INCH, _HANDLE_CHARACTERS = 13, 8
# With no dates in them, the same run gives the same files.
_METADATA = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclasses.dataclass(frozen=True)
class Plot:
    """A finished figure, which is drawn when a file of it is needed.

    Attributes:
        name: The stem of its files in a run folder's `report/`.
        caption: The sentences below it.
        figure: The picture.
    """

    name: str
    caption: str
    figure: "Figure"

    @property
    def width(self) -> int:
        """Its width on the page, in CSS pixels."""
        return round(96 * self.figure.get_figwidth())

    @property
    def words(self) -> str:
        """All the text in the picture, so that the page can define its terms."""
        from matplotlib.text import Text

        return " ".join(text.get_text() for text in self.figure.findobj(Text)).replace("\n", " ")

    def reword(self, change: Callable[[str], str]) -> None:
        """Change each label's text, and show it as it is, even if it holds `$...$`."""
        from matplotlib.text import Text

        for text in self.figure.findobj(Text):
            if label := text.get_text():  # Numeric ticks are still empty, and keep their maths.
                text.set(text=change(label), parse_math=False, usetex=False)

    def _drawn(self, suffix: str) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format=suffix, dpi=130, metadata=_METADATA[suffix])
        return file.getvalue()

    @cached_property
    def png(self) -> bytes:
        return self._drawn("png")

    def files(self) -> dict[str, bytes]:
        """The picture as PNG, PDF and SVG, by suffix."""
        import matplotlib
        from matplotlib.patheffects import Normal
        from matplotlib.text import Text

        files = {"png": self.png}
        self.figure.set_layout_engine(None)  # Keep the PNG's layout, which is slow to find.
        with matplotlib.rc_context({"svg.hashsalt": "jaxdef"}):  # So that its ids repeat.
            files["svg"] = self._drawn("svg")
        # Draw the PDF's text as outlines. Journals refuse matplotlib's Type 3 fonts, and
        # embedding a TrueType one takes longer than all the drawing.
        for text in self.figure.findobj(Text):
            text.set_path_effects([Normal()])
        return files | {"pdf": self._drawn("pdf")}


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
    """Add one legend for all the panels, from each label's line or patch.

    Long labels get fewer `columns`, and wrap, so that the legend stays within the figure.
    """
    room = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
    longest = max(map(len, handles), default=0) + _HANDLE_CHARACTERS
    columns = max(min(columns, room // longest), 1)
    labels = [textwrap.fill(x, room - _HANDLE_CHARACTERS, break_on_hyphens=False) for x in handles]
    figure.legend(
        handles.values(), labels, loc="outside lower center", ncols=columns, frameon=False
    )


def show_shares(axes: "Axes", label: str) -> None:
    """Make the vertical axis one of per cents, with a margin so that lines at its ends show."""
    axes.set(ylabel=label, ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter("{x:.0%}")


def as_plot(name: str, caption: str, figure: "Figure") -> Plot:
    """Finish a figure. Its labels may hold users' names, which stay text."""
    plot = Plot(name, caption, figure)
    plot.reword(printable_lines)
    return plot
