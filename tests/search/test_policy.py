"""The accelerator's way of laying out work, on a CPU."""

import dataclasses
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.core.runtime.policy import ACCELERATOR, CPU, capping_batches
from jaxdef.search import lane, predict, queue
from jaxdef.search.narrowing import cheapest_width
from jaxdef.search.problem import estimated_bytes
from jaxdef.storage.cache import journal
from jaxdef.testing.toy import toy_problem
from tests.search.support import retraced, under

SLOW_PGD = attacks.PGD(steps=300, step_size=0.0003)
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes."


def accelerator_lanes(**changes):
    """Only what no trace depends on, so that other tests keep their programs."""
    traced = {"stacks_members": CPU.stacks_members, "probes_at_once": CPU.probes_at_once}
    return under(dataclasses.replace(ACCELERATOR, **traced, **changes))


class Calls:
    """Watches the steps. Those that `fails` picks raise `error`."""

    def __init__(self, monkeypatch, fails=lambda width, count: False, error=None):
        self.widths, self.used, advance = [], 0, lane.advance

        def watched(step, looped, shared, jobs, lanes):
            self.widths.append(width := len(jobs.number))
            if fails(width, len(self.widths)):
                raise error or jax.errors.JaxRuntimeError(OUT_OF_MEMORY)
            before = np.array(lanes.steps)
            lanes, steps = advance(step, looped, shared, jobs, lanes)
            taken = np.array(lanes.steps) - before
            self.used += taken.sum()
            return lanes, steps

        monkeypatch.setattr(lane, "advance", watched)


def assert_same(found, expected):
    for field in ("success", "prediction", "queries"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field))
    np.testing.assert_allclose(found.x_adv, expected.x_adv, atol=1e-6)


@pytest.mark.slow
def test_verdicts_are_those_of_the_cpus_policy():
    toy, images, labels = toy_problem(40)
    cases = [
        (SLOW_PGD, toy, {"batch_size": 8}),
        (attacks.PGD(steps=5), toy, {"targets": (labels + 1) % 4}),
        (attacks.RayS(queries=100), toy, {"batch_size": 8}),
        (attacks.HopSkipJump(queries=300), retraced(toy), {}),  # It asks many points a step.
        (attacks.Square(queries=60), toy, {"batch_size": 4, "eight_bit": True}),
    ]
    for attack, same_model, options in cases:
        expected = jaxdef.run(attack, toy, images, labels, Linf(0.02), **options)
        assert 0 < expected.success.sum() < 40
        with under(ACCELERATOR):
            found = jaxdef.run(attack, same_model, images, labels, Linf(0.02), **options)
        assert_same(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("attack", [SLOW_PGD, attacks.RayS(queries=300)], ids=["pgd", "rays"])
def test_a_long_tail_narrows_only_if_that_repays_compiling(monkeypatch, attack):
    arguments = attack, *toy_problem(250), Linf(0.05)
    expected = jaxdef.run(*arguments)
    assert len(expected.queries) * expected.queries.max() > 4 * expected.queries.sum()
    for changes, narrows in (({}, False), ({"idle_flops": 1e7, "overhead_flops": 1e6}, True)):
        calls = Calls(monkeypatch)
        with accelerator_lanes(**changes):
            assert_same(jaxdef.run(*arguments), expected)
        assert calls.used == expected.queries.sum()
        assert calls.widths[0] == 256 and (calls.widths[-1] < 256) == narrows


@pytest.mark.parametrize(
    ("count", "steps", "lane_flops", "width"),
    [
        (3, 500, 2e8, 256),  # A small network's step is hardly quicker in fewer lanes.
        (32, 50, 2e9, 256),  # A short search does not repay the tuning.
        (32, 1000, 2e9, 32),
        (3, 2500, 2e10, 4),
        (1000, 2500, 2e10, 256),
    ],
)
def test_fewer_lanes_must_repay_their_tuning(count, steps, lane_flops, width):
    with under(ACCELERATOR):
        assert cheapest_width(256, count, steps, lane_flops) == width


def test_searches_under_way_each_keep_a_lane_at_one_of_the_same_widths():
    with under(ACCELERATOR):
        widths = [cheapest_width(256, busy, 2500, 2e10, now=256) for busy in (33, 32, 10, 1)]
        assert widths == [256, 32, 32, 4] and cheapest_width(256, 1, 2500, 2e10, now=4) == 4


@pytest.mark.slow
def test_auto_keeps_to_one_width_and_fills_it(monkeypatch):
    toy, images, labels = toy_problem(128)
    arguments = attacks.Auto(side_work="none", queries=500), toy, images, labels, Linf(0.003)
    with under(CPU):
        expected = jaxdef.run(*arguments)
    monkeypatch.setattr("jaxdef.auto.run._tested", lambda passes, outcome: outcome)
    calls = Calls(monkeypatch)
    with accelerator_lanes():
        found = jaxdef.run(*arguments)
    np.testing.assert_array_equal(found.success, expected.success)
    assert set(calls.widths) == {128}
    on_a_cpu, filled = ({name: given for name, given, _ in x.passes} for x in (expected, found))
    assert on_a_cpu["anneal+bpda+weighted"] < filled["anneal+bpda+weighted"]


@pytest.mark.cpu
def test_cheap_lanes_are_refilled_together_and_find_the_same(monkeypatch):
    arguments = attacks.PGD(steps=9, step_size=0.003), *toy_problem(16), Linf(0.02)
    calls = Calls(monkeypatch)
    found = jaxdef.run(*arguments, batch_size=4)
    assert len(calls.widths) == 16 / 4
    with under(dataclasses.replace(CPU, flops_between_refills=0)):
        assert_same(jaxdef.run(*arguments, batch_size=4), found)
    assert len(calls.widths) > 2 * 16 / 4


@pytest.mark.cpu
@pytest.mark.slow
def test_a_long_tail_on_four_devices():
    test = f"{__file__}::test_a_long_tail_narrows_only_if_that_repays_compiling[rays]"
    command = sys.executable, "-m", "pytest", "-q", "-m", "slow", test
    done = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.slow
def test_a_short_attack_compiles_one_program_for_sizing_and_searching(monkeypatch):
    calls, names = Calls(monkeypatch), []

    def note(event, seconds, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    with accelerator_lanes():
        problem = toy_problem(16, (3, 5, 3))  # No other test compiles for this shape.
        outcome = jaxdef.run(attacks.PGD(steps=9, step_size=0.003), *problem, Linf(0.02))
    jax.monitoring.unregister_event_duration_listener(note)
    assert names.count("jit(_advance)") == names.count("jit(_apply)") == 1
    assert np.median(outcome.queries) < outcome.queries.max() and set(calls.widths) == {16}


def count_bytes(monkeypatch):
    """Arrays reach the device through `device_put`, or as a compiled program's arguments."""
    sent = []

    def watch(module, name):
        function = getattr(module, name)

        def counted(*arguments):
            leaves = jax.tree.leaves(arguments)
            sent.extend(x.nbytes for x in leaves if isinstance(x, np.ndarray | np.generic))
            return function(*arguments)

        monkeypatch.setattr(module, name, counted)

    watch(jax, "device_put")
    for module, names in ((lane, "advance harvest _refill"), (queue, "_fill_from_queue _take")):
        for name in names.split():
            watch(module, name)
    return sent


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["uint8", "float"])
def test_a_search_sends_the_data_once(monkeypatch, kind):
    toy, images, labels = toy_problem(96, (16, 16, 3))
    images = np.rint(images * 255).astype(np.uint8) if kind == "uint8" else images + 1e-4
    arguments = attacks.RayS(queries=20), toy, images, labels, Linf(0.02)
    sent = count_bytes(monkeypatch)
    expected = jaxdef.craft(*arguments, batch_size=8)
    assert sum(sent) > 9 * images.nbytes
    sent.clear()
    with accelerator_lanes():
        np.testing.assert_array_equal(jaxdef.craft(*arguments, batch_size=8), expected)
    assert images.nbytes <= sum(sent) <= 2 * images.nbytes


def test_a_queue_that_is_too_long_for_the_device_goes_in_parts(monkeypatch):
    arguments = attacks.RayS(queries=30), *toy_problem(14), Linf(0.02)
    expected, loads, load = jaxdef.run(*arguments, batch_size=4), [], queue.DeviceQueue._load
    monkeypatch.setattr(queue, "_JOBS_AT_ONCE", 5)
    monkeypatch.setattr(queue.DeviceQueue, "_load", lambda *x: loads.append(load(*x)))
    with accelerator_lanes(memory_limit=100):
        assert_same(jaxdef.run(*arguments, batch_size=4), expected)
    assert len(loads) > 2


def wide_model(images):
    """Each image needs 768 KiB for the hidden layer, which a sort keeps from being fused."""
    hidden = jnp.sort(images.reshape(len(images), -1, 1) * jnp.arange(4096.0), 1)
    return jnp.sin(hidden).reshape(len(images), -1, 4).mean(1)


@pytest.mark.slow
def test_lanes_and_batches_fit_the_memory(monkeypatch):
    _, images, labels = toy_problem(32)
    attack = attacks.Square(queries=2)
    calls, batches, apply = Calls(monkeypatch), [], predict._APPLY["usual"]
    watched = functools.wraps(apply)(lambda *x: batches.append(len(x[-1])) or apply(*x))
    monkeypatch.setitem(predict._APPLY, "usual", watched)
    with accelerator_lanes():
        needs = {x: estimated_bytes(attack, wide_model, (4, 4, 3), x) for x in (4, 8)}
    assert all(x * 768 << 10 <= needs[x] <= x * 768 << 12 for x in needs)
    with accelerator_lanes(memory_limit=needs[8]):
        jaxdef.craft(attack, wide_model, images, labels, Linf(0.1))
        batches.clear()
        scores = jaxdef.predict(wide_model, images).scores
        assert set(calls.widths) == {4} and set(batches) in ({2}, {4})
        chosen = jaxdef.predict(wide_model, images, batch_size=16).scores
        assert batches[-1] == 16
    np.testing.assert_allclose(scores, chosen, atol=1e-5)


def test_running_out_of_memory_halves_the_lanes_and_keeps_what_is_finished(monkeypatch):
    arguments = attacks.PGD(steps=9, step_size=0.003), *toy_problem(16), Linf(0.02)
    expected = jaxdef.run(*arguments)
    calls = Calls(monkeypatch, lambda width, count: width > 4 and count > 2)
    with accelerator_lanes():
        assert_same(jaxdef.run(*arguments), expected)
        assert calls.widths[:5] == [16, 16, 16, 8, 4]
        # Only the lanes that were under way repeat their first steps.
        cut = np.sort(expected.queries)
        repeated = calls.used - cut.sum()
        assert any(repeated == steps * (cut > steps).sum() > 0 for steps in cut)
        with pytest.raises(jaxdef.InputError, match=r"out of memory with 8 images.*--batch-size"):
            jaxdef.run(*arguments, batch_size=8)


@pytest.mark.parametrize(
    ("error", "raised", "text", "tries"),
    [
        (None, jaxdef.InputError, "with one image", 3),
        (RuntimeError("other"), RuntimeError, "other", 1),
    ],
)
def test_halving_ends(monkeypatch, error, raised, text, tries):
    calls = Calls(monkeypatch, lambda *_: True, error)
    with accelerator_lanes(), pytest.raises(raised, match=text):
        jaxdef.craft(attacks.PGD(steps=9), *toy_problem(4), Linf(0.02))
    assert len(calls.widths) == tries


def test_a_model_outside_jax_that_runs_out_of_memory_gets_smaller_batches():
    toy, images, labels = toy_problem(14)
    sizes = []

    def ask(batch):
        sizes.append(len(batch))
        if len(batch) > 4:
            raise RuntimeError("CUDA out of memory")
        return ((batch.reshape(len(batch), -1) - 0.5) @ toy.weights).argmax(-1)

    box = jaxdef.BlackBox(ask, num_classes=4)
    with accelerator_lanes():
        np.testing.assert_array_equal(jaxdef.predict(box, images).label, labels)
        assert sizes[-6:] == [14, 8, 4, 4, 4, 2]
        sizes.clear()
        jaxdef.predict(box, images)
        assert max(sizes) == 4


def journalled(folder):
    attack = attacks.PGD(steps=40, step_size=0.0005)
    with journal.journals_in(folder):
        return jaxdef.run(attack, *toy_problem(14), Linf(0.02), batch_size=4)


@pytest.mark.slow
def test_a_search_resumes_from_any_call_without_repeating_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "BETWEEN_SAVES", 0)
    expected, stop_at = journalled(None), [0]
    calls = Calls(monkeypatch, lambda _, count: count == stop_at[0], KeyboardInterrupt())
    with accelerator_lanes(idle_flops=0, overhead_flops=0):
        journalled(None)
        assert calls.widths[-1] < 4
        for stop_at[0] in range(2, len(calls.widths) + 1):
            calls.widths, calls.used = [], 0
            with pytest.raises(KeyboardInterrupt):
                journalled(folder := tmp_path / str(stop_at[0]))
            assert_same(journalled(folder), expected)
            assert calls.used == expected.queries.sum()


def test_a_cap_holds_for_calls_without_a_batch_size():
    toy, images, labels = toy_problem(16)
    sizes = []

    def ask(batch):
        sizes.append(len(batch))
        return ((batch.reshape(len(batch), -1) - 0.5) @ toy.weights).argmax(-1)

    def widest(call, *arguments, **options):
        sizes.clear()
        call(*arguments, **options)
        return max(sizes)

    box = jaxdef.BlackBox(ask, num_classes=4)
    with capping_batches(3), capping_batches(None):
        assert widest(jaxdef.predict, box, images) == 3
        assert widest(jaxdef.craft, attacks.RayS(queries=3), box, images, labels, Linf(0.1)) == 3
        assert widest(jaxdef.predict, box, images, batch_size=8) == 8
    assert widest(jaxdef.predict, box, images) == 16
    with pytest.raises(jaxdef.InputError, match="at least 1"), capping_batches(0):
        pass
