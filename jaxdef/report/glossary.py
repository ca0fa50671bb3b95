"""The words and symbols of the tables, so that a page can be read without the docs."""

import re
from collections.abc import Iterable

from jaxdef.report.entries import is_users
from jaxdef.report.results import subject_name
from jaxdef.storage.runs.folder import Run

THREAT_MODELS = {
    "white-box": "the attacker has the model and its gradients",
    "adaptive": "the attack is fitted to the defense's own design",
    "score-based": "the attacker only queries the model, and sees its scores",
    "boundary": "the attacker only queries the model, and sees only its labels",
    "own-buzz": "examples come from the attacker's own BUZZ, which has other secrets",
    "own-anchored": "examples come from the attacker's own anchored BUZZ",
    "pure": "examples are made on another network and transferred, with no queries",
    "mixed": "the attacker both queries the model and uses another network",
    "sm-nt": "examples come from a single other network, normally trained",
    "sm-at": "examples come from a single other network, adversarially trained",
    "em-nt": "examples come from an ensemble of normally trained networks",
    "em-at": "examples come from an ensemble of adversarially trained networks",
}
_TERMS = {
    "δ": "p − p_d·β, the accuracy lost to the defense and the attack together; lower is better",
    "β": "the share of correctly classified images on which an attack fails",
    "γ": "p − p_d, the clean accuracy lost to the defense alone",
    "p": "the undefended network's clean accuracy",
    "p_d": "the defense's clean accuracy",
    "AUC": "the chance that an adversarial image scores as more suspect than a normal one; 0.5 is "
    "guessing",
    "abstained": "the model refused to answer, which never counts as the attacker's success",
    "success": "the attacker's goal was met, on images that were wrong from the start too",
    "L∞": "the largest change to any pixel value, on pixels in [0, 1]",
    "L2": "the Euclidean length of the change",
    "L1": "the sum of the absolute changes",
    **THREAT_MODELS,
    "vanilla": "the undefended network",
    "vanillat": "the undefended network, abstaining below the given confidence",
    "buzz": "networks behind secret transforms, abstaining unless enough agree (buzz-8 needs all "
    "eight)",
    "liu": "two different networks that must agree",
    "adp": "an ensemble trained for diversity",
    "xie": "random resizing and padding",
    "madry": "adversarial training with PGD",
    "tramer": "adversarial training on other networks' examples",
    "muldef": "a random choice among several networks",
    "bart": "a random series of image transforms",
    "odds": "a test of how the logits move under noise",
    "lid": "local intrinsic dimensionality of hidden features",
    "mahalanobis": "hidden features' distance from the class means",
    "sid": "disagreement with a network that sees wavelet-smoothed images",
    "kd-bu": "kernel density and Bayesian uncertainty",
    "magnet": "an autoencoder's reconstruction error",
    "prd": "compares an image's features with those of its reconstruction by a VAE",
    "frd": "does so after reconstructing the amplitude (amp), the phase (pha) or both (joint)",
    "mrd": "jaxdef's own detector, on the layers' change under a blur, logits and spectrum",
    "control": "the same features with no reconstruction",
    "base": "features come from the attacked network",
    "online": "features come from a separate network",
    "VAE": "a variational autoencoder",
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
    "square": "a random search that needs scores",
    "cg": "a search that needs scores, guided by other networks",
    "hsja": "HopSkipJump, which needs only labels",
    "rays": "RayS, which needs only labels",
    "adba": "ADBA, a search over signs that needs only labels",
    "ttba": "TtBA, a walk along the boundary in L2 that needs only labels",
    "drift": "a search for random models, by labels or by scores (score-drift)",
    "repeated": "a query attack that repeats the queries whose answers may be luck",
    "bidirectional": "a score-based search that turns round where the scores mislead",
    "oars": "Square, with queries far enough apart to pass a defense that remembers them",
    "blinded": "a query attack under noise, to pass a defense that remembers queries",
    "prior": "a search that needs scores, along other networks' gradients",
    "bsr": "a transfer attack on copies whose blocks are shuffled and rotated",
    "di": "a transfer attack on resized copies",
    "ti": "a transfer attack on blurred gradients",
    "vmi": "a transfer attack on gradients corrected by their neighbours'",
    "fmn": "a search for the least change, within a radius that shrinks and grows",
    "anneal": "gradient steps on a softened model, from many starts",
    "auto": "a cascade of attacks that fits itself to the model",
    "adaptive": "a gradient attack that allows for random draws, hard steps or abstention",
    "cascade": "several attacks in turn, each on the images that are still unbroken",
    "eot": "gradients averaged over the model's random draws",
    "bpda": "surrogate gradients for its hard steps",
}
# The built-in attacks that share an entry.
_FAMILIES = {"apgd-ce": "apgd", "apgd-t": "apgd", "score-drift": "drift"}
_WORDS = _TERMS | {word: meaning for word, meaning in _ATTACKS.items() if word not in _TERMS}

Names = dict[str, str | None]
"""Names that the user chose, each with its meaning if jaxdef knows what is behind it."""


def _add(names: Names, name: str, kind: str | None = None) -> None:
    """A name that stands for two different things gets no meaning."""
    meaning = _ATTACKS.get(_FAMILIES.get(kind, kind)) if kind else None
    names[name] = meaning if names.get(name, meaning) == meaning else None


def _add_evaluation(names: Names, settings: dict, details: dict) -> None:
    kinds = settings.get("attack_kinds", {})  # Older runs do not say, and get no meanings.
    for name in settings["model"], subject_name(settings["model"]), settings.get("threat", ""):
        _add(names, name)
    for name in settings["attacks"]:
        _add(names, name, kinds.get(name))
    for name in details.get("apart_queries", ()):
        _add(names, name)
    cascades = [x for x in settings["attacks"] if kinds.get(x) in ("auto", "cascade")]
    for name, *_ in details.get("passes", ()):
        # The table leaves out the cascade's name if there is only one.
        path = f"{cascades[0]}/{name}" if len(cascades) == 1 else name
        parent, _, last = path.rpartition("/")
        if kinds.get(parent) != "auto":
            _add(names, name, kinds.get(path))
        elif name != last or kinds.get(name, name) != name:
            # The user chose a part of this name, or gave all of it to another attack.
            _add(names, name)


def _add_study(names: Names, run: Run) -> None:
    rows = run.results.rows
    own = {x for row in rows for x in row[:3] if is_users(run, x)}
    own |= {f"{x}-targeted" for x in own}
    if "own_names" not in run.settings and run.command != "demo":
        # An older run shows that a row is jaxdef's only by a figure from the paper.
        own |= {x.subject for x in rows} - {x.subject for x in rows if x.paper is not None}
        own |= {x.threat_model for x in rows} - THREAT_MODELS.keys()
    for name in own:
        _add(names, name)


def _add_rows(names: Names, run: Run) -> None:
    for row in run.results.rows:
        for name in row.subject, row.attack, row.metric, row.threat or "":
            _add(names, name)


def _among(text: str, words: Iterable[str]) -> list[str]:
    return [x for x in words if re.search(rf"(?<!\w){re.escape(x)}(?!\w)", text)]


class Glossary:
    """Defines jaxdef's own words in the text about some runs, and no part of a user's name.

    Args:
        runs: Single runs, or the cells of grids.
        labels: Any further text of the user's that will be shown.
    """

    def __init__(self, runs: Iterable[Run], labels: Iterable[str] = ()) -> None:
        self._names: Names = dict.fromkeys(labels)
        for run in runs:
            _add(self._names, run.data)
            if run.command == "evaluate":
                _add_evaluation(self._names, run.settings, run.results.details)
                _add(self._names, run.settings["norm"])
            elif run.command in ("buzz", "detection", "demo"):
                _add_study(self._names, run)
            else:
                _add_rows(self._names, run)
            for row in run.results.rows:  # A user's attack may declare any threat model.
                if not {*row.threat_model.split("+")} <= THREAT_MODELS.keys():
                    _add(self._names, row.threat_model)
        longest_first = sorted(filter(None, self._names), key=len, reverse=True)
        whole = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._any_name = re.compile(rf"(?<![\w-])(?:{whole})(?![\w-])")

    def definitions(self, *texts: str) -> list[tuple[str, str]]:
        """Of the terms in these texts, and of the symbols that their definitions bring in."""
        text = "\n".join(texts)
        found = _among(self._any_name.sub(" ", text), _WORDS)
        found += _among(" ".join(_WORDS[x] for x in found), ("β", "p", "p_d", "VAE"))
        entries = [(word, meaning) for word, meaning in _WORDS.items() if word in found]
        entries += [(x, y) for x in self._any_name.findall(text) if (y := self._names[x])]
        return [*dict.fromkeys(entries)]
