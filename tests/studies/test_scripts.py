"""Each experiment script runs, on tiny presets, and saves its table or figure."""

import csv
import dataclasses
import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxdef
from jaxdef.studies import BuzzStudy, DetectionStudy, compare_detectors

pytestmark = pytest.mark.slow

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SCRIPTS = sorted(
    f"{path.parent.name}.{path.stem}"
    for kind in ("table", "figure")
    for path in EXPERIMENTS.glob(f"*/*_{kind}.py")
)
BUZZ_SIZES = {
    **{"train_images": 512, "held_out": 128, "test_images": 64, "seed_images": 64, "rounds": 1},
    **{"own_members": 1, "queries": 25, "sign_images": 16, "white_box_images": 16},
    **{"zone_points": 3, "radius": 0.2, "largest_member": 41},
}
OPTIONS = {
    "buzz": {"defenses": ("vanilla",)},
    **{
        name: {"detectors": ("frd-base-pha",)}
        for name in ("comparison_table", "real_attacks_table", "gap_figure", "settings_figure")
    },
}


@pytest.fixture(autouse=True)
def _tiny_studies(monkeypatch, detection_sizes, _quick_umap):
    heads = {"head_recipe": jaxdef.Recipe(2, 128, "adam", 0.003)}
    for kind, changes in {BuzzStudy: BUZZ_SIZES, DetectionStudy: detection_sizes | heads}.items():

        def shrunk(name, data, whole=kind._preset_for, changes=changes):
            return dataclasses.replace(whole(name, data), **changes)

        monkeypatch.setattr(kind, "_preset_for", staticmethod(shrunk))

    def compare(study, detectors=None, attacks=None, threat_models=None, analyses=()):
        """Where a script takes all attacks or threat models, use some of the whole study's."""
        chosen = attacks or ["pgd-linf"], threat_models or ["white-box", "sm-nt"]
        return compare_detectors(study, detectors, *chosen, analyses)

    monkeypatch.setattr(jaxdef.studies, "compare_detectors", compare)


def use_only(monkeypatch, *names):
    """Make these the BUZZ study's default attacks."""
    attacks = property(lambda study: {name: study._attacks[name] for name in names})
    monkeypatch.setattr(BuzzStudy, "attacks", attacks)
    monkeypatch.setattr(BuzzStudy, "newer_attacks", {})


def run(script, folder, **options):
    main = importlib.import_module(f"experiments.{script}").main
    main(str(folder / "data.npz"), "quick", folder / script.split(".")[0], **options)


@pytest.mark.parametrize("paper", ["buzz", "detection"])
def test_each_script_saves_its_table_or_figure(paper, folder, monkeypatch):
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
        use_only(monkeypatch, "fgsm", "rays")  # The scripts above have run the others.
        run("buzz.future_work", folder, members=2)
        assert "own-copy" in (folder / "buzz/tables/future-work.md").read_text()


def read_table(folder, name):
    with (folder / f"buzz/tables/{name}.csv").open(encoding="utf-8") as file:
        return {row.pop("subject"): row for row in csv.DictReader(file)}


def test_more_votes_cost_clean_accuracy_and_seeds_differ(folder, monkeypatch):
    from experiments.buzz import tradeoff

    monkeypatch.setattr(tradeoff, "ATTACKS", ["fgsm"])
    given = str(folder / "data.npz"), "quick", folder / "buzz"
    tradeoff.curve(*given)
    curve = read_table(folder, "tradeoff")
    for family in tradeoff.FAMILIES.values():
        clean = [float(curve[x]["clean_accuracy, clean"].split()[0]) for x in family]
        assert clean == sorted(clean, reverse=True) and clean[0] > clean[-1]
    tradeoff.seeds(*given, 2, ("vanilla",), ("fgsm",), ("pure",))
    first, second = read_table(folder, "seeds").values()
    assert first != second and first["delta, pure"] == curve["vanilla"]["delta, pure"]


def test_designs_are_chosen_without_the_test_images(folder, monkeypatch):
    judged, rank = [], jaxdef.studies.rank_defenses

    def ranking(study, rows, *more):
        judged.append(study.test.pixels)
        return rank(study, ["vanilla"], ["fgsm"], ["pure"])

    monkeypatch.setattr(jaxdef.studies, "rank_defenses", ranking)
    run("buzz.ablation", folder, rows=("base",))
    candidates = importlib.import_module("experiments.buzz.candidates")
    monkeypatch.setattr(candidates, "ATTACKS", {"past-gates": jaxdef.attacks.PastGates(steps=2)})
    compare = candidates.compare

    def comparing(study, *more):
        judged.append(study.test.pixels)
        compare(study, *more)

    monkeypatch.setattr(candidates, "compare", comparing)
    run("buzz.candidates", folder, images=16)
    with np.load(folder / "data.npz") as data:
        training = {x.tobytes() for x in data["x_train"]}
    assert len(judged) == 2 and all(x.tobytes() in training for x in np.concatenate(judged))
    assert "β all,β past-gates" in (folder / "buzz" / "candidates.csv").read_text(encoding="utf-8")


def test_a_guard_stops_plain_pgd_but_not_auto_and_both_are_ranked_by_delta(tmp_path, monkeypatch):
    from experiments import joint

    monkeypatch.setitem(BUZZ_SIZES, "train_images", 1000)
    monkeypatch.setitem(BUZZ_SIZES, "held_out", 300)
    short = jaxdef.attacks.Auto(steps=30, classes=1, queries=25, sweep_images=0)
    shortened = SimpleNamespace(Auto=lambda **_: short, PGD=jaxdef.attacks.PGD)
    monkeypatch.setattr(joint, "attacks", shortened)
    use_only(monkeypatch, "fgsm")
    joint.main("sample", "quick", tmp_path, rows=("prd-base",))
    figures = {row[1:4]: row.value for row in jaxdef.Results.load(tmp_path).rows}
    clean = figures["clean", "none", "clean_accuracy"]
    vanilla = clean + figures["clean", "none", "gamma"]
    betas = {x: figures[x, "all", "defense_accuracy"] for x in ("pure", "white-box", "adaptive")}
    assert betas["adaptive"] + 0.5 < betas["white-box"]
    for name, beta in betas.items():
        assert figures[name, "all", "delta"] == pytest.approx(vanilla - clean * beta)
