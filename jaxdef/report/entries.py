"""Moved to `jaxdef.report.attack_settings`."""

from jaxdef.report.attack_settings import count_queries

__all__ = ["count_queries"]
