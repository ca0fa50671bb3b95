"""The plots of a detection study's report, numbered as in the paper.

Each is None if the run has no data for it. A setting is a threat model, as in the paper.
"""

from typing import TYPE_CHECKING

import numpy as np

from jaxdef.report.gallery import strips_plot
from jaxdef.report.plot import GRAY, Plot, as_plot, new_panels
from jaxdef.storage.runs.run import Run
from jaxdef.studies.detection.patches import DOMAINS
from jaxdef.studies.detection.tables import settings_of, tested_detectors

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Markers by the first three letters of a detector's name: PRD, FRD and the controls.
_MARKERS = {"prd": "s", "frd": "o", "con": "x"}


def plots(run: Run) -> list[Plot | None]:
    makers = _gap_plot, _settings_plot, _patches_plot, _layers_plot, _umap_plot, strips_plot
    return [make(run) for make in makers]


def _values(
    run: Run, subject: str, settings: list[str], attack: str, metric: str = "auc"
) -> list[float]:
    """A detector's figure in each setting, or NaN where it has none."""
    rows = (run.row(subject, setting, attack, metric) for setting in settings)
    return [row.value if row else np.nan for row in rows]


def _share_legend(figure: "Figure", axes: "Axes", columns: int) -> None:
    """Show one panel's legend below the whole figure."""
    handles, _ = axes.get_legend_handles_labels()
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)


def _gap_plot(run: Run) -> Plot | None:
    """Each detector's white-box AUC against its AUC in each black-box setting."""
    settings, subjects = settings_of(run), tested_detectors(run)
    if not subjects or "white-box" not in settings or len(settings) < 2:
        return None
    figure, panels = new_panels(len(settings) - 1, 3.2, 4)
    black_box_settings = [name for name in settings if name != "white-box"]
    for axes, setting in zip(panels, black_box_settings, strict=True):
        for subject in subjects:
            black_box, white_box = _values(run, subject, [setting, "white-box"], "all")
            axes.plot(black_box, white_box, _MARKERS.get(subject[:3], "^"), label=subject)
        axes.axline((0.7, 0.7), slope=1, color=GRAY, linestyle=":")
        axes.set(xlabel=f"AUC {setting}", ylabel="AUC white-box")
    _share_legend(figure, panels[0], columns=2 * len(panels))
    caption = "Figure 1. A detector on the dotted line loses nothing to black-box attacks."
    return as_plot("gap", caption, figure)


def _draw_aucs(
    axes: "Axes", title: str, settings: list[str], lines: dict[str, list[float]]
) -> None:
    """Draw labelled lines of AUCs across the settings."""
    for label, values in lines.items():
        axes.plot(values, "o-", markersize=3, label=label)
    axes.set(title=title, ylabel="AUC", ylim=(0.3, 1))
    axes.set_xticks(range(len(settings)), settings, fontsize=8)


def _settings_plot(run: Run) -> Plot | None:
    """A panel for each method, with the AUCs of its detector for each training attack."""
    subjects = tested_detectors(run)
    if not subjects:
        return None
    settings, attacks = settings_of(run), run.settings.get("attacks", ())
    figure, panels = new_panels(len(subjects), 3.2, 2.6)
    for axes, subject in zip(panels, subjects, strict=True):
        lines = {attack: _values(run, subject, settings, attack) for attack in attacks}
        _draw_aucs(axes, subject, settings, lines)
    _share_legend(figure, panels[0], columns=6)
    return as_plot("settings", "Figure 2. A line for each training attack's detector.", figure)


def _patches_plot(run: Run) -> Plot | None:
    """For each setting, the density of patches' effects above, and one image's maps below."""
    effects = run.arrays_in("patches")  # Each is (images, domains, patch rows, patch columns).
    if not effects:
        return None
    from scipy.stats import gaussian_kde  # Slow to import, and few reports need it.

    figure, panels = new_panels(2 * len(effects), 3.2, 2.2, columns=len(effects))
    for number, (setting, values) in enumerate(effects.items()):
        density, maps = panels[number], panels[number + len(effects)]
        logs = np.log10(values.astype(float))
        grid = np.linspace(logs.min() - 0.2, logs.max() + 0.2, 200)
        for domain, sample in zip(DOMAINS, logs.swapaxes(0, 1), strict=True):
            if np.ptp(sample):  # A constant sample has no density.
                density.plot(grid, gaussian_kde(sample.ravel())(grid), label=domain)
        density.set(title=setting, xlabel="log₁₀ of a patch's effect", yticks=[])
        spaced = np.pad(values[0].astype(float), ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
        maps.imshow(np.hstack(list(spaced))[:, :-1], "magma", vmin=0)
        maps.set(xlabel=" · ".join(DOMAINS), xticks=[], yticks=[], frame_on=False)
    panels[0].legend(frameon=False)
    caption = (
        "Figure 3. How far one patch of a PGD example lowers the true logit and raises the wrong "
        "one, summed: over all patches, and as maps of the first image."
    )
    return as_plot("patches", caption, figure)


def _layers_plot(run: Run) -> Plot | None:
    """The AUCs of detectors that each see one layer, with a panel for each training attack."""
    attacks = [name for name in run.distinct("attack", metric="layer_auc") if name != "all"]
    if not attacks:
        return None
    settings = settings_of(run)
    figure, panels = new_panels(len(attacks), 4.6, 3.4)
    for axes, attack in zip(panels, attacks, strict=True):
        # Subjects are named METHOD-LAYER, where the method has three parts, as in frd-base-pha.
        subjects = run.distinct("subject", metric="layer_auc", attack=attack)
        method = "-".join(subjects[0].split("-")[:3])
        lines = {}
        for subject in subjects:
            layer = subject.removeprefix(f"{method}-")
            lines[layer] = _values(run, subject, settings, attack, "layer_auc")
        for control in run.distinct("subject", metric="control_layer_auc", attack=attack):
            lines[control] = _values(run, control, settings, attack, "control_layer_auc")
        _draw_aucs(axes, f"{method}, fitted to {attack}", settings, lines)
        for line in axes.lines:
            line.set_linestyle(":" if str(line.get_label()).startswith("control") else "-")
        axes.legend(frameon=False, fontsize=8)
    caption = "Figure 5. stage1 is nearest the input, and features is the last hidden layer."
    return as_plot("layers", caption, figure)


def _umap_plot(run: Run) -> Plot | None:
    """How far reconstruction moves images in the victim's features, for each group of images."""
    from matplotlib.collections import LineCollection

    groups = run.arrays_in("umap")  # Each is (before and after, images, 2).
    if not groups:
        return None
    figure, panels = new_panels(len(groups), 4.6, 4.4)
    labels = run.arrays["umap-labels"]
    for axes, (name, points) in zip(panels, groups.items(), strict=True):
        axes.add_collection(
            LineCollection(list(points.swapaxes(0, 1)), colors=GRAY, linewidths=0.3)
        )
        for (x, y), marker in zip(points.swapaxes(1, 2), "ox", strict=True):
            axes.scatter(x, y, s=9, c=labels, cmap="tab10", marker=marker, linewidths=0.7, zorder=2)
        axes.set(title=name, xticks=[], yticks=[])
    caption = (
        "Figure 6. UMAP of the victim's last hidden layer. A line runs from each image (dot) to "
        "its phase reconstruction (cross); colours are true classes."
    )
    return as_plot("umap", caption, figure)
