"""Text."""

from jaxdef.report.cells import radius_text

__all__ = ["radius_text"]
