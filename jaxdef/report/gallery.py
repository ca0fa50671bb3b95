"""The gallery: a few of each attack's adversarial examples, beside the images they came from."""

import io
from typing import NamedTuple

import numpy as np

from jaxdef.report.plot import Plot, as_plot, new_panels
from jaxdef.storage.runs.cells import cell_name, cells_of
from jaxdef.storage.runs.run import Run

_LARGEST_SIDE = 320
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


def _png(pixels: np.ndarray) -> bytes:
    from PIL import Image

    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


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
            panels=[_png(panel) for panel in panels],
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
        f"{attack} on {cell_name(cell.settings)}": _examples(cell, attack)
        for cell, attack in shown[:_MOST_GALLERIES_IN_A_GRID]
    }


def gallery_plot(run: Run) -> Plot | None:
    """A single evaluation's galleries as one picture for a paper, with a strip for each attack."""
    strips = run.arrays_in("gallery")
    if not strips:
        return None
    figure, panels = new_panels(len(strips), 10, 1.15, columns=1)
    for axes, (attack, examples) in zip(panels, strips.items(), strict=True):
        gap = examples.shape[3] // 8 + 1
        triples = [np.hstack(list(example)) for example in examples]
        spaced = np.pad(triples, ((0, 0), (0, 0), (0, gap), (0, 0)), constant_values=255)
        axes.imshow(np.hstack(list(spaced)), "gray", vmin=0, vmax=255)
        axes.set_title(f"{attack}: image, magnified change, example", fontsize=9, loc="left")
        axes.set_axis_off()
    return as_plot("images", "Images, their magnified changes, and the examples.", figure)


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
