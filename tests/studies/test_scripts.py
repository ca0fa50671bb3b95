"""Each experiment script runs, on tiny presets, and saves its table or figure."""

import csv
import dataclasses
import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxdef
from jaxdef.studies import BuzzStudy, DetectionStudy
from jaxdef.studies.detection import study as detection
from jaxdef.studies.detection import transfers

pytestmark = pytest.mark.slow

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SCRIPTS = sorted(
    f"{path.parent.name}.{path.stem}"
    for kind in ("table", "figure")
    for path in EXPERIMENTS.glob(f"*/*_{kind}.py")
)
TINY = {
    BuzzStudy: {
        **{"train_images": 512, "held_out": 128, "test_images": 64, "seed_images": 64, "rounds": 1},
        **{"own_members": 1, "queries": 25, "sign_images": 16, "white_box_images": 16},
        **{"zone_points": 3, "radius": 0.2},
    },
    DetectionStudy: {
        **{f"{x}_arch": "small-cnn" for x in ("first", "second", "supervised", "simclr")},
        **{"train_images": 512, "held_out": 150, "test_images": 32, "side_images": 128},
        **{"radius": 0.2, "sign_radius": 0.2, "latent": 16, "cd_latent": 16, "flow_steps": 1},
        **{"flow_width": 8, "queries": 20, "real_images": 16, "patch_images": 1},
        "head_recipe": jaxdef.Recipe(2, 128, "adam", 0.003),
    },
}
OPTIONS = {
    "buzz": {"defenses": ("vanilla",)},
    **{
        name: {"detectors": ("frd-base-pha",)}
        for name in ("comparison_table", "real_attacks_table", "gap_figure", "settings_figure")
    },
}


@pytest.fixture(autouse=True)
def _tiny_presets(monkeypatch):
    for kind, changes in TINY.items():

        def shrunk(name, data, whole=kind._preset_for, changes=changes):
            return dataclasses.replace(whole(name, data), **changes)

        monkeypatch.setattr(kind, "_preset_for", staticmethod(shrunk))
    attacks = property(
        lambda study: {"pgd-linf": study._attacks["pgd-linf"], "pgd-l2": study._attacks["pgd-l2"]}
    )
    monkeypatch.setattr(DetectionStudy, "attacks", attacks)
    for name in ("sm-at", "em-at", "em-nt"):
        monkeypatch.delitem(detection.THREAT_MODELS, name)
    # Compiling UMAP takes a minute; any map to the plane exercises our part.
    monkeypatch.setattr(transfers, "can_embed", lambda: True)
    monkeypatch.setattr(transfers, "_umap", lambda points, seed: points[:, :2])
    yield
    monkeypatch.undo()
    # Deleted keys come back at the end, and the order is the tables'.
    for name in ("white-box", "sm-at", "sm-nt", "em-at", "em-nt"):
        detection.THREAT_MODELS[name] = detection.THREAT_MODELS.pop(name)


@pytest.fixture(scope="module")
def folder(sample, tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("scripts"), np.s_[:, 2:-2:2, 2:-2:2]
    train, test = sample.train[:700], sample.test[:100]
    arrays = {"x_train": train.pixels[small], "x_test": test.pixels[small]}
    np.savez(folder / "data.npz", y_train=train.labels, y_test=test.labels, **arrays)
    return folder


def run(script, folder, **options):
    main = importlib.import_module(f"experiments.{script}").main
    main(str(folder / "data.npz"), "quick", folder / script.split(".")[0], **options)


@pytest.mark.parametrize("paper", ["buzz", "detection"])
def test_each_script_saves_its_table_or_figure(paper, folder):
    """In one test, so that they share their stages."""
    scripts = [x for x in SCRIPTS if x.startswith(paper)]
    assert len(scripts) == {"buzz": 5, "detection": 13}[paper]
    for script in scripts:
        name = script.partition(".")[2]
        before = set((folder / paper).glob("[tf]*/*"))
        run(script, folder, **OPTIONS.get(paper, OPTIONS.get(name, {})))
        made = set((folder / paper).glob("[tf]*/*")) - before
        assert {x.suffix for x in made} == (
            {".png"} if "figure" in name else {".csv", ".md", ".tex"}
        )
    if paper == "buzz":
        run("buzz.future_work", folder, members=2)
        assert "own-buzz" in (folder / "buzz/tables/future-work.md").read_text()


def read_table(folder, name):
    with (folder / f"buzz/tables/{name}.csv").open(encoding="utf-8") as file:
        return {row.pop("subject"): row for row in csv.DictReader(file)}


def test_more_votes_cost_clean_accuracy_and_seeds_differ(folder):
    from experiments.buzz import tradeoff

    given = str(folder / "data.npz"), "quick", folder / "buzz"
    tradeoff.curve(*given)
    curve = read_table(folder, "tradeoff")
    for family in tradeoff.FAMILIES.values():
        clean = [float(curve[x]["clean_accuracy, clean"].split()[0]) for x in family]
        assert clean == sorted(clean, reverse=True) and clean[0] > clean[-1]
    tradeoff.seeds(*given, count=2, defenses=("vanilla",))
    first, second = read_table(folder, "seeds").values()
    assert first != second and first["delta, pure"] == curve["vanilla"]["delta, pure"]


def test_designs_are_chosen_without_the_test_images(folder, monkeypatch):
    judged, rank = [], jaxdef.studies.rank_defenses

    def ranking(study, *more):
        judged.append(study.test.pixels)
        return rank(study, ["vanilla"], ["fgsm"], ["pure"])

    monkeypatch.setattr(jaxdef.studies, "rank_defenses", ranking)
    run("buzz.ablation", folder, rows=("base",))
    run("buzz.candidates", folder, rows=("robust",))
    with np.load(folder / "data.npz") as data:
        training = {x.tobytes() for x in data["x_train"]}
    assert len(judged) == 2 and all(x.tobytes() in training for x in np.concatenate(judged))


def test_a_guard_stops_plain_pgd_but_not_auto_and_both_are_ranked_by_delta(tmp_path, monkeypatch):
    from experiments import joint

    monkeypatch.setitem(TINY[BuzzStudy], "train_images", 1000)
    monkeypatch.setitem(TINY[BuzzStudy], "held_out", 300)
    short = jaxdef.attacks.Auto(steps=30, classes=1, queries=25, sweep_images=0)
    shortened = SimpleNamespace(Auto=lambda **_: short, PGD=jaxdef.attacks.PGD)
    monkeypatch.setattr(joint, "attacks", shortened)
    monkeypatch.setattr(BuzzStudy, "attacks", property(lambda x: {"fgsm": x._attacks["fgsm"]}))
    joint.main("sample", "quick", tmp_path, rows=("prd-base",))
    figures = {row[1:4]: row.value for row in jaxdef.Results.load(tmp_path).rows}
    clean = figures["clean", "none", "clean_accuracy"]
    vanilla = clean + figures["clean", "none", "gamma"]
    betas = {x: figures[x, "all", "defense_accuracy"] for x in ("pure", "white-box", "adaptive")}
    assert betas["adaptive"] + 0.5 < betas["white-box"]
    for name, beta in betas.items():
        assert figures[name, "all", "delta"] == pytest.approx(vanilla - clean * beta)
