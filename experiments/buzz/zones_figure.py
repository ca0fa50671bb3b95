"""The buffer-zone maps of section D.4, for up to five defenses, as zones.png in the run folder."""

from experiments.buzz.shared import study_from_arguments
from jaxdef.report.figures import zones_plot

study = study_from_arguments()
run = study.run(defenses=("vanilla", "buzz-2", "buzz-4", "buzz-8"))
study.draw(zones_plot, run)
