"""Linear models, whose exact robust accuracy has a closed form."""

import csv
import json
import os
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef import L2, EvaluationWarning, InputError, Linf, Results
from jaxdef.attacks import FGSM, PGD, TAIG, Auto, Cascade, RayS, Square
from jaxdef.cli import main
from jaxdef.core.runtime.backend import count_traces

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.uniform(0.3, 0.7, (24, 4, 4, 3)).astype(np.float32)
DIRECTION, OTHER = GENERATOR.normal(size=(2, 48)).astype(np.float32)
WEIGHTS = {"plain": DIRECTION, "tilted": DIRECTION + 0.5 * OTHER}
LABELS = ((IMAGES.reshape(24, -1) - 0.5) @ DIRECTION > 0).astype(int)
SMALL, LARGE = Linf(2 / 255), Linf(6 / 255)
EXAMPLES = Path(__file__).parents[2] / "docs/examples"
MODEL_FILE = """
import numpy as np
def make(name):
    weights = np.load(name + ".npy")
    return lambda x: ((x.reshape(len(x), -1) - 0.5) @ weights)[:, None] * np.array([-1, 1])
def plain(): return make("plain")
def tilted(): return make("tilted")
"""


def logits(weights, images):
    return ((images.reshape(len(images), -1) - 0.5) @ weights)[:, None] * np.array([-1, 1])


MODELS = {name: jaxdef.Classifier(logits, x) for name, x in WEIGHTS.items()}
PLAIN = MODELS["plain"]


def exact(name, norm, eps):
    margins = logits(WEIGHTS[name], IMAGES)[np.arange(24), LABELS]
    return (margins > eps * np.linalg.norm(WEIGHTS[name], {"linf": 1, "l2": 2}[norm])).mean()


def evaluate(attacks="fgsm", models=PLAIN, threats=SMALL, **options):
    return jaxdef.evaluate(attacks, models, IMAGES, LABELS, threats, **options)


def command(flags):
    main(["evaluate", *flags.split()])


def worst(results):
    return results.select(metric="correct_rate", attack="all").rows


def reused(out="out"):
    stages = json.loads(Path(out, "run.json").read_text())["stages"]
    return {name: stage["reused"] for name, stage in stages.items()}


def examples():
    return sorted(x.as_posix().removeprefix("out/") for x in Path("out").rglob("fgsm.npz"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files():
    Path("m.py").write_text(MODEL_FILE)
    np.savez("data.npz", x_test=IMAGES, y_test=LABELS)
    for name, weights in WEIGHTS.items():
        np.save(name, weights)


def test_each_cell_has_its_closed_form_and_nothing_else_changes(capsys):
    before = dict(jax.config.values), sys.unraisablehook, dict(os.environ)
    results = evaluate("fgsm", MODELS, [SMALL, LARGE, L2(0.1)])
    assert len({row.value for row in worst(results)}) > 3 and len(worst(results)) == 6
    for row in worst(results):
        assert row.value == exact(row.subject, row.norm, row.eps) and row.n == 24
    assert "L∞ 6/255" in repr(results) and len(repr(results)) < 1200
    assert results.select(eps=np.float32(2 / 255)).rows[0].threat == "linf 2/255"
    assert not any(Path().iterdir()) and capsys.readouterr() == ("", "")
    assert before == (dict(jax.config.values), sys.unraisablehook, dict(os.environ))


def test_radii_and_weights_share_their_programs():
    evaluate(models=jaxdef.Classifier(logits, DIRECTION))
    alone = count_traces()
    evaluate(models=jaxdef.Classifier(logits, OTHER), threats=[LARGE, Linf(0.03), Linf(0.04)])
    assert count_traces() == alone > 0


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_a_grid_grows_and_shrinks_without_repeating_work(capsys):
    single = evaluate(models={"plain": PLAIN}, out="out")
    first = np.load("out/adversarial/fgsm.npz")["x_adv"]
    assert json.loads(Path("out/run.json").read_text())["format_version"] == 1
    assert Path("out/results.csv").read_text().partition("\n")[0].endswith(",paper")
    assert (
        Results.load("out").rows[0][-3:] == single.rows[0][-3:] == ("linf 2/255", "linf", 2 / 255)
    )

    whole = evaluate(models=MODELS, threats=[SMALL, LARGE], out="out")
    assert [x for x, y in reused().items() if y] == ["plain_linf-2-255_fgsm"]
    cells = [f"{x}/linf-{y}-255/fgsm.npz" for x in MODELS for y in (2, 6)]
    assert examples() == [f"adversarial/{x}" for x in cells]
    np.testing.assert_array_equal(np.load(f"out/adversarial/{cells[0]}")["x_adv"], first)
    assert repr(Results.load("out")) == repr(whole) and Path("out/report/radii.png").exists()
    table = [*csv.DictReader(Path("out/predictions.csv").read_text().splitlines())]
    last = [x for x in table if (x["subject"], x["threat"]) == ("tilted", "linf 6/255")]
    assert np.mean([x["fgsm"] == x["label"] for x in last]) == exact("tilted", "linf", 6 / 255)

    evaluate(models={"tilted": MODELS["tilted"]}, threats=LARGE, out="out")
    assert reused() == {"fgsm": True} and os.listdir("out/adversarial") == ["fgsm.npz"]  # noqa: PTH208
    changed = MODELS | {"plain": jaxdef.Classifier(logits, 2 * DIRECTION)}
    evaluate(models=changed, threats=[SMALL, LARGE], out="out")
    assert [*reused().values()] == [False, False, True, True]
    assert len(examples()) == 4 and len([*Path("out/stages").glob("*fgsm-*")]) == 6
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_stopped_grid_resumes_and_a_function_that_changed_is_not_reused(monkeypatch):
    weights, started = DIRECTION.copy(), []

    def before_a_stage():
        started.append(None)
        if len(started) == 2:
            raise KeyboardInterrupt

    def again():
        return evaluate(models=lambda x: logits(weights, x), threats=[SMALL, LARGE], out="out")

    monkeypatch.setattr("jaxdef.storage.cache.entry.make_room_for_programs", before_a_stage)
    with pytest.raises(KeyboardInterrupt):
        again()
    again()
    assert [*reused().values()] == [True, False]
    weights[:] = WEIGHTS["tilted"]
    assert worst(again())[1].value == exact("tilted", "linf", 6 / 255)


def test_what_does_not_fit_is_left_out_with_a_warning():
    service = jaxdef.BlackBox(lambda x: logits(DIRECTION, x).argmax(1), 2)
    models, attacks = {"plain": PLAIN, "service": service}, ["fgsm", RayS(queries=20)]
    with pytest.warns(EvaluationWarning, match="service: fgsm was left out"):
        results = evaluate(attacks, models)
    assert [x.threat_model for x in worst(results)] == ["white-box", "boundary"]
    assert "fewer attacks flatter" in " ".join(repr(results).split())
    with pytest.warns(EvaluationWarning, match="taig was left out at l2 0.1"):
        assert len(worst(evaluate(["fgsm", TAIG(steps=1)], threats=[SMALL, L2(0.1)]))) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": [PLAIN, lambda x: x.reshape(len(x), 7)]}, "model 2: "),
        ({"models": [PLAIN, "gone"]}, "gone is not a folder"),
        ({"models": {"net": PLAIN, "net ": PLAIN}}, "both be saved as net"),
        ({"models": {"params": {"w": 1}}}, "the model is a dict"),
        ({"models": []}, "there are no models"),
        ({"attacks": PGD}, "the class PGD"),
        ({"attacks": "cascade"}, "no attack is named 'cascade'"),
        ({"attacks": {"all": "pgd"}}, "need the name 'all'"),
        ({"attacks": ["pgd", "cw"], "threats": [SMALL, LARGE]}, "use l2"),
        ({"attacks": "taig", "threats": [SMALL, L2(1)]}, "no attack fits l2 1"),
        ({"attacks": Cascade([PGD(), Auto()]), "sources": PLAIN}, "outside the cascade"),
        ({"attacks": "cg", "sources": PLAIN}, "training"),
        ({"threats": [SMALL, 0.1]}, "the threat is a float"),
        ({"threats": {0.1: SMALL}}, "named by 0.1"),
        ({"targeted": LABELS}, "true or false"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(**changes, out="out")
    assert not any(Path().iterdir())


def test_labels_come_from_one_place(files):
    with pytest.raises(InputError, match="pass None"):
        jaxdef.evaluate("fgsm", PLAIN, "data.npz", LABELS, SMALL)
    data = jaxdef.load_data("data.npz")
    for images in (Path("data.npz"), data, data.test):
        (row,) = worst(jaxdef.evaluate("fgsm", PLAIN, images, None, SMALL))
        assert row.value == exact("plain", "linf", 2 / 255)


def test_names_that_collide_get_suffixes():
    attacks = [PGD(steps=1), PGD(steps=2), "fgsm", "fgsm"]
    rows = evaluate(attacks, [*MODELS.values()], [SMALL, Linf(2 / 255)]).rows
    assert [*dict.fromkeys(x.attack for x in rows)][1:-1] == ["pgd-steps-1", "pgd-steps-2", "fgsm"]
    assert {(x.subject, x.threat) for x in rows} == {
        ("classifier-1", "linf 2/255"),
        ("classifier-2", "linf 2/255"),
    }


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_threat_models_are_those_that_the_attacks_declare():
    class Insider(FGSM):
        threat_model = "insider"

    queries = {"square": Square(queries=10), "rays": RayS(queries=10)}
    rows = (
        evaluate(queries | {"apgd+": Cascade([queries["rays"]])}).select(metric="success_rate").rows
    )
    assert [x.threat_model for x in rows] == ["score-based", "boundary", "boundary", "score-based"]
    evaluate([Insider(), "fgsm"]).save("out")
    assert "; insider." in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_an_attack_that_does_worse_with_more_room_is_reported():
    def folded(images):  # A long step carries an image past the wrong class, back to its own.
        scores = logits(DIRECTION, images)
        return scores * (5 - abs(scores))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = evaluate(models=folded, threats=[Linf(0.05), Linf(0.25)])
    assert any("folded: fgsm: Success falls" in x for x in results.warnings)
    assert [(str(x.message), x.filename) for x in caught] == [
        (x, __file__) for x in results.warnings
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_the_command_takes_several_models_norms_and_radii(files, capsys):
    flags = "--data data.npz --attacks fgsm --norm linf linf l2 --eps 2/255 0.02 0.1 --out out"
    main(f"evaluate --model m.py:plain --model m.py:tilted {flags}".split())
    rows = worst(Results.load("out"))
    assert [x.threat for x in rows] == ["linf 2/255", "linf 0.02", "l2 0.1"] * 2
    assert [x.value for x in rows] == pytest.approx(
        [exact(x.subject[2:], x.norm, x.eps) for x in rows]
    )
    assert "Robust accuracy" in capsys.readouterr().out

    command("--model m.py:plain --data data.npz --attacks fgsm --norm l2 --eps 0.1 --out one")
    main(["report", "out"])
    assert not Path("comparison.html").exists()
    main(["report", "out", "one"])
    assert "out: m-tilted at L2 0.1" in Path("comparison.html").read_text(encoding="utf-8")
    for norms, message in (
        ("linf l2", "--norm has 2 values and --eps 3"),
        ("l3", "no norm is named"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(f"evaluate --model m.py:plain {flags.replace('linf linf l2', norms)}".split())


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_the_command_takes_a_users_threat_and_sees_it_change(files):
    source = (EXAMPLES / "my_threat.py").read_text()
    Path("threat.py").write_text(source)
    flags = "--data data.npz --attacks pgd --norm threat.py:build --eps 1 3 --out out"
    main(arguments := f"evaluate --model m.py:plain {flags}".split())
    changed = (np.load("out/adversarial/m-plain/own-l0-3/pgd.npz")["x_adv"] != IMAGES).any(-1)
    assert changed.sum((1, 2)).max() == 3 and Path("out/report/radii.png").exists()
    main(arguments)
    assert all(reused().values())
    Path("threat.py").write_text(source.replace("100 *", "0.01 *"))
    main(arguments)
    assert not any(reused().values())


@pytest.mark.slow
def test_files_in_two_folders_each_import_their_own_modules():
    for name, weights in WEIGHTS.items():
        Path(name).mkdir()
        Path(name, "own_settings.py").write_text(f"WEIGHTS = {weights.tolist()}")
        source = MODEL_FILE.replace('np.load(name + ".npy")', "np.array(own_settings.WEIGHTS)")
        Path(name, "m.py").write_text(f"import own_settings{source}")
    rows = worst(evaluate(models=[f"{name}/m.py:plain" for name in WEIGHTS]))
    assert [(x.subject, x.value) for x in rows] == [
        (f"m-plain-{name}", exact(name, "linf", 2 / 255)) for name in WEIGHTS
    ]


def write_timm(folder, side, names):
    import timm
    from safetensors.torch import save_file

    settings = {"input_size": [3, side, side], "crop_pct": 1.0, "interpolation": "bicubic"}
    settings |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": settings}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"label_names": names}))
    weights = timm.create_model("test_resnet", num_classes=3).state_dict()
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.slow
def test_named_models_get_the_same_photos_each_in_its_own_size_and_class_order():
    pytest.importorskip("timm")
    names = ["ant", "bee", "cow"]
    for name, image in zip(names * 2, (255 * IMAGES).astype(np.uint8), strict=False):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{name}/{image.sum()}.png")
    models = write_timm(Path("small"), 16, names), write_timm(Path("large"), 32, names[::-1])
    attack = RayS(queries=2)
    results = jaxdef.evaluate(attack, models, "photos", None, SMALL, limit=2, out="out")
    small, large = (np.load(f"out/adversarial/{x}/linf-2-255/rays.npz") for x in models)
    assert (small["x_adv"].shape, large["x_adv"].shape) == ((2, 16, 16, 3), (2, 32, 32, 3))
    assert [*small["file"]] == [*large["file"]] and [*small["label"]] == [*2 - large["label"]]
    assert "different sizes" in results.warnings[0]
    jaxdef.evaluate(attack, models[0], "photos", None, SMALL, out="small-run")
    gate = jaxdef.evaluate(attack, models[1], "photos", None, SMALL, baseline="small-run").gate
    assert "paired by their files' names" in gate.caveats[0]
    resized = jaxdef.evaluate(attack, models[0], IMAGES[:2], LABELS[:2], SMALL)
    assert "brought from" in resized.warnings[0]


def test_a_limit_on_queries_is_never_ignored(files):
    source = "from jaxdef.attacks import *\ndef f(): return Cascade([FGSM(), RayS()])"
    Path("a.py").write_text(source)
    flags = "--model m.py:plain --data data.npz --norm linf --eps 0.1 --out out"
    with pytest.raises(SystemExit, match="set queries on each of its attacks"):
        command(f"{flags} --attacks a.py:f --queries 5")


def test_a_fraction_of_a_grey_level_reads_back():
    evaluate(threats=Linf(0.5 / 255)).save("out")
    assert Results.load("out").rows[0][-3:] == ("linf 0.5/255", "linf", 0.5 / 255)
