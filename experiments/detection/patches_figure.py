"""Figure 3: the effect of each patch, as pixels and as a spectrum."""

from experiments.detection.shared import draw
from jaxdef.report.detection_figures import patches_plot

draw(patches_plot, "patches")
