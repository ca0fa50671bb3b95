"""The tables of a detection study's report, laid out and numbered as in the paper.

A setting is a threat model, as in the paper. In the rows, the setting "all" is the mean over
settings. The attack is the one that a detector was fitted to, and "all" is the mean over those.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jaxdef.report.budgets import with_budget
from jaxdef.report.table import Table
from jaxdef.report.text import figure_text, image_counts
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.run import Run
from jaxdef.studies.findings import is_users, user_attacks_note

_BRACKETS_NOTE = " Square brackets hold 95% intervals; round ones hold the paper's figures, if any."

# For each analysis that compares variants of a detector, the detectors in its table.
_VARIANTS = {
    "extractors": (
        "frd-online-amp",
        "control-online",
        "frd-supervised-amp",
        "control-supervised",
        "frd-simclr-amp",
        "control-simclr",
        "frd-mae-amp",
        "control-mae",
    ),
    "cd-vae": ("cd-vae-online", "frd-online-amp", "control-online"),
    "published-inputs": (
        "frd-online-amp",
        "frd-online-pha",
        "sid",
        "frd-online-amp-absolute",
        "frd-online-pha-absolute",
        "frd-online-pha-concatenated-three-way",
        "sid-unranked",
        "signed-change-online-pha",
        "ranked-logits",
        "control-online",
    ),
    "mrd-parts": (
        "mrd",
        "mrd-vaes",
        "mrd-no-reconstruction",
        "mrd-white-box",
        "mrd-one-attack",
        "control-mixture",
        "control-base",
    ),
    "autoencoders": (
        "frd-online-joint-authors-vae",
        "frd-online-amp-authors-vae",
        "frd-online-pha-authors-vae",
        "frd-online-amp-text-vae",
        "frd-online-amp-pca",
        "frd-online-amp",
        "frd-online-pha",
        "control-online",
    ),
}
# The detectors of the main table that the variants are compared with.
_REFERENCES = {"frd-online-amp", "frd-online-pha", "sid", "mrd", "control-base", "control-online"}


class _Line(NamedTuple):
    """A line of a table with a column for each setting, and which rows its figures come from."""

    label: str
    subject: str
    attack: str = "all"
    metric: str = "auc"


def headline_tables(run: Run) -> list[Table]:
    return [_comparison_table(run)]


def detail_tables(run: Run) -> list[Table]:
    """The tables of all the analyses that the run has figures for."""
    tables = [
        _gate_table(run),
        _rates_table(run),
        _gains_table(run),
        _pairs_table(run),
        _shared_source_table(run),
        _variants_table(
            run,
            "mrd-parts",
            "What each part adds to MRD",
            "Mean AUCs. vaes reconstructs with VAEs and not a blur; white-box learns from no "
            "transferred example; one-attack is fitted as the paper's detectors are; and "
            "control-mixture is control-base, fitted to mrd's examples.",
        ),
        _variants_table(
            run,
            "autoencoders",
            "Other autoencoders",
            "Mean AUCs. authors-vae and text-vae have only the paper's layers, with KL weights of "
            "0 and 0.1; pca is the best linear autoencoder.",
        ),
        _variants_table(
            run, "extractors", "Extractors (Table 3)", "Mean AUCs of FRD on amplitudes."
        ),
        _unseen_attacks_table(
            run,
            "real-attacks",
            "CG-Attack and TAIG (Table 4)",
            {"cg": "score-based", "taig": "pure"},
        ),
        _unseen_attacks_table(
            run,
            "newer-attacks",
            "BSR, Square and ADBA",
            {"bsr": "pure", "square": "score-based", "adba": "boundary"},
        ),
        _evasion_table(run),
        _variants_table(run, "cd-vae", "CD-VAE's reconstruction (Table 5)", "Mean AUCs."),
        _strengths_table(run),
        *_reconstruction_tables(run),
        _variants_table(
            run,
            "published-inputs",
            "Other inputs",
            "Mean AUCs. absolute is the paper's Algorithm 1, and concatenated-three-way its "
            "authors' code. signed-change and ranked-logits are jaxdef's changes to FRD and SID.",
        ),
        _test_attacks_table(run),
        _training_attacks_table(run),
        _parts_table(run),
    ]
    return [table for table in tables if table is not None and table.rows]


def settings_of(run: Run) -> list[str]:
    """The settings in which the detectors were tested."""
    return [x for x in run.distinct("threat_model", metric="auc", attack="all") if x != "all"]


def _detectors(run: Run) -> list[str]:
    """The detectors that the run was asked to compare."""
    return run.settings.get("detectors", [])


def tested_detectors(run: Run) -> list[str]:
    """The detectors that the run was asked to compare, and has a mean AUC for."""
    return [name for name in _detectors(run) if run.row(name, "all", "all", "auc")]


def _by_setting(run: Run, name: str, title: str, note: str, lines: Iterable[_Line]) -> Table:
    """A table with a column for each setting and one for the mean. Empty lines are dropped."""
    settings, rows = settings_of(run), []
    for label, subject, attack, metric in lines:
        mean = run.row(subject, "all", attack, metric)
        if mean is not None:
            each = [figure_text(run.row(subject, x, attack, metric), paper=True) for x in settings]
            rows.append([label, *each, figure_text(mean, interval=True, paper=True, digits=3)])
    return Table(name, title, note + _BRACKETS_NOTE, ["detector", *settings, "mean"], rows)


def _with_figures(
    table: Table, run: Run, heading: str, setting: str, metric: str, digits: int = 2
) -> Table:
    """Add a column of one metric to a table whose lines are labelled by detector."""
    rows = [run.row(detector, setting, "all", metric) for detector, *_ in table.rows]
    return table.with_column(heading, [figure_text(row, digits=digits) for row in rows])


def _departures_note(run: Run) -> str:
    """Sentences to append, on where the detectors differ from the paper's."""
    preset, note = run.settings["detection"], ""
    if preset["shortcut"] and preset.get("refine"):
        note += " Unlike the paper's, the VAEs have a linear shortcut and a refining decoder."
    elif preset["shortcut"]:
        note += " Unlike the paper's, the VAEs have a linear shortcut, which does most of the work."
    if preset["extended"]:
        note += (
            " Unlike in the paper, PRD and FRD also see the signed change, and SID ranks logits."
        )
    if "mrd" in _detectors(run) and not is_users(run, "mrd"):
        note += (
            " mrd is jaxdef's own: one detector, fitted to many attacks and to transferred ones."
        )
    return note


def _comparison_table(run: Run) -> Table:
    """The main table: each detector's AUC in each setting."""
    settings = settings_of(run)
    sources = image_counts(row for row in run.where(metric="auc") if row.threat_model in settings)
    # Older runs pooled a setting's attacks into one AUC, and have no separate pooled figure.
    has_pooled = bool(run.where(metric="pooled_auc"))
    combination = "It is a mean over" if has_pooled else "An AUC pools"
    note = (
        "Each figure is the mean AUC of one detector for each white-box training attack. "
        f"{combination} a setting's attacks, which fooled the victim on {sources} source images."
        f"{_departures_note(run)}{user_attacks_note(run)}"
    )
    lines = [_Line(name, name) for name in _detectors(run)]
    table = _by_setting(run, "detection", "Detectors (Table 2)", note, lines)
    if has_pooled:
        table = _with_figures(table, run, "pooled", "all", "pooled_auc", digits=3)
    return table


def _rates_table(run: Run) -> Table:
    """The share of examples that each detector catches at its threshold, and its false alarms."""
    false_alarms = run.settings["detection"]["false_alarms"]
    has_noise_threshold = bool(run.where(metric="detection_rate_in_noise"))
    note = f"Thresholds are set to reject {100 * false_alarms:g}% of held-out clean images."
    if has_noise_threshold:
        note += " For the last column they reject that share of noisy ones."
    lines = [_Line(name, name, metric="detection_rate") for name in _detectors(run)]
    table = _by_setting(run, "rates", "Examples caught", note, lines)
    table = _with_figures(table, run, "alarms, clean", "clean", "false_alarm_rate")
    setting = settings_of(run)[0]
    table = _with_figures(table, run, f"alarms, {setting}'s noise", setting, "noise_alarm_rate")
    if has_noise_threshold:
        table = _with_figures(table, run, "mean, set on noise", "all", "detection_rate_in_noise")
    return table


def _gains_table(run: Run) -> Table:
    metrics = {
        "over the best baseline": "gain_over_baselines",
        "over the control": "gain_over_control",
    }
    if run.where(metric="loss_to_black_box"):
        metrics["white-box less black-box"] = "loss_to_black_box"
    rows = []
    for subject in run.distinct("subject", threat_model="all", metric="auc"):
        gains = [run.row(subject, "all", "all", metric) for metric in metrics.values()]
        if any(gains):
            rows.append([subject, *(figure_text(row, interval=True, digits=3) for row in gains)])
    note = (
        "Differences of the mean AUC, with paired 95% intervals. The baselines are those of "
        "lid, mahalanobis and the paper's sid that ran; the control has the same extractor and "
        "no reconstruction."
    )
    return Table("gains", "Gains", note, ["detector", *metrics], rows)


def _pairs_table(run: Run) -> Table:
    rows = [
        [row.subject, row.attack, figure_text(row, interval=True, digits=3)]
        for row in run.where(metric="gain_over")  # Its `attack` holds the second detector.
    ]
    note = "The first's mean AUC less the second's, with paired 95% intervals."
    return Table("pairs", "Pairs of detectors", note, ["detector", "less", "difference"], rows)


def _shared_source_table(run: Run) -> Table:
    note = (
        "As in the authors' code, the examples are made on the online extractor, alone or in an "
        "ensemble. They are white-box to the online detectors, so no mean includes them."
    )
    subjects = run.distinct("subject", metric="shared_source_auc")
    title = "When the extractor is the source"
    table = Table("shared-source", title, note, ["detector"], [[name] for name in subjects])
    metrics = {"AUC": "shared_source_auc", "over the control,": "setting_gain_over_control"}
    for heading, metric in metrics.items():
        for setting in run.distinct("threat_model", metric="shared_source_auc"):
            rows = [run.row(subject, setting, "all", metric) for subject in subjects]
            texts = [figure_text(row, interval=True, digits=3) for row in rows]
            table = table.with_column(f"{heading} {setting}", texts)
    return table


def _training_attacks_table(run: Run) -> Table:
    lines = [
        _Line(f"{subject}, {attack}", subject, attack)
        for subject in _detectors(run)
        for attack in run.settings["attacks"]
    ]
    title = "Each training attack (Tables 12 and 13)"
    return _by_setting(run, "training-attacks", title, "The AUC of each detector.", lines)


def _test_attacks_table(run: Run) -> Table:
    subjects, budgets = tested_detectors(run), query_budgets(run)
    rows = []
    for setting in settings_of(run):
        for attack in run.distinct("attack", threat_model=setting, metric="auc_on_attack"):
            aucs = [run.row(subject, setting, attack, "auc_on_attack") for subject in subjects]
            label = with_budget(f"{setting}, {attack}", budgets.get(attack))
            sources = image_counts(row for row in aucs if row)
            rows.append([label, sources, *map(figure_text, aucs)])
    note = "The mean AUC of each method's detectors, on one test attack at a time."
    return Table("test-attacks", "Each test attack", note, ["attack", "sources", *subjects], rows)


def _variants_table(run: Run, analysis: str, title: str, note: str) -> Table | None:
    """An analysis's variants, if the run asked for the analysis or for one of them by name."""
    subjects = [name for name in _VARIANTS[analysis] if not is_users(run, name)]
    asked_by_name = (set(subjects) - _REFERENCES) & set(_detectors(run))
    if not asked_by_name and analysis not in run.settings["analyses"]:
        return None
    return _by_setting(run, analysis, title, note, [_Line(name, name) for name in subjects])


def _unseen_attacks_table(run: Run, name: str, title: str, settings: dict[str, str]) -> Table:
    """Attacks that no detector was fitted to. `settings` maps each to its threat model."""
    rows = []
    for subject in _detectors(run):
        aucs = [run.row(subject, settings[x], x, "auc") for x in settings]
        rates = [run.row(subject, settings[x], x, "detection_rate") for x in settings]
        if any(aucs):
            auc_texts = [figure_text(row, interval=True, paper=True) for row in aucs]
            rows.append([subject, *auc_texts, *map(figure_text, rates)])

    note = "Each method's detector that did best on white-box validation images."
    for row in run.where(metric="success_rate"):
        if row.attack.partition("-")[0] in settings:  # This includes variants, like cg-untrained.
            note += f" {row.attack} fooled the victim on {row.value:.0%} of {row.n:,} images"
            queries = run.details.get("queries", {}).get(row.attack)
            if queries:
                note += f", with {queries['mean']:.0f} queries on average, failures included"
            note += "."
    budgets = query_budgets(run)
    labels = [with_budget(attack, budgets.get(attack)) for attack in settings]
    header = ["detector", *(f"AUC {x}" for x in labels), *(f"caught {x}" for x in labels)]
    return Table(name, title, note + _BRACKETS_NOTE, header, rows)


def _strengths_table(run: Run) -> Table:
    training_sets = [x for x in run.distinct("attack", metric="strength_auc") if x != "all"]
    lines = [_Line(x, "frd-base-pha", x, "strength_auc") for x in training_sets]
    lines += [
        _Line(f"control-base, {x}", "control-base", x, "control_strength_auc")
        for x in training_sets
    ]
    note = (
        "The AUC of frd-base-pha, fitted to PGD of each strength, to all, and to a balanced sample."
    )
    table = _by_setting(run, "strengths", "Strengths (Table 6)", note, lines)
    return table._replace(header=["training set", *table.header[1:]])


def _listing(
    run: Run,
    name: str,
    title: str,
    note: str,
    metrics: list[str],
    omitted_names: tuple[str, ...] = ("none", "frd-base-pha"),
) -> Table:
    """A line for each row of some metrics.

    The labels leave out `omitted_names`. By default those include the one detector that Tables 7
    to 9 are about.
    """
    budgets, rows = query_budgets(run), []
    for metric in metrics:
        digits = 5 if metric.endswith("error") else 3
        for row in run.where(metric=metric):
            names = [
                x for x in (row.subject, row.threat_model, row.attack) if x not in omitted_names
            ]
            label = with_budget(", ".join(names), budgets.get(row.attack))
            value = figure_text(row, interval=True, paper=True, digits=digits)
            rows.append([label, metric.replace("_", " "), value, f"{row.n:,}"])
    return Table(name, title, note + _BRACKETS_NOTE, ["of", "figure", "value", "n"], rows)


def _gate_table(run: Run) -> Table:
    """The check that the baselines are implemented well enough to be compared with."""
    note = (
        "Fitted to one white-box attack and tested on it, these should reach their published "
        "range: 0.95 on fgsm and 0.90 on bim."
    )
    return _listing(run, "gate", "A check of the baselines", note, ["gate_auc"])


def _evasion_table(run: Run) -> Table:
    note = (
        "The share of accepted, correct images on which an attacker who aims at the guard gets a "
        "wrong label accepted."
    )
    return _listing(run, "adaptive", "Attacks on the guard", note, ["evasion_rate"], ("none",))


def _reconstruction_tables(run: Run) -> list[Table]:
    """What reconstructing the phase does to the victim's features and labels."""
    note = "In the victim, before and after the phase is reconstructed."
    return [
        _listing(run, "similarity", "Feature similarity (Table 7)", note, ["feature_similarity"]),
        _listing(run, "transfer-rate", "Labels kept (Table 8)", note, ["label_consistency"]),
        _listing(run, "probe", "The inner-class probe (Table 9)", note, ["probe_accuracy"]),
    ]


def _parts_table(run: Run) -> Table:
    """The quality of the networks, VAEs and attacks that the study is built on."""
    note = "A triple is kept if the victim is right on its clean and noisy images, and is fooled."
    metrics = [
        "clean_accuracy",
        "robust_accuracy",
        "predictions_kept",
        "reconstruction_accuracy",
        "reconstruction_error",
        "error_over_pca",
        "triples_kept",
    ]
    return _listing(run, "parts", "Networks, VAEs and attacks", note, metrics)
