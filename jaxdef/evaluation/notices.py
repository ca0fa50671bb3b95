"""A grid's diagnostics as text, each shown once and as soon as it is found."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from jaxdef.core.diagnostic import Diagnostic, RefusalError
from jaxdef.core.warnings import show
from jaxdef.evaluation.attacking import Evaluation
from jaxdef.evaluation.pairs import Pair
from jaxdef.storage.runs.rows import subject_name


def withheld_entries(evaluation: Evaluation) -> list[dict[str, str]]:
    """As `Results.withheld` lists them."""
    subject = subject_name(evaluation.model.name)
    return [
        {"subject": subject, "threat": pair.threat_name, "attack": pair.name}
        | {"kind": refusal.kind, "reason": str(refusal)}
        for pair, refusal in evaluation.withheld.items()
    ]


class Notices:
    """In a grid of several cells, each text begins with the model or the cell that it is about."""

    def __init__(self, announce: Callable[[list[str]], None], is_single: bool) -> None:
        self.announce, self._is_single = announce, is_single
        self._first_texts: dict[tuple[object, ...], str] = {}

    def check_model(self, evaluation: Evaluation, notes: Iterable[Diagnostic | str]) -> list[str]:
        prefix = "" if self._is_single else f"{subject_name(evaluation.model.name)}: "
        return [f"{prefix}{note}" for note in notes]

    def check_setup(self, evaluation: Evaluation) -> list[str]:
        if not evaluation.pairs:
            return []
        return self.check_model(evaluation, [*evaluation.warnings, *evaluation.diagnostics])

    def check_withheld(self, evaluation: Evaluation) -> list[str]:
        """A text for each refusal, which names the figures that it withholds."""
        places = defaultdict(list)
        for pair, refusal in evaluation.withheld.items():
            places[refusal].append(f"{pair.name} at {pair.threat_name}")
        texts = (f"Withheld: {', '.join(y)}. {RefusalError(x)}" for x, y in places.items())
        return self.check_model(evaluation, texts)

    def _check_pair(
        self, evaluation: Evaluation, pair: Pair, diagnostics: Iterable[Diagnostic]
    ) -> list[str]:
        """What chunk after chunk finds again keeps its first text, and so is not shown again."""
        cell = f"{subject_name(evaluation.model.name)} at {pair.threat_name}"
        texts = []
        for found in (x for x in diagnostics if x not in evaluation.diagnostics):
            text = str(found._within(pair.name if self._is_single else f"{cell}: {pair.name}"))
            place = cell, pair.name, found.kind, found.about
            texts.append(self._first_texts.setdefault(place, text))
        return texts

    def during(self, evaluation: Evaluation, pair: Pair, diagnostics: Iterable[Diagnostic]) -> None:
        """Python's warnings are held back inside a stage, so these can only be printed."""
        show(self._check_pair(evaluation, pair, diagnostics))

    def after(self, evaluation: Evaluation, pair: Pair, diagnostics: Iterable[Diagnostic]) -> None:
        self.announce(self._check_pair(evaluation, pair, diagnostics))
