"""Accuracy against radius, from each image's smallest adversarial distance, as a plot and as CSV.

The distances are the arrays `least/ATTACK`, and `least/all` for the smallest over all attacks. A
distance is 0 for an image that is misclassified when clean, and infinite if no example was found.
"""

import numpy as np

from jaxdef.core.metrics import proportion
from jaxdef.report.plot import Plot, as_plot, new_panels, show_shares
from jaxdef.report.text import radius_label
from jaxdef.storage.runs.run import Run
from jaxdef.storage.runs.spreadsheet import csv_text, inert

CURVES_NAME = "accuracy-by-radius"
_BAND_POINTS = 200


def _steps(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The radii at which accuracy drops, starting with 0, and the accuracy from each one on."""
    radii = np.unique(np.append(distances[np.isfinite(distances)], np.float32(0)))
    return radii, 1 - np.searchsorted(np.sort(distances), radii, "right") / len(distances)


def _median_text(distances: np.ndarray) -> str:
    """The median distance of the images that are correct when clean, unbroken ones included."""
    correct = distances[distances > 0]
    if not len(correct):
        return "none"
    median = np.median(correct)
    return f"{median:.4g}" if np.isfinite(median) else "not reached"


def _largest_radius(run: Run, distances: np.ndarray) -> float:
    """Where the plot ends: at the threat's radius, or just past most examples if it has none."""
    bound = run.rows[0].eps or np.inf
    if np.isfinite(bound):
        return bound
    found = distances[np.isfinite(distances) & (distances > 0)]
    # Use a quantile, so that a few distant examples do not squeeze the rest into a corner.
    return 1.5 * np.quantile(found, 0.95) if len(found) else 1


def curves_plot(run: Run) -> Plot | None:
    """A single evaluation's curves, with a 95% band around the lowest."""
    curves = run.arrays_in("least")
    if not curves:
        return None
    smallest = curves.pop("all")
    if len(run.settings["attacks"]) > 1:
        curves["worst case"] = smallest
    end = _largest_radius(run, smallest)

    figure, (axes,) = new_panels(1, 5.5, 3.4)
    for name, distances in curves.items():
        radii, shares = _steps(distances)
        label = f"{name}, median {_median_text(distances)}"
        edges = [*radii, max(end, radii[-1])]
        (line,) = axes.step(edges, [*shares, shares[-1]], where="post", label=label)
        if name == "worst case":
            line.set(color="k", linestyle="--")
    band_radii = np.linspace(0, end, _BAND_POINTS)
    band = [proportion(smallest > radius) for radius in band_radii]
    low, high = [x.low for x in band], [x.high for x in band]
    axes.fill_between(band_radii, low, high, color="k", alpha=0.1, lw=0, step="post")
    axes.set(xlim=(0, end), xlabel=radius_label(run.settings["norm"]))
    show_shares(axes, "Robust accuracy")
    axes.legend(frameon=False)

    caption = (
        f"The share of {len(smallest):,} images for which no example was found within each radius, "
        "and the 95% interval of the lowest curve. The median distance, over the images that are "
        f"correct when clean, is {_median_text(smallest)}. A stronger attack may find closer "
        "examples."
    )
    if run.settings.get("targeted"):
        caption += " These attacks aimed at a target, and another wrong class is usually closer."
    return as_plot(CURVES_NAME, caption, figure)


def curves_csv(run: Run) -> str | None:
    """A single evaluation's curves, with a line for each step."""
    rows = [
        [inert(name), str(radius), round(share, 8), len(distances)]
        for name, distances in run.arrays_in("least").items()
        for radius, share in zip(*_steps(distances), strict=True)
    ]
    return csv_text([["attack", "radius", "correct", "n"], *rows]) if rows else None
