"""In a grid, only the faulty cells are withheld, and each warning is shown when it is found."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, Linf, attacks
from jaxdef.attacks.gradient.bpda import with_gradient_of
from jaxdef.cli import main
from tests.diagnostics.support import IMAGES, LABELS, THREAT, logits, robust

MODELS = """
import jax
from tests.diagnostics.support import logits
def whole(): return logits
def bare(): return lambda x: logits(x / 255)
def cut(): return lambda x: logits(jax.lax.stop_gradient(x))
"""


def command(models, *flags):
    specs = [f"m.py:{name}" for name in models.split()]
    line = "--data data.npz --limit 8 --attacks apgd-t --set apgd-t.steps=10 --out out"
    main(["evaluate", "--model", *specs, *line.split(), "--norm", "linf", "--eps", "0.03", *flags])


def figures(results):
    rows = results.select(metric="correct_rate").rows
    return {(x.subject, x.threat, x.attack): x.value for x in rows}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x_test=IMAGES, y_test=LABELS)
    Path("m.py").write_text(MODELS)


@pytest.mark.usefixtures("with_report")
def test_the_command_withholds_faulty_cells_and_says_so(folder, capsys):
    with pytest.raises(SystemExit) as stop:
        command("bare whole cut")
    assert stop.value.code == 4
    results = jaxdef.Results.load("out")
    assert {x.subject for x in results.rows} == {"m-whole"}
    assert figures(results)["m-whole", "linf 0.03", "all"] == robust(8).mean()
    # Eight images prove nothing, so the normalisation was checked on more of the file.
    found = [(x["subject"], x["kind"]) for x in results.withheld]
    assert found == [("m-bare", "normalisation"), ("m-cut", "zero-gradient")]
    assert "m-bare: Withheld" in Path("out/report.html").read_text()
    assert not Path("out/adversarial/m-cut").exists()
    printed = capsys.readouterr().err
    assert printed.index("--normalise 0 1/255") < printed.index("m-whole_")
    main(["report", "out"])
    assert "m-cut: Withheld" in capsys.readouterr().err


def test_a_lone_faulty_model_is_an_error_and_the_flag_fixes_it(folder):
    with pytest.raises(SystemExit, match="Pass --normalise 0 1/255"):
        command("bare")
    assert not Path("out/results.csv").exists()
    command("bare", "--normalise", "0", "1/255")
    assert figures(jaxdef.Results.load("out"))["m-bare", "linf 0.03", "all"] == robust(8).mean()
    assert json.loads(Path("out/run.json").read_text())["warnings"] == []


def steps(x):
    """Its gradient is zero, which only the search shows."""
    return logits(with_gradient_of(x, 0 * x))


@pytest.mark.slow
def test_a_withheld_attack_or_threat_leaves_the_others_and_stays_withheld_when_reused(tmp_path):
    chosen = {"fgsm": attacks.FGSM(), "square": attacks.Square(queries=2)}
    arguments = chosen, {"m": steps}, IMAGES[:32], LABELS[:32], {"small": L2(0.1), "huge": L2(99)}
    allow = "zero-gradient", "weak-attack"
    naive = jaxdef.evaluate(*arguments[:4], {"small": L2(0.1)}, out=tmp_path, allow=allow)
    assert not naive.withheld and ("m", "small", "fgsm") in figures(naive)
    results = jaxdef.evaluate(*arguments, out=tmp_path)
    assert [*figures(results)] == [("m", "small", "square"), ("m", "small", "all")]
    found = {(x["threat"], x["attack"]): x["kind"] for x in results.withheld}
    assert found.pop(("small", "fgsm")) == "zero-gradient" and [*found.values()] == ["radius"] * 2


def test_a_masked_gradient_is_announced_before_the_search_starts(monkeypatch):
    monkeypatch.setattr("jaxdef.search.problem.run_lanes", lambda *_, **__: 1 / 0)
    with pytest.warns(jaxdef.EvaluationWarning, match="masked"), pytest.raises(ZeroDivisionError):
        jaxdef.run(attacks.Auto(), steps, IMAGES[:8], LABELS[:8], THREAT)


def test_chunks_counts_are_added_over_all_the_images(monkeypatch):
    def partly_flat(x):
        return jnp.where(x[:, :1, 0, 0] > 0.6, steps(x), logits(x))

    model = jaxdef.Classifier(lambda _, x: partly_flat(x), ())

    def warnings():
        return jaxdef.evaluate("fgsm", model, IMAGES[:12], LABELS[:12], THREAT).warnings

    (whole,) = warnings()
    monkeypatch.setattr("jaxdef.evaluation.model_evaluation.chunk_size", lambda *_: 4)
    monkeypatch.setattr("gc.collect", lambda: None)
    assert warnings() == [whole] and " of 12 images" in whole


class Overshooting(attacks.FGSM):
    """Steps the wrong way within a large radius."""

    def step(self, objective, state):
        task, probe = objective.task, objective.probe(objective.task.image)
        length = jnp.where(task.threat.eps > 0.05, -1, 1) * task.threat.eps
        return task.project(task.image + length * jnp.sign(probe.gradient)), probe


def test_the_worst_case_at_a_larger_radius_counts_the_examples_of_a_smaller():
    threats = {"small": THREAT, "large": Linf(0.06)}
    results = jaxdef.evaluate({"odd": Overshooting()}, logits, IMAGES[:32], LABELS[:32], threats)
    found = {(threat, attack): x for (_, threat, attack), x in figures(results).items()}
    assert found["large", "all"] <= found["small", "odd"] < found["large", "odd"]
    assert "also counts the examples from smaller radii" in results.warnings[0]
