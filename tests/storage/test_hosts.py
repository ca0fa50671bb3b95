"""Two processes on loopback, each with a disk of its own, must take the same path."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from jaxdef.cli import main
from jaxdef.testing.toy import toy_problem

pytestmark = pytest.mark.slow

# Gloo would otherwise listen wherever the host's name resolves.
PRELUDE = """
import functools, json, os, pathlib, signal, sys
import jax, numpy as np
from jax._src.lib import _jax
if hasattr(_jax, "make_gloo_tcp_collectives"):
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
me = int(os.environ["JAX_PROCESS_ID"])
"""
MODEL = """
def build():
    from jaxdef.testing.toy import toy_problem
    return toy_problem(shape=(8, 8, 1))[0]
"""
GRID = "evaluate --model model.py:build --data data.npz --attacks rays --norm linf"
GRID += " --eps 0.01 0.02 0.03 --queries 200 --batch-size 4 --out run"
EVALUATE = f"""
from jaxdef.cli import main
from jaxdef.storage.cache import journal
journal.BETWEEN_SAVES, offer, searches = 0, journal.Journal.offer, []
def offer_then_die(self, state, **options):
    offer(self, state, **options)
    if self._folder and self not in searches:
        searches.append(self)
    if me == 1 and len(searches) == 3 and "die" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
journal.Journal.offer = offer_then_die
main([*{GRID.split()}, "--distributed"])
print("searches:", len(searches))
"""
STAGES = """
import jaxdef
from jaxdef.cli.cluster import join_cluster
from jaxdef.core.runtime import hosts
from jaxdef.storage.cache.stages import Stages
join_cluster()
folder, seen = pathlib.Path("stages"), {}

def twice(case, call):
    for _ in range(2):
        result = call(stages := Stages(folder))
        seen.setdefault(case, []).append([result, stages.times[case]["reused"]])

def refusal(call):
    try:
        call()
    except Exception as error:
        return str(error)

def shared(_):
    return hosts.share_work(0)

def with_process(_):
    return [jax.process_index(), hosts.share_work(0)]

twice("same", lambda stages: stages.run("same", shared, 0))
twice("inputs", lambda stages: stages.run("inputs", with_process, me))
twice("results", lambda stages: stages.run("results", with_process, 0))

def own_object(number):
    return {"of": number}
mine = [abs, round][me]
twice("placeholders", lambda stages: stages.run("placeholders", own_object, mine)["of"] is mine)

seen["random"] = Stages(folder).name_of("random", (x for x in ()))
seen["diverged"] = refusal(lambda: Stages(folder).run(["one", "other"][me], abs, 1))
seen["failure"] = refusal(lambda: hosts.on_first(lambda: {}["key"]))
seen["nested"] = bool(hosts.from_first(lambda: [hosts.share_work(0)])[0])

sign = np.float32([1, -1][me])
images = np.linspace(0.6, 1, 8, dtype=np.float32).reshape(8, 1, 1, 1).repeat(2, 1)
model = lambda x: sign * (x.mean((1, 2)) - 0.5) * np.float32([1, -1])
results = jaxdef.evaluate("fgsm", model, images, np.zeros(8, int), jaxdef.Linf(0.01))
seen["clean"] = results.select(metric="clean_accuracy").rows[0].value
seen["warned"] = any("models differ" in x for x in results.warnings)
print(json.dumps(seen))
"""


@contextlib.contextmanager
def pair(root, script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = dict.fromkeys(("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), address)
    cluster |= {"JAX_NUM_PROCESSES": "2", "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        processes = []
        for number in "01":
            (folder := root / number).mkdir(exist_ok=True)
            own = {"JAX_PROCESS_ID": number, "XDG_CACHE_HOME": str(folder / "cache")}
            process = subprocess.Popen(
                [sys.executable, "-c", PRELUDE + script, *arguments],
                cwd=folder,
                env=os.environ | cluster | own,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def finish(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output, errors


def test_a_killed_grid_resumes_to_the_figures_of_an_unbroken_run(tmp_path, monkeypatch):
    _, images, labels = toy_problem(23, (8, 8, 1))
    for name in ("0", "1", "whole"):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "data.npz", x_test=images, y_test=labels)
        (tmp_path / name / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path / "whole")
    main(GRID.split())

    with pair(tmp_path, EVALUATE, "die") as (_, second):
        errors = second.communicate(timeout=240)[1]
        assert second.returncode == -signal.SIGKILL, errors
    assert list((tmp_path / "1/cache").rglob("state.npz"))
    # The second host seems to have finished everything, and the first loses one cell's examples.
    shutil.copytree(tmp_path / "whole/run", tmp_path / "1/run")
    pieces = list((tmp_path / "0/run").rglob("rays-*.npz"))
    assert len(pieces) == 2
    pieces[0].unlink()

    with pair(tmp_path, EVALUATE) as processes:
        (first, log), (second, _) = map(finish, processes)
    assert "searches: 2" in first and "searches: 2" in second
    assert log.count("rays: reused") == 1 and "differ" not in log
    whole, resumed = (tmp_path / x / "run" for x in ("whole", "0"))
    assert (resumed / "results.csv").read_text() == (whole / "results.csv").read_text()
    files = [x.relative_to(whole) for x in (whole / "adversarial").rglob("*.npz")]
    assert len(files) == 3
    for file in files:
        expected, found = np.load(whole / file), np.load(resumed / file)
        assert expected["success"].any()
        for field in ("prediction", "success", "queries", "x_adv"):
            np.testing.assert_allclose(found[field], expected[field], atol=1e-6)


def test_processes_that_differ_follow_the_first(tmp_path):
    with pair(tmp_path, STAGES) as processes:
        first, second = (json.loads(finish(x)[0].splitlines()[-1]) for x in processes)
    for seen in (first, second):
        assert seen["same"] == [[True, False], [True, True]]
        assert seen["inputs"] == [[[0, False], False], [[0, False], True]]
        assert seen["results"] == [[[0, True], False], [[0, True], True]]
        # The second cannot replace the stored result's placeholder, so both compute it again.
        assert seen["placeholders"] == [[True, False], [True, False]]
        assert seen["random"] == first["random"]
        assert "different paths" in seen["diverged"] and seen["failure"] == "'key'"
        assert seen["warned"] and not seen["nested"]
    assert first["clean"] == 1
    assert (
        list((tmp_path / "0/stages").glob("placeholders-*"))
        and not (tmp_path / "1/stages").exists()
    )
