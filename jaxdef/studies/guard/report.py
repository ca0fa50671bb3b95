"""The report of `jaxdef guard`: false alarms, each attack, and an attack on the guard itself."""

from collections.abc import Iterable

from jaxdef.report.glossary import Terms, UserName
from jaxdef.report.plot import (
    GRAY,
    Plot,
    as_plot,
    legend_below,
    new_panels,
    series_style,
    show_shares,
)
from jaxdef.report.run_kind import RunKind
from jaxdef.report.shown import headings
from jaxdef.report.table import Table
from jaxdef.report.text import (
    MISSING,
    figure_text,
    percent,
    percent_with_interval,
    radius_text,
)
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run

DETECTOR, UNAWARE = "mrd", "unaware"
AIMED = "adaptive", "apgd-ce"
"""The threat model and the name of the attack on the guard itself."""
ATTACKED_FORMS = "lossless", "jpeg-75", "resized"
"""The forms in which examples are measured."""

# A sentence quotes no detection rate over fewer examples than this.
_FEWEST_QUOTED = 10


def in_metric(form: str, metric: str) -> str:
    """A metric's name for images in some form, such as `jpeg_75_detection_rate`."""
    return metric if form == "lossless" else f"{form.replace('-', '_')}_{metric}"


def _form_text(form: str) -> str:
    return form.replace("jpeg-", "JPEG ")


def _attacked_forms(run: Run) -> list[str]:
    return [form for form in ATTACKED_FORMS if form in run.settings["forms"]]


def _title(run: Run) -> str:
    return f"{run.settings['model']} at L∞ {radius_text(run.settings['eps'])}"


def _clean(run: Run, metric: str, subject: str = DETECTOR) -> Row:
    return run.where(subject=subject, threat_model="clean", metric=metric)[0]


def _false_alarms(run: Run) -> dict[str, Row]:
    return {x: _clean(run, in_metric(x, "false_alarm_rate")) for x in run.settings["forms"]}


def _count(row: Row) -> str:
    return f"{round(row.value * row.n):,} of {row.n:,}"


def _caught_sentence(run: Run, form: str) -> str:
    rows = run.where(metric=in_metric(form, "detection_rate"))
    quoted = [row for row in rows if row.n >= _FEWEST_QUOTED]
    arrive = {"lossless": "unchanged", "resized": "resized"}.get(form, f"as {_form_text(form)}")
    if not quoted:
        return f"Too few examples that arrive {arrive} fool the model to give a rate."
    caught, total = sum(round(x.value * x.n) for x in rows), sum(x.n for x in rows)
    worst = min(quoted, key=lambda row: row.value)
    among = "" if quoted == rows else f" of the attacks with {_FEWEST_QUOTED} or more,"
    return (
        f"Of {total:,} examples that arrive {arrive} and fool the model, it catches "
        f"{percent(caught / total, 0)};{among} it does worst on {worst.attack}, with "
        f"{_count(worst)}."
    )


def _conclusion(run: Run) -> list[str]:
    row = run.row(DETECTOR, *AIMED, "evasion_rate")
    if row is None:
        return ["No attack that aims at the guard was measured. Assume that one would evade it."]
    return [
        f"An attacker who aims at the guard itself gets a wrong label accepted on {_count(row)} "
        f"images, or {percent_with_interval(row)}, at L∞ {radius_text(run.settings['eps'])}. "
        "A stronger one may do better, so count on the guard only against attackers who do not "
        "know of it."
    ]


def _findings(run: Run) -> list[str]:
    alarms = _false_alarms(run)
    worst = max(alarms, key=lambda form: alarms[form].value)
    before, after = (_clean(run, "clean_accuracy", x) for x in ("model", DETECTOR))
    cost = (
        f"A guard for {_title(run)} was fitted on {run.settings['fitting_images']:,} images, "
        f"and measured on {after.n:,} others. It was set to reject at most "
        f"{percent(run.settings['false_alarms'])} of clean images, and rejects "
        f"{percent_with_interval(alarms[worst])} in its worst form, {_form_text(worst)}. Clean "
        f"accuracy is {percent(before.value)} without it, and {percent(after.value)} with it."
    )
    caught = " ".join(_caught_sentence(run, form) for form in _attacked_forms(run))
    return [cost, f"{caught} None of these attacks knows of the guard.", *_conclusion(run)]


def _clean_table(run: Run) -> Table:
    alarms = {_form_text(form): row for form, row in _false_alarms(run).items()}
    alarms["with noise"] = _clean(run, "noise_alarm_rate")
    rows = [[name, figure_text(row, interval=True)] for name, row in alarms.items()]
    before, after = (_clean(run, "clean_accuracy", x) for x in ("model", DETECTOR))
    note = (
        f"Over {after.n:,} images, with 95% intervals. The noise has a σ of half the radius, and "
        f"the threshold does not allow for it. Clean accuracy is {percent(before.value)} without "
        f"the guard, and {percent(after.value)} with it."
    )
    header = headings("clean images", "false alarms")
    return Table("false-alarms", f"A guard for {_title(run)}", note, header, rows)


def _attacks_table(run: Run) -> Table:
    forms, trials = _attacked_forms(run), run.where(metric="success_rate")

    def caught(trial: Row, form: str) -> str:
        metric = in_metric(form, "detection_rate")
        row = run.row(DETECTOR, trial.threat_model, trial.attack, metric)
        return _count(row) if row else MISSING

    rows = [[x.attack, x.threat_model, *(caught(x, form) for form in forms)] for x in trials]
    header = headings("attack", "attacker", *(f"caught, {_form_text(x)}" for x in forms))
    note = (
        f"Each attack got {trials[0].n if trials else 0:,} images that the model classifies "
        "correctly. A cell counts the examples that are rejected, of those that fool the model in "
        "that form, even if the form alone is to blame. The detector learnt from these kinds of "
        "attack, on other images."
    )
    if any(x.threat_model == "pure" for x in trials):
        note += " It also learnt from these surrogates, so it may catch less from other models."
    return Table("attacks", "Attacks that do not know of the guard", note, header, rows)


def _aimed_tables(run: Run) -> list[Table]:
    row = run.row(DETECTOR, *AIMED, "evasion_rate")
    if row is None:
        return []
    header = headings("attack", "attacker", "wrong and accepted")
    name = f"{row.attack} {radius_text(run.settings['eps'])}"
    rows = [[name, row.threat_model, figure_text(row, interval=True)]]
    note = f"Over {row.n:,} images that the guard accepts and gets right, with a 95% interval."
    return [Table("aimed", "An attacker who aims at the guard", note, header, rows)]


def _roc_plot(run: Run) -> Plot | None:
    if not run.arrays_in("roc"):
        return None
    forms, attacks = _attacked_forms(run), run.distinct("attack", metric="success_rate")
    figure, panels = new_panels(len(forms), 3.4 if len(forms) > 1 else 6, 3.9)
    lines = {}
    for axes, form in zip(panels, forms, strict=True):
        for name, curve in run.arrays_in(f"roc/{form}").items():
            number = attacks.index(name)
            dashes = "-" if number < 7 else "--"  # The colours repeat after seven.
            (lines[name],) = axes.plot(*curve, dashes, color=series_style(number)[0])
        axes.axvline(_false_alarms(run)[form].value, linestyle=":", color=GRAY)
        axes.set(title=_form_text(form), xlabel="false alarms", xlim=(-0.02, 1.02))
        axes.xaxis.set_major_formatter("{x:.0%}")
        show_shares(axes, "examples caught")
    legend_below(figure, {name: lines[name] for name in attacks if name in lines}, 4)
    caption = (
        "ROC curves. Each sets an attack's examples against clean images in the same form. The "
        "dotted line marks the guard's threshold."
    )
    return as_plot("roc", caption, figure)


def _user_names(run: Run) -> Iterable[UserName]:
    return [UserName(run.settings["model"])]


GUARD = RunKind(
    findings=_findings,
    headline_tables=lambda run: [_clean_table(run), _attacks_table(run), *_aimed_tables(run)],
    plots=lambda run: [_roc_plot(run)],
    conclusion=_conclusion,
    user_names=_user_names,
    terms=Terms(
        threat_models={UNAWARE: "the attacker has the model's gradients, but ignores the guard"}
    ),
)
