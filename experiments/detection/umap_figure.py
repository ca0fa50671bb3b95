"""Figure 6: where reconstruction moves features. It needs umap-learn."""

from experiments.detection.shared import draw
from jaxdef.report.detection_figures import umap_plot

draw(umap_plot, "umap")
