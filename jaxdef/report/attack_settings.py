"""What a run records about its attacks."""

from jaxdef.report.entries import check_attacks as attack_settings
from jaxdef.report.entries import count_queries

__all__ = ["attack_settings", "count_queries"]
