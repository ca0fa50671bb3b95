"""The plots of a BUZZ study's report. Each is None if the run has no data for it."""

import numpy as np

from jaxdef.core.defense import ABSTAIN
from jaxdef.report.plot import (
    GRAY,
    GREEN,
    RED,
    Plot,
    as_plot,
    legend_below,
    new_panels,
    series_style,
)
from jaxdef.storage.runs.run import Run


def plots(run: Run) -> list[Plot | None]:
    return [_delta_plot(run), _zones_plot(run)]


def _delta_plot(run: Run) -> Plot | None:
    """Each defense's δ against its clean accuracy, with a panel for each threat model."""
    threat_models = [x for x in run.distinct("threat_model", metric="delta") if x != "all"]
    if not threat_models:
        return None
    subjects = run.distinct("subject", metric="delta")
    if len(subjects) > 6:
        figure, panels = new_panels(len(threat_models), 4.6, 4.2, columns=2)
    else:
        figure, panels = new_panels(len(threat_models), 3.2, 3.2, columns=3)
    handles = {}
    for axes, threat_model in zip(panels, threat_models, strict=True):
        for subject in run.distinct("subject", threat_model=threat_model, metric="delta"):
            clean = run.row(subject, "clean", "none", "clean_accuracy")
            delta = run.row(subject, threat_model, "all", "delta")
            assert clean and delta
            colour, marker = series_style(subjects.index(subject))
            axes.vlines(clean.value, delta.low, delta.high, colour, lw=1, alpha=0.5)
            (handles[subject],) = axes.plot(clean.value, delta.value, marker, color=colour)
        axes.set(title=f"{threat_model} attacks", xlabel="clean accuracy", ylabel="δ", ylim=(0, 1))
    legend_below(figure, handles, columns=2 if len(panels) == 1 else 5)
    caption = (
        "δ against clean accuracy. Vertical bars are 95% intervals, and the lower right is best."
    )
    return as_plot("delta", caption, figure)


def _zones_plot(run: Run) -> Plot | None:
    """Where each defense is correct, abstains or is wrong, on a plane through one image."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    label_maps = run.arrays_in("zones")
    if not label_maps:
        return None
    plane = run.details["zones"]
    reach = plane["extent"]
    colours = {"correct": GREEN, "abstains": GRAY, "wrong": RED}
    colour_map = ListedColormap(list(colours.values()))
    figure, panels = new_panels(len(label_maps), 2.7, 3.4)
    for axes, (subject, labels) in zip(panels, label_maps.items(), strict=True):
        zones = np.select([labels == plane["label"], labels == ABSTAIN], [0, 1], 2)
        extent = -reach, reach, -reach, reach
        axes.imshow(zones, colour_map, vmin=0, vmax=2, origin="lower", extent=extent)
        axes.plot(0, 0, "k+")
        axes.set(title=subject, xlabel="along the gradient")
    panels[0].set_ylabel("along a random direction")
    legend_below(figure, {name: Patch(color=x) for name, x in colours.items()}, columns=3)
    caption = (
        f"Buffer zones around test image {plane['test_image']} (the cross). Axes are L2 distances, "
        "and each defense has its own gradient."
    )
    return as_plot("zones", caption, figure)
