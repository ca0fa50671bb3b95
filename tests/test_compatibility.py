"""What has been released stays: public names and signatures, flags, and the formats on disk."""

import hashlib
import inspect
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdef
import jaxdef.loading.saved  # It imports every class that a checkpoint may hold.
from jaxdef.adapters.checkpoints import read_checkpoint
from jaxdef.cli import COMMANDS, main
from jaxdef.models.network import Blueprint

FIXTURES = Path(__file__).parent / "fixtures"


def parameters(function):
    position = 0
    for parameter in inspect.signature(function).parameters.values():
        place = "*" if parameter.kind is parameter.KEYWORD_ONLY else position
        position += place != "*"  # A new keyword must not move `**options`.
        yield f"{place}:{parameter.name}" + "?" * (parameter.default is not parameter.empty)


def public_surface():
    """A line for each public name, member and parameter."""
    found = {}
    for module in (jaxdef, *(getattr(jaxdef, name) for name in jaxdef._MODULES)):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in list(found.items()):
        if inspect.isclass(value) and not issubclass(value, Exception):
            members = (x for x in dir(value) if not x.startswith("_") and not hasattr(tuple, x))
            found |= {f"{name}.{member}": getattr(value, member) for member in members}
    for name, value in found.items():
        described = callable(value) and value not in (jaxdef.InputError, jaxdef.EvaluationWarning)
        names = [x for x in parameters(value) if ":_" not in x] if described else []
        yield " ".join([name, *names])


def flags_of(command, capsys):
    """The flags that the parser lists in its help. Those that may be left out end in `?`."""
    with pytest.raises(SystemExit):
        main([command, "--help"])
    _, *parts = re.split(r"^(?:│ |  )(--[a-z][a-z-]*)", capsys.readouterr().out, flags=re.MULTILINE)
    helps = zip(parts[::2], parts[1::2], strict=True)
    return [flag if "(required)" in text else f"{flag}?" for flag, text in helps]


def assert_only_optional_additions(released_lines, lines):
    """Each line is a name and its arguments. Record additions in the fixture when released."""
    now = {name: set(arguments) for name, *arguments in map(str.split, lines)}
    for line in released_lines:
        name, *released = line.split()
        # An argument that was required may have gained a default.
        assert name in now and all({x, f"{x}?"} & now[name] for x in released), line
        assert all(added.endswith("?") for added in now[name] - set(released)), line


def test_the_released_interface_is_still_there():
    released = (FIXTURES / "public-interface.txt").read_text().splitlines()
    assert_only_optional_additions(released, public_surface())


def test_the_released_commands_still_take_their_flags(capsys):
    released = (FIXTURES / "command-flags.txt").read_text().splitlines()
    names = [command.__name__ for command in COMMANDS]
    assert_only_optional_additions(released, [" ".join([x, *flags_of(x, capsys)]) for x in names])


def test_a_version_1_checkpoint_opens_and_gives_the_same_verdicts():
    expected = np.load(FIXTURES / "checkpoint-v1-verdicts.npz")
    verdict = jaxdef.predict(jaxdef.load(FIXTURES / "checkpoint-v1"), expected["images"])
    np.testing.assert_array_equal(verdict.label, expected["label"])
    np.testing.assert_allclose(verdict.scores, expected["scores"], atol=1e-3)


@pytest.mark.parametrize("name", ["first-detector-v1", "detectors-v1"])
def test_saved_detectors_open_and_give_the_same_scores(name):
    expected = np.load(FIXTURES / f"{name}-verdicts.npz")
    verdict = jaxdef.predict(jaxdef.load(FIXTURES / name), expected["images"])
    np.testing.assert_allclose(verdict.margins, expected["margins"], rtol=1e-2, atol=1e-2)


def test_a_version_1_run_folder_opens_whole(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    main(["report", str(folder)])
    assert "buzz-4" in capsys.readouterr().out
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 4 and "frd-base-pha" in page


def test_a_version_3_run_folder_keeps_its_figure_inconclusive():
    results = jaxdef.Results.load(FIXTURES / "run-v3")
    assert (results.inconclusive[0].attack, results.inconclusive[0].value) == ("auto", 0.625)
    assert all(row.metric != "correct_rate" for row in results.rows)
    assert "inconclusive (62.5%)" in str(results)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "runs-v1", tmp_path / "runs"))


def test_version_1_runs_of_each_command_are_compared(runs, capsys):
    main(["report", "train", "evaluate", "auto"])
    assert "short-apgd-ce" in capsys.readouterr().out
    assert "[19.3, 68.0]" in Path("comparison.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["evaluate", "tallied"])
def test_an_earlier_releases_stages_are_computed_again_and_its_examples_stay(runs, name):
    examples = Path(name, "adversarial/pgd.npz").read_bytes()
    stages = [*Path(name).glob("stages/*")]
    flags = f"--attacks pgd --norm linf --eps 0.1 --out {name}"
    main(f"evaluate --model train --data data.npz {flags}".split())
    assert not json.loads(Path(name, "run.json").read_text())["stages"]["pgd"]["reused"]
    assert examples in [x.read_bytes() for x in Path(name).rglob("*.npz")]
    assert stages and all(x.exists() for x in stages)


def test_the_other_kinds_of_version_1_stage_open(runs):
    outcome, _ = read_checkpoint(next(Path("auto/stages").glob("auto-*")))
    np.testing.assert_array_equal(outcome.x_adv, np.load("auto/adversarial/auto.npz")["x_adv"])
    assert outcome.passes[0] == ("short-apgd-ce", 12, 7) and outcome.sweep.shape == (5, 5)
    (substitute, triples, flow), _ = read_checkpoint(FIXTURES / "stages-v1")
    assert substitute.queries == 96 and triples.adversarial.shape[1:] == (8, 8, 1)
    test, attack = jaxdef.load_data("data.npz").test, jaxdef.attacks.CGAttack(flow=flow, queries=40)
    found = jaxdef.run(attack, substitute.network, test.pixels, test.labels, jaxdef.Linf(0.3))
    assert (found.success & (found.clean_prediction == found.label)).any()


def layers_digest(arch):
    blueprint = Blueprint(arch, (32, 32, 3), 10)
    image = np.zeros((1, 32, 32, 3), np.float32)
    variables = jax.eval_shape(blueprint.module(train=False).init, jax.random.key(0), image)
    shapes = jax.tree.map(lambda x: x.shape, variables)
    return hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()[:16]


def test_each_architecture_keeps_the_weights_that_its_checkpoints_hold():
    released = json.loads((FIXTURES / "architectures.json").read_text())
    assert {arch: layers_digest(arch) for arch in released} == released
