"""Turns an evaluation's diagnostics into warnings, and shows each as soon as it is found."""

from collections.abc import Callable, Iterable

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.evaluation.attack_threat_pairs import Pair
from jaxdef.evaluation.layout import Layout

Announce = Callable[[list[str]], None]
"""Shows those of some warnings that it has not shown before."""


class WarningLog:
    """Words each warning so that it names what it is about, and is the same text each time."""

    def __init__(self, announce: Announce, layout: Layout) -> None:
        self.announce, self._layout = announce, layout
        self._first_texts: dict[tuple[str, str, str], str] = {}

    def model_texts(self, subject: str, notes: Iterable[Diagnostic | str]) -> list[str]:
        """The warnings for these notes about a model."""
        return [f"{self._layout.model_prefix(subject)}{note}" for note in notes]

    def attack_texts(
        self, subject: str, pair: Pair, diagnostics: Iterable[Diagnostic]
    ) -> list[str]:
        """The warnings for what an attack found on one chunk.

        Later chunks often find the same with other counts. They get the first chunk's text, so
        that `announce` does not show it again.
        """
        label, texts = self._layout.attack_label(subject, pair), []
        for found in diagnostics:
            text = str(found._within(label))
            texts.append(self._first_texts.setdefault((label, found.kind, found.about), text))
        return texts
