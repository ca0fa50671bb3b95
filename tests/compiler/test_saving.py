"""Programs that are kept between runs give the same results, and never stale ones."""

import copy
import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef.attacks import FGSM, PGD
from jaxdef.compiler import key_of, lookup, optimised, saved
from jaxdef.compiler.kernels import autotune
from jaxdef.compiler.saving import executables
from jaxdef.core.runtime import disk_cache, policy
from jaxdef.core.runtime.disk_cache import folder as real_folder
from jaxdef.search import lane, lane_group, problem, schedule, search_copy

pytestmark = pytest.mark.cpu
ONES = np.ones(3, np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(disk_cache, "has_edited_source", lambda: False)
    yield tmp_path
    forget()


def forget():
    """Leave only what is on disk, as in a new process."""
    executables.slot.cache_clear()


def refuse(*_, **__):
    raise AssertionError("this should have come from the disk")


def test_a_built_in_search_is_not_traced_again_and_survives_damage(
    folder, monkeypatch, network, right
):
    def craft(model=network, eps=0.1):
        forget()
        return jaxdef.craft(FGSM(), model, right.pixels, right.labels, jaxdef.Linf(eps))

    other = network.replace(params=jax.tree.map(jnp.negative, network.params))
    with monkeypatch.context() as off:
        off.setattr(disk_cache, "folder", lambda: None)
        expected, expected_of_other = craft(), craft(other, 0.2)
    np.testing.assert_array_equal(craft(), expected)
    with monkeypatch.context() as cached:
        cached.setattr(lookup, "traced_program", refuse)
        cached.setattr(executables, "_compile", refuse)
        np.testing.assert_array_equal(craft(), expected)
        np.testing.assert_array_equal(craft(other, 0.2), expected_of_other)
    for number, path in enumerate(sorted(folder.iterdir(), key=os.path.getsize, reverse=True)):
        if number % 2 == 0:
            path.write_bytes(path.read_bytes()[:-9])
    np.testing.assert_array_equal(craft(), expected)


def test_a_saved_program_keeps_its_timed_kernels_or_is_a_miss(folder, monkeypatch, network, right):
    def craft(timed):
        forget()
        monkeypatch.setattr(autotune, "_timed", timed)
        jaxdef.craft(FGSM(), network, right.pixels, right.labels, jaxdef.Linf(0.1))
        return timed

    craft({"layer": 1})
    monkeypatch.setattr(lookup, "traced_program", refuse)
    assert craft({})["layer"] == 1
    with pytest.raises(AssertionError, match="from the disk"):
        craft({"layer": 0})


def test_a_search_that_was_compiled_ahead_compiles_nothing(folder, monkeypatch, network, right):
    run_lanes = problem.run_lanes

    def after_compiling_ahead(search, jobs_for, numbers, width, **options):
        schedule.compile_ahead(search, jobs_for, width)
        for thread in threading.enumerate():
            if thread.name == "jaxdef-compiler":
                thread.join()
        monkeypatch.setattr(lookup, "traced_program", refuse)
        monkeypatch.setattr(executables, "_find", refuse)
        yield from run_lanes(search, jobs_for, numbers, width, **options)

    arguments = FGSM(), network, right.pixels, right.labels, jaxdef.Linf(0.1)
    with monkeypatch.context() as off:
        off.setattr(disk_cache, "folder", lambda: None)
        expected = jaxdef.craft(*arguments)
    monkeypatch.setattr(schedule, "usable_cores", lambda: 2)
    monkeypatch.setattr(problem, "run_lanes", after_compiling_ahead)
    np.testing.assert_array_equal(jaxdef.craft(*arguments), expected)


def test_a_search_leaves_its_brief_program_for_the_hot_one(monkeypatch, network, right):
    def craft():
        attack, threat = PGD(steps=3), jaxdef.Linf(0.01)
        return jaxdef.craft(attack, network, right.pixels, right.labels, threat)

    def watch(name):
        advance = getattr(lane, name)
        monkeypatch.setattr(lane, name, lambda *x: calls.append(name) or advance(*x))

    calls, run_lanes = [], problem.run_lanes
    monkeypatch.setattr(lane_group, "_MOST_STEPS", 1)
    expected = craft()
    monkeypatch.setattr(
        problem, "run_lanes", lambda *x, **y: run_lanes(*x, **y | {"brief_steps": 2})
    )
    watch("advance")
    watch("advance_briefly")
    assert np.isclose(craft(), expected, atol=1e-6).mean() > 0.999
    assert calls[:3] == ["advance_briefly", "advance_briefly", "advance"]


def test_rewrites_are_checked_once_for_each_set_of_weights(folder, monkeypatch, network, right):
    images = right.pixels
    assert search_copy._survives_rewriting(network, images)
    monkeypatch.setattr(search_copy, "map_images", refuse)
    assert search_copy._survives_rewriting(network, images[::-1])
    other = network.replace(params=jax.tree.map(jnp.negative, network.params))
    with pytest.raises(AssertionError, match="from the disk"):
        search_copy._survives_rewriting(other, images)


def test_a_users_function_is_found_by_what_it_computes(folder, monkeypatch):
    def run(function):
        forget()
        return optimised(function)(None, ONES, 5 * ONES).tolist()

    assert run(lambda _, a, b: 2 * a) == [2, 2, 2]
    assert run(lambda _, a, b: 3 * a) == [3, 3, 3]
    assert run(lambda _, a, b: 2 * b) == [10, 10, 10]
    monkeypatch.setattr(executables, "_compile", refuse)
    assert run(lambda _, x, y: 2 * x) == [2, 2, 2]


def test_a_program_with_a_callback_is_not_saved(folder):
    def through_python(x):
        return jax.pure_callback(lambda y: np.asarray(y) + 1, x, x)

    assert saved(through_python)(ONES).tolist() == [2, 2, 2]
    assert not any(folder.iterdir())


def test_a_key_follows_static_fields_shapes_and_settings(folder):
    def key(attack=PGD(), x=ONES):
        return key_of(attack, x)

    keys = [key(), key(FGSM()), key(x=ONES[:2]), key(x=ONES.astype(np.int32))]
    keys += [key(jaxdef.attacks.EAD(rule=rule)) for rule in ("en", "l1")]
    with jax.threefry_partitionable(False):
        keys.append(key())
    policy._chosen.append(policy.ACCELERATOR)
    keys.append(key())
    policy._chosen.pop()
    assert all(keys) and len(set(keys)) == len(keys)
    assert key(x=2 * ONES) == key()


def test_a_users_code_has_no_key(folder, monkeypatch):
    class Mine(PGD):
        pass

    assert key_of(Mine()) is None
    assert key_of(jaxdef.Classifier(lambda weights, x: x @ weights, ONES)) is None
    assert key_of(PGD())
    monkeypatch.setattr(PGD, "done", lambda *_: True)
    assert key_of(PGD()) is None


def test_an_entry_belongs_to_one_version_of_the_code(folder, monkeypatch):
    disk_cache.write("key", 1)
    assert disk_cache.read("key") == 1
    monkeypatch.setattr(disk_cache, "_software", lambda: "edited")
    assert disk_cache.read("key") is None


def test_an_edit_during_the_run_is_noticed(monkeypatch):
    newest = max(x.stat().st_mtime_ns for x in disk_cache._source_files())
    monkeypatch.setattr(jaxdef, "_imported_at", newest)
    assert not disk_cache.has_edited_source()
    monkeypatch.setattr(jaxdef, "_imported_at", newest - 1)
    assert disk_cache.has_edited_source()


def test_an_edit_is_noticed_as_soon_as_a_module_is_reloaded(monkeypatch, tmp_path):
    (source := tmp_path / "source.py").touch()
    os.utime(source, (1, 1))
    monkeypatch.setattr(disk_cache, "_source_files", lambda: [source])
    monkeypatch.setattr(jaxdef, "_imported_at", 2 * 10**9)
    assert not disk_cache.has_edited_source()
    os.utime(source, (3, 3))
    monkeypatch.setattr(lane, "__spec__", copy.copy(lane.__spec__))
    assert disk_cache.has_edited_source()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
def test_an_entry_that_others_may_write_is_not_read(folder):
    disk_cache.write("key", 1)
    (path,) = folder.iterdir()
    path.chmod(0o666)
    assert disk_cache.read("key") is None


def test_a_folder_that_cannot_be_made_is_a_miss(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path / "file" / "programs")
    disk_cache.write("key", 1)
    assert disk_cache.read("key") is None


def test_the_least_recently_used_entries_are_deleted(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 3_500)
    monkeypatch.setattr(disk_cache, "_bytes_until_check", 0)
    for time, key in enumerate("abc"):
        disk_cache.write(key, bytes(1000))
        os.utime(folder / disk_cache._name(key), (time, time))
    disk_cache.read("a")
    disk_cache.write("d", bytes(1000))
    assert [key for key in "abcd" if disk_cache.read(key)] == ["a", "c", "d"]


def test_jaxs_switch_turns_the_cache_off():
    assert real_folder() is not None
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert real_folder() is None
    finally:
        jax.config.update("jax_enable_compilation_cache", True)


SCRIPT = """
import sys, jax, numpy as np, torch, jaxdef
from jaxdef.compiler import lookup
from jaxdef.compiler.kernels import libraries

if sys.argv[1] == "cached":
    lookup.traced_program = libraries._translate = lambda *_, **__: sys.exit("a miss")
settings = dict(jax.config.values)
torch.manual_seed(0)
nn = torch.nn
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(32, 4)
module = nn.Sequential(*layers)
images = np.random.default_rng(0).random((4, 4, 4, 3), np.float32)
attack, threat = jaxdef.attacks.FGSM(), jaxdef.Linf(0.1)
found = jaxdef.craft(attack, module, images, [0] * 4, threat, precision="float32")
assert all(jax.config.values[name] == x for name, x in settings.items())

x = torch.from_numpy(images).requires_grad_()
nn.functional.cross_entropy(module.eval()(x.permute(0, 3, 1, 2)), torch.zeros(4).long()).backward()
np.testing.assert_allclose(found, (x + 0.1 * x.grad.sign()).clamp(0, 1).detach(), atol=1e-6)
"""


@pytest.mark.slow
def test_a_new_process_attacks_a_module_without_tracing_or_compiling(tmp_path):
    pytest.importorskip("torch")
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    for turn in ("cold", "cached"):
        subprocess.run([sys.executable, "-c", SCRIPT, turn], env=environment, check=True)
