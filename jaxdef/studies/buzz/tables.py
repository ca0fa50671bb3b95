"""The tables of a BUZZ study's report: the main table of δ, and a table for each attacker."""

from collections.abc import Iterable

from jaxdef.report.budgets import with_budget
from jaxdef.report.table import Table
from jaxdef.report.text import MISSING, figure_text, image_counts
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.run import Run
from jaxdef.studies.buzz.scoring import NOT_BLACK_BOX, PAPERS_THREAT_MODELS
from jaxdef.studies.findings import is_users, user_attacks_note

_PAPER_ATTACK_ORDER = "fgsm", "bim", "mim", "pgd", "cw", "ead", "hsja", "rays"
_DELTA_NOTE = (
    "δ = p − p_d·min β is the accuracy lost to the defense and to the strongest attack together; "
    "lower is better. p is the undefended network's clean accuracy, and p_d the defense's."
)
_PAPERS_HEADING = "δ paper's attacks"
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


def strongest_attack(run: Run, subject: str) -> str:
    """The black-box attack that sets a defense's δ, as its threat model and its name."""
    betas = [
        row
        for row in run.where(subject=subject, metric="defense_accuracy")
        if row.attack != "all" and row.threat_model not in NOT_BLACK_BOX and row.n
    ]
    lowest = min(betas, key=lambda row: (row.value, -row.n), default=None)
    return f"{lowest.threat_model} {lowest.attack}" if lowest else MISSING


def _summary_table(run: Run) -> Table:
    """Each defense's clean accuracy, and its δ in each threat model and over all of them."""
    present = run.distinct("threat_model", metric="delta")
    order = [*PAPERS_THREAT_MODELS, *(x for x in present if x not in ("all", *NOT_BLACK_BOX))]
    subjects = run.distinct("subject", metric="gamma")

    def column(threat_model: str, metric: str) -> list[str]:
        return [figure_text(run.row(x, threat_model, "all", metric)) for x in subjects]

    def deltas(names: Iterable[str]) -> dict[str, list[str]]:
        chosen = [name for name in names if name in present]
        return {with_budgets_of(run, x, f"δ {x}"): column(x, "delta") for x in chosen}

    clean = [figure_text(run.row(x, "clean", "none", "clean_accuracy")) for x in subjects]
    columns = {"defense": subjects, "clean accuracy": clean, **deltas([*order, "all"])}
    note = f"{_DELTA_NOTE} β is the share of correctly classified images on which an attack fails."
    if "all" in present:
        note += " δ all is the worst over every attacker who does not hold the defense."
        columns["strongest attack"] = [strongest_attack(run, x) for x in subjects]
    if run.where(threat_model="all", metric="paper_delta"):
        note += " δ paper's attacks leaves out the attacks and attackers that the paper lacks."
        if run.settings.get("buzz", {}).get("refine"):
            note += " Its mixed attacker still refines a trained substitute, unlike the paper's."
        columns[_PAPERS_HEADING] = column("all", "paper_delta")
    columns |= deltas(NOT_BLACK_BOX)
    note += f" Clean accuracy is over {image_counts(run.where(metric='gamma'))} images."
    rows = [list(cells) for cells in zip(*columns.values(), strict=True)]
    return Table("delta", "Defenses", note + user_attacks_note(run), [*columns], rows)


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

    if run.where(threat_model=threat_model, metric="paper_delta"):
        deltas = [run.row(x, threat_model, "all", "paper_delta") for x in subjects]
        table = table.with_column(_PAPERS_HEADING, [figure_text(x, paper=True) for x in deltas])

    betas = run.where(metric="defense_accuracy", threat_model=threat_model)
    note = (
        f"β is the share of {image_counts(betas)} correctly classified images on which the attack "
        f"fails; T marks targeted attacks. {_DELTA_NOTE} γ = p − p_d is the loss to the defense "
        f"alone. Square brackets hold 95% intervals.{user_attacks_note(run)}"
    )
    if any(row.paper is not None for row in betas):
        note += " Round brackets hold the paper's figures, for its own networks and budgets."

    if any(not run.row(x, threat_model, y, "defense_accuracy") for x in subjects for y in headings):
        note += " A dash marks an attack that does not suit the defense, or that was refused."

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
        note += " The queries are those that trained and chose the substitute, for all the attacks."
    return table._replace(note=note)
