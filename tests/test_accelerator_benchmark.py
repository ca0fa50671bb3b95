import os
import time
import types

import numpy as np
import pytest

from experiments.benchmarks import accelerator, card, checks, paths
from experiments.benchmarks.budget import Budget
from jaxdef.core.runtime.policy import ACCELERATOR


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """A stand-in for nvidia-smi that knows only the card 2."""
    (program := tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$1" = --id=2 ] && echo "$USE"\n')
    program.chmod(0o755)
    variables = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "2,3", "USE": "80"}
    for name, value in (variables | {"CUDA_DEVICE_ORDER": ""}).items():
        monkeypatch.setenv(name, value)


def test_the_meter_reads_the_card_in_use(smi, monkeypatch):
    meter = card.Meter(card.keep_one_card())
    assert (meter.read(), os.environ["CUDA_VISIBLE_DEVICES"]) == (0.8, "2")
    monkeypatch.setenv("USE", "[N/A]")
    assert meter.read() is None and card.Meter("3").read() is None


def test_the_busy_share_covers_only_the_warm_calls():
    meter = card.Meter(None)
    meter.readings = [(9, 0), (10.5, 0), (11, 1), (12, 0.5), (13, 1), (14, 0.5), (15, 0)]
    assert (meter.busy(10, 14), meter.busy(10, 12)) == (0.75, None)


@pytest.mark.parametrize(("platform", "use"), [("cpu", 0), ("gpu", 0.5)])
def test_a_card_that_is_unused_or_shared_gives_no_share(platform, use):
    setup, report = accelerator.Setup(platform, "", "", 1, ""), accelerator.Report()
    assert accelerator._meter("0", setup, use, report).card is None and report.notes


def test_jobs_that_overrun_or_fail_are_listed():
    report, budget = accelerator.Report(), Budget(600)
    report.attempt("slow", budget.run, 1e-4, time.sleep, 600)
    report.attempt("late", Budget(0).run, 1, abs, 1)
    assert not report.failed and report.attempt("fine", budget.run, 1, abs, -1) == 1
    report.attempt("wrong", budget.run, 1, int, "x")
    report.attempt("crash", budget.run, 1, os._exit, 1)
    starts = "Skipped slow: stopped", "Skipped late", "FAILED wrong: ValueError", "FAILED crash"
    assert report.failed and all(f"- {x}" in report.text() for x in starts)


def test_other_verdicts_than_the_cpus_fail():
    cpu = {"scores": np.zeros(3), "PGD": np.arange(64) < 30}
    checks.compare_verdicts(cpu | {"PGD": np.arange(64) < 32}, cpu)
    for change in ({"PGD": np.arange(64) < 33}, {"scores": np.full(3, 1e-3)}):
        with pytest.raises(AssertionError):
            checks.compare_verdicts(cpu | change, cpu)


def test_each_special_path_gets_a_verdict():
    gains = iter([2, 1.01, 0.5] * 3)
    report, budget = accelerator.Report(), types.SimpleNamespace(run=lambda *_: next(gains))
    accelerator._judge_paths(report, budget, accelerator.Setup("cpu", "", "", 1, ""), None)
    assert not report.notes
    accelerator._judge_paths(report, budget, accelerator.Setup("tpu", "", "", 1, "none"), None)
    assert [" does not pay" in x for x in report.notes] == [False, True, True, False, True]


def test_each_special_path_is_turned_off_by_a_real_change():
    for change, _ in paths._PATHS.values():
        assert all(getattr(ACCELERATOR, name) != off for name, off in change.items())
