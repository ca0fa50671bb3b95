import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_readme_example_is_short_and_buzz_abstains_in_it():
    (example,), names = python_blocks("README.md"), {}
    assert len(example.splitlines()) <= 15
    exec(example, names)
    outcome = names["outcome"]
    assert outcome.success.any() and (outcome.clean_prediction == -1).any()


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("docs/attacks.md", "RandomCorners"),
        ("docs/training.md", "zones"),
        ("docs/detectors.md", "guard"),
    ],
)
def test_the_manuals_examples_run(page, name):
    (example,), names = python_blocks(page), {"__name__": "example"}
    exec(example, names)
    assert name in names
