"""The paper's plots of δ against clean accuracy, as delta.png in the run folder."""

from experiments.buzz.shared import study_from_arguments
from jaxdef.report.figures import delta_plot

study = study_from_arguments()
study.draw(delta_plot, study.run("pure", "mixed", "boundary"))
