"""The plots of a detection run."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxdef.report.canvas import GRAY, Plot, arrays_of, as_plot, new_panels
from jaxdef.report.detection_tables import detectors_of, settings_of
from jaxdef.storage.runs.folder import Run

DOMAINS = "pixel", "amplitude", "phase"


def _values(
    run: Run, subject: str, settings: list[str], attack: str, metric: str = "auc"
) -> list[float]:
    rows = (run.row(subject, setting, attack, metric) for setting in settings)
    return [row.value if row else np.nan for row in rows]


def _subjects(run: Run) -> list[str]:
    return [x for x in detectors_of(run) if run.row(x, "all", "all", "auc")]


def gap_plot(run: Run) -> Plot | None:
    settings, subjects = settings_of(run), _subjects(run)
    if not subjects or "white-box" not in settings or len(settings) < 2:
        return None
    figure, panels = new_panels(len(settings) - 1, 3.2, 4)
    markers = {"prd": "s", "frd": "o", "con": "x"}
    for axes, setting in zip(panels, settings[1:], strict=True):
        for subject in subjects:
            black, white = _values(run, subject, [setting, "white-box"], "all")
            axes.plot(black, white, markers.get(subject[:3], "^"), label=subject)
        axes.axline((0.7, 0.7), slope=1, color=GRAY, linestyle=":")
        axes.set(xlabel=f"AUC {setting}", ylabel="AUC white-box")
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(handles=handles, loc="outside lower center", ncols=2 * len(panels), frameon=False)
    caption = "Figure 1. A detector on the dotted line loses nothing to black-box attacks."
    return as_plot("gap", caption, figure)


def _profile(axes: Axes, title: str, settings: list[str], lines: dict[str, list[float]]) -> None:
    for label, values in lines.items():
        axes.plot(values, "o-", markersize=3, label=label)
    axes.set(title=title, ylabel="AUC", ylim=(0.3, 1))
    axes.set_xticks(range(len(settings)), settings, fontsize=8)


def settings_plot(run: Run) -> Plot | None:
    settings, attacks = settings_of(run), run.settings.get("attacks", ())
    if not (subjects := _subjects(run)):
        return None
    figure, panels = new_panels(len(subjects), 3.2, 2.6)
    for axes, subject in zip(panels, subjects, strict=True):
        _profile(axes, subject, settings, {x: _values(run, subject, settings, x) for x in attacks})
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)
    return as_plot("settings", "Figure 2. A line for each training attack's detector.", figure)


def patches_plot(run: Run) -> Plot | None:
    if not (effects := arrays_of(run, "patches")):
        return None
    from scipy.stats import gaussian_kde  # Slow to import, and few reports need it.

    figure, panels = new_panels(2 * len(effects), 3.2, 2.2, len(effects))
    for number, (setting, values) in enumerate(effects.items()):
        density, maps = panels[number], panels[number + len(effects)]
        logs = np.log10(values.astype(float))
        grid = np.linspace(logs.min() - 0.2, logs.max() + 0.2, 200)
        for domain, sample in zip(DOMAINS, logs.swapaxes(0, 1), strict=True):
            if np.ptp(sample):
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


def layers_plot(run: Run) -> Plot | None:
    if not (attacks := [x for x in run.distinct("attack", metric="layer_auc") if x != "all"]):
        return None
    settings, (figure, panels) = settings_of(run), new_panels(len(attacks), 4.6, 3.4)
    for axes, attack in zip(panels, attacks, strict=True):
        subjects = run.distinct("subject", metric="layer_auc", attack=attack)
        method = "-".join(subjects[0].split("-")[:3])
        lines = {
            x.removeprefix(f"{method}-"): _values(run, x, settings, attack, "layer_auc")
            for x in subjects
        }
        for x in run.distinct("subject", metric="control_layer_auc", attack=attack):
            lines[x] = _values(run, x, settings, attack, "control_layer_auc")
        _profile(axes, f"{method}, fitted to {attack}", settings, lines)
        for line in axes.lines:
            line.set_linestyle(":" if str(line.get_label()).startswith("control") else "-")
        axes.legend(frameon=False, fontsize=8)
    caption = "Figure 5. stage1 is nearest the input, and features is the last hidden layer."
    return as_plot("layers", caption, figure)


def umap_plot(run: Run) -> Plot | None:
    if not (groups := arrays_of(run, "umap")):
        return None
    figure, panels = new_panels(len(groups), 4.6, 4.4)
    labels = run.results.arrays["umap-labels"]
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


MAKERS = gap_plot, settings_plot, patches_plot, layers_plot, umap_plot
