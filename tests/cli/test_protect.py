import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.cli import main
from jaxdef.studies.buzz.own_copy import copy_of_built_in
from jaxdef.studies.protect import study as protection

MODEL = """
import numpy as np, torch

def linear():
    data = np.load("data.npz")
    x, y = data["x_train"].reshape(-1, 784) / 255, np.eye(10)[data["y_train"]]
    layer = torch.nn.Linear(784, 10, bias=False)
    weights = np.linalg.solve(x.T @ x + 20 * np.eye(784), 10 * x.T @ y)
    layer.weight.data = torch.tensor(weights.T).float()
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
"""
PROTECT = ["protect", "--data", "data.npz", "--preset", "quick", "--out", "safe"]


@pytest.fixture
def folder(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    splits = {"train": sample.train[:1000], "test": sample.test[:200]}
    arrays = {f"x_{name}": x.pixels for name, x in splits.items()}
    np.savez("data.npz", **arrays, **{f"y_{name}": x.labels for name, x in splits.items()})
    (tmp_path / "mine.py").write_text(MODEL)
    return tmp_path


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_it_protects_a_pytorch_model_and_reports_on_it(folder, sample, capsys, monkeypatch):
    pytest.importorskip("torch")
    # Every attack compiles programs of its own, so each attacker gets only one.
    monkeypatch.setattr(protection, "_ATTACKS", ["mim", "rays", "past-gates"])
    monkeypatch.setattr(protection, "new_secret_seed", lambda: 2**61 + 12345)
    main([*PROTECT, "--model", "mine.py:linear", "--eps", "0.15", "--set", "rounds=1"])
    printed = " ".join(capsys.readouterr().out.split())

    def figure(subject, threat_model, metric):
        chosen = {"subject": subject, "threat_model": threat_model, "metric": metric}
        return jaxdef.Results.load("safe").select(**chosen).rows[-1].value

    plain = figure("vanilla", "clean", "clean_accuracy")
    kept, white_box = (plain - figure("protected", x, "delta") for x in ("all", "adaptive"))
    assert kept > plain - figure("vanilla", "all", "delta") + 0.15
    assert f"it keeps {kept:.1%}" in printed and f"leaves at most {white_box:.1%}" in printed
    assert all((folder / "safe" / x).stat().st_mode & 0o077 == 0 for x in ("model", "stages"))
    public = [x for x in (folder / "safe").rglob("*") if x.is_file() and "stages" not in x.parts]
    assert not any(str(2**61 + 12345).encode() in x.read_bytes() for x in public)

    (folder / "inbox").mkdir()
    for number, image in enumerate(sample.test.pixels[:32]):
        Image.fromarray(image[..., 0]).save(folder / "inbox" / f"{number:02}.png")
    main(["predict", "--model", "safe", "--victim", "mine.py:linear", "--seed", "0", "inbox"])
    answers = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    right = sum(x == str(y) for x, y in zip(answers, sample.test.labels[:32], strict=True))
    assert right >= 10 and "rejected" in answers


def test_the_attacker_who_knows_the_design_is_given_the_users_model(sample, network):
    study = protection.ProtectionStudy(sample, "quick", victim=network)
    models = study.victim, copy_of_built_in(study, "vanilla")
    ours, theirs = (jaxdef.predict(x, sample.test.pixels[:8]).scores for x in models)
    np.testing.assert_array_equal(ours, theirs)


def test_a_folder_keeps_its_secret_seed_and_another_gets_its_own(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    first, again, other = (protection.secret_seed(tmp_path / name) for name in "aab")
    assert first == again != other
    (tmp_path / "a" / "secret-seed").write_text("12x")
    with pytest.raises(jaxdef.InputError, match="is damaged"):
        protection.secret_seed(tmp_path / "a")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--eps", "8"], "such as 8/255"),
        (["--set", "radius=0.2"], "set the radius with --eps"),
        (["--set", "anchor_doubt=2"], "doubt is 2"),
        (["--arch", "nonsense"], "no architecture is named"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(folder, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main([*PROTECT, *flags])
    assert not (folder / "safe").exists()
