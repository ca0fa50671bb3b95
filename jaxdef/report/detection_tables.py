"""A detection run's rows, in the layouts of the paper's tables."""

from jaxdef.report.cells import Table, cell, counts, rows_of
from jaxdef.report.entries import is_users, query_budgets, with_budget
from jaxdef.report.study_findings import own_attacks
from jaxdef.storage.runs.folder import Run

_BRACKETS = " Square brackets hold 95% intervals; round ones hold the paper's figures, if any."
_ONLINE = "frd-online-amp", "control-online"
_MAIN_ROWS = *_ONLINE, "frd-online-pha", "sid", "mrd", "control-base"
_VARIANTS = {
    "extractors": (
        *_ONLINE,
        *(x for y in ("supervised", "simclr", "mae") for x in (f"frd-{y}-amp", f"control-{y}")),
    ),
    "cd-vae": ("cd-vae-online", *_ONLINE),
    "published-inputs": (
        *("frd-online-amp", "frd-online-pha", "sid", "frd-online-amp-absolute"),
        *("frd-online-pha-absolute", "frd-online-pha-concatenated-three-way", "sid-unranked"),
        *("signed-change-online-pha", "ranked-logits", "control-online"),
    ),
    "mrd-parts": (
        *("mrd", "mrd-vaes", "mrd-no-reconstruction", "mrd-white-box", "mrd-one-attack"),
        *("control-mixture", "control-base"),
    ),
    "autoencoders": (
        *(f"frd-online-amp-{x}" for x in ("authors-vae", "text-vae", "pca")),
        *_ONLINE,
    ),
}

Line = tuple[str, str, str]
"""A label, and the subject and attack of its rows."""


def settings_of(run: Run) -> list[str]:
    return [x for x in run.distinct("threat_model", metric="auc", attack="all") if x != "all"]


def detectors_of(run: Run) -> list[str]:
    return run.settings.get("detectors", [])


def _by_setting(
    run: Run, name: str, title: str, note: str, metric: str, lines: list[Line]
) -> Table:
    settings = settings_of(run)
    rows = [
        [
            label,
            *(cell(run.row(subject, x, attack, metric), paper=True) for x in settings),
            cell(mean, interval=True, paper=True, digits=3),
        ]
        for label, subject, attack in lines
        if (mean := run.row(subject, "all", attack, metric))
    ]
    return Table(name, title, note + _BRACKETS, ["detector", *settings, "mean"], rows)


def _lines(*subjects: str) -> list[Line]:
    return [(subject, subject, "all") for subject in subjects]


def comparison(run: Run) -> Table:
    settings = settings_of(run)
    sources = counts([x for x in rows_of(run, "auc") if x.threat_model in settings])
    preset, has_pooled = run.settings["detection"], bool(rows_of(run, "pooled_auc"))
    note = "Each figure is the mean AUC of one detector for each white-box training attack. "
    note += "It is a mean over" if has_pooled else "An AUC pools"
    note += f" a setting's attacks, which fooled the victim on {sources} source images."
    if preset["shortcut"]:
        note += " Unlike the paper's, the VAEs have a linear shortcut"
        note += (
            " and a refining decoder." if preset.get("refine") else ", which does most of the work."
        )
    if preset["extended"]:
        note += (
            " Unlike in the paper, PRD and FRD also see the signed change, and SID ranks logits."
        )
    if "mrd" in detectors_of(run) and not is_users(run, "mrd"):
        note += (
            " mrd is jaxdef's own: one detector, fitted to many attacks and to transferred ones."
        )
    note += own_attacks(run)
    table = _by_setting(
        run, "detection", "Detectors (Table 2)", note, "auc", _lines(*detectors_of(run))
    )
    if not has_pooled:
        return table
    rows = [[*x, cell(run.row(x[0], "all", "all", "pooled_auc"), digits=3)] for x in table.rows]
    return table._replace(header=[*table.header, "pooled"], rows=rows)


def _rates(run: Run) -> Table:
    share = run.settings["detection"]["false_alarms"]
    note = f"Thresholds are set to reject {100 * share:g}% of held-out clean images."
    setting = settings_of(run)[0]
    columns = {
        "alarms, clean": ("clean", "all", "false_alarm_rate"),
        f"alarms, {setting}'s noise": (setting, "all", "noise_alarm_rate"),
    }
    if rows_of(run, "detection_rate_in_noise"):
        columns["mean, set on noise"] = "all", "all", "detection_rate_in_noise"
        note += " For the last column they reject that share of noisy ones."
    table = _by_setting(
        run, "rates", "Examples caught", note, "detection_rate", _lines(*detectors_of(run))
    )
    rows = [[*row, *(cell(run.row(row[0], *x)) for x in columns.values())] for row in table.rows]
    return table._replace(header=[*table.header, *columns], rows=rows)


def _gains(run: Run) -> Table:
    columns = {
        "over the best baseline": "gain_over_baselines",
        "over the control": "gain_over_control",
    }
    if rows_of(run, "loss_to_black_box"):
        columns["white-box less black-box"] = "loss_to_black_box"
    found = {
        x: [run.row(x, "all", "all", metric) for metric in columns.values()]
        for x in run.distinct("subject", threat_model="all", metric="auc")
    }
    rows = [
        [subject, *(cell(x, interval=True, digits=3) for x in row)]
        for subject, row in found.items()
        if any(row)
    ]
    note = (
        "Differences of the mean AUC, with paired 95% intervals. The baselines are those of "
        "lid, mahalanobis and the paper's sid that ran; the control has the same extractor and "
        "no reconstruction."
    )
    return Table("gains", "Gains", note, ["detector", *columns], rows)


def _pairs(run: Run) -> Table:
    rows = [
        [x.subject, x.attack, cell(x, interval=True, digits=3)] for x in rows_of(run, "gain_over")
    ]
    note = "The first's mean AUC less the second's, with paired 95% intervals."
    return Table("pairs", "Pairs of detectors", note, ["detector", "less", "difference"], rows)


def _shared_source(run: Run) -> Table:
    settings = run.distinct("threat_model", metric="shared_source_auc")
    metrics = {"AUC": "shared_source_auc", "over the control,": "setting_gain_over_control"}
    rows = [
        [
            subject,
            *(
                cell(run.row(subject, x, "all", metric), interval=True, digits=3)
                for metric in metrics.values()
                for x in settings
            ),
        ]
        for subject in run.distinct("subject", metric="shared_source_auc")
    ]
    note = (
        "As in the authors' code, the examples are made on the online extractor, alone or in an "
        "ensemble. They are white-box to the online detectors, so no mean includes them."
    )
    header = ["detector", *(f"{x} {setting}" for x in metrics for setting in settings)]
    return Table("shared-source", "When the extractor is the source", note, header, rows)


def _by_training_attack(run: Run) -> Table:
    lines = [
        (f"{subject}, {attack}", subject, attack)
        for subject in detectors_of(run)
        for attack in run.settings["attacks"]
    ]
    title = "Each training attack (Tables 12 and 13)"
    return _by_setting(run, "training-attacks", title, "The AUC of each detector.", "auc", lines)


def _by_test_attack(run: Run) -> Table:
    subjects = [x for x in detectors_of(run) if run.row(x, "all", "all", "auc")]
    rows, budgets = [], query_budgets(run)
    for setting in settings_of(run):
        for attack in run.distinct("attack", threat_model=setting, metric="auc_on_attack"):
            found = [run.row(x, setting, attack, "auc_on_attack") for x in subjects]
            sources = counts([row for row in found if row])
            rows.append(
                [
                    with_budget(f"{setting}, {attack}", budgets.get(attack)),
                    sources,
                    *map(cell, found),
                ]
            )
    note = "The mean AUC of each method's detectors, on one test attack at a time."
    return Table("test-attacks", "Each test attack", note, ["attack", "sources", *subjects], rows)


def _variants(run: Run, name: str, title: str, note: str) -> Table:
    ours = [x for x in _VARIANTS[name] if not is_users(run, x)]
    table = _by_setting(run, name, title, note, "auc", _lines(*ours))
    if name == "published-inputs" and "readings" in run.settings["analyses"]:
        return table._replace(name="readings")  # A run that asked by this former name keeps it.
    # Its rows may have been chosen among the detectors.
    is_chosen = {*ours} - {*_MAIN_ROWS} & {*detectors_of(run)}
    return table if is_chosen or name in run.settings["analyses"] else table._replace(rows=[])


def _unseen_attacks(run: Run, name: str, title: str, threat_models: dict[str, str]) -> Table:
    attacks = [(model, attack) for attack, model in threat_models.items()]
    rows = [
        [
            subject,
            *(cell(run.row(subject, *x, "auc"), interval=True, paper=True) for x in attacks),
            *(cell(run.row(subject, *x, "detection_rate")) for x in attacks),
        ]
        for subject in detectors_of(run)
        if any(run.row(subject, *x, "auc") for x in attacks)
    ]
    note = "Each method's detector that did best on white-box validation images."
    for row in rows_of(run, "success_rate"):
        if row.attack.partition("-")[0] in threat_models:
            note += f" {row.attack} fooled the victim on {row.value:.0%} of {row.n:,} images"
            queries = run.results.details.get("queries", {}).get(row.attack)
            if queries:
                note += f", with {queries['mean']:.0f} queries on average, failures included"
            note += "."
    labels = [with_budget(x, query_budgets(run).get(x)) for _, x in attacks]
    header = ["detector", *(f"{kind} {x}" for kind in ("AUC", "caught") for x in labels)]
    return Table(name, title, note + _BRACKETS, header, rows)


def _strengths(run: Run) -> Table:
    sets = [x for x in run.distinct("attack", metric="strength_auc") if x != "all"]
    note = (
        "The AUC of frd-base-pha, fitted to PGD of each strength, to all, and to a balanced sample."
    )
    table, control = (
        _by_setting(run, "strengths", "Strengths (Table 6)", note, metric, lines)
        for metric, lines in (
            ("strength_auc", [(x, "frd-base-pha", x) for x in sets]),
            ("control_strength_auc", [(f"control-base, {x}", "control-base", x) for x in sets]),
        )
    )
    header = ["training set", *table.header[1:]]
    return table._replace(header=header, rows=table.rows + control.rows)


def _listing(run: Run, name: str, title: str, note: str, *metrics: str) -> Table:
    # Tables 7 to 9 are all about one detector.
    unsaid = ("none",) if name == "adaptive" else ("none", "frd-base-pha")
    budgets = query_budgets(run)
    rows = [
        [
            with_budget(", ".join(x for x in row[:3] if x not in unsaid), budgets.get(row.attack)),
            metric.replace("_", " "),
            cell(row, interval=True, paper=True, digits=5 if metric.endswith("error") else 3),
            f"{row.n:,}",
        ]
        for metric in metrics
        for row in rows_of(run, metric)
    ]
    return Table(name, title, note + _BRACKETS, ["of", "figure", "value", "n"], rows)


def details(run: Run) -> list[Table]:
    moved = "In the victim, before and after the phase is reconstructed."
    kept = "A triple is kept if the victim is right on its clean and noisy images, and is fooled."
    published = (
        "Mean AUCs. absolute is the paper's Algorithm 1, and concatenated-three-way its authors' "
        "code. signed-change and ranked-logits are jaxdef's changes to FRD and SID."
    )
    gate = (
        "Fitted to one white-box attack and tested on it, these should reach their published "
        "range: 0.95 on fgsm and 0.90 on bim."
    )
    parts = (
        "Mean AUCs. vaes reconstructs with VAEs and not a blur; white-box learns from no "
        "transferred example; one-attack is fitted as the paper's detectors are; and "
        "control-mixture is control-base, fitted to mrd's examples."
    )
    vaes = (
        "Mean AUCs. authors-vae and text-vae have only the paper's layers, with KL weights of 0 "
        "and 0.1; pca is the best linear autoencoder."
    )
    evasion = (
        "The share of accepted, correct images on which an attacker who aims at the guard gets a "
        "wrong label accepted."
    )
    older = {"cg": "score-based", "taig": "pure"}
    newer = {"bsr": "pure", "square": "score-based", "adba": "boundary"}
    tables = [
        _listing(run, "gate", "The baselines' gate", gate, "gate_auc"),
        _rates(run),
        _gains(run),
        _pairs(run),
        _shared_source(run),
        _variants(run, "mrd-parts", "What MRD owes to each part", parts),
        _variants(run, "autoencoders", "Other autoencoders", vaes),
        _variants(run, "extractors", "Extractors (Table 3)", "Mean AUCs of FRD on amplitudes."),
        _unseen_attacks(run, "real-attacks", "CG-Attack and TAIG (Table 4)", older),
        _unseen_attacks(run, "newer-attacks", "BSR, Square and ADBA", newer),
        _listing(run, "adaptive", "Attacks on the guard", evasion, "evasion_rate"),
        _variants(run, "cd-vae", "CD-VAE's reconstruction (Table 5)", "Mean AUCs."),
        _strengths(run),
        _listing(run, "similarity", "Feature similarity (Table 7)", moved, "feature_similarity"),
        _listing(run, "transfer-rate", "Labels kept (Table 8)", moved, "label_consistency"),
        _listing(run, "probe", "The inner-class probe (Table 9)", moved, "probe_accuracy"),
        _variants(run, "published-inputs", "Other inputs", published),
        _by_test_attack(run),
        _by_training_attack(run),
        _listing(
            run,
            "parts",
            "Networks, VAEs and attacks",
            kept,
            "clean_accuracy",
            "robust_accuracy",
            "predictions_kept",
            "reconstruction_accuracy",
            "reconstruction_error",
            "error_over_pca",
            "triples_kept",
        ),
    ]
    return [table for table in tables if table.rows]
