"""`Diagnostic`: one finding of a check, which jaxdef corrects, refuses or warns about.

The checks themselves are in `jaxdef.diagnostics`, and their texts in `diagnostic_kinds`.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from jaxdef.core.diagnostic_kinds import KINDS
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree


class Diagnostic(Pytree, saved_as="diagnostic"):
    """What a check found about a model, its data or a search. `str` gives it as sentences.

    Args:
        kind: its name in docs/checks.md, such as `masked-gradient`.
        counts: numbers of images, by name. Those of several chunks of the data are added up.
        facts: the other values that its text names.
        handling: `corrected` if jaxdef got the right figure all the same, `refused` if the figure
            would be wrong, `inconclusive` if the attack was too weak for it to be robust accuracy,
            and `warned` if none of that can be known. By default, the kind's own.
        about: the attack or model that it concerns, if there are several.

    Example:
        >>> outcome = jaxdef.judge(model, images, 0 * labels, images, jaxdef.Linf(0.1))
        >>> found = outcome.diagnostics[-1]
        >>> found.kind, found.counts, found.handling
        ('one-class', {'checked': 16}, 'warned')
        >>> str(found) == outcome.warnings[-1]
        True
    """

    kind: str
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    facts: Mapping[str, str | float] = dataclasses.field(default_factory=dict)
    handling: str = ""
    about: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "counts", {name: int(x) for name, x in self.counts.items()})
        if not self.handling:
            object.__setattr__(self, "handling", KINDS[self.kind].handling)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Diagnostic) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.kind, self.handling, self.about))

    @property
    def remedy(self) -> str:
        """What the user can do about it or, if it was corrected, what jaxdef did."""
        kind = KINDS[self.kind]
        text = kind.correction if self.handling == "corrected" else kind.remedy
        return text.format(**self.counts, **self.facts)

    def __str__(self) -> str:
        cause = KINDS[self.kind].cause.format(**self.counts, **self.facts)
        text = f"{cause} {self.remedy}"
        if self.handling == "inconclusive":
            text = f"Inconclusive. {text} To accept the figure as it is, pass --allow {self.kind}."
        return f"{self.about}: {text}" if self.about else text

    def _within(self, name: str) -> "Diagnostic":
        """The same finding, as one about the attack or model `name`."""
        return self.replace(about=f"{name}: {self.about}" if self.about else name)


class RefusalError(InputError):
    """A figure would be wrong, and so is not given. In a grid, only its own cells are withheld."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic

    def __str__(self) -> str:
        if not KINDS[self.diagnostic.kind].allowable:
            return str(self.diagnostic)
        return f"{self.diagnostic} If this is meant, pass --allow {self.diagnostic.kind}."


def allowed_kinds(names: str | Iterable[str]) -> frozenset[str]:
    """The kinds that a user passed as `allow`. One that cannot be allowed is refused."""
    kinds = frozenset([names] if isinstance(names, str) else names)
    known = [name for name, kind in KINDS.items() if kind.allowable]
    unknown = sorted(map(repr, kinds.difference(known)))
    if unknown:
        raise InputError(f"{unknown[0]} cannot be allowed; choose from {', '.join(known)}")
    return kinds


def allowing(diagnostics: Iterable[Diagnostic], allow: Collection[str]) -> list[Diagnostic]:
    """The diagnostics, with a plain warning in place of each one that the user has allowed."""
    return [x.replace(handling="warned") if x.kind in allow else x for x in diagnostics]


def enforce(diagnostics: Iterable[Diagnostic], allow: Collection[str] = ()) -> list[Diagnostic]:
    """Raise the first refusal that is not allowed. If there is none, return the diagnostics."""
    remaining = allowing(diagnostics, allow)
    for diagnostic in remaining:
        if diagnostic.handling == "refused":
            raise RefusalError(diagnostic)
    return remaining


def merged(diagnostics: Iterable[Diagnostic], totals: Mapping[str, int]) -> list[Diagnostic]:
    """Join the diagnostics of several chunks, by adding the counts of those that are alike.

    A chunk in which nothing was found has no diagnostic, so its images would be missing from a
    denominator. `totals` gives such counts for all the chunks together.
    """
    sums: dict[Diagnostic, Counter[str]] = defaultdict(Counter)
    for diagnostic in diagnostics:
        sums[diagnostic.replace(counts={})].update(diagnostic.counts)
    return [
        diagnostic.replace(counts={name: totals.get(name, x) for name, x in counts.items()})
        for diagnostic, counts in sums.items()
    ]
