"""`evaluate` on folders of photos, in chunks, in a folder that may hold the user's own files."""

import csv
import gc
import json
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxdef.cli import main
from jaxdef.data.photos import Photos
from jaxdef.evaluation.example_files import ExampleFiles
from jaxdef.evaluation.layout import Place
from jaxdef.report.workspace import workspace
from jaxdef.search.problem import Problem

MODELS = """
import jax, jaxdef

def outputs(count):
    return lambda x: 9 * x.reshape(len(x), -1)[:, :count]

twelve, sixty = (lambda: outputs(12)), (lambda: outputs(60))

class Noisy(jaxdef.Defense):
    def __call__(self, key, x):
        return jaxdef.Verdict.from_logits(outputs(12)(x + 0.2 * jax.random.normal(key, x.shape)))

def shifted():
    return lambda x: outputs(12)(x)[:, ::-1]

def service():
    return jaxdef.BlackBox(lambda x: outputs(12)(x).argmax(1), 12)

def late():
    def ask(x):
        raise PermissionError
    return jaxdef.BlackBox(ask, 12)
"""


def put(folder, kind, count=2):
    """An image of class `kind` is dark but for that pixel, so `outputs` is right on all."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = np.eye(64)[kind].reshape(8, 8) * (250 - 50 * number)
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{kind}_{number}.png")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text(MODELS)
    for kind in range(12):
        put(f"data/{kind}", kind, 3)


def evaluate(flags="--classes numeric", model="twelve", attacks="pgd", out="out", eps=0.35):
    data = "" if "--data" in flags else "--data data"
    line = f"--model m.py:{model} {data} --attacks {attacks} --norm linf --eps {eps} --out {out}"
    main(["evaluate", *line.split(), *flags.split()])
    record = json.loads(Path(out, "run.json").read_text(encoding="utf-8"))
    rows = csv.DictReader(Path(out, "results.csv").read_text().splitlines())
    return record | {(row["attack"], row["metric"]): float(row["value"]) for row in rows}


def arrays(attack="pgd", out="out"):
    return dict(np.load(f"{out}/adversarial/{attack}.npz"))


def test_numbered_folders_are_read_as_numbers_or_their_order_is_named():
    right = evaluate()
    assert right["none", "clean_accuracy"] == 1 and not right["warnings"]
    with pytest.raises(SystemExit, match=r"to 100\.0%\. Pass --classes numeric"):
        evaluate("")


@pytest.mark.slow
def test_some_of_a_models_classes_need_their_names_and_may_hide_the_others():
    for kind in (7, 19, 33, 50):
        put(f"some/kind {kind:02}", kind)
    with pytest.raises(SystemExit, match="4 classes and the model has 60"):
        evaluate("--data some", "sixty")
    Path("names").write_text("\n".join(f"Kind_{kind:02}" for kind in range(60)))
    flags = "--data some --classes names --targeted"
    assert evaluate(flags, "sixty")["none", "clean_accuracy"] == 1
    assert not set(arrays()["target"]) <= {7, 19, 33, 50}
    assert evaluate(f"{flags} --hide-other-classes", "sixty", eps=0.6)["pgd", "success_rate"] == 1
    assert set(arrays()["label"]) == {7, 19, 33, 50} >= set(arrays()["prediction"])
    with pytest.raises(SystemExit, match="must be found among"):
        evaluate("--data some --hide-other-classes", "sixty")
    with pytest.raises(SystemExit, match="60 names and the model has 12"):
        evaluate(flags)
    for kind in (7, 19, 33):
        put(f"single/kind {kind:02}", kind, 1)
    with pytest.raises(SystemExit, match=r"near chance.* 3 classes and the model has 60"):
        evaluate("--data single", "sixty")


def test_a_source_in_another_order_is_named_and_a_run_may_lie_among_its_data():
    for _ in range(2):
        record = evaluate("--classes numeric --sources m.py:shifted", out="data/run")
    assert "About the source m-shifted" in record["warnings"][0]


@pytest.mark.usefixtures("with_report")
def test_every_row_and_the_gallery_name_their_files():
    put("val/<b>", 3), put("val/<b>", 5)
    lines = [f"{path.name}\t{path.name[0]}\n" for path in Path("val/<b>").iterdir()]
    Path("val/val_annotations.txt").write_text("".join(lines))
    with pytest.raises(SystemExit, match="--labels"):
        evaluate("--data val")
    evaluate("--data val --labels val/val_annotations.txt --limit 2", eps=0.6)
    found, page = arrays(), Path("out/report.html").read_text(encoding="utf-8")
    assert found["index"].tolist() == [0, 2] and found["file"][1] == "<b>/5_0.png"
    table = list(csv.reader(Path("out/predictions.csv").read_text().splitlines()))
    assert table[2] == ["2", "<b>/5_0.png", "5", "5", str(found["prediction"][1])]
    assert "&lt;b&gt;/5_0.png (image 2), of class <strong>5</strong>" in page
    opening = page[: page.index("<table")]
    assert "100.0% (95% interval 34.2% to 100.0%) of 2 images from val" in opening
    assert "0.0% (95% interval 0.0% to 65.8%) stay correct" in opening and "0.6 (L∞)" in opening


@pytest.fixture
def small_chunks(monkeypatch):
    def shrink():
        monkeypatch.setattr("jaxdef.evaluation.model_evaluation.chunk_size", lambda *_: 16)
        monkeypatch.setattr("jaxdef.evaluation.model_evaluation._CHECKED_IMAGES", 16)

    gc.freeze()  # The collection after each chunk then skips what earlier tests have left.
    yield shrink
    gc.unfreeze()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["twelve", "Noisy"])
def test_chunks_change_no_figure_and_no_example(small_chunks, monkeypatch, model):
    flags = "--classes numeric --queries 60 --batch-size 4 --targeted"
    evaluate(flags, model, "pgd rays", "whole")
    small_chunks()
    read, sizes = Photos._read, []
    monkeypatch.setattr(Photos, "_read", lambda self, x: sizes.append(len(x)) or read(self, x))
    record = evaluate(flags, model, "pgd rays")
    assert max(sizes) == 16 and len(record["warnings"]) < 4
    assert Path("out/results.csv").read_text() == Path("whole/results.csv").read_text()
    for attack in ("pgd", "rays"):
        ours, theirs = arrays(attack), arrays(attack, "whole")
        np.testing.assert_allclose(ours["x_adv"], theirs["x_adv"], atol=1e-6)


@pytest.mark.slow
def test_a_stopped_run_keeps_its_chunks_and_examples_are_kept_once(small_chunks, monkeypatch):
    small_chunks()
    start, firsts, stop = Problem.prepare, [], [32]

    def counted(judge, *arguments):
        if judge.first in stop:
            raise KeyboardInterrupt
        firsts.append(judge.first)
        return start(judge, *arguments)

    monkeypatch.setattr(Problem, "prepare", counted)
    with pytest.raises(SystemExit, match="130"):
        evaluate()
    stop.clear()
    evaluate()
    first = arrays()["x_adv"]
    assert (
        firsts == [0, 16, 32] and [x.name for x in Path("out").rglob("*.npz")].count("pgd.npz") == 1
    )
    assert not list(Path("out/stages").rglob("*.npz"))

    evaluate(attacks="fgsm")
    assert evaluate()["stages"]["pgd"]["reused"]
    Image.new("L", (8, 8)).save("data/9/9_2.png")
    firsts.clear()
    evaluate()
    np.testing.assert_array_equal(arrays()["x_adv"][:32], first[:32])
    Path("out/adversarial/pgd.npz").unlink()
    evaluate()
    # The file from before the edit still holds the first two chunks' examples.
    assert firsts == [32, 32] and len(list(Path("out/stages").glob("pgd-*"))) == 4


@pytest.mark.slow
def test_no_chunk_outlives_the_next(small_chunks, monkeypatch):
    small_chunks()
    read, chunks, alive = Photos.__array__, [], []

    def watched(self, *arguments, **options):
        alive.append(sum(x() is not None for x in chunks))
        pixels = read(self, *arguments, **options)
        chunks.extend([weakref.ref(pixels)] * (len(pixels) == 16))
        return pixels

    for kind in range(12):
        put(f"data/{kind}", kind, 5), put(f"data/0{kind}", kind, 5)
    monkeypatch.setattr(Photos, "__array__", watched)
    evaluate(attacks="fgsm")
    assert len(chunks) == 8 and max(alive) <= 3


def test_chunks_larger_than_a_block_are_joined_exactly(tmp_path):
    kept = ExampleFiles(tmp_path, Place("a", "model/threat/a"), (6, 300, 300, 3), keep=True)
    chunks = {"x": range(4), "y": range(4, 6)}
    expected = np.random.default_rng(0).random((6, 300, 300, 3), np.float32)
    for stage, rows in chunks.items():
        kept.add(stage, expected[rows])
    np.testing.assert_array_equal(np.load(kept.join(chunks, {}))["x_adv"], expected)


def test_a_full_disk_is_foreseen_and_examples_can_be_left_out(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(SystemExit, match="--examples none"):
        evaluate()
    evaluate("--classes numeric --examples none")
    assert "x_adv" not in arrays() and len(arrays()["success"]) == 36


def test_attacks_that_cannot_run_are_left_out_and_an_error_with_no_text_is_named():
    record = evaluate("--classes numeric --queries 30", "service", "pgd square rays")
    assert [*record["settings"]["attacks"]] == ["rays"]
    assert [x.partition(":")[0] for x in record["warnings"][:2]] == [
        "pgd was left out",
        "square was left out",
    ]
    with pytest.raises(SystemExit, match=r"PermissionError \(in ask, m.py"):
        evaluate(model="late", attacks="rays")


@pytest.mark.parametrize(
    "name", ["results.csv", "report.html", "adversarial/pgd.npz", "report/evaluation.tex"]
)
@pytest.mark.usefixtures("with_report")
def test_a_users_file_is_never_replaced(name):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(SystemExit, match=f"{name} is not a file that jaxdef wrote"):
        evaluate()
    assert path.read_text() == "mine" and not Path("out/run.json").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_a_users_files_inside_a_run_stay_and_so_do_their_changes():
    evaluate(attacks="fgsm")
    mine = [Path("out", x) for x in ("report/roc.png", "adversarial/cw.npz", "stages/pgd-notes")]
    for path in (*mine, Path("page.html"), Path("labels.csv")):
        path.write_text("mine")
    evaluate()
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert not Path("out/adversarial/fgsm.npz").exists()
    for line in ("report out out --out page.html", "predict --model x --csv labels.csv a.png"):
        with pytest.raises(SystemExit, match="not a file that jaxdef wrote"):
            main(line.split())
    Path("out/results.csv").write_text("")
    with pytest.raises(SystemExit, match=r"results.csv.*no rows"):
        main(["report", "out"])
    evaluate()
    Path("out/report/evaluation.tex").write_text("edited")
    for repeat in (evaluate, lambda: main(["report", "out"])):
        with pytest.raises(SystemExit, match=r"evaluation.tex has been changed"):
            repeat()


def test_a_file_is_on_the_disk_before_it_gets_its_name(monkeypatch):
    import os

    synced, sync, rename = set(), os.fsync, os.rename

    def checked(source, target):
        if "stages" not in str(target) or Path(source).name == "new":
            files = [x for x in (Path(source), *Path(source).rglob("*")) if x.is_file()]
            assert {x.stat().st_ino for x in files} <= synced, source
        rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda x: synced.add(os.fstat(x).st_ino) or sync(x))
    monkeypatch.setattr(os, "rename", checked)
    assert evaluate()["none", "clean_accuracy"] == 1


def test_a_workspace_passes_lost_errors_on_to_the_hook_before_it(monkeypatch):
    class Garbage:
        def __del__(self):
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "unraisablehook", (lost := []).append)
    with workspace(Path("out")):
        Garbage()
    assert [x.exc_type for x in lost] == [KeyboardInterrupt]


@pytest.mark.slow
def test_a_checkpoint_matches_folders_by_name_and_predict_keeps_odd_names_distinct(capsys):
    for part in ("train", "test"):
        put(f"odd/{part}/a\tb", 0, 4), put(f"odd/{part}/rejected", 63, 4)
    flags = "--data odd --resize 16 --arch small-cnn --epochs 30 --batch-size 8 --out net"
    main(["train", *flags.split()])
    Path("net/model/README.md").write_text("mine")
    with pytest.raises(SystemExit, match="model has been changed"):
        main(["train", *flags.split()])
    put("one/rejected", 63)
    flags = "--model net --data one --resize 16 --attacks fgsm --norm linf --eps 0 --out out"
    main(["evaluate", *flags.split()])
    assert arrays("fgsm")["label"].tolist() == arrays("fgsm")["prediction"].tolist() == [1, 1]
    for number, folder in enumerate(sorted(Path("odd/test").iterdir())):
        Image.open(min(folder.iterdir())).resize((16, 16), Image.BILINEAR).save(f"{number}.png")
    capsys.readouterr()
    main(["predict", "--model", "net", "0.png", "1.png"])
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [label for _, label, _ in lines] == [r"a\tb", "rejected (class 1)"]
