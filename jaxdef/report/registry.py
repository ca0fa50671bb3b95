"""Where packages above `report` announce their own kinds of run.

`Results.load` must show any run folder's tables, though `report` cannot import the studies that
define some of them. So `jaxdef/__init__.py` registers a function that returns the studies' kinds.
It is called only when one of them is needed, and this module imports nothing else, so that
`import jaxdef` stays quick.
"""

from collections.abc import Callable, Mapping
from typing import Any

KindLoader = Callable[[], Mapping[str, Any]]
"""Returns a `jaxdef.report.run_kind.RunKind` for each of some commands."""

loaders: list[KindLoader] = []


def register_kinds(loader: KindLoader) -> None:
    """Add kinds of run to those that `report` defines itself."""
    loaders.append(loader)
