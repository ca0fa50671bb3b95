"""The parts of an evaluation's report, gathered for `jaxdef.report.kinds`."""

from jaxdef.report.evaluation import figures, findings, names, tables
from jaxdef.report.run_kind import RunKind

EVALUATION = RunKind(
    findings=findings.findings,
    headline_tables=tables.headline_tables,
    plots=figures.plots,
    detail_tables=tables.detail_tables,
    extra_files=figures.extra_files,
    user_names=names.user_names,
    compared_metrics={
        "clean_accuracy": "Clean accuracy",
        "correct_rate": "Robust accuracy",
        "wrong_rate": "Wrong under attack",
    },
)
