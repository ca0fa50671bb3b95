"""Figure 5: FRD at each layer."""

from experiments.detection.shared import draw
from jaxdef.report.detection_figures import layers_plot

draw(layers_plot, "layers")
