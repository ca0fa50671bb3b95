"""A run's plots."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from jaxdef.core.defense import ABSTAIN
from jaxdef.report import detection_figures
from jaxdef.report.canvas import GRAY, GREEN, RED, Plot, arrays_of, as_plot, new_panels
from jaxdef.report.cells import radius_text, rows_of
from jaxdef.report.grids import cell_name, cells_of
from jaxdef.report.radius_plot import least_plot
from jaxdef.report.results import PLAIN, Row
from jaxdef.storage.runs.folder import Run

# With seven colours and five shapes, no two of 35 defenses look alike.
_COLOURS = "#333333", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
_SHAPES = "osD^v"


def delta_plot(run: Run) -> Plot | None:
    found = run.distinct("threat_model", metric="delta")
    if not (threat_models := [name for name in found if name != "all"]):
        return None
    subjects = run.distinct("subject", metric="delta")
    many, handles = len(subjects) > 6, {}
    figure, panels = new_panels(len(threat_models), *((4.6, 4.2, 2) if many else (3.2, 3.2, 3)))
    for axes, threat_model in zip(panels, threat_models, strict=True):
        for subject in run.distinct("subject", threat_model=threat_model, metric="delta"):
            clean = run.row(subject, "clean", "none", "clean_accuracy")
            delta = run.row(subject, threat_model, "all", "delta")
            assert clean and delta
            number = subjects.index(subject)
            colour, shape = _COLOURS[number % len(_COLOURS)], _SHAPES[number % len(_SHAPES)]
            axes.vlines(clean.value, delta.low, delta.high, colour, lw=1, alpha=0.5)
            (handles[subject],) = axes.plot(clean.value, delta.value, shape, color=colour)
        axes.set(title=f"{threat_model} attacks", xlabel="clean accuracy", ylabel="δ", ylim=(0, 1))
    columns = 2 * min(len(panels), 2) + (len(panels) > 1)
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
    )
    caption = (
        "δ against clean accuracy. Vertical bars are 95% intervals, and the lower right is best."
    )
    return as_plot("delta", caption, figure)


def zones_plot(run: Run) -> Plot | None:
    if not (maps := arrays_of(run, "zones")):
        return None
    about = run.results.details["zones"]
    figure, panels = new_panels(len(maps), 2.7, 3.4)
    for axes, (subject, labels) in zip(panels, maps.items(), strict=True):
        kinds = np.select([labels == about["label"], labels == ABSTAIN], [0, 1], 2)
        extent = (-about["extent"], about["extent"]) * 2
        colours = ListedColormap([GREEN, GRAY, RED])
        axes.imshow(kinds, colours, vmin=0, vmax=2, origin="lower", extent=extent)
        axes.plot(0, 0, "k+")
        axes.set(title=subject, xlabel="along the gradient")
    panels[0].set_ylabel("along a random direction")
    legend = {"correct": GREEN, "abstains": GRAY, "wrong": RED}
    handles = [Patch(color=colour, label=name) for name, colour in legend.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    caption = (
        f"Buffer zones around test image {about['test_image']} (the cross). Axes are L2 distances, "
        "and each defense has its own gradient."
    )
    return as_plot("zones", caption, figure)


def roc_plot(run: Run) -> Plot | None:
    if not (threat_models := run.distinct("threat_model", metric="auc")) or not arrays_of(
        run, "roc"
    ):
        return None
    figure, panels = new_panels(len(threat_models), 3.8, 3.4)
    for axes, threat_model in zip(panels, threat_models, strict=True):
        for subject, curve in arrays_of(run, f"roc/{threat_model}").items():
            axes.plot(*curve, label=subject)
        axes.plot([0, 1], [0, 1], ":", color=GRAY)
        axes.set(title=threat_model, xlabel="false alarms", ylabel="adversarial images caught")
        axes.legend(loc="lower right", frameon=False)
    return as_plot("roc", "ROC curves. Normal images are clean and noisy in equal parts.", figure)


def curve_plot(run: Run) -> Plot | None:
    if not (curves := arrays_of(run, "curve")):
        return None
    figure, (axes,) = new_panels(1, 5.5, 3.4)
    for attack, curve in curves.items():
        axes.step(*curve, where="post", label=attack)
    axes.set(xscale="log", xlabel="queries", ylabel=f"median {run.settings['norm']} distance")
    axes.legend(frameon=False)
    caption = "The closest success so far. An image's curve ends where its attack stops."
    return as_plot("curves", caption, figure)


def sweep_of(run: Run) -> np.ndarray | None:
    """That of the run's last cascade, whose passes it records too."""
    return next(reversed(arrays_of(run, "sweep").values()), None)


def sweep_plot(run: Run) -> Plot | None:
    if (sweep := sweep_of(run)) is None:
        return None
    radii, correct, wrong, abstained, images = sweep.T
    figure, (axes,) = new_panels(1, 5.5, 3.4)
    curves = ("correct", correct, GREEN), ("wrong", wrong, RED), ("abstained", abstained, GRAY)
    for name, shares, colour in curves:
        axes.plot(radii, shares, "o-", color=colour, label=name)
    axes.set(xlabel=f"{run.settings['norm']} radius", ylabel="share of images", ylim=(-0.02, 1.02))
    axes.legend(frameon=False)
    caption = (
        f"The first {images[0]:.0f} images against the radius. The whole cascade ran at "
        f"{run.settings['eps']}. Other radii got only its first, short attack, so they flatter "
        "the model more."
    )
    return as_plot("radii", caption, figure)


def images_plot(run: Run) -> Plot | None:
    if not (strips := arrays_of(run, "images")):
        return None
    figure, panels = new_panels(len(strips), 8, 1.25, columns=1)
    for axes, (name, images) in zip(panels, strips.items(), strict=True):
        spaced = np.pad(images, ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=1)
        axes.imshow(np.hstack(list(spaced)), "gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(name, fontsize=9, loc="left")
        axes.set_axis_off()
    return as_plot("images", "The first images, and what became of them.", figure)


def radius_plot(run: Run) -> Plot | None:
    """A panel for each kind of threat that a grid has at several radii."""
    kinds: dict[tuple[str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for one in cells_of(run):
        (row,) = (x for x in rows_of(one, "correct_rate") if x.attack == "all")
        if np.isfinite(row.eps):  # type: ignore[arg-type]
            kind = one.settings["norm"], str(one.settings.get("threat_settings"))
            kinds[kind][row.subject].append(row)
    if not (drawn := {x: y for x, y in kinds.items() if len(next(iter(y.values()))) > 1}):
        return None
    clean, handles = {x.subject: x._replace(eps=0.0) for x in rows_of(run, "clean_accuracy")}, {}
    figure, panels = new_panels(len(drawn), 5.5, 3.4 + 0.1 * len(clean), columns=2)
    for axes, ((norm, _), lines) in zip(panels, drawn.items(), strict=True):
        for number, (subject, rows) in enumerate(lines.items()):
            points = [(x.eps, x.value, x.low, x.high) for x in (clean[subject], *rows)]
            radii, values, low, high = np.array(sorted(points, key=lambda x: x[0] or 0)).T
            colour, shape = _COLOURS[number % len(_COLOURS)], _SHAPES[number % len(_SHAPES)]
            axes.fill_between(radii, low, high, color=colour, alpha=0.15, lw=0)
            (handles[subject],) = axes.plot(radii, values, f"{shape}-", color=colour)
        if np.diff(radii).min() > radii[-1] / 9:  # Closer labels would overlap.
            axes.set_xticks(radii, [*map(radius_text, radii)])
        axes.set(ylabel="correct", ylim=(-0.02, 1.02))
        axes.set_xlabel(f"{norm} radius")
    columns = 2 * min(len(panels), 2)
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
    )
    caption = "The share that stays correct under all attacks. Bands are 95% intervals."
    return as_plot("radii", caption, figure)


def _of_cells(run: Run) -> Iterator[Plot]:
    for number, one in enumerate(cells_of(run)):
        for plot in filter(None, (least_plot(one), curve_plot(one))):
            caption = f"{cell_name(one.settings)}. {plot.caption}"
            yield plot._replace(name=f"{plot.name}-{number + 1}", caption=caption)


def plots(run: Run) -> list[Plot]:
    if run.command == PLAIN:
        return []
    if run.is_grid:
        return [*filter(None, [radius_plot(run)]), *_of_cells(run)]
    makers = delta_plot, zones_plot, roc_plot, least_plot, sweep_plot, curve_plot
    return [
        plot for make in (*makers, *detection_figures.MAKERS, images_plot) if (plot := make(run))
    ]
