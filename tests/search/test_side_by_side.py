"""Work that is moved to other threads changes no result."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import jaxdef
from jaxdef.attacks import FGSM, PGD
from jaxdef.compiler.saving import executables
from jaxdef.core.runtime import disk_cache, policy
from jaxdef.core.runtime.threads import side_by_side
from jaxdef.search import lane, schedule
from jaxdef.storage.cache import journal
from jaxdef.storage.cache.stages import Stages


def test_iterators_run_at_the_same_time_and_lose_no_item():
    both = threading.Barrier(2, timeout=30)

    def count(start):
        yield start
        both.wait()
        yield start + 1

    assert sorted(side_by_side([count(0), count(2)])) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        list(side_by_side([iter(range(5)), (1 / x for x in (1, 0))]))


@pytest.fixture
def stepping_threads(monkeypatch):
    """The thread of each call of the step, on a machine with three cores."""
    threads, advance = [], lane.advance

    def watched(*arguments):
        threads.append(threading.current_thread())
        return advance(*arguments)

    monkeypatch.setattr(lane, "advance", watched)
    monkeypatch.setattr(schedule, "usable_cores", lambda: 3)
    with policy.capping_batches(2):
        yield threads


@pytest.mark.cpu
def test_groups_of_lanes_find_the_same_bits_and_resume(
    monkeypatch, tmp_path, stepping_threads, network, right
):
    def run(**options):
        images = right.pixels[:11], right.labels[:11]
        return jaxdef.run(PGD(steps=5), network, *images, jaxdef.Linf(0.03), **options)

    expected = run(batch_size=2)
    assert set(stepping_threads) == {threading.main_thread()}
    stepping_threads.clear()
    found = run()
    assert len(set(stepping_threads)) > 1 and len(set(expected.queries)) > 1
    np.testing.assert_array_equal(found.x_adv, expected.x_adv)
    np.testing.assert_array_equal(found.queries, expected.queries)

    total, advance = len(stepping_threads), lane.advance

    def interrupted(*arguments):
        if len(stepping_threads) >= 2 * total - 2:
            raise KeyboardInterrupt
        return advance(*arguments)

    monkeypatch.setattr(journal, "BETWEEN_SAVES", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lane, "advance", interrupted)
        Stages(tmp_path).cached("stage", (), run)
    stepping_threads.clear()
    np.testing.assert_array_equal(Stages(tmp_path).cached("stage", (), run).x_adv, expected.x_adv)
    assert len(stepping_threads) < total


def test_a_users_code_stays_on_one_thread(stepping_threads):
    images = np.full((8, 2, 2, 3), 0.5, np.float32)
    jaxdef.craft(FGSM(), lambda x: x.mean((1, 2)), images, [0] * 8, jaxdef.Linf(0.1))
    assert set(stepping_threads) == {threading.main_thread()}


@pytest.mark.slow
def test_a_draft_is_compiled_ahead_but_never_searched_if_it_is_wrong(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    from jaxdef.adapters.pytorch.conversion.operators import OPERATORS

    class Net(torch.nn.Module):
        def forward(self, x):
            total = x.asinh().sum((1, 2, 3))
            return torch.stack([total, -total], 1)

    compilers, find = [], executables._find

    def watched(jitted, identity, *arguments):
        if identity[0] is lane._advance:
            compilers.append(threading.current_thread().name)
        return find(jitted, identity, *arguments)

    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(disk_cache, "has_edited_source", lambda: False)
    monkeypatch.setattr(schedule, "usable_cores", lambda: 2)
    monkeypatch.setattr(executables, "_find", watched)
    monkeypatch.setitem(OPERATORS, "asinh", lambda x: -x)
    images = np.full((2, 3, 5, 1), 0.5, np.float32)
    found = jaxdef.craft(FGSM(), Net(), images, [0, 0], jaxdef.Linf(0.1))
    while ahead := [x for x in threading.enumerate() if x.name == "jaxdef-compiler"]:
        ahead[0].join()
    np.testing.assert_allclose(found, 0.4, rtol=1e-6)  # The draft's gradient would give 0.6.
    assert "jaxdef-compiler" in compilers


@pytest.mark.slow
def test_the_command_evaluates_without_flax_and_optax(tmp_path):
    (tmp_path / "model.py").write_text("def build(): return lambda x: 9 * x.mean((1, 2))")
    images = np.eye(3, dtype=np.float32)[:, None, None] * np.ones((8, 8, 1), np.float32)
    np.savez(tmp_path / "data.npz", x_test=images, y_test=np.arange(3))
    code = (
        "import sys, jaxdef.cli; jaxdef.cli.main(sys.argv[1:]);"
        "print({'flax', 'optax', 'matplotlib'} & {*sys.modules})"
    )
    flags = [
        "evaluate",
        "--model",
        "model.py:build",
        "--data",
        "data.npz",
        "--attacks",
        "fgsm",
        "--eps",
        "0.1",
    ]
    printed = subprocess.check_output([sys.executable, "-c", code, *flags], cwd=tmp_path, text=True)
    assert printed.splitlines()[-1] == "set()"


INTERRUPTED = """
import atexit, sys, threading
from jaxdef import cli
from jaxdef.core.runtime.threads import rehearse

def train():
    rehearse(threading.Event().wait)
    raise KeyboardInterrupt

atexit.register(print, "tidied")
cli.COMMANDS, sys.argv = (train,), ["jaxdef", "train"]
cli.main()
"""


def test_ctrl_c_does_not_wait_for_a_program_that_is_compiled_ahead():
    command = sys.executable, "-c", INTERRUPTED
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (130, "tidied")


@pytest.mark.slow
def test_a_public_name_imports_only_what_it_needs():
    code = (
        "import sys, jaxdef; jaxdef.craft, jaxdef.run, jaxdef.evaluate, jaxdef.attacks.PGD;"
        "assert not {'flax', 'optax'} & {*sys.modules};"
        "assert sorted(jaxdef._homes()) == sorted(jaxdef.__all__)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
