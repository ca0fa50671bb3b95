"""Fixtures that make whole commands quicker. Each folder that runs commands imports them."""

import pytest

from jaxdef.storage.runs.publish import Publisher


@pytest.fixture
def with_report():
    """Request this in a test that looks at `report.html` or at the files in `report/`."""


@pytest.fixture(autouse=True)
def no_report_unless_requested(request, monkeypatch):
    """Drawing the report's figures takes longer than a small evaluation does."""
    if "with_report" not in request.fixturenames:
        monkeypatch.setattr(Publisher, "_write_report", lambda *_: None)
