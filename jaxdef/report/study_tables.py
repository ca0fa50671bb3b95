"""A study's rows, in the layouts of the papers' tables."""

from jaxdef.report import detection_tables
from jaxdef.report.cells import Table, cell, counts, rows_of
from jaxdef.report.entries import is_users, query_budgets, with_budget, with_budgets_of
from jaxdef.report.study_findings import own_attacks
from jaxdef.storage.runs.folder import Run

_THREAT_ORDER = ("pure", "mixed", "boundary", "all")
_ATTACK_ORDER = ("fgsm", "bim", "mim", "pgd", "cw", "ead", "hsja", "rays")
_DELTA = (
    "δ = p − p_d·min β is the accuracy lost to the defense and to the strongest attack together; "
    "lower is better. p is the undefended network's clean accuracy, and p_d the defense's."
)


def _delta_summary(run: Run) -> Table:
    found = run.distinct("threat_model", metric="delta")
    threat_models = dict.fromkeys([*(x for x in _THREAT_ORDER if x in found), *found])
    rows = [
        [
            subject,
            cell(run.row(subject, "clean", "none", "clean_accuracy")),
            *(cell(run.row(subject, x, "all", "delta")) for x in threat_models),
        ]
        for subject in run.distinct("subject", metric="gamma")
    ]
    note = f"{_DELTA} β is the share of correctly classified images on which an attack fails."
    if "all" in threat_models:
        note += " δ all is the worst of pure, mixed and boundary."
    note += f" Clean accuracy is over {counts(rows_of(run, 'gamma'))} images.{own_attacks(run)}"
    header = ["defense", "clean accuracy"]
    header += [with_budgets_of(run, x, f"δ {x}") for x in threat_models]
    return Table("delta", "Defenses", note, header, rows)


def _attack_columns(run: Run, threat_model: str) -> dict[str, str]:
    """Each attack with its heading, the targeted ones first, in the paper's order."""
    found = run.distinct("attack", threat_model=threat_model, metric="defense_accuracy")
    found = [x for x in found if x != "all"]
    # A user's own name may end as a targeted attack's does.
    plain = {x: x if is_users(run, x) else x.removesuffix("-targeted") for x in found}
    order, budgets = [*_ATTACK_ORDER, *plain.values()], query_budgets(run)
    found.sort(key=lambda x: (plain[x] == x, order.index(plain[x])))
    return {x: with_budget(x, budgets.get(x)) if plain[x] == x else f"{plain[x]} T" for x in found}


def _threat_table(run: Run, threat_model: str) -> Table:
    attacks = _attack_columns(run, threat_model)
    failures = [
        (attack, metric)
        for metric in ("no_start", "stalled")
        for attack in run.distinct("attack", threat_model=threat_model, metric=metric)
    ]

    def cells(subject: str) -> list[str]:
        betas = [run.row(subject, threat_model, x, "defense_accuracy") for x in (*attacks, "all")]
        clean = [run.row(subject, "clean", "none", x) for x in ("clean_accuracy", "gamma")]
        delta = cell(run.row(subject, threat_model, "all", "delta"), interval=True, paper=True)
        stuck = (cell(run.row(subject, threat_model, *x)) for x in failures)
        return [subject, *(cell(row, paper=True) for row in betas + clean), delta, *stuck]

    betas = rows_of(run, "defense_accuracy", threat_model)
    note = (
        f"β is the share of {counts(betas)} correctly classified images on which the attack "
        f"fails; T marks targeted attacks. {_DELTA} γ = p − p_d is the loss to the defense alone. "
        f"Square brackets hold 95% intervals.{own_attacks(run)}"
    )
    if any(row.paper is not None for row in betas):
        note += " Round brackets hold the paper's figures, for its own networks and budgets."
    header = ["defense", *attacks.values(), "min β", "p_d", "γ", "δ"]
    if failures:
        header += [f"{metric.replace('_', ' ')}, {attack}" for attack, metric in failures]
        note += (
            " An attack that finds no start, or stalls among abstentions, counts as failing, which "
            "flatters the defense."
        )
    rows = [cells(x) for x in run.distinct("subject", threat_model=threat_model, metric="delta")]
    asked = run.results.details.get("substitute_queries")
    if asked and threat_model == "mixed" and not is_users(run, threat_model):
        header.append("queries")
        rows = [[*row, f"{asked[row[0]]:,}" if row[0] in asked else "–"] for row in rows]
        note += " The queries are those that labelled the substitute's images, for all the attacks."
    name = f"{threat_model}-attacks" if threat_model in ("delta", "detection") else threat_model
    return Table(name, f"{threat_model.capitalize()} attacks", note, header, rows)


def _detection(run: Run) -> Table:
    threat_models = run.distinct("threat_model", metric="auc")
    rows = [
        [
            subject,
            *(cell(run.row(subject, x, "pgd", "auc"), interval=True) for x in threat_models),
            *(cell(run.row(subject, x, "pgd", "detection_rate")) for x in threat_models),
            cell(run.row(subject, "clean", "none", "false_alarm_rate")),
        ]
        for subject in run.distinct("subject", metric="auc")
    ]
    note = (
        "Detectors are fitted on white-box PGD examples; sm-nt examples come from another, "
        f"normally trained network. Figures are over {counts(rows_of(run, 'auc'))} source "
        "images, with 95% intervals. Thresholds are fixed beforehand on held-out clean images."
    )
    header = [f"{kind} {x}" for kind in ("AUC", "caught") for x in threat_models]
    return Table("detection", "Detectors", note, ["detector", *header, "false alarms"], rows)


def headlines(run: Run) -> list[Table]:
    if run.command == "detection":
        return [detection_tables.comparison(run)]
    return [
        make(run) for x, make in (("gamma", _delta_summary), ("auc", _detection)) if rows_of(run, x)
    ]


def details(run: Run) -> list[Table]:
    """The layouts of the papers' own tables."""
    if run.command == "detection":
        return detection_tables.details(run)
    threat_models = run.distinct("threat_model", metric="delta")
    return [_threat_table(run, name) for name in threat_models if name != "all"]
