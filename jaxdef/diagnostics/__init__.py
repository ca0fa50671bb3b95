"""What the checks find, as typed data that becomes text only when it is shown.

`kinds` lists every kind with its wording and its handling. The modules beside it draw conclusions
from arrays alone. The checks that must run the model are in `jaxdef.engine.checks`.
"""

from jaxdef.diagnostics.diagnostic import (
    Diagnostic,
    RefusalError,
    allowed_kinds,
    allowing,
    enforce,
    merged,
)

__all__ = ["Diagnostic", "RefusalError", "allowed_kinds", "allowing", "enforce", "merged"]
