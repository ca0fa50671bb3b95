"""No run destroys finished work, shows a secret to other users, or writes outside its folder."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import jaxdef
from jaxdef import InputError, Linf, defenses
from jaxdef.evaluation import chunks
from jaxdef.storage.cache import entry
from jaxdef.storage.cache.stages import Stages
from jaxdef.storage.checkpoints import folder as checkpoint
from jaxdef.testing.toy import toy_problem

MODEL, IMAGES, LABELS = toy_problem(8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxdef.report.workspace.report_files", lambda run: {})  # It is slow.
    monkeypatch.setattr(chunks.gc, "collect", lambda: None)
    monkeypatch.setattr(chunks, "_VALUES", 0)
    monkeypatch.setattr(chunks, "_FILLS", 1)


def evaluate(attacks="fgsm", threats=Linf(0.01), **options):
    """In two chunks. It returns whether every stage was reused."""
    jaxdef.evaluate(attacks, MODEL, IMAGES, LABELS, threats, out="out", batch_size=4, **options)
    return all(x["reused"] for x in json.loads(Path("out/run.json").read_text())["stages"].values())


def examples():
    return np.load("out/adversarial/fgsm.npz")["x_adv"]


def stop_at_stage(monkeypatch, number):
    turns = iter(range(1, number + 1))

    def count():
        if next(turns, None) == number:
            raise KeyboardInterrupt

    monkeypatch.setattr(entry, "make_room_for_programs", count)


@pytest.mark.slow
def test_no_sequence_of_other_runs_loses_a_stage_or_an_example():
    others = [
        {"limit": 4},
        {"keep_examples": False},
        {"threats": Linf(0.02)},
        {"attacks": {"other": "fgsm"}},
        {"seed": 1},
        {"threats": [Linf(0.01), Linf(0.03)]},
    ]
    evaluate()
    first = examples()
    for options in others:
        evaluate(**options)
    assert evaluate()
    np.testing.assert_array_equal(examples(), first)
    assert all(evaluate(**options) for options in others)
    files = len([*Path("out").rglob("*.npz")])
    assert evaluate() and evaluate(**others[-1]) and len([*Path("out").rglob("*.npz")]) == files


def test_figures_that_no_stage_can_bring_back_outlive_a_quick_run():
    def labels_of(images):
        return LABELS[np.abs(images[:, None] - IMAGES).sum((2, 3, 4)).argmin(1)]

    box = jaxdef.BlackBox(labels_of, int(LABELS.max()) + 1)
    attack = jaxdef.attacks.RayS(queries=4)  # The box has no version, so no stage is kept.
    whole, *_ = [
        jaxdef.evaluate(attack, box, IMAGES, LABELS, Linf(0.01), out="out", limit=limit)
        for limit in (None, 4, 4)
    ]
    (kept,) = Path("out/stages/earlier-runs").iterdir()
    assert [(x.n, x.value) for x in jaxdef.Results.load(kept).rows] == [
        (x.n, x.value) for x in whole.rows
    ]


def test_a_stopped_run_keeps_its_chunks_through_another_run(monkeypatch):
    stop_at_stage(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        evaluate()
    evaluate(threats=Linf(0.02))
    stop_at_stage(monkeypatch, 2)  # So only the second chunk may be computed.
    evaluate()
    assert np.abs(examples() - IMAGES).max() == pytest.approx(0.01, abs=1e-6)


def test_a_stage_with_no_examples_stays_until_its_replacement_is_whole(monkeypatch):
    evaluate(keep_examples=False)
    stop_at_stage(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        evaluate()
    assert evaluate(keep_examples=False) and not evaluate() and evaluate()


def test_progress_within_a_stage_outlives_a_run_with_other_settings():
    (progress := Path("out/stages/.unfinished/fgsm-0123456789abcdef/state.npz")).parent.mkdir(
        parents=True
    )
    progress.touch()
    evaluate()
    assert progress.exists()


def open_to_others(folder):
    return [x for x in (folder, *folder.rglob("*")) if stat.S_IMODE(x.stat().st_mode) & 0o077]


@pytest.fixture
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.mark.skipif(os.name != "posix", reason="these permissions are POSIX's")
def test_a_checkpoint_with_secrets_is_private_from_the_start(network, monkeypatch, usual_umask):
    seen = []
    monkeypatch.setattr(checkpoint, "_digest", lambda path: seen.append(path) or check(path))

    def check(path):
        assert any(not x.stat().st_mode & 0o077 for x in path.parents if Path.cwd() in x.parents)
        return ""

    transform = defenses.SecretTransform.draw((28, 28, 1), 28)
    jaxdef.save("salted", defenses.Threshold(defenses.Blacklight(network), 0.5))
    Stages(Path("stages")).run("secret", lambda x: [x], defenses.Preprocess(transform, network))
    assert seen and not open_to_others(Path("salted"))
    assert not open_to_others(next(Path("stages").glob("secret-*")))
    jaxdef.save("plain", network)
    assert Path("plain/jaxdef.json") in open_to_others(Path("plain"))


LINKS = ["stages", "stages/examples", "stages/examples/fgsm", "stages/.unfinished"]


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("during_the_run", [False, True])
def test_nothing_is_written_through_a_link(monkeypatch, link, during_the_run):
    (outside := Path("outside").absolute()).mkdir()

    def plant():
        path = Path("out", link)
        if not path.is_symlink():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                path.rename("moved")
            path.symlink_to(outside)

    if during_the_run:
        monkeypatch.setattr(entry, "make_room_for_programs", plant)
    else:
        plant()
    with pytest.raises(InputError, match="symbolic link"):
        evaluate()
    assert not any(outside.iterdir())


def test_a_stages_name_cannot_leave_the_folder():
    with pytest.raises(InputError, match="outside"):
        Stages(Path("out/stages")).run("../../escape", abs, 1)
    assert not any(Path().iterdir())
