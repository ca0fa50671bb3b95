import json
import subprocess
import sys

import numpy as np
import pytest

import jaxdef
from jaxdef import InputError, defenses
from jaxdef.core.pytree import SAVED_CLASSES
from jaxdef.storage.cache.stages import Stages
from jaxdef.storage.checkpoints.codec import decode, encode


def test_a_defense_is_rebuilt_from_its_folder_alone(tmp_path, monkeypatch, network, right):
    monkeypatch.chdir(tmp_path)
    defense = defenses.Vote([defenses.Threshold(network, 0.9), network])
    jaxdef.save("my modèl", defense)
    (tmp_path / "my modèl").rename("moved")
    restored = jaxdef.predict(jaxdef.load("moved"), right.pixels)
    for found, expected in zip(restored, jaxdef.predict(defense, right.pixels), strict=True):
        np.testing.assert_array_equal(found, expected)


FINDS_UNREGISTERED_CLASSES = """
import importlib, pkgutil, jaxdef, jaxdef.loading.saved
from jaxdef.core.pytree import SAVED_CLASSES
known = set(SAVED_CLASSES)
for package in ("models", "defenses", "detectors"):
    path = importlib.import_module(f"jaxdef.{package}").__path__
    for module in pkgutil.walk_packages(path, f"jaxdef.{package}."):
        importlib.import_module(module.name)
print(*sorted(SAVED_CLASSES.keys() - known))
"""


@pytest.mark.slow
def test_the_loader_knows_every_class_of_a_defense_with_no_other_import():
    missing = subprocess.check_output([sys.executable, "-c", FINDS_UNREGISTERED_CLASSES], text=True)
    assert not missing.split()


def test_saving_overwrites_nothing(tmp_path, network):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        jaxdef.save(tmp_path, network)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_code_cannot_be_saved(tmp_path):
    with pytest.raises(InputError, match="hold no code"):
        jaxdef.save(tmp_path / "m", jaxdef.Classifier(lambda params, x: x, np.ones(1)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"tree": {"class": "os.system", "fields": {}}}, "holds a 'os.system'"),
    ],
)
def test_foreign_manifests_are_refused(tmp_path, network, change, message):
    jaxdef.save(tmp_path, network)
    manifest = tmp_path / "jaxdef.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=message):
        jaxdef.load(tmp_path)


def test_a_truncated_checkpoint_is_named(tmp_path, network):
    jaxdef.save(tmp_path / "cut", network)
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"cut: its file arrays/.* is damaged"):
        jaxdef.load(tmp_path / "cut")


def test_a_stage_is_reused_only_for_the_same_inputs(tmp_path):
    calls = []

    def scale(array, factor):
        return {"scaled": array * factor, "none": np.zeros((2, 0))}

    ones = np.ones(3, np.float32)
    for array, factor in ((ones, 2), (ones, 2), (ones, 3), (ones + 1, 3), (ones[None], 3)):
        found = (stages := Stages(tmp_path)).run("scale", scale, array, factor=factor)
        calls += [] if stages.times["scale"]["reused"] else [factor]
        np.testing.assert_array_equal(found["scaled"], array * factor, strict=True)
        assert found["none"].shape == (2, 0)
    assert calls == [2, 3, 3, 3]


@pytest.mark.parametrize("name", ["guard", "tally", "transfer-attack", "jaxdef.next"])
def test_a_built_in_name_cannot_be_taken_even_before_its_module_is_imported(monkeypatch, name):
    monkeypatch.delitem(SAVED_CLASSES, name, raising=False)
    with pytest.raises(InputError, match="kept for jaxdef's own"):
        type("Mine", (jaxdef.Defense,), {}, saved_as=name)
    assert name not in SAVED_CLASSES


def test_a_new_built_in_leaves_its_short_name_to_users(monkeypatch):
    monkeypatch.setitem(SAVED_CLASSES, "cascade", None)
    mine = type("Mine", (jaxdef.Defense,), {}, saved_as="cascade")
    both = mine(), jaxdef.attacks.Cascade([jaxdef.attacks.FGSM()])
    assert [type(x) for x in decode(*encode(both))] == [type(x) for x in both]


def test_a_class_may_be_defined_again_but_two_cannot_share_a_name(tmp_path, monkeypatch):
    monkeypatch.setitem(SAVED_CLASSES, "mine", None)
    first, again = (type("Mine", (jaxdef.Defense,), {}, saved_as="mine") for _ in range(2))
    jaxdef.save(tmp_path / "a", first())
    assert type(jaxdef.load(tmp_path / "a")) is again
    type("Other", (jaxdef.Defense,), {}, saved_as="mine")
    with pytest.raises(InputError, match="Mine and Other are both saved as 'mine'"):
        jaxdef.save(tmp_path / "b", first())
