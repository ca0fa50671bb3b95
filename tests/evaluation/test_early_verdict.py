"""`auto`'s figure is printed and saved before its side work, and the display covers the run."""

import re

import numpy as np
import pytest

import jaxdef
from jaxdef.auto import run as auto_run
from jaxdef.auto.side_budget import SideBudget
from jaxdef.cli import main
from jaxdef.core.output import run_progress
from jaxdef.core.output.forecast import Forecast
from jaxdef.core.output.progress import progress
from jaxdef.evaluation import model_evaluation

IMAGES = np.random.default_rng(0).random((16, 8, 8, 1), np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(64, 2)).astype(np.float32) / 8
EPS = 0.03


def linear(images):
    return (images.reshape(len(images), -1) - 0.5) @ WEIGHTS


def model():
    return linear


LABELS = linear(IMAGES).argmax(1)
# The most that each pixel can add to the wrong class's lead, within the radius and the range.
_SLOPES = (np.diff(WEIGHTS).T * (1 - 2 * LABELS[:, None])).reshape(IMAGES.shape)
ROBUST = linear(np.clip(IMAGES + EPS * np.sign(_SLOPES), 0, 1)).argmax(1) == LABELS


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [16, 8])
def test_an_interruption_of_side_work_leaves_the_figure_saved(
    tmp_path, monkeypatch, capsys, with_report, chunk
):
    def interrupt_at_the_end(attacks, problem, outcome, size):
        if problem.judge.first + chunk == len(IMAGES):
            raise KeyboardInterrupt
        return whole(attacks, problem, outcome, size)

    def saved():
        rows = jaxdef.Results.load(out).select(metric="correct_rate").rows
        with np.load(out / "adversarial/auto.npz") as examples:
            assert ((linear(examples["x_adv"]).argmax(1) == LABELS) == ROBUST).all()
        return {x.attack: x.value for x in rows}

    np.savez(tmp_path / "data.npz", x_test=IMAGES, y_test=LABELS)
    out, whole = tmp_path / "run", auto_run.with_weaker_attackers
    command = f"evaluate --model {__file__}:model --data {tmp_path}/data.npz --out {out} --attacks"
    command += f" auto fgsm --norm linf --eps {EPS} --queries 100 --set auto.apart_images=16"
    monkeypatch.setattr(model_evaluation, "chunk_size", lambda *_: chunk)
    monkeypatch.setattr(run_progress, "SECONDS_BETWEEN_LINES", -1)
    monkeypatch.setattr(auto_run, "with_weaker_attackers", interrupt_at_the_end)
    with pytest.raises(SystemExit, match="130"):
        main(command.split())
    printed = capsys.readouterr()
    assert 0 < ROBUST.sum() < 16 and f"auto leaves {ROBUST.sum()} of 16 images" in printed.out
    assert "Side work: the weaker attackers" in printed.err
    breaks = re.findall(r"auto, [\w-]+: (\d+) of \d+ images broken", printed.err)
    assert int(breaks[-1]) == (~ROBUST[-chunk:]).sum()
    assert saved()["auto"] == ROBUST.mean() and "saved before" in (out / "report.html").read_text()

    monkeypatch.setattr(auto_run, "with_weaker_attackers", whole)
    main(command.split())
    assert saved()["auto"] == ROBUST.mean() and "auto/boundary" in saved()
    assert "saved before" not in (out / "report.html").read_text()
    assert not list((out / "stages/examples").rglob("*.npz"))


def test_side_work_pays_for_its_compiling():
    budget = SideBudget(100)
    assert budget.take("plot", fixed=95, per_image=1, wanted=32, fewest=8) == 0
    assert budget.take("rows", fixed=60, per_image=2, wanted=32, fewest=8) == 20
    assert (budget.left, budget.left_out) == (0, ["plot"])


def test_the_time_left_covers_later_passes_and_parts_and_not_the_compiling():
    forecast = Forecast(size_left=300)
    forecast.begin_part("auto", 100, now=0)
    forecast.images, forecast.broken = 90, 7
    forecast.expect(work=10, later_work=30)
    forecast.begin_pass("first")
    forecast.report(0.1, now=50)
    assert forecast.seconds_left(50) is None
    forecast.report(0.5, now=54)
    assert forecast.seconds_left(54) == pytest.approx(5 + 30 + 2 * (54 + 35))
    assert forecast.text(54) == "auto, first: 7 of 90 images broken, about 4 min left"
    forecast.end_part(now=80)
    forecast.begin_part("auto", 100, now=80)
    assert forecast.seconds_left(100) == pytest.approx(60 + 80)


def test_a_terminal_gets_one_bar_with_the_breaks(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with jaxdef.show_progress(), run_progress.attacking(9):
        run_progress.now_running("first")
        run_progress.add_breaks(4)
        with progress("inner", 2) as report:
            report(1)
            report(2)
    shown = capsys.readouterr().err
    assert "first: 4 of 9 images broken" in shown and "inner" not in shown
