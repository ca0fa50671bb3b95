import csv
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.adapters.checkpoints import write_checkpoint
from jaxdef.cli import main


class Brightness(jaxdef.Detector, saved_as="test-brightness"):
    def __call__(self, key, images):
        return images.mean((1, 2, 3))


@pytest.fixture
def folder(network, right, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guard = jaxdef.defenses.Guard(network, Brightness(), 0.9)
    write_checkpoint("guard", guard, {"class_names": [f"=class {n}" for n in range(10)]})
    jaxdef.save("bare", network)
    picture = Image.fromarray(right.pixels[0, ..., 0])
    picture.save("gray.png")
    picture.convert("RGBA").save("+é, rgba.PNG")
    Image.new("L", (28, 28), 255).save("white.png")
    Image.new("L", (30, 28)).save("wide.png")
    Image.new("RGB", (28, 28), "red").save("red.png")
    return tmp_path


def test_a_guard_gives_names_rejections_and_its_detectors_score(folder, right, capsys):
    main(["predict", "--model", "guard", "+é, rgba.PNG", "gray.png", "white.png", "--csv", "o.csv"])
    name, score = f"=class {right.labels[0]}", f"{right.images[0].mean():.4f}"
    assert [line.split("\t")[1:] for line in capsys.readouterr().out.splitlines()] == [
        [name, score],
        [name, score],
        ["rejected", "1.0000"],
    ]
    rows = list(csv.reader((folder / "o.csv").read_text(encoding="utf-8").splitlines()))
    assert rows[:2] == [["image", "label", "score"], ["'+é, rgba.PNG", f"'{name}", score]]


def test_a_bare_network_gives_a_number_and_its_probability(folder, network, right, capsys):
    main(["predict", "--model", "bare", "gray.png"])
    _, label, score = capsys.readouterr().out.split("\t")
    odds = np.exp(jaxdef.predict(network, right.pixels[:1]).scores[0])
    assert int(label) == right.labels[0]
    assert float(score) == pytest.approx(odds.max() / odds.sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["wide.png"], r"wide.png: the network takes images of shape \(28, 28, 1\)"),
        (["gray.png", "wide.png"], "wide.png is 30×28"),
        (["gray.png", "red.png"], "red.png.*in colour"),
        (["missing.png"], "missing.png"),
        (["--csv", "white.png", "gray.png"], "ends in .csv"),
    ],
)
def test_bad_input_is_named(folder, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["predict", "--model", "bare", *arguments])


MODELS = """
import jax, jaxdef

def corner():
    return lambda x: x[:, 0, 0]

class Noisy(jaxdef.Defense):
    def __call__(self, key, x):
        return jaxdef.Verdict.from_logits(x[:, 0, 0] + jax.random.normal(key, (len(x), 3)))
"""


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    """Run the command on the folder `inbox`, and return its rows and its notes."""
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text(MODELS)

    def run(*flags, model="corner"):
        main(["predict", "--model", f"m.py:{model}", "inbox", *flags])
        out, err = capsys.readouterr()
        return [line.split("\t") for line in out.splitlines()], err

    return run


def receive(*names, side=4):
    """An image's class is its place among `names`, modulo 3."""
    for number, name in enumerate(names):
        (path := Path("inbox", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side, side), ("red", "lime", "blue")[number % 3]).save(path, "PNG")


def test_every_file_is_screened_or_named_and_its_name_stays_text(predict):
    receive("1/2/3/4/5/6/deep.png", os.fsdecode(b"a\r\x1b\xff.png"), "bare", ".hidden.png")
    Path("inbox/scan.dcm").write_bytes(b"DICM")
    rows, notes = predict("--csv", "out.csv")
    assert [row[:2] for row in rows] == [
        ["inbox/1/2/3/4/5/6/deep.png", "0"],
        [r"inbox/a\r\x1b\xff.png", "1"],
        ["inbox/bare", "2"],
    ]
    assert ".hidden.png is not screened" in notes and "scan.dcm is not screened" in notes
    with Path("out.csv").open(encoding="utf-8", newline="") as file:
        assert [*csv.reader(file)][2] == ["inbox/a\r\x1b\\xff.png", *rows[1][1:]]


def test_a_gray_first_file_does_not_make_the_model_a_gray_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text("def build():\n    return lambda x: x[:, 0, :2].max(-1) * 9\n")
    Image.new("L", (4, 4)).save("a.png")
    Image.fromarray(np.uint8([[[0, 0, 0], [0, 0, 255]] * 2] * 4)).save("b.png")
    main(["predict", "--model", "m.py:build", "a.png", "b.png"])
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == ["0", "1"]


def test_a_csv_file_is_replaced_only_while_it_is_as_it_was_written(predict):
    receive("a.png")
    predict("--csv", "out.csv")
    receive("a.png", "b.png")
    predict("--csv", "out.csv")
    written = Path("out.csv").read_text()
    assert len(written.splitlines()) == 3
    Path("inbox/c.png").write_text("damaged")
    with pytest.raises(SystemExit, match=r"c\.png"):
        predict("--csv", "out.csv")
    assert Path("out.csv").read_text() == written
    edited = written.replace(",1,", ",2,")
    for name, cause in ("out.csv", "has been changed"), ("own.csv", "not a file that jaxdef wrote"):
        Path(name).write_text(edited)
        with pytest.raises(SystemExit, match=cause):
            predict("--csv", name)
        assert Path(name).read_text() == edited


def test_draws_are_fresh_unless_seeded_and_do_not_depend_on_chunks(predict, monkeypatch):
    receive(*(f"{number:02}.png" for number in range(21)))
    assert predict(model="Noisy")[0] != predict(model="Noisy")[0]
    whole, _ = predict("--seed", "3", model="Noisy")
    monkeypatch.setattr("jaxdef.evaluation.screening._chunk_size", lambda *_: 8)
    assert predict("--seed", "3", model="Noisy")[0] == whole
    assert len({score for _, _, score in whole}) > 15


def test_memory_does_not_grow_with_the_number_of_files(predict, monkeypatch):
    monkeypatch.setattr("jaxdef.evaluation.screening._chunk_size", lambda *_: 4)

    def peak(count):
        receive(*(f"{number}.png" for number in range(count)), side=256)
        tracemalloc.start()
        assert len(predict()[0]) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(4)  # The first call also imports and compiles.
    few, many = peak(8), peak(80)
    assert many - few < 20 * 256 * 256 * 3


def test_normalise_goes_in_front_of_the_model_and_may_precede_the_files(predict, capsys):
    receive("red.png")
    main(["predict", "--model", "m.py:corner", "--normalise", "imagenet", "inbox/red.png"])
    odds = np.exp((np.array([1, 0, 0]) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    assert capsys.readouterr().out.split() == ["inbox/red.png", "0", f"{odds[0] / odds.sum():.4f}"]


def test_a_models_own_probability_is_given_as_it_is(folder, capsys):
    (folder / "sure.py").write_text(
        "import jax\n"
        "def build():\n"
        "    return lambda x: jax.nn.softmax(x.mean((1, 2)) * jax.numpy.array([0.0, 3.0]))\n"
    )
    main(["predict", "--model", "sure.py:build", "white.png"])
    _, label, score = capsys.readouterr().out.split("\t")
    assert (label, float(score)) == ("1", pytest.approx(1 / (1 + np.exp(-3)), abs=1e-4))
