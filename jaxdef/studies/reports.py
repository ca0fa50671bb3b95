"""The studies' kinds of run, which say what their reports hold.

`jaxdef/__init__.py` registers `KINDS` with `jaxdef.report`, which knows nothing of the studies.
"""

from jaxdef.report.run_kind import RunKind
from jaxdef.studies import demo_report
from jaxdef.studies.buzz import figures as buzz_figures
from jaxdef.studies.buzz import findings as buzz_findings
from jaxdef.studies.buzz import tables as buzz_tables
from jaxdef.studies.buzz import terms as buzz_terms
from jaxdef.studies.captions import for_a_paper
from jaxdef.studies.detection import figures as detection_figures
from jaxdef.studies.detection import findings as detection_findings
from jaxdef.studies.detection import tables as detection_tables
from jaxdef.studies.detection import terms as detection_terms
from jaxdef.studies.findings import user_names
from jaxdef.studies.guard.report import GUARD
from jaxdef.studies.protect import report as protect_report

KINDS = {
    "buzz": RunKind(
        findings=buzz_findings.findings,
        headline_tables=for_a_paper(buzz_tables.headline_tables),
        plots=buzz_figures.plots,
        detail_tables=for_a_paper(buzz_tables.detail_tables),
        user_names=user_names,
        terms=buzz_terms.TERMS,
        compared_metrics={"delta": "δ (lower is better)"},
    ),
    "detection": RunKind(
        findings=detection_findings.findings,
        headline_tables=for_a_paper(detection_tables.headline_tables),
        plots=detection_figures.plots,
        detail_tables=for_a_paper(detection_tables.detail_tables),
        user_names=user_names,
        terms=detection_terms.TERMS,
        compared_metrics={"auc": "AUC"},
    ),
    "protect": protect_report.KIND,
    "guard": GUARD,
    "demo": RunKind(
        findings=demo_report.findings,
        headline_tables=for_a_paper(demo_report.headline_tables),
        plots=demo_report.plots,
        detail_tables=for_a_paper(buzz_tables.detail_tables),
        user_names=lambda run: (),  # Everything in the demo is built in.
    ),
}
