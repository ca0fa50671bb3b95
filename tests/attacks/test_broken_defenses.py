"""Keeps experiments/defenses running, on a tiny network."""

import re

import numpy as np
import pytest

torch = pytest.importorskip("torch")
table = pytest.importorskip("experiments.defenses.table")

MODEL = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10, bias=False)
    return nn.Sequential(*layers)
"""


@pytest.fixture
def task(tmp_path):
    """The names of a network and of a data set that it classifies correctly."""
    (tmp_path / "tiny.py").write_text(MODEL)
    model, data = f"{tmp_path}/tiny.py:build", f"{tmp_path}/data.npz"
    pixels = np.random.default_rng(0).integers(0, 256, (32, 8, 8, 3), np.uint8)
    labels = table.open_module(model)(torch.tensor(pixels).permute(0, 3, 1, 2) / 255).argmax(1)
    np.savez(data, x_test=pixels, y_test=labels.numpy())
    return model, data


@pytest.mark.parametrize("name", [name for name in table.DEFENSES if name != "diffusion"])
def test_the_reference_attack_breaks_most_images(name, task):
    test = table.jaxdef.load_data(task[1]).test
    torch.manual_seed(0)
    case = table.DEFENSES[name](table.open_module(task[0]), *table.as_tensors(test))
    figures = table.hand_made_figures(case._replace(steps=8), test[:4], eps=0.4)
    clean, _, reference = map(int, re.findall(r"\d+", figures)[:3])
    assert reference <= clean // 2


def test_the_script_prints_each_figure(task, capsys):
    table.measure("thermometer", *task, rows=slice(4), eps=0.4)
    pattern = r"thermometer, of 4: clean ([1-4]), naive \1, reference 0 in .*\n +auto 0 in"
    assert re.match(pattern, capsys.readouterr().out)
