"""Figure 2: each training attack's detector across the settings."""

from experiments.detection.shared import draw
from jaxdef.report.detection_figures import settings_plot

draw(settings_plot)
