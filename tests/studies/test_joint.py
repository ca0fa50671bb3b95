import dataclasses

import pytest

import jaxdef
from jaxdef.store.stages import Stages
from jaxdef.studies import joint
from jaxdef.studies.buzz.presets import preset_for


@pytest.mark.slow
def test_a_guard_stops_plain_pgd_but_not_auto_and_both_are_ranked_by_delta(tmp_path, sample):
    sizes = {"train_images": 1000, "test_images": 64, "sign_images": 16, "radius": 0.2}
    preset = dataclasses.replace(preset_for("quick", sample.image_shape), **sizes, zone_points=3)
    selection = joint.Selection(("prd-base",), ("fgsm",), ("pure",))
    lineup = joint.GuardedLineup(Stages(tmp_path), sample, preset, seed=0)
    auto = jaxdef.attacks.Auto(steps=30, classes=1, queries=25, sweep_images=0)
    figures = {row[1:4]: row.value for row in joint.run_joint(lineup, selection, auto).rows}
    clean = figures["clean", "none", "clean_accuracy"]
    vanilla = clean + figures["clean", "none", "gamma"]
    betas = {x: figures[x, "all", "defense_accuracy"] for x in ("pure", "white-box", "adaptive")}
    assert betas["adaptive"] + 0.5 < betas["white-box"]
    for name, beta in betas.items():
        assert figures[name, "all", "delta"] == pytest.approx(vanilla - clean * beta)
