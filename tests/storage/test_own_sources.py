"""A stage's key covers jaxdef's real source files, so that an upgrade never reuses a stale result.

The other tests of `sources` point it at a package of their own.
"""

import json

import pytest

import jaxdef
from jaxdef.storage.fingerprints.sources import Sources
from jaxdef.testing.toy import toy_problem


def test_imports_are_followed_through_the_installed_package():
    assert "jaxdef.core.threats" in Sources().closure(["jaxdef.attacks.gradient.fgsm"])


def test_different_modules_have_different_digests():
    modules = [], ["jaxdef.attacks.gradient.fgsm"], ["jaxdef.attacks.gradient.mim"]
    assert len({Sources().digest(names) for names in modules}) == len(modules)


@pytest.mark.parametrize(
    ("edited", "is_reused"),
    [
        ("jaxdef.search.step", False),
        ("jaxdef.attacks.gradient.fgsm", False),
        ("jaxdef.detectors.lid", True),
    ],
)
def test_an_evaluation_runs_again_if_code_that_it_uses_has_changed(
    edited, is_reused, tmp_path, monkeypatch
):
    toy, images, labels = toy_problem()

    def evaluation_is_reused():
        jaxdef.evaluate("fgsm", toy, images, labels, jaxdef.Linf(0.05), out=tmp_path)
        return json.loads((tmp_path / "run.json").read_text())["stages"]["fgsm"]["reused"]

    assert not evaluation_is_reused()
    read = Sources._read

    def read_edited(self, module):
        source = read(self, module)
        return source._replace(digest="edited") if source and module == edited else source

    monkeypatch.setattr(Sources, "_read", read_edited)
    assert evaluation_is_reused() == is_reused
