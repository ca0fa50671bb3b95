"""Each attack's examples beside their images."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxdef.report.canvas import Plot, arrays_of, as_plot, new_panels
from jaxdef.report.grids import cell_name, cells_of
from jaxdef.storage.runs.folder import Run

_LARGEST_SIDE, _MOST_IN_A_GRID = 320, 8


class Example(NamedTuple):
    source: str
    label: str
    before: str
    after: str
    gain: float
    panels: list[bytes]
    """The image, the magnified change and the example, as PNG."""


def _png(pixels: np.ndarray) -> bytes:
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def galleries(run: Run) -> dict[str, list[Example]]:
    if run.is_grid:  # Each model within the last threat; all the cells would fill many pages.
        last = {x.settings["model"]: x for x in cells_of(run)}.values()
        named = {
            f"{x} on {cell_name(one.settings)}": y
            for one in last
            for x, y in galleries(one).items()
        }
        return dict([*named.items()][:_MOST_IN_A_GRID])
    found = {}
    for attack, panels in arrays_of(run, "gallery").items():
        about = run.results.details["gallery"][attack]
        sources = (
            f"{file} (image {index})" if file else f"Image {index}"
            for index, file in zip(about["index"], about["file"], strict=True)
        )
        columns = (about[x] for x in ("label", "clean_prediction", "prediction", "gain"))
        pictures = ([*map(_png, row)] for row in panels)
        found[attack] = [Example(*row) for row in zip(sources, *columns, pictures, strict=True)]
    return found


def gallery_plot(run: Run) -> Plot | None:
    """The same for a paper: a strip for each attack."""
    if not (strips := arrays_of(run, "gallery")):
        return None
    figure, panels = new_panels(len(strips), 10, 1.15, columns=1)
    for axes, (attack, rows) in zip(panels, strips.items(), strict=True):
        gap = rows.shape[3] // 8 + 1
        triples = [np.hstack(list(row)) for row in rows]
        spaced = np.pad(triples, ((0, 0), (0, 0), (0, gap), (0, 0)), constant_values=255)
        axes.imshow(np.hstack(list(spaced)), "gray", vmin=0, vmax=255)
        axes.set_title(f"{attack}: image, magnified change, example", fontsize=9, loc="left")
        axes.set_axis_off()
    return as_plot("images", "Images, their magnified changes, and the examples.", figure)
