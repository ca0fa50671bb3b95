"""The gate, on linear models, for which each image's robustness has a closed form."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

import jaxdef
from jaxdef import L2, InputError, Linf, Results
from jaxdef.attacks import PGD, Auto
from jaxdef.cli import main
from jaxdef.evaluation.attacker import Attacker
from jaxdef.evaluation.gate import paired_p_value
from jaxdef.loading.naming import split_name
from jaxdef.search.conclusive import AttackTest

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Image i is flat, and lies (i + 1/2) / 200 from the boundary of the model with no shift.
SIDES = np.resize([1, -1], 40)
IMAGES = np.float32(0.5 + SIDES * (np.arange(40) + 0.5) / 200)[:, None, None, None]
IMAGES = IMAGES * np.ones((1, 4, 4, 1), np.float32)
LABELS = (SIDES > 0).astype(int)
THREAT = Linf(0.1)  # The first 20 images break.
MODEL_FILE = """
import atexit, ctypes, os, sys
import numpy as np

def build():
    shift = np.load("shift.npy")
    return lambda x: (x.mean((1, 2, 3)) - 0.5 - shift)[:, None] * np.array([-9, 9])

def noisy():
    print("from Python")
    print("from the real stream", file=sys.__stdout__)
    ctypes.CDLL(None).printf(b"from C\\n")
    os.system("echo from a child")
    atexit.register(print, "at exit")
    return build()
"""


def logits(shift, images):
    return (images.mean((1, 2, 3)) - 0.5 - shift)[:, None] * np.array([-9, 9])


def model(shift=0.0):
    return jaxdef.Classifier(logits, np.float32(shift))


def wrong_above(bound, images):
    return logits(0, images) * (1 - 2 * (images.mean((1, 2, 3)) - 0.5 > bound))[:, None]


def worse_model(bound):
    """It is wrong on the images of class 1 that are over `bound` from the boundary."""
    return jaxdef.Classifier(wrong_above, np.float32(bound))


def robust(shift):
    return SIDES * (IMAGES.mean((1, 2, 3)) - 0.5 - shift) > 0.1


def evaluate(attacks="fgsm", models=None, images=IMAGES, labels=LABELS, threats=THREAT, **options):
    return jaxdef.evaluate(attacks, models or model(), images, labels, threats, **options)


def command(flags="", name="m.py:build"):
    """The command's exit status."""
    try:
        main(f"evaluate --model {name} --data d.npz --attacks fgsm --eps 0.1 {flags}".split())
    except SystemExit as stop:
        return stop.code
    return 0


def contents(folder):
    return {x: x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text(MODEL_FILE)
    np.save("shift.npy", 0.0)
    np.savez("d.npz", x_test=IMAGES, y_test=LABELS)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    evaluate(out=folder)
    return folder


@pytest.fixture
def too_weak(monkeypatch):
    """While this list holds anything, each attack fails its test."""
    switch, attack = [True], Attacker.attack

    def failing(*arguments):
        outcome = attack(*arguments)
        return outcome.replace(attack_test=AttackTest(8, 0))._concluded() if switch else outcome

    monkeypatch.setattr(Attacker, "attack", failing)
    return switch


def test_the_paired_test_is_scipys_exact_one():
    for lost, gained in (5, 0), (4, 0), (0, 3), (7, 1), (530, 470):
        expected = binomtest(lost, lost + gained, alternative="greater").pvalue
        assert paired_p_value(lost, gained) == pytest.approx(expected)
    assert paired_p_value(0, 0) == 1


def test_the_minimum_is_exact_and_each_threat_may_have_its_own():
    threats = [THREAT, Linf(0.145)]  # These leave 20 and 11 images of 40. 0.275 * 40 > 11.
    gate = evaluate(threats=threats, min_accuracy=["50%", 0.275]).gate
    assert gate and "rests on fgsm alone" in gate.caveats[0]
    gate = evaluate(threats=threats, min_accuracy=0.276).gate
    assert not gate and [x["status"] for x in gate.checks] == ["passed", "failed"]
    assert "11 of 40 images correct (27.5%), which is below the minimum of 27.6%" in repr(gate)


@pytest.mark.parametrize(
    ("minimum", "message"),
    [
        (40, "write 40% or 0.4"),
        ("140%", "from 0 to 1"),
        (-0.1, "from 0 to 1"),
        (float("nan"), "from 0 to 1"),
        ("", "from 0 to 1"),
        ([], "0 minimum accuracies"),
        ([0.1, 0.2], "one for each"),
    ],
)
def test_an_unclear_minimum_is_refused(minimum, message):
    with pytest.raises(InputError, match=message):
        evaluate(min_accuracy=minimum)


def test_only_a_significant_drop_fails_against_the_baseline(baseline):
    models = {"four": worse_model(0.16), "five": worse_model(0.15)}
    checks = evaluate(models=models | {"shifted": model(0.06)}, baseline=baseline).gate.checks
    lost, gained = (robust(0) & ~robust(0.06)).sum(), (robust(0.06) & ~robust(0)).sum()
    assert [(x["lost"], x["gained"], x["status"]) for x in checks] == [
        (4, 0, "passed"),
        (5, 0, "failed"),
        (lost, gained, "passed"),
    ]
    assert checks[1]["p_value"] == pytest.approx(1 / 32) and lost >= 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": IMAGES[::-1], "labels": LABELS[::-1]}, "other images: 40 of 40"),
        ({"limit": 30}, "has 40 images .* this run has 30"),
        ({"labels": np.r_[1 - LABELS[:1], LABELS[1:]]}, "other labels"),
        ({"threats": Linf(0.11)}, "no figure for .* only at linf 0.1"),
        ({"threats": L2(0.1)}, "no figure"),
        ({"attacks": "pgd"}, "used fgsm there and pgd here"),
        ({"targeted": True}, "targeted is false there and true here"),
        ({"eight_bit": True}, "eight_bit"),
        ({"survive": "jpeg:75"}, 'survive is null there and "jpeg:75" here'),
        ({"allow": "zero-gradient"}, "allow"),
        ({"baseline": "gone"}, "does not exist"),
        ({"baseline": "."}, "not a run folder"),
        ({"baseline": FIXTURES / "runs-v1/evaluate"}, "an earlier jaxdef"),
        ({"baseline": FIXTURES / "runs-v1/train"}, "not an evaluation"),
    ],
)
def test_an_unlike_baseline_is_refused_before_any_search(baseline, monkeypatch, changes, message):
    monkeypatch.delattr(Attacker, "attack")
    with pytest.raises(InputError, match=message):
        evaluate(**{"baseline": baseline, "out": "new"} | changes)
    assert not Path("new").exists()


def test_a_run_never_replaces_its_baseline(baseline):
    before = contents(baseline)
    Path("link").symlink_to(baseline)
    with pytest.raises(InputError, match="would replace its baseline"):
        evaluate(baseline=baseline, out="link")
    assert contents(baseline) == before


def test_a_grid_is_paired_by_name_and_its_attacks_by_their_settings():
    models = {"Old (v1)": model(), "other": model(0.06)}
    evaluate(PGD(steps=3), models, threats=[Linf(0.05), THREAT], out="grid")
    gate = evaluate({"renamed": PGD(steps=3)}, {"old-v1": model()}, baseline="grid").gate
    assert gate and gate.checks[0]["lost"] == gate.checks[0]["gained"] == 0
    with pytest.raises(InputError, match="none is named classifier"):
        evaluate(PGD(steps=3), baseline="grid")
    with pytest.raises(InputError, match=r"pgd\.steps is 3 there and 2 here"):
        evaluate(PGD(steps=2), models, baseline="grid")


def test_a_drop_that_could_never_be_significant_is_no_pass():
    few = {"images": IMAGES[:24], "labels": LABELS[:24]}  # Four are robust.
    evaluate(**few, out="few")
    same = evaluate(**few, baseline="few").gate
    assert same and "cannot fail" in same.caveats[0]
    worse = evaluate(**few, models=worse_model(0.1), baseline="few").gate
    assert (worse.checks[0]["lost"], worse.status) == (2, "inconclusive")


def test_an_inconclusive_figure_never_passes_but_may_fail(baseline, too_weak):
    assert command("--min-accuracy 0.5 --out weak") == 4
    assert command("--min-accuracy 0.6 --out weak") == 3
    assert "at most 20 of 40" in repr(Results.load("weak").gate)
    assert evaluate(baseline=baseline).gate.status == "inconclusive"
    too_weak.clear()
    assert command("--baseline weak --out new") == 4
    assert "baseline is itself inconclusive" in repr(Results.load("new"))


@pytest.mark.slow
def test_an_attacker_with_less_access_than_the_baselines_gives_no_pass():
    evaluate(auto := Auto(effort="quick", steps=5, queries=25), out="open", allow="late-breaks")
    service = jaxdef.BlackBox(lambda x: logits(0, x), 2, returns="logits")
    gate = evaluate(auto, service, baseline="open", allow="late-breaks").gate
    assert gate.status == "inconclusive" and "the baseline's was white-box" in repr(gate)


def test_a_withheld_figure_never_passes():
    service = jaxdef.BlackBox(lambda x: logits(0, x).argmax(1), 2)
    gate = evaluate(models={"plain": model(), "service": service}, min_accuracy=0.1).gate
    assert [x["status"] for x in gate.checks] == ["passed", "inconclusive"] and not gate


def test_the_default_folder_resumes_and_is_never_another_runs():
    assert command() == command("--min-accuracy 50%") == 0
    (first,) = Path("runs").iterdir()
    assert first.name.startswith("m-build-linf-0.1-")
    assert json.loads((first / "run.json").read_text())["stages"]["fgsm"]["reused"]
    before = contents(first)
    assert command(f"--baseline {first}") == command("--seed 1") == 0
    np.save("shift.npy", 0.01)
    assert command() == 0
    np.savez("d.npz", x_test=IMAGES[::-1], y_test=LABELS[::-1])
    assert command() == 0
    assert len([*Path("runs").iterdir()]) == 5 and contents(first) == before


def test_the_verdict_is_in_the_terminal_the_report_and_a_copy(capsys, with_report):
    assert command("--min-accuracy 60% --out r") == 3
    shutil.copytree("r", "copy")
    main(["report", "copy"])
    assert capsys.readouterr().out.count("Gate: failed.") == 2
    assert "below the minimum of 60%" in Path("copy/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="The model calls POSIX's C library.")
def test_json_is_alone_on_standard_output():
    flags = "--model m.py:noisy --data d.npz --attacks fgsm --eps 0.1 --min-accuracy 0.6 --json"
    arguments = [sys.executable, "-m", "jaxdef", "evaluate", *flags.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert done.returncode == result["exit_status"] == 3 and result["status"] == "failed"
    assert result["results"][0]["robust_accuracy"] == 0.5
    assert Results.load(result["folder"]).to_json() == done.stdout.strip()
    for text in "from Python", "from the real stream", "from C", "from a child", "at exit":
        assert text in done.stderr


def test_json_has_no_infinity_and_no_inconclusive_accuracy():
    results = Results.load(FIXTURES / "run-v3")
    results.rows = [row._replace(eps=float("inf")) for row in results.rows]
    result = json.loads(results.to_json(), parse_constant=pytest.fail)
    (cell,) = result["results"]
    assert (result["exit_status"], cell["eps"], cell["robust_accuracy"]) == (4, None, None)
    assert cell["left_correct"] / cell["images"] == 0.625


def service(function, weight):
    return jaxdef.BlackBox(lambda images: function(weight, images), 2, "logits", version="1")


def test_a_service_that_changed_without_a_new_version_is_attacked_again():
    attack, options = jaxdef.attacks.Square(queries=10), {"min_accuracy": 0.5, "out": "run"}
    assert evaluate(attack, service(logits, 0), **options).gate
    assert not evaluate(attack, service(wrong_above, 0.1), **options).gate


def test_a_pass_that_rests_on_queries_says_so():
    gate = evaluate(
        Auto(queries=100), service(logits, 0), min_accuracy=0.5, allow="late-breaks"
    ).gate
    assert gate and "No attack had the gradient" in gate.caveats[0]


def test_a_name_may_be_given_to_one_output_of_an_onnx_file():
    Path("net.onnx").touch()
    assert split_name("Ours=./net.onnx:head") == ("Ours", "./net.onnx:head")
