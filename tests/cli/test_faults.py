"""A quick part of experiments/faults.py, and a disk that fills."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdef.cli import main
from jaxdef.testing.toy import toy_problem

MODEL = "from jaxdef.testing.toy import toy_problem\ndef build(): return toy_problem()[0]"
SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
# Signals itself at the nth rename, which is how every save ends.
SCRIPT = """
import os, signal, sys
how, left = map(int, sys.argv[1:3])
signal.signal(signal.SIGINT, signal.default_int_handler)
def stop(event, arguments):
    global left
    if event == "os.rename" and str(arguments[0]).endswith(sys.argv[3]) and (left := left - 1) == 0:
        os.kill(os.getpid(), how)
sys.addaudithook(stop)
from jaxdef.cli import main
main(sys.argv[4:])
"""


def command(eps="0.006", out="out"):
    flags = "--model model.py:build --data data.npz --attacks pgd fgsm --norm linf"
    return f"evaluate {flags} --eps {eps} --out {out}".split()


def in_a_process(*arguments, first=""):
    cache = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
    call = [sys.executable, "-c", first + SCRIPT, *map(str, arguments)]
    return subprocess.run(call, env=os.environ | cache, capture_output=True, text=True)


def products(folder="out"):
    paths = (x for x in Path(folder).rglob("*") if x.is_file() and "stages" not in x.parts)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    _, images, labels = toy_problem(64)
    with contextlib.chdir(folder):
        np.savez("data.npz", x_test=images, y_test=labels)
        Path("model.py").write_text(MODEL)
        main(command(eps="0.001"))
    return folder


@pytest.fixture(autouse=True)
def earlier_run(finished_run, tmp_path, monkeypatch, with_report):
    monkeypatch.chdir(shutil.copytree(finished_run, tmp_path / "copy"))


@pytest.mark.slow
def test_stops_inside_saves_lose_nothing_and_never_mix_two_runs():
    before = products()
    interrupted = in_a_process(signal.SIGINT.value, 2, "/new", *command())
    assert interrupted.returncode == 130 and "Traceback" not in interrupted.stderr
    assert products() == before
    killed = in_a_process(signal.SIGKILL.value, 1, ".saving-run/run.json", *command())
    assert killed.returncode == -signal.SIGKILL and "pgd: reused" in killed.stderr
    with pytest.raises(SystemExit, match="stopped while writing"):
        main(["report", "out"])
    for out in ("out", "unbroken"):
        main(command(out=out))
    assert Path("out/results.csv").read_text() == Path("unbroken/results.csv").read_text()
    assert products().keys() == products("unbroken").keys()
    assert not list(Path("out").rglob(".saving-*"))


def test_ctrl_c_during_garbage_collection_is_not_lost(monkeypatch):
    class Garbage:
        def __del__(self):
            raise KeyboardInterrupt

    def train():
        Garbage()
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr("jaxdef.cli.COMMANDS", (train,))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit, match="130"):
            main(["train"])
    finally:
        signal.signal(signal.SIGINT, earlier)


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_is_named():
    before = products()
    full = in_a_process(0, 0, "", *command(), first=SMALL_DISK)
    assert full.returncode == 1 and "Traceback" not in full.stderr
    assert "cannot write" in full.stderr.splitlines()[-1] and "/pgd" in full.stderr
    assert products() == before


def test_a_disk_that_fills_at_the_report_leaves_the_earlier_run_whole(monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = products()
    monkeypatch.setattr(Path, "write_bytes", no_space)
    with pytest.raises(SystemExit, match=r"report\.html: No space left"):
        main(command())
    assert products() == before
