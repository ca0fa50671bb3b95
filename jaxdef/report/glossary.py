"""Definitions of the terms in tables and plots, so that a page can be read without the docs."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxdef.report.table import Table

_MEASURES = {
    "abstained": "the model refused to answer, which never counts as the attacker's success",
    "success": "the attacker's goal was met, on images that were wrong from the start too",
    "inconclusive": "the attack proved too weak, so what it left is not robust accuracy",
    "L∞": "the largest change to any pixel value, on pixels in [0, 1]",
    "L2": "the Euclidean length of the change",
    "L0": "the number of pixels that change",
    "L1": "the sum of the absolute changes",
}
THREAT_MODELS = {
    "white-box": "the attacker has the model and its gradients",
    "adaptive": "the attack is fitted to the defense's own design",
    "score-based": "the attacker only queries the model, and sees its scores",
    "boundary": "the attacker only queries the model, and sees only its labels",
    "pure": "examples are made on another network and transferred, with no queries",
    "mixed": "the attacker both queries the model and uses another network",
}
_ATTACKS = {
    "fgsm": "one gradient step of the whole radius",
    "bim": "repeated gradient steps from the image",
    "pgd": "projected gradient steps from a random start",
    "mim": "gradient steps with momentum",
    "apgd": "gradient steps that tune their own size, on cross-entropy (ce) or aimed at each "
    "likely class (t)",
    "cw": "Carlini and Wagner's search for the least L2 change",
    "ead": "a search for the least change in a mix of L1 and L2",
    "deepfool": "steps to the nearest linearised boundary",
    "taig": "a transfer attack on integrated gradients",
    "past-gates": "gradient steps on a copy of the defense, which aim well past its gates",
    "square": "a random search that needs scores",
    "cg": "a search that needs scores, guided by other networks",
    "hsja": "HopSkipJump, which needs only labels",
    "rays": "RayS, which needs only labels",
    "adba": "ADBA, a search over signs that needs only labels",
    "far-side": "a walk along the far side of a zone of abstentions, which needs only labels",
    "ttba": "TtBA, a walk along the boundary in L2 that needs only labels",
    "drift": "a search for random models, by labels or by scores (score-drift)",
    "repeated": "a query attack that repeats the queries whose answers may be due to chance",
    "bidirectional": "a score-based search that reverses direction where the scores mislead",
    "oars": "Square, with queries far enough apart to pass a defense that remembers them",
    "blinded": "a query attack under noise, to pass a defense that remembers queries",
    "prior": "a search that needs scores, along other networks' gradients",
    "bsr": "a transfer attack on copies whose blocks are shuffled and rotated",
    "di": "a transfer attack on resized copies",
    "ti": "a transfer attack on blurred gradients",
    "vmi": "a transfer attack on gradients corrected by their neighbours'",
    "fmn": "a search for the least change, within a radius that shrinks and grows",
    "fab": "a search for the least change, by projections onto the linearised boundary",
    "autoattack": "Croce and Hein's standard suite of attacks, with its fixed budgets",
    "anneal": "gradient steps on a softened model, from many starts",
    "sparse-pgd": "gradient steps on a few pixels, and then swaps that the gradient guides",
    "sparse-rs": "Sparse-RS, a random search over a few pixels that needs scores",
    "patch-pgd": "gradient steps on a patch, at many places",
    "patch-rs": "Sparse-RS for patches, a random search that needs scores",
    "prune": "a search that restores the pixels of an example, and needs only labels",
    "auto": "a cascade of attacks that fits itself to the model",
    "adaptive": "a gradient attack that allows for random draws, hard steps or abstention",
    "cascade": "several attacks in turn, each on the images that are still unbroken",
    "eot": "gradients averaged over the model's random draws",
    "bpda": "surrogate gradients for its hard steps",
}
# Built-in attacks that share another's definition.
_FAMILIES = {"apgd-ce": "apgd", "apgd-t": "apgd", "score-drift": "drift"}


@dataclasses.dataclass(frozen=True)
class Terms:
    """The terms that a kind of run adds to the glossary, each with its definition.

    Attributes:
        metrics: Its own measures and their symbols.
        threat_models: Its own threat models.
        subjects: Its built-in defenses or detectors, and the parts of their names.
        symbols: Terms that are also defined when only another definition mentions them.
        note_keywords: A table's note is searched for terms only if it holds one of these. Other
            notes explain their own terms.
    """

    metrics: Mapping[str, str] = dataclasses.field(default_factory=dict)
    threat_models: Mapping[str, str] = dataclasses.field(default_factory=dict)
    subjects: Mapping[str, str] = dataclasses.field(default_factory=dict)
    symbols: Sequence[str] = ()
    note_keywords: Sequence[str] = ()


class UserName(NamedTuple):
    """A name that a user chose. No word in it is defined, since "pgd" may be a model's name."""

    name: str
    attack_kind: str | None = None
    """The built-in attack that it stands for, if any. The name then gets that definition."""


def _words_in(text: str, words: Iterable[str]) -> list[str]:
    return [word for word in words if re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text)]


def _meanings(names: Iterable[UserName]) -> dict[str, str | None]:
    """Each name's definition, or None if it has none or stands for two different things."""
    meanings: dict[str, str | None] = {}
    for name, kind in names:
        meaning = _ATTACKS.get(_FAMILIES.get(kind, kind)) if kind else None
        meanings[name] = meaning if meanings.get(name, meaning) == meaning else None
    return meanings


class Glossary:
    """Finds and defines jaxdef's own terms in the text of a report.

    Args:
        terms: Those of the kinds of run that may appear, beyond the general ones in this module.
        user_names: The names that users chose.
        threat_models: Those that the rows name. An unknown one is treated as a user's name.
    """

    def __init__(
        self,
        terms: Sequence[Terms],
        user_names: Iterable[UserName],
        threat_models: Iterable[str] = (),
    ) -> None:
        known_threat_models = dict(THREAT_MODELS)
        metrics: dict[str, str] = {}
        subjects: dict[str, str] = {}
        for added in terms:
            known_threat_models.update(added.threat_models)
            metrics.update(added.metrics)
            subjects.update(added.subjects)
        # Definitions are shown in this order. A word that is also an attack keeps its first one.
        self._definitions = metrics | _MEASURES | known_threat_models | subjects
        for word, meaning in _ATTACKS.items():
            self._definitions.setdefault(word, meaning)
        self._symbols = [symbol for added in terms for symbol in added.symbols]
        self._note_keywords = [word for added in terms for word in added.note_keywords]

        unknown = [x for x in threat_models if not set(x.split("+")) <= known_threat_models.keys()]
        self._user_names = _meanings([*user_names, *map(UserName, unknown)])
        longest_first = sorted(filter(None, self._user_names), key=len, reverse=True)
        any_name = "|".join(map(re.escape, longest_first)) or "(?!)"  # The latter never matches.
        self._user_name = re.compile(rf"(?<![\w-])(?:{any_name})(?![\w-])")

    def definitions(self, text: str) -> list[tuple[str, str]]:
        """The terms in a text, each with its definition."""
        found = _words_in(self._user_name.sub(" ", text), self._definitions)
        found += _words_in(" ".join(self._definitions[word] for word in found), self._symbols)
        entries = {word: meaning for word, meaning in self._definitions.items() if word in found}
        named = [(name, self._user_names[name]) for name in self._user_name.findall(text)]
        defined = [(name, meaning) for name, meaning in named if meaning]
        return list(dict.fromkeys([*entries.items(), *defined]))

    def table_definitions(self, table: Table) -> list[tuple[str, str]]:
        """The terms in a table, each with its definition."""
        header = [heading for heading in table.header if heading not in table.csv_only]
        parts = [" ".join(header), " ".join(cell for row in table.rows for cell in row)]
        if any(keyword in table.note for keyword in self._note_keywords):
            parts.append(table.note)
        return self.definitions("\n".join(parts))
