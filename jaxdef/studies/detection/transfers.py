"""The `transfers` and `umap` analyses: where reconstruction moves an image's features.

They give Tables 7–9 and Figure 6, for the victim's last hidden layer under the phase VAE.
"""

import importlib.util
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxdef.core.metrics import mean_of, proportion
from jaxdef.detectors import FRD
from jaxdef.detectors.method import INCONSISTENT, Chosen
from jaxdef.studies.detection.ablations import STRENGTHS, at_each_strength
from jaxdef.studies.detection.protocol import Examples, Measured, Protocol
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.stage import Stage

_SUBJECT = "frd-base-pha"
_EMBEDDED_IMAGES = 500
# For a dry run. Most of it is compilation.
_UMAP_SECONDS = 60


class Moves(NamedTuple):
    """The victim's last hidden layer before and after reconstruction."""

    before: np.ndarray
    after: np.ndarray
    same_label: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray) -> "Moves":
        """Split the columns that `_measure` gives: before, after, and whether the label changed."""
        before, after = np.split(features[:, :-1], 2, -1)
        return cls(before, after, features[:, -1] == 0)

    def similarity(self) -> np.ndarray:
        """The cosine similarity of each image's features before and after."""
        lengths = np.prod(np.linalg.norm([self.before, self.after], axis=-1), 0)
        return (self.before * self.after).sum(-1) / np.maximum(lengths, 1e-12)

    def probe_accuracy(self) -> np.ndarray:
        """How well a linear probe tells before from after, among images that keep their label.

        It learns from half of those images. The result has its accuracy on each of the others.
        """
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        pairs = np.stack([self.before, self.after], 1)[self.same_label]
        training, test = (pairs[x::2].reshape(-1, pairs.shape[-1]) for x in (0, 1))
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        probe.fit(training, np.arange(len(training)) % 2)
        return (probe.predict(test).reshape(-1, 2) == [0, 1]).mean(1)


def _measure(protocol: Protocol, examples: Examples) -> Measured:
    """The victim's features of some triples, before and after reconstruction."""
    method = FRD(protocol.study.victim, protocol.study.vae("phase"), "concatenated", three_way=True)
    methods = {_SUBJECT: Chosen(method, ("features", INCONSISTENT))}
    return protocol.measure("transfers", methods, examples)[_SUBJECT]


def _first_of_each_source(measured: Measured) -> Measured:
    return measured.rows(np.unique(measured.source, return_index=True)[1])


def run(scorer: Scorer) -> None:
    """Add how often labels survive reconstruction, the probe's accuracy, and the similarities."""
    protocol, results = scorer.protocol, scorer.results
    measured = _measure(protocol, at_each_strength(protocol))
    groups = {("clean", "none"): Moves.of(_first_of_each_source(measured).clean)}
    groups |= {
        ("white-box", x): Moves.of(measured.adversarial[measured.attack == x]) for x in STRENGTHS
    }
    for group, moves in groups.items():
        results.add(_SUBJECT, *group, "label_consistency", proportion(moves.same_label))
        if moves.same_label.sum() >= 4:
            results.add(_SUBJECT, *group, "probe_accuracy", mean_of(moves.probe_accuracy()))

    normal = groups["clean", "none"].similarity()
    results.add(_SUBJECT, "clean", "none", "feature_similarity", mean_of(normal))
    for setting in scorer.settings:
        examples = protocol.pgd_examples(setting)
        if len(examples.attack):
            moves = Moves.of(_first_of_each_source(_measure(protocol, examples)).adversarial)
            results.add(
                _SUBJECT, setting, "pgd-linf", "feature_similarity", mean_of(moves.similarity())
            )


def can_embed() -> bool:
    """Whether the optional umap-learn is installed."""
    return importlib.util.find_spec("umap") is not None


def _umap(points: np.ndarray, seed: int) -> np.ndarray:
    import umap

    return umap.UMAP(min(15, len(points) - 1), random_state=seed, n_jobs=1).fit_transform(points)


def embed(scorer: Scorer) -> None:
    """Map clean and adversarial images' features, before and after, onto a plane."""
    protocol, results = scorer.protocol, scorer.results
    if not can_embed():
        results.warnings.append("The UMAP figure is left out; it needs pip install umap-learn.")
        return
    examples = protocol.pgd_examples()
    if len(examples.attack) < 4:
        results.warnings.append("The UMAP figure is left out: too few examples fooled the victim.")
        return
    measured = _measure(protocol, examples).rows(np.s_[:_EMBEDDED_IMAGES])
    moves = [Moves.of(features) for features in (measured.clean, measured.adversarial)]
    points = np.concatenate([x for move in moves for x in (move.before, move.after)])
    stage = Stage(
        "umap",
        partial(_umap, points, protocol.seed),
        cost=(),
        seconds=_UMAP_SECONDS,
        placeholder=partial(np.zeros, (len(points), 2)),
    )
    # Each is (before and after, images, 2).
    normal, adversarial = protocol.study._perform(stage).reshape(2, 2, -1, 2)
    results.arrays |= {"umap/normal": normal, "umap/adversarial": adversarial}
    results.arrays["umap-labels"] = protocol.splits["test"].labels[measured.source]
