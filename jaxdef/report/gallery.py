"""The gallery: a few of each attack's adversarial examples, beside the images they came from."""

import io
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdef.core.output.text import printable
from jaxdef.report.plot import Plot, as_plot, new_panels
from jaxdef.report.text import cell_title
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.run import Run

if TYPE_CHECKING:
    from PIL.Image import Image

_LARGEST_SIDE = 320
# The sizes in the picture of all galleries, in pixels.
_PICTURE_WIDTH, _STRIP_HEIGHT, _TITLE_SIZE = 1300, 120, 16
_MOST_GALLERIES_IN_A_GRID = 8


class Example(NamedTuple):
    """One entry of a gallery.

    Attributes:
        source: The image's index in the data, and its file if it has one.
        label: Its true class.
        before: The model's answer on the image.
        after: The model's answer on the adversarial example.
        gain: The factor by which the change is magnified.
        panels: The image, the magnified change and the adversarial example, each as PNG.
    """

    source: str
    label: str
    before: str
    after: str
    gain: float
    panels: list[bytes]


def _as_image(pixels: np.ndarray) -> "Image":
    from PIL.Image import fromarray

    return fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _png(picture: "Image") -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _thumbnail(pixels: np.ndarray) -> bytes:
    picture = _as_image(pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return _png(picture)


def _examples(cell: Run, attack: str) -> list[Example]:
    columns = cell.details["gallery"][attack]
    examples = []
    for i, panels in enumerate(cell.arrays[f"gallery/{attack}"]):
        index, file = columns["index"][i], columns["file"][i]
        example = Example(
            source=f"{file} (image {index})" if file else f"Image {index}",
            label=columns["label"][i],
            before=columns["clean_prediction"][i],
            after=columns["prediction"][i],
            gain=columns["gain"][i],
            panels=[_thumbnail(panel) for panel in panels],
        )
        examples.append(example)
    return examples


def galleries(run: Run) -> dict[str, list[Example]]:
    """A run's galleries, by title. A grid shows only each model's last threat, to stay short."""
    last_cells = {cell.settings.get("model"): cell for cell in cells_of(run)}.values()
    shown = [(cell, attack) for cell in last_cells for attack in cell.arrays_in("gallery")]
    if not run.is_grid:
        return {attack: _examples(cell, attack) for cell, attack in shown}
    return {
        f"{attack} on {cell_title(cell.rows[0])}": _examples(cell, attack)
        for cell, attack in shown[:_MOST_GALLERIES_IN_A_GRID]
    }


def gallery_picture(run: Run) -> bytes | None:
    """A single evaluation's galleries as one PNG for a paper, with a strip for each attack.

    Pillow draws it, so that a run with no plots need not import matplotlib.
    """
    from PIL import Image, ImageDraw

    strips = run.arrays_in("gallery")
    if not strips:
        return None
    rows = []
    for attack, examples in strips.items():
        gap = examples.shape[3] // 8 + 1
        triples = [np.hstack(list(example)) for example in examples]
        spaced = np.pad(triples, ((0, 0), (0, 0), (0, gap), (0, 0)), constant_values=255)
        strip = _as_image(np.hstack(list(spaced))).convert("RGB")
        scale = min(_PICTURE_WIDTH / strip.width, _STRIP_HEIGHT / strip.height)
        size = max(int(scale * strip.width), 1), max(int(scale * strip.height), 1)
        sampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
        row = Image.new("RGB", (_PICTURE_WIDTH, 2 * _TITLE_SIZE + size[1]), "white")
        title = f"{printable(attack)}: image, magnified change, example"
        ImageDraw.Draw(row).text((0, _TITLE_SIZE // 2), title, "black", font_size=_TITLE_SIZE)
        row.paste(strip.resize(size, sampling), (0, 2 * _TITLE_SIZE))
        rows.append(np.asarray(row))
    return _png(Image.fromarray(np.vstack(rows)))


def strips_plot(run: Run) -> Plot | None:
    """A strip for each array `images/LABEL`, such as clean images and then their examples."""
    strips = run.arrays_in("images")
    if not strips:
        return None
    figure, panels = new_panels(len(strips), 8, 1.25, columns=1)
    for axes, (name, images) in zip(panels, strips.items(), strict=True):
        spaced = np.pad(images, ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=1)
        axes.imshow(np.hstack(list(spaced)), "gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(name, fontsize=9, loc="left")
        axes.set_axis_off()
    caption = "The first few images. Each strip's title says what was done to them."
    return as_plot("images", caption, figure)
