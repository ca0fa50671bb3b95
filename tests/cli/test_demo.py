import csv
import dataclasses
import re

import pytest

from jaxdef import Recipe
from jaxdef.cli import main
from jaxdef.studies import demo


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_a_shrunken_demo_reports_both_papers(tmp_path, monkeypatch, capsys):
    recipe = Recipe(epochs=2)
    sizes = {"train_images": 1000, "held_out": 200, "test_images": 100, "seed_images": 64}
    sizes |= {"rounds": 1, "sign_images": 32, "queries": 30, "zone_points": 5}
    sizes |= {"recipe": recipe, "pure_recipe": recipe}
    detection = dataclasses.replace(demo.DETECTION, latent=8, vae_images=256, test_images=200)
    monkeypatch.setattr(demo, "SIZES", demo.SIZES | sizes)
    monkeypatch.setattr(demo, "DETECTION", detection)
    monkeypatch.setattr(demo, "DEFENSES", ["vanilla"])
    monkeypatch.setattr(demo, "ATTACKS", ["fgsm", "rays"])
    main(["demo", "--out", str(tmp_path)])

    printed = capsys.readouterr().out
    assert "δ mixed" in printed and "δ all" in printed and "AUC sm-nt" in printed
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    areas = {(x["subject"], x["threat_model"]): x["value"] for x in rows if x["metric"] == "auc"}
    assert len(areas) == 6 and float(areas["prd-base", "white-box"]) > 0.6
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4
