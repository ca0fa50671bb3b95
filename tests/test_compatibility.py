"""What has been released stays: public names and signatures, and the formats on disk."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxdef
from jaxdef.cli import COMMANDS, main

FIXTURES = Path(__file__).parent / "fixtures"


def parameters(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "*" if parameter.kind is parameter.KEYWORD_ONLY else position
        yield f"{place}:{parameter.name}" + "?" * (parameter.default is not parameter.empty)


def public_surface():
    """A line for each public name, member and parameter."""
    found = {f"command {command.__name__}": command for command in COMMANDS}
    for module in (jaxdef, jaxdef.attacks, jaxdef.defenses, jaxdef.detectors, jaxdef.testing):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in list(found.items()):
        if inspect.isclass(value) and not issubclass(value, Exception):
            members = (x for x in dir(value) if not x.startswith("_") and not hasattr(tuple, x))
            found |= {f"{name}.{member}": getattr(value, member) for member in members}
    for name, value in found.items():
        described = callable(value) and value not in (jaxdef.InputError, jaxdef.EvaluationWarning)
        names = [x for x in parameters(value) if ":_" not in x] if described else []
        yield " ".join([name, *names])


def test_the_released_interface_is_still_there():
    """Additions are fine. Record them in the fixture when they are released."""
    now = {
        (words := line.replace("command ", "command-").split())[0]: set(words[1:])
        for line in public_surface()
    }
    for line in (FIXTURES / "public-interface.txt").read_text().splitlines():
        name, *released = line.replace("command ", "command-").split()
        assert name in now and set(released) <= now[name], line
        assert all(added.endswith("?") for added in now[name] - set(released)), line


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
