"""Each built-in attack's name stands wherever a user would look for it."""

import inspect
import re
from pathlib import Path

import pytest

from jaxdef import attacks
from jaxdef.cli.evaluate import AttackFlags
from jaxdef.report.glossary import Glossary, UserName

DOCS = Path(__file__).parents[2] / "docs"
# A cascade has no name on the command line.
NAMES = [getattr(attacks, name)._saved_name for name in attacks.__all__ if name != "Cascade"]


@pytest.mark.parametrize("name", NAMES)
def test_the_help_the_report_and_the_manual_name_each_attack(name):
    assert name in re.findall(r"[\w-]+", inspect.getsource(AttackFlags))
    assert Glossary([], [UserName("mine", name)]).definitions("mine")
    assert any(f"`{name}`" in (DOCS / page).read_text() for page in ("attacks.md", "adaptive.md"))
