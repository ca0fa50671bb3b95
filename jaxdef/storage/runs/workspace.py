"""Moved to `jaxdef.report.workspace`."""

from jaxdef.core.compilation_cache import cache_compilations
from jaxdef.report.workspace import Workspace, describe, open_stages, quiet_workspace, workspace

__all__ = [
    "Workspace",
    "cache_compilations",
    "describe",
    "open_stages",
    "quiet_workspace",
    "workspace",
]
