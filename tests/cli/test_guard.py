import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.cli import main
from jaxdef.evaluation.screening import screen

MODELS = """
import numpy as np, torch

def linear(seed=0):
    data = np.load("data.npz")
    x, y = data["x_test"].reshape(-1, 784) / 255, np.eye(10)[data["y_test"]]
    weights = np.linalg.solve(x.T @ x + (20 + seed) * np.eye(784), 10 * x.T @ y)
    hidden, head = torch.nn.Linear(784, 10, bias=False), torch.nn.Linear(10, 10, bias=False)
    hidden.weight.data, head.weight.data = torch.tensor(weights.T).float(), torch.eye(10)
    return torch.nn.Sequential(torch.nn.Flatten(), hidden, torch.nn.ReLU(), head)

def other():
    return linear(50)
"""
GUARD = ["guard", "--model", "mine.py:linear", "--data", "data.npz", "--out", "guard"]


@pytest.fixture
def folder(sample, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x_test=sample.test.pixels[:600], y_test=sample.test.labels[:600])
    (tmp_path / "mine.py").write_text(MODELS)
    return tmp_path


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_one_command_guards_a_pytorch_model_and_another_screens_a_folder(folder, sample, capsys):
    main([*GUARD, "--eps", "0.05", "--resize", "28"])
    results = jaxdef.Results.load("guard")
    alarms = [x.value for x in results.rows if x.metric.endswith("false_alarm_rate")]
    assert len(alarms) == 5 and max(alarms) < 0.15
    assert any("no examples from other models" in x for x in results.warnings)
    attackers = {x.threat_model for x in results.rows}
    assert attackers == {"clean", "unaware", "score-based", "adaptive"}
    assert results.rows[-1].metric == "evasion_rate" and results.rows[-1].value > 0.3
    page = (folder / "guard/report.html").read_text(encoding="utf-8")
    parts = "A guard for mine-linear at L∞ 0.05", "square 0.05", "ROC curves", "Conclusion"
    assert sorted(parts, key=page.index) == [*parts] and "white-box" not in page

    # MIM is not among the attacks that it learnt from.
    names = {}
    exec(MODELS, names)
    fresh, attack = sample.test[1000:1128], jaxdef.attacks.MIM()
    examples = jaxdef.craft(
        attack, names["linear"](), fresh.pixels, fresh.labels, jaxdef.Linf(0.05)
    )
    for kind, images in {"clean": fresh.pixels, "fake": np.uint8(255 * examples + 0.5)}.items():
        (folder / "inbox" / kind).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image[..., 0]).save(folder / "inbox" / kind / f"{number:03}.png")
    (folder / "inbox" / "notes.txt").write_text("not an image")
    capsys.readouterr()
    main(["predict", "--model", "guard", "--victim", "mine.py:linear", "inbox"])
    rejected = np.array(["rejected" in x for x in capsys.readouterr().out.splitlines()])
    fooled = jaxdef.predict(names["linear"](), examples).label != fresh.labels
    # Over 500 images, it rejects 5% of the clean ones and 61% of the examples.
    assert len(rejected) == 256 and rejected[:128].mean() < 0.15
    assert rejected[128:][fooled].mean() > 0.45

    # The checkpoint remembers --resize.
    Image.fromarray(fresh.pixels[0, ..., 0]).resize((56, 56)).save(folder / "large.png")
    main(["predict", "--model", "guard", "--victim", "mine.py:linear", "large.png"])
    assert capsys.readouterr().out.startswith("large.png")

    for flags, cause in {
        (): "predict --victim",
        ("--victim", "mine.py:other"): "is another",
    }.items():
        with pytest.raises(SystemExit, match=cause):
            main(["predict", "--model", "guard", *flags, "inbox"])


def test_a_guard_refuses_another_size_though_its_model_takes_any(tmp_path):
    class Pooling(jaxdef.Defense):
        def __call__(self, key, images):
            return jaxdef.Verdict.from_logits(images.mean((1, 2)))

    class Fitted(jaxdef.Detector):
        _image_shape = 4, 4, 3

        def __call__(self, key, images):
            return images.std((1, 2, 3))

    guard = jaxdef.defenses.Guard(Pooling(), Fitted(), 1.0)
    for side in (4, 8):
        Image.new("RGB", (side, side), "blue").save(tmp_path / f"{side}.png")
    assert next(screen(guard, "rgb", [tmp_path / "4.png"], 0, None, print))[0] == "b"
    with pytest.raises(jaxdef.InputError, match=r"fitted to \(4, 4, 3\)"):
        next(screen(guard, "rgb", [tmp_path / "8.png"], 0, None, print))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--eps", "8"], "such as 8/255"), (["--limit", "50"], "at least 100")],
)
def test_bad_input_is_refused_before_any_work(folder, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main([*GUARD, *flags])
    assert not (folder / "guard").exists()
