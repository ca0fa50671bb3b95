"""Figure 1: white-box against black-box AUC."""

from experiments.detection.shared import draw
from jaxdef.report.detection_figures import gap_plot

draw(gap_plot)
