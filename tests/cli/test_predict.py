import csv

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.cli import main
from jaxdef.store.checkpoint import write_checkpoint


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
