"""The tables of a BUZZ study's report: a summary of δ, and the paper's table of each attacker."""

from jaxdef.report.budgets import with_budget
from jaxdef.report.table import Table
from jaxdef.report.text import MISSING, figure_text, image_counts
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.run import Run
from jaxdef.studies.findings import is_users, user_attacks_note

PAPER_THREAT_MODELS = "pure", "mixed", "boundary"
_PAPER_ATTACK_ORDER = "fgsm", "bim", "mim", "pgd", "cw", "ead", "hsja", "rays"
_DELTA_NOTE = (
    "δ = p − p_d·min β is the accuracy lost to the defense and to the strongest attack together; "
    "lower is better. p is the undefended network's clean accuracy, and p_d the defense's."
)
# The names of headline tables, which a user's threat model must not take for its own table.
_RESERVED_NAMES = "delta", "detection"


def headline_tables(run: Run) -> list[Table]:
    return [_summary_table(run)] if run.where(metric="gamma") else []


def detail_tables(run: Run) -> list[Table]:
    threat_models = run.distinct("threat_model", metric="delta")
    return [_threat_model_table(run, name) for name in threat_models if name != "all"]


def with_budgets_of(run: Run, threat_model: str, label: str) -> str:
    """Add to a label the query budgets of all the attacks in one threat model."""
    if threat_model not in ("boundary", "score-based"):
        return label
    budgets = query_budgets(run)
    attacks = run.distinct("attack", threat_model=threat_model)
    return with_budget(label, *(budgets.get(attack) for attack in attacks))


def _summary_table(run: Run) -> Table:
    """Each defense's clean accuracy, and its δ in each threat model."""
    present = run.distinct("threat_model", metric="delta")
    first = [name for name in (*PAPER_THREAT_MODELS, "all") if name in present]
    threat_models = first + [name for name in present if name not in first]
    header = ["defense", "clean accuracy"]
    header += [with_budgets_of(run, name, f"δ {name}") for name in threat_models]
    rows = [
        [
            subject,
            figure_text(run.row(subject, "clean", "none", "clean_accuracy")),
            *(figure_text(run.row(subject, name, "all", "delta")) for name in threat_models),
        ]
        for subject in run.distinct("subject", metric="gamma")
    ]
    note = f"{_DELTA_NOTE} β is the share of correctly classified images on which an attack fails."
    if "all" in threat_models:
        note += " δ all is the worst of pure, mixed and boundary."
    note += f" Clean accuracy is over {image_counts(run.where(metric='gamma'))} images."
    return Table("delta", "Defenses", note + user_attacks_note(run), header, rows)


def _attack_headings(run: Run, threat_model: str) -> dict[str, str]:
    """Each attack's heading, in the paper's order: the targeted attacks first, marked with T."""
    attacks = run.distinct("attack", threat_model=threat_model, metric="defense_accuracy")
    # A user's attack keeps its whole name, even if that ends in "-targeted".
    stems = {
        name: name if is_users(run, name) else name.removesuffix("-targeted")
        for name in attacks
        if name != "all"
    }
    order = [*_PAPER_ATTACK_ORDER, *stems.values()]
    in_order = sorted(stems, key=lambda name: order.index(stems[name]))
    budgets = query_budgets(run)
    targeted = {name: f"{stems[name]} T" for name in in_order if stems[name] != name}
    untargeted = {x: with_budget(x, budgets.get(x)) for x in in_order if x not in targeted}
    return targeted | untargeted


def _threat_model_table(run: Run, threat_model: str) -> Table:
    """Each defense's β under each attack of one threat model, and the δ that follows."""
    subjects = run.distinct("subject", threat_model=threat_model, metric="delta")
    headings = _attack_headings(run, threat_model)

    def line(subject: str) -> list[str]:
        figures = [
            run.row(subject, threat_model, x, "defense_accuracy") for x in (*headings, "all")
        ]
        figures += [run.row(subject, "clean", "none", x) for x in ("clean_accuracy", "gamma")]
        delta = run.row(subject, threat_model, "all", "delta")
        return [
            subject,
            *(figure_text(row, paper=True) for row in figures),
            figure_text(delta, interval=True, paper=True),
        ]

    name = f"{threat_model}-attacks" if threat_model in _RESERVED_NAMES else threat_model
    header = ["defense", *headings.values(), "min β", "p_d", "γ", "δ"]
    title = f"{threat_model if is_users(run, threat_model) else threat_model.capitalize()} attacks"
    table = Table(name, title, "", header, [line(subject) for subject in subjects])

    betas = run.where(metric="defense_accuracy", threat_model=threat_model)
    note = (
        f"β is the share of {image_counts(betas)} correctly classified images on which the attack "
        f"fails; T marks targeted attacks. {_DELTA_NOTE} γ = p − p_d is the loss to the defense "
        f"alone. Square brackets hold 95% intervals.{user_attacks_note(run)}"
    )
    if any(row.paper is not None for row in betas):
        note += " Round brackets hold the paper's figures, for its own networks and budgets."

    failures = [
        (attack, metric)
        for metric in ("no_start", "stalled")
        for attack in run.distinct("attack", threat_model=threat_model, metric=metric)
    ]
    for attack, metric in failures:
        texts = [figure_text(run.row(x, threat_model, attack, metric)) for x in subjects]
        table = table.with_column(f"{metric.replace('_', ' ')}, {attack}", texts)
    if failures:
        note += (
            " An attack that finds no start, or stalls among abstentions, counts as failing, which "
            "flatters the defense."
        )

    queries = run.details.get("substitute_queries")
    if queries and threat_model == "mixed" and not is_users(run, threat_model):
        texts = [f"{queries[x]:,}" if x in queries else MISSING for x in subjects]
        table = table.with_column("queries", texts)
        note += " The queries are those that labelled the substitute's images, for all the attacks."
    return table._replace(note=note)
