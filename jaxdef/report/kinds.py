"""Kinds of run."""

from jaxdef.report.tables import headline_tables

__all__ = ["headline_tables"]
