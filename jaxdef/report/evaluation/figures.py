"""An evaluation's plots. Each function returns None if the run has no data for its plot."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxdef.report.evaluation.cell_labels import labelled_cells
from jaxdef.report.evaluation.radius_curves import CURVES_NAME, curves_csv, curves_plot
from jaxdef.report.gallery import gallery_picture, strips_plot
from jaxdef.report.plot import (
    GRAY,
    GREEN,
    RED,
    Plot,
    as_plot,
    legend_below,
    new_panels,
    series_style,
    show_shares,
)
from jaxdef.report.text import norm_text, radius_label, radius_text
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run


def plots(run: Run) -> list[Plot | None]:
    """A grid's plot across its radii, and then each cell's plots."""
    found = [_across_radii_plot(run)]
    # A grid shows the radii that were asked for, in place of each cell's rougher sweep.
    makers = (
        [curves_plot, _queries_plot] if run.is_grid else [curves_plot, _sweep_plot, _queries_plot]
    )
    for cell in labelled_cells(run):
        for make in makers:
            if plot := make(cell.run):
                caption = f"{cell.title}. {plot.caption}" if cell.title else plot.caption
                found.append(
                    dataclasses.replace(plot, name=plot.name + cell.suffix, caption=caption)
                )
    return [*found, strips_plot(run)]  # Older runs have strips in place of a gallery.


def extra_files(run: Run) -> Iterator[tuple[str, bytes]]:
    """The data of each cell's radius curves, and the gallery as one picture."""
    for cell in labelled_cells(run):
        if text := curves_csv(cell.run):
            yield f"{CURVES_NAME}{cell.suffix}.csv", text.encode()
    if picture := gallery_picture(run):
        yield "images.png", picture


def _queries_plot(run: Run) -> Plot | None:
    """The median distance against the number of queries, for attacks that minimise it."""
    curves = run.arrays_in("curve")
    if not curves:
        return None
    figure, (axes,) = new_panels(1, 5.5, 3.4)
    for attack, (queries, distances) in curves.items():
        axes.step(queries, distances, where="post", label=attack)
    norm = norm_text(run.settings["norm"])
    axes.set(xscale="log", xlabel="Queries", ylabel=f"Median {norm} distance")
    axes.legend(frameon=False)
    caption = "The closest success so far. An image's curve ends where its attack stops."
    return as_plot("curves", caption, figure)


def sweep_of(run: Run) -> np.ndarray | None:
    """The last sweep over radii that `auto` recorded in a run, if any.

    Its columns are the radius, the correct, wrong and abstained shares, and the number of images.
    """
    sweeps = list(run.arrays_in("sweep").values())
    return sweeps[-1] if sweeps else None


def _sweep_plot(run: Run) -> Plot | None:
    sweep = sweep_of(run)
    if sweep is None:
        return None
    radii, correct, wrong, abstained, images = sweep.T
    figure, (axes,) = new_panels(1, 5.5, 3.4)
    axes.plot(radii, correct, "o-", color=GREEN, label="correct")
    axes.plot(radii, wrong, "o-", color=RED, label="wrong")
    axes.plot(radii, abstained, "o-", color=GRAY, label="abstained")
    axes.set_xlabel(radius_label(run.settings["norm"]))
    show_shares(axes, "Share of images")
    axes.legend(frameon=False)
    caption = (
        f"The first {images[0]:.0f} images against the radius. The whole cascade ran at "
        f"{run.settings['eps']}. Other radii got only its first, short attack, so they overstate "
        "the model's accuracy more."
    )
    return as_plot("radii", caption, figure)


def _worst_cases_by_threat(run: Run) -> list[tuple[str, dict[str, list[Row]]]]:
    """For each threat that was run at several finite radii: its norm, and each model's rows."""
    groups: dict[tuple[str, str], dict[str, list[Row]]] = {}
    for cell in cells_of(run):
        (row,) = cell.figures("correct_rate", attack="all")
        if row.eps is not None and np.isfinite(row.eps) and not row.is_inconclusive:
            threat = cell.settings["norm"], str(cell.settings.get("threat_settings"))
            groups.setdefault(threat, {}).setdefault(row.subject, []).append(row)
    return [
        (norm, by_model)
        for (norm, _), by_model in groups.items()
        if max(map(len, by_model.values())) > 1
    ]


def _across_radii_plot(run: Run) -> Plot | None:
    """Each model's accuracy under all attacks against the radius, with a panel for each threat."""
    threats = _worst_cases_by_threat(run)
    if not threats:
        return None
    clean = {row.subject: row._replace(eps=0.0) for row in run.where(metric="clean_accuracy")}
    figure, panels = new_panels(len(threats), 5.5, 3.4 + 0.1 * len(clean), columns=2)
    handles = {}
    for axes, (norm, by_model) in zip(panels, threats, strict=True):
        for model, rows in by_model.items():
            rows = sorted([clean[model], *rows], key=lambda row: row.eps or 0)
            radii, values, low, high = np.array([(x.eps, x.value, x.low, x.high) for x in rows]).T
            colour, marker = series_style(list(clean).index(model))
            axes.fill_between(radii, low, high, color=colour, alpha=0.15, lw=0)
            (handles[model],) = axes.plot(radii, values, f"{marker}-", color=colour)
        radii = np.unique([0, *(row.eps or 0 for rows in by_model.values() for row in rows)])
        if np.diff(radii).min() > radii[-1] / 9:  # Label the radii, unless that would overlap.
            axes.set_xticks(radii, [radius_text(radius) for radius in radii])
        axes.set_xlabel(radius_label(norm))
        show_shares(axes, "Robust accuracy")
    legend_below(figure, handles, columns=2 if len(panels) == 1 else 4)
    caption = "The share that stays correct under all attacks. Bands are 95% intervals."
    return as_plot("radii", caption, figure)
