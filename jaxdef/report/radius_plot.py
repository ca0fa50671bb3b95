"""Accuracy against radius, as a plot and as a CSV file, from each image's least distance."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxdef.core.metrics import proportion
from jaxdef.report.canvas import Plot, arrays_of, as_plot, new_panels
from jaxdef.report.grids import cells_of
from jaxdef.storage.runs.folder import Run
from jaxdef.storage.runs.spreadsheet import csv_text, inert

_NAME = "accuracy-by-radius"
_BAND_POINTS = 200


def _steps(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Zero and each radius at which an image falls, and the share that is correct from there on."""
    radii = np.unique(np.append(distances[np.isfinite(distances)], np.float32(0)))
    return radii, 1 - np.searchsorted(np.sort(distances), radii, "right") / len(distances)


def _median(distances: np.ndarray) -> str:
    """Over the images that were correct, those with no example among them."""
    if not len(correct := distances[distances > 0]):
        return "none"
    return f"{median:.4g}" if np.isfinite(median := np.median(correct)) else "not reached"


def least_plot(run: Run) -> Plot | None:
    if not (curves := arrays_of(run, "least")):
        return None
    best, bound = curves.pop("all"), run.results.rows[0].eps or np.inf
    if len(run.settings["attacks"]) > 1:
        curves["worst case"] = best
    # A few far examples, or one weak attack, would squeeze the rest into a corner.
    found = best[np.isfinite(best) & (best > 0)]
    end = bound if np.isfinite(bound) else 1.5 * np.quantile(found, 0.95) if len(found) else 1
    figure, (axes,) = new_panels(1, 5.5, 3.4)
    for name, distances in curves.items():
        radii, shares = _steps(distances)
        style = {"color": "k", "ls": "--"} if name == "worst case" else {}
        label = f"{name}, median {_median(distances)}"
        edges = [*radii, max(end, radii[-1])]
        axes.step(edges, [*shares, shares[-1]], where="post", label=label)[0].set(**style)
    grid = np.linspace(0, end, _BAND_POINTS)
    low, high = np.array([proportion(best > radius)[1:3] for radius in grid]).T
    axes.fill_between(grid, low, high, color="k", alpha=0.1, lw=0, step="post")
    axes.set(xlim=(0, end), ylim=(-0.02, 1.02), ylabel="correct")
    axes.set_xlabel(f"{run.settings['norm']} radius")
    axes.legend(frameon=False)
    caption = (
        f"The share of {len(best):,} images for which no example was found within each radius, "
        "and the 95% interval of the lowest curve. The median distance, over the images that are "
        f"correct when clean, is {_median(best)}. A stronger attack may find closer examples."
    )
    if run.settings.get("targeted"):
        caption += " These attacks aimed at a target, and another wrong class is usually closer."
    return as_plot(_NAME, caption, figure)


def least_files(run: Run) -> Iterator[tuple[Path, bytes]]:
    for number, one in enumerate(cells_of(run)):
        rows = [
            [inert(name), str(radius), round(share, 8), len(distances)]
            for name, distances in arrays_of(one, "least").items()
            for radius, share in zip(*_steps(distances), strict=True)
        ]
        if rows:
            name = f"{_NAME}-{number + 1}" if run.is_grid else _NAME
            text = csv_text([["attack", "radius", "correct", "n"], *rows])
            yield Path("report", f"{name}.csv"), text.encode()
