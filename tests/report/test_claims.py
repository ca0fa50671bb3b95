"""A report explains only what it knows, and gives each query attack's budget."""

import html
import re
from pathlib import Path

import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.report.attack_settings import attack_settings
from jaxdef.report.formats import FORMATS
from jaxdef.report.grids import join_cells
from jaxdef.report.kinds import glossary_for, headline_tables, kind_of
from jaxdef.report.page import report_files
from jaxdef.report.results import Results
from jaxdef.report.terminal import print_table
from jaxdef.report.workspace import describe
from jaxdef.storage.runs.folder import read_run
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.settings import recorded
from jaxdef.testing.toy import toy_problem

FIXTURES = Path(__file__).parents[1] / "fixtures"


class PGD(attacks.FGSM):
    """A user's attack, with a name of ours and a field that is no budget."""

    queries: int = 777


def row(subject, threat_model, attack, metric, value):
    return Row(subject, threat_model, attack, metric, value, 10_000, value, value)


def as_run(command, settings, results):
    return describe(results, command, "data", 0, settings, {})._run()


def findings(run):
    return kind_of(run).findings(run)


def detail_tables(run):
    return kind_of(run).detail_tables(run)


def cell(named, model="net", threat="linf 0.1", correct=0.5, **details):
    """The settings and results that `evaluate` would record for these attacks."""
    settings = {"model": model, "threat": threat, "norm": "linf", "eps": "0.1", "targeted": False}
    settings |= {"attacks": {name: recorded(x) for name, x in named.items()}}
    rows = [row(model, "clean", "none", "clean_accuracy", 0.9)]
    rates = {"correct_rate": correct, "wrong_rate": 1 - correct, "abstained_rate": 0}
    for name, attack in {**named, "all": attacks.FGSM()}.items():
        rows += [row(model, attack.threat_model, name, *x) for x in rates.items()]
    rows = [x._replace(threat=threat, eps=0.1) for x in rows]
    return settings | attack_settings(named), Results(rows, details)


def study(deltas, **settings):
    """`deltas` maps a defense, a threat model and an attack to δ."""
    rows = []
    for subject in dict.fromkeys(key[0] for key in deltas):
        rows += [row(subject, "clean", "none", x, 0.5) for x in ("clean_accuracy", "gamma")]
    for (subject, threat_model, attack), delta in deltas.items():
        rows.append(row(subject, threat_model, attack, "defense_accuracy", 0.5))
        rows.append(row(subject, threat_model, "all", "delta", delta))
    settings = {"buzz": {"queries": 1000, "radius": 0.1}, "own_names": []} | settings
    return as_run("buzz", settings, Results(rows))


def defined(run):
    page = html.unescape(report_files(run)[Path("report.html")].decode())
    return dict(re.findall(r"<li><strong>(.*?)</strong>: (.*?)\.</li>", page))


def test_an_attack_is_explained_by_what_it_is_and_not_by_its_name():
    named = {"ni-fgsm": attacks.MIM(), "pgd": PGD(), "my-square": PGD(), "bim": attacks.BIM()}
    terms = defined(as_run("evaluate", *cell(named)))
    assert terms["ni-fgsm"] == "gradient steps with momentum" and "bim" in terms
    assert not {"fgsm", "pgd", "square", "my-square"} & terms.keys()


def test_a_cascades_members_are_explained_by_what_they_are():
    cascade = attacks.Cascade({"not fgsm": PGD(), "second": attacks.MIM()})
    passes = [["not fgsm", 2, 1], ["second", 1, 0]]
    terms = defined(as_run("evaluate", *cell({"both": cascade}, passes=passes)))
    assert "fgsm" not in terms and "momentum" in terms["second"]
    terms = defined(
        as_run("evaluate", *cell({"auto": attacks.Auto()}, passes=[["short-rays", 2, 1]]))
    )
    assert {"auto", "rays"} <= terms.keys()


def test_models_threats_and_folders_are_not_explained():
    cells = [cell({"pgd": attacks.PGD()}, x, "L2 like") for x in ("pgd", "madry-buzz", "vanilla")]
    terms = defined(as_run("evaluate", *join_cells(cells)))
    assert "white-box" in terms and not {"pgd", "madry", "buzz", "vanilla", "L2"} & terms.keys()
    assert glossary_for([study({})], ["runs/xie (old)"]).definitions("runs/xie (old)") == []


def test_a_studys_own_entries_are_not_explained():
    deltas = {(x, "pure", "non-targeted"): 0.5 for x in ("vanilla", "my-buzz", "madry", "bart-4")}
    own = {"own_names": ["vanilla", "my-buzz", "pure"], "own_attacks": {"non-targeted": "mine"}}
    terms = defined(run := study(deltas, **own))
    assert {"madry", "bart"} <= terms.keys() and not {"vanilla", "buzz", "pure"} & terms.keys()
    assert "non-targeted" in detail_tables(run)[0].header


def test_a_budget_stands_beside_its_figure(capsys):
    cascade = attacks.Cascade([PGD(), attacks.RayS(queries=30), attacks.ADBA(queries=40)])
    named = {"pgd": PGD(), "square": attacks.Square(queries=1234), "both": cascade}
    (table,) = headline_tables(run := as_run("evaluate", *cell(named)))
    assert table.header[-1] == "query budget"
    assert [x[-1] for x in table.rows] == ["–", "–", "1,234", "70", "1,304"]
    assert "pgd, square (1,234 queries) and" in findings(run)[1]
    print_table(table)
    for text in capsys.readouterr().out, *(as_text(table) for as_text in FORMATS.values()):
        assert any("square" in x and "50" in x and "1,234" in x for x in text.splitlines())

    grid, each = headline_tables(as_run("evaluate", *join_cells([cell(named, x) for x in "ab"])))
    assert grid.rows[0][-1] == "square 1,234; both 70" and "square (1,234 queries)" in each.header


def test_an_evaluation_records_what_its_report_needs(tmp_path):
    model, images, labels = toy_problem(8)
    named = {"NI-FGSM": attacks.Square(queries=7)}
    results = jaxdef.evaluate(named, model, images, labels, Linf(0.01), out=tmp_path)
    assert defined(read_run(tmp_path))["NI-FGSM"] == "a random search that needs scores"
    worst = results.select(attack="all", metric="correct_rate")
    assert "NI-FGSM 7" in worst.pivot().note
    assert "NI-FGSM (7 queries)" in results.select(attack="ni-fgsm").to_latex()


def test_a_studys_budgets_stand_in_its_headings():
    deltas = {("liu", "boundary", "rays"): 0.2, ("xie", "boundary", "mine"): 0.3}
    run = study(deltas, own_attacks={"mine": "ADBA, within 0.1 in linf and 5,000 queries"})
    assert headline_tables(run)[0].header[-1] == "δ boundary (1,000 to 5,000 queries)"
    assert detail_tables(run)[0].header[1:3] == ["rays (1,000 queries)", "mine (5,000 queries)"]


def test_the_best_defense_is_chosen_among_the_attacks_that_are_named():
    deltas = {("a", "pure"): 0.1, ("a", "mixed"): 0.2, ("a", "white-box"): 0.9}
    deltas |= {("b", "pure"): 0.3, ("b", "mixed"): 0.3, ("b", "white-box"): 0.4}
    deltas |= {("c", "pure"): 0.2, ("c", "mixed"): 0.1, ("d", "pure"): 0.0}
    opening, best = findings(study({(*x, "mim"): y for x, y in deltas.items()}, attacks=["mim"]))
    assert "over pure and mixed attacks, a and c share the lowest: 20.0%" in best
    assert "exist for d" in best and "0.1 for mim." in opening and "cw" not in opening


@pytest.mark.parametrize(("correct", "text"), [(0.0003, "0.03%"), (0.9998, "99.98%"), (0, "0.0%")])
def test_a_few_images_are_not_rounded_to_none(correct, text):
    run = as_run("evaluate", *cell({"fgsm": attacks.FGSM()}, correct=correct))
    assert f"Under attack, {text} (" in findings(run)[0]


def test_an_older_run_gets_its_budgets_and_no_guesses():
    run = read_run(FIXTURES / "runs-v1/auto")
    assert headline_tables(run)[0].rows[1][-1] == "50" and "auto" not in defined(run)


@pytest.mark.slow
def test_a_study_records_which_entries_are_the_users():
    def model(images):
        return images.mean((1, 3))[:, :10]

    sizes = {"zone_points": 2, "test_images": 32, "boundary_images": 2, "held_out": 16}
    ranked = jaxdef.studies.BuzzStudy("sample", victim=model, **sizes)
    defenses = {"madry": model, "vanillat-0.1": "vanillat-0.1"}
    own = {"rays": attacks.RayS(queries=3)}
    run = jaxdef.studies.rank_defenses(ranked, defenses, own, ["boundary"])._run()
    terms = defined(run)
    assert {"vanillat", "boundary"} <= terms.keys() and not {"madry", "rays"} & terms.keys()
    assert headline_tables(run)[0].header[-1] == "δ boundary (3 queries)"
