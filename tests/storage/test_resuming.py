from functools import partial

import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.search import lane, lane_group
from jaxdef.storage.cache import journal
from jaxdef.storage.cache.stages import Stages
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.testing.toy import toy_problem
from jaxdef.training import loop


class Steps:
    """Counts a function's calls, and presses Ctrl-C at one of them."""

    def __init__(self, monkeypatch, module, name):
        self.count, self.stop_at, self.function = 0, None, getattr(module, name)
        monkeypatch.setattr(module, name, self)
        monkeypatch.setattr(journal, "BETWEEN_SAVES", 0)
        monkeypatch.setattr(journal, "BETWEEN_ENDS", 0)

    def __call__(self, *arguments):
        self.count += 1
        if self.count == self.stop_at:
            raise KeyboardInterrupt
        return self.function(*arguments)

    def broken_run(self, folder, compute, stop_at):
        self.count, self.stop_at = 0, stop_at
        with pytest.raises(KeyboardInterrupt):
            Stages(folder).cached("stage", (), compute)


def attack(batch_size=4, name="pgd"):
    chosen = {
        "pgd": attacks.PGD(steps=9, step_size=0.001),
        "auto": attacks.Auto(steps=5, queries=100),
    }
    return jaxdef.run(chosen[name], *toy_problem(14), Linf(0.006), batch_size=batch_size)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pgd", "auto"])
def test_an_attack_goes_on_from_the_step_where_it_stopped(tmp_path, monkeypatch, name):
    steps = Steps(monkeypatch, lane, "advance")
    expected, total = attack(name=name), steps.count
    steps.broken_run(tmp_path, compute := partial(attack, name=name), total * 2 // 3)
    found = Stages(tmp_path).cached("stage", (), compute)
    assert Identity().of(found) == Identity().of(expected) and steps.count == total + 1
    assert not any((tmp_path / ".unfinished").iterdir())


def test_a_smaller_batch_keeps_the_images_that_had_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(lane_group, "_MOST_STEPS", 1)
    steps = Steps(monkeypatch, lane, "advance")
    expected, total = attack(2), steps.count
    # As in `evaluate`, the batch size is no part of the stage's key.
    steps.broken_run(tmp_path, partial(attack, 4), 15)
    found = Stages(tmp_path).cached("stage", (), partial(attack, 2))
    np.testing.assert_allclose(found.x_adv, expected.x_adv, atol=1e-6)
    assert steps.count - 15 < total * 0.7


def test_lanes_that_were_saved_in_another_form_start_again(tmp_path, monkeypatch):
    expected = attack()
    Steps(monkeypatch, lane, "advance").broken_run(tmp_path, attack, 4)
    (path,) = tmp_path.rglob("state.npz")
    np.savez(path, *list(np.load(path).values())[:-2])
    found = Stages(tmp_path).cached("stage", (), attack)
    np.testing.assert_allclose(found.x_adv, expected.x_adv, atol=1e-6)


def test_training_repeats_only_the_epoch_that_was_cut(tmp_path, monkeypatch, sample):
    steps, train = Steps(monkeypatch, loop, "_step"), sample.train[:256]

    def compute():
        return jaxdef.train(train.pixels, train.labels, recipe=jaxdef.Recipe(epochs=3))

    expected = compute()
    steps.broken_run(tmp_path, compute, 11)
    assert Identity().of(Stages(tmp_path).cached("stage", (), compute)) == Identity().of(expected)
    assert steps.count == 11 + 4


def test_damaged_progress_is_named(tmp_path, monkeypatch):
    Steps(monkeypatch, lane, "advance").broken_run(tmp_path, attack, 3)
    (state,) = tmp_path.rglob("state.npz")
    state.write_bytes(state.read_bytes()[:100])
    with pytest.raises(jaxdef.InputError, match=r"state\.npz is damaged"):
        Stages(tmp_path).cached("stage", (), attack)


@pytest.mark.parametrize("rate", [30.0, 1e6])
def test_a_diverged_run_is_an_error_whether_or_not_its_loss_stays_finite(sample, rate):
    train, recipe = sample.train[:512], jaxdef.Recipe(2, 64, "adam", rate)
    with pytest.raises(jaxdef.InputError, match=r"diverged.*lower the learning rate"):
        jaxdef.train(train.pixels, train.labels, recipe=recipe)
