"""The Python examples in the README and the manual run, and show what their pages say.

The blocks marked `python` on a page run in order, as one program. A fragment that cannot run by
itself is marked `py`.
"""

import re
from pathlib import Path

import numpy as np
import pytest

import jaxdef

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(autouse=True)
def _folder_after_the_tutorial(tmp_path, monkeypatch, network):
    """The pages load the network that the tutorial's first command saves."""
    monkeypatch.chdir(tmp_path)
    jaxdef.save("runs/net", network)


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_page(page):
    """The names that the page's examples define."""
    names = {"__name__": "example"}
    for block in python_blocks(page):
        exec(block, names)
    return names


@pytest.mark.slow
def test_the_readme_example_is_short_and_buzz_abstains_in_it():
    (example,) = python_blocks("README.md")
    assert len(example.splitlines()) <= 15
    outcome = run_page("README.md")["outcome"]
    assert outcome.success.any() and (outcome.clean_prediction == jaxdef.ABSTAIN).any()


@pytest.mark.parametrize("page", ["install", "data", "models", "compression"])
def test_the_short_examples_run(page):
    assert "jaxdef" in run_page(f"docs/{page}.md")


def test_shifted_labels_are_refused(capsys):
    run_page("docs/checks.md")
    assert "--classes FILE" in capsys.readouterr().out


@pytest.mark.slow
def test_the_tutorials_defense_helps_against_transfer():
    names = run_page("docs/tutorial.md")
    assert names["defended"].wrong.mean() < names["plain"].wrong.mean()
    assert Path("runs/tutorial/report.html").exists()


@pytest.mark.slow
def test_the_grid_is_tabulated_saved_and_loaded():
    names = run_page("docs/evaluate.md")
    assert len(names["worst"].rows) == 4 and Path("tables/radii.tex").exists()
    assert names["results"].rows and names["area"].low > 0.5


@pytest.mark.slow
def test_a_model_passes_against_itself():
    assert [x["status"] for x in run_page("docs/gate.md")["new"].gate.checks] == ["passed"] * 2


@pytest.mark.slow
def test_accuracy_falls_as_the_radius_grows():
    near, far = run_page("docs/attacks.md")["outcome"].accuracy_at([0, 16 / 255])
    assert near > far


@pytest.mark.slow
def test_auto_sees_through_rounding():
    names = run_page("docs/adaptive.md")
    assert names["adapted"].correct.mean() + 0.3 < names["naive"].correct.mean()
    assert [name for name, *_ in names["outcome"].passes] == ["pgd", "square"]


@pytest.mark.slow
def test_a_run_folder_and_a_checkpoint_are_read_back():
    names = run_page("docs/runs.md")
    assert names["examples"]["success"].any() and isinstance(names["defense"], jaxdef.Defense)


@pytest.mark.slow
def test_a_module_trains_and_perturb_uses_the_whole_radius():
    names = run_page("docs/training.md")
    assert isinstance(names["trained"], jaxdef.Defense)
    assert np.abs(names["examples"] - names["images"]).max() == pytest.approx(0.1, abs=1e-6)


@pytest.mark.slow
def test_the_fitted_guard_rejects_most_examples():
    names = run_page("docs/detectors.md")
    labels = jaxdef.predict(names["guard"], names["examples"]).label
    assert (labels == jaxdef.ABSTAIN).mean() > 0.5


@pytest.mark.slow
def test_an_own_defense_is_ranked_under_an_own_attack():
    results = run_page("docs/extending.md")["results"]
    assert results.select(subject="cautious", attack="mim-l2").rows
