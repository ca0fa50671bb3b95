"""Combining the names of threat models, for a worst case over several attacks.

A threat model says what the attacker is given; see `Attack.threat_model`. It is not a `Threat`,
which says how far an image may move.
"""

from collections.abc import Iterable

# Each attacker has all that those before it have.
_BY_STRENGTH = "boundary", "score-based", "white-box", "adaptive"


def strongest(threat_models: Iterable[str]) -> str:
    """The threat model of several attacks together.

    Transferred examples (`pure`) beside queries make it `mixed`. A name of the user's
    own cannot be ranked, so it is joined on with a plus sign.
    """
    names = {part for name in threat_models for part in name.split("+")}
    ranked = [name for name in _BY_STRENGTH if name in names][-1:]
    if names & {"pure", "mixed"} and not names & {"white-box", "adaptive"}:
        ranked = ["mixed" if ranked or "mixed" in names else "pure"]
    return "+".join([*ranked, *sorted(names - {*_BY_STRENGTH, "pure", "mixed"})])
