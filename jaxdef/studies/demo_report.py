"""The report of `jaxdef demo`: the BUZZ study's, and a short part on the demo's detectors."""

from jaxdef.report.gallery import strips_plot
from jaxdef.report.plot import GRAY, Plot, as_plot, new_panels
from jaxdef.report.table import Table
from jaxdef.report.text import figure_text, image_counts
from jaxdef.storage.runs.run import Run
from jaxdef.studies.buzz import figures as buzz_figures
from jaxdef.studies.buzz import findings as buzz_findings
from jaxdef.studies.buzz import tables as buzz_tables
from jaxdef.studies.detection.findings import best_detector_paragraph


def findings(run: Run) -> list[str]:
    paragraphs = buzz_findings.findings(run)
    transferred = [row for row in run.where(metric="auc") if row.threat_model != "white-box"]
    if transferred:
        paragraphs.append(best_detector_paragraph(run, transferred, "on transferred examples"))
    return paragraphs


def headline_tables(run: Run) -> list[Table]:
    return [*buzz_tables.headline_tables(run), _detectors_table(run)]


def plots(run: Run) -> list[Plot | None]:
    return [*buzz_figures.plots(run), _roc_plot(run), strips_plot(run)]


def _detectors_table(run: Run) -> Table:
    threat_models = run.distinct("threat_model", metric="auc")
    header = [
        "detector",
        *(f"AUC {name}" for name in threat_models),
        *(f"caught {name}" for name in threat_models),
        "false alarms",
    ]
    rows = [
        [
            subject,
            *(figure_text(run.row(subject, x, "pgd", "auc"), interval=True) for x in threat_models),
            *(figure_text(run.row(subject, x, "pgd", "detection_rate")) for x in threat_models),
            figure_text(run.row(subject, "clean", "none", "false_alarm_rate")),
        ]
        for subject in run.distinct("subject", metric="auc")
    ]
    note = (
        "Detectors are fitted on white-box PGD examples; sm-nt examples come from another, "
        f"normally trained network. Figures are over {image_counts(run.where(metric='auc'))} "
        "source images, with 95% intervals. Thresholds are fixed beforehand on held-out clean "
        "images."
    )
    return Table("detection", "Detectors", note, header, rows)


def _roc_plot(run: Run) -> Plot | None:
    if not run.arrays_in("roc"):
        return None
    threat_models = run.distinct("threat_model", metric="auc")
    figure, panels = new_panels(len(threat_models), 3.8, 3.4)
    for axes, threat_model in zip(panels, threat_models, strict=True):
        for subject, (false_alarms, caught) in run.arrays_in(f"roc/{threat_model}").items():
            axes.plot(false_alarms, caught, label=subject)
        axes.plot([0, 1], [0, 1], ":", color=GRAY)
        axes.set(title=threat_model, xlabel="false alarms", ylabel="adversarial images caught")
        axes.legend(loc="lower right", frameon=False)
    return as_plot("roc", "ROC curves. Normal images are clean and noisy in equal parts.", figure)
