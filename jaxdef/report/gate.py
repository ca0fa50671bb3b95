"""A gate's verdict, as `run.json` stores it and `Results.gate` gives it.

`jaxdef.evaluation.gate` reaches the verdict, and words its reasons.
"""

import dataclasses
from typing import Any, Literal

Status = Literal["passed", "failed", "inconclusive"]


@dataclasses.dataclass(frozen=True, repr=False)
class Gate:
    """Whether an evaluation met its `min_accuracy` and its `baseline`. It is true if it passed.

    Attributes:
        checks: One for each requirement on each model and threat. Each has the `kind` of
            requirement, the `model`, the `threat`, a `status`, the `reason` as a sentence, and the
            figures behind it.
        caveats: Sentences on why a pass shows less than it seems to.
    """

    checks: list[dict[str, Any]]
    caveats: list[str]

    @property
    def status(self) -> Status:
        """`failed` if any check failed, and `passed` only if all of them passed."""
        statuses = {check["status"] for check in self.checks}
        if "failed" in statuses:
            return "failed"
        return "passed" if statuses == {"passed"} else "inconclusive"

    def __bool__(self) -> bool:
        return self.status == "passed"

    def lines(self) -> list[str]:
        """The verdict, each check with its reason, and the caveats."""
        return [
            f"Gate: {self.status}.",
            *(f"{check['status'].capitalize()}: {check['reason']}" for check in self.checks),
            *(f"Caution: {caveat}" for caveat in self.caveats),
        ]

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def gate_in(details: dict[str, Any]) -> Gate | None:
    """The verdict among a run's details, if the run had a gate."""
    stored = details.get("gate")
    return Gate(stored["checks"], stored["caveats"]) if stored else None
