"""The detection study's examples, and the methods' features of them. Each is computed once.

A *setting* is one of the threat models that test examples are made under. A *bank* is a named set
of methods that run as one program (see `detectors.bank`).
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_survives_rounding, to_bytes
from jaxdef.data import Split
from jaxdef.detectors.bank import measurer
from jaxdef.detectors.method import Chosen
from jaxdef.detectors.triples import Triples, make_triples
from jaxdef.search.predict import predict
from jaxdef.studies.detection.study import THREAT_MODELS, DetectionStudy, Sources
from jaxdef.studies.entries import Attacks
from jaxdef.studies.placeholders import placeholder_triples
from jaxdef.studies.stage import Passes, Stage, passes_of

WHITE_BOX = THREAT_MODELS["white-box"]
# An attack with fewer triples than this is left out of the mean over attacks.
FEWEST_EXAMPLES = 10
# For a dry run: the share of its methods' separate costs that a bank takes. They share their
# networks' passes, and not every example fools the victim.
_BANK_SHARE = 0.25


def _rows(tree: Any, chosen: np.ndarray | slice) -> Any:
    return jax.tree.map(lambda leaf: leaf[chosen], tree)


class Examples(NamedTuple):
    """The triples of several attacks on one split."""

    name: str
    split: str
    triples: Triples
    attack: np.ndarray
    """The name of each row's attack."""

    @classmethod
    def joining(cls, name: str, split: str, parts: Sequence[tuple[str, Triples]]) -> "Examples":
        """Concatenate triples, each given with the name of its attack."""
        triples = jax.tree.map(lambda *rows: np.concatenate(rows), *(x for _, x in parts))
        attack = np.repeat([name for name, _ in parts], [len(x.source) for _, x in parts])
        return cls(name, split, triples, attack)


class Measured(NamedTuple):
    """One method's features, or one detector's scores, with a row for each triple."""

    clean: Any
    noisy: Any
    adversarial: Any
    source: np.ndarray
    """The number of each row's source image within its split."""
    attack: np.ndarray

    def rows(self, chosen: np.ndarray | slice) -> "Measured":
        return _rows(self, chosen)

    @property
    def normal(self) -> Any:
        """The clean and the noisy rows together."""
        return jax.tree.map(lambda *both: np.concatenate(both), self.clean, self.noisy)

    def through(self, score: Callable[[Any], np.ndarray]) -> "Measured":
        """Turn the features into scores with `score`, refusing any NaN."""
        scores = [score(x) for x in self[:3]]
        if np.isnan(np.concatenate(scores)).any():
            raise InputError("a detector gave NaN for some images; make it score every image")
        return Measured(*scores, *self[3:])  # type: ignore[call-arg]

    def by_attack(self) -> dict[str, "Measured"]:
        return {x: self.rows(self.attack == x) for x in dict.fromkeys(self.attack.tolist())}

    def counted(self) -> dict[str, "Measured"]:
        """The attacks that count in a mean. One with a handful of examples would add only noise."""
        parts = self.by_attack()
        fewest = min(FEWEST_EXAMPLES, max(len(x.source) for x in parts.values()))
        return {name: x for name, x in parts.items() if len(x.source) >= fewest}


def _labels(model: Defense, images: np.ndarray) -> np.ndarray:
    return np.asarray(predict(model, images).label)


def _placeholder_features(methods: dict[str, Any], count: int) -> dict[str, Any]:
    """Each method's features of `count` images, for a dry run.

    A `Chosen` gives one array, which the analyses split into as many as three columns. Any other
    gives one group of one feature, under the name that `OwnScore`'s must have.
    """
    columns = np.zeros((count, 3), np.float32)
    return {
        name: columns if isinstance(method, Chosen) else {"score": columns[:, :1]}
        for name, method in methods.items()
    }


class Protocol:
    """The images of one comparison, with the examples and features made from them so far."""

    def __init__(
        self, study: DetectionStudy, attacks: Attacks, threat_models: dict[str, Sources]
    ) -> None:
        self.study, self.attacks, self.threat_models = study, attacks, threat_models
        self.preset, self.seed = study.preset, study.seed
        self._examples: dict[tuple[str, str], Examples] = {}
        self._features: dict[tuple[str, str], dict[str, Any]] = {}
        self._measurers: dict[str, Callable[[np.ndarray], dict[str, Any]]] = {}

    def labels_of(self, stage: str, model: Defense, split: Split) -> np.ndarray:
        """A model's labels for a split's clean images, as a stage of this name."""
        return self.study._perform(
            Stage(
                stage,
                partial(_labels, model, split.pixels),
                cost=[Passes(model, len(split))],
                placeholder=lambda: split.labels,
            ),
            remember=True,
        )

    def _correct(self, name: str, split: Split) -> Split:
        """The images of a split that the victim gets right."""
        right = self.labels_of(f"labels-{name}", self.study.victim, split) == split.labels
        if not right.any():
            raise InputError("the victim gets no image of a split right; train it for longer")
        return split[np.flatnonzero(right)]

    @cached_property
    def splits(self) -> dict[str, Split]:
        """The 8-bit images by their use.

        `fitting`, `validation` and `test` are sources of examples, so they hold only images that
        the victim gets right. `calibration` and `unfiltered` are the validation and test images
        with the others left in, on which thresholds are set and false alarms counted.
        """
        study, count = self.study, self.preset.test_images
        parts = study._fitting, study._validation, study.test
        for part in parts:
            check_survives_rounding(part.pixels, "the detection study")
        fitting, validation, test = (Split(to_bytes(x.pixels), x.labels) for x in parts)
        return {
            "fitting": self._correct("fitting", fitting),
            "validation": self._correct("validation", validation),
            "calibration": validation,
            "test": self._correct("test", test)[:count],
            "unfiltered": test[:count],
        }

    def attacks_on(self, sources: Sources) -> Attacks:
        """The attacks that a threat model faces: the chosen ones, unless it names its own."""
        return {sources.only: self.study.attacks[sources.only]} if sources.only else self.attacks

    def attacked(self, split: str, sources: Sources, model: int, attack: str) -> np.ndarray:
        """The rows of a split that one attack gets on the source model numbered `model`.

        If the preset limits `attack_images`, each pair of attack and model gets the next block of
        test images, so that together they cover as many as they can.
        """
        count, share = len(self.splits[split]), self.preset.attack_images
        if split != "test" or share is None:
            return np.arange(count)
        share = math.ceil(share * sources.more_images / len(sources.models))
        turn = [*(self.study.attacks | self.attacks)].index(attack) * len(sources.models) + model
        return np.unique((turn * share + np.arange(share)) % count)

    def craft(self, name: str, split: str, sources: Sources, attacks: Attacks) -> Examples:
        """Run each attack on each source model, and keep the triples that fool the victim."""
        study, parts = self.study, []
        for number, (source, entry) in enumerate(sources.models.items()):
            model = study._source(source, entry)
            for label, (attack, threat) in attacks.items():
                rows = self.attacked(split, sources, number, label)
                images = self.splits[split][rows]
                stage = Stage(
                    f"examples-{split}-{source}-{label}",
                    partial(
                        make_triples,
                        attack,
                        study.victim,
                        images.pixels,
                        images.labels,
                        threat,
                        surrogate=model,
                        noise=self.preset.noise(label, threat),
                        seed=self.seed,
                    ),
                    cost=[
                        Passes(model, len(rows) * passes_of(attack)),
                        Passes(study.victim, 3 * len(rows)),
                    ],
                    placeholder=partial(placeholder_triples, len(rows)),
                )
                triples = study._perform(stage)
                parts.append((label, triples.replace(source=rows[triples.source])))
        return Examples.joining(name, split, parts)

    def examples(self, split: str, setting: str | None = None) -> Examples:
        """The triples of the chosen attacks in a setting, or with none, on the victim itself."""
        sources = self.threat_models[setting] if setting else WHITE_BOX
        key = split, setting or ""
        if key not in self._examples:
            name = f"{split}-{setting or 'white-box'}"
            self._examples[key] = self.craft(name, split, sources, self.attacks_on(sources))
        return self._examples[key]

    def pgd_examples(self, setting: str | None = None) -> Examples:
        """The test triples of PGD-L∞ alone, which every setting has."""
        sources = self.threat_models[setting] if setting else WHITE_BOX
        attacks = self.attacks_on(sources._replace(only="pgd-linf"))
        return self.craft(f"test-{setting or 'white-box'}-pgd-linf", "test", sources, attacks)

    def _measure_images(
        self, bank: str, methods: dict[str, Any], images: np.ndarray
    ) -> dict[str, Any]:
        """Run a bank's methods as one program, which is built once."""
        if bank not in self._measurers:
            self._measurers[bank] = measurer(methods, self.splits["fitting"].pixels, self.seed)
        return self._measurers[bank](images)

    def _features_of(
        self, bank: str, name: str, methods: dict[str, Any], images: np.ndarray
    ) -> dict[str, Any]:
        """Each method's features of some images, as a stage."""
        stage = Stage(
            f"features-{bank}-{name}",
            partial(self._measure_images, bank, methods, images),
            cost=[Passes(method, _BANK_SHARE * len(images)) for method in methods.values()],
            placeholder=partial(_placeholder_features, methods, len(images)),
            key=(methods, images, self.seed),
        )
        return self.study._perform(stage)

    def of_clean(self, bank: str, methods: dict[str, Any], split: str) -> dict[str, Any]:
        """Each method's features of a split's images. `bank` must always name these methods."""
        if (bank, split) not in self._features:
            images = self.splits[split].pixels
            self._features[bank, split] = self._features_of(bank, split, methods, images)
        return self._features[bank, split]

    def measure(
        self, bank: str, methods: dict[str, Any], examples: Examples
    ) -> dict[str, Measured]:
        """Each method's features of the clean, noisy and adversarial image of every triple."""
        triples = examples.triples
        clean = self.of_clean(bank, methods, examples.split)
        if not len(triples.source):
            raise InputError(
                f"no example of {examples.name} fooled the victim; raise the radii or held_out "
                "with --set"
            )
        images = np.concatenate([triples.noisy, triples.adversarial])
        found = self._features_of(bank, examples.name, methods, images)
        count = len(triples.source)
        return {
            name: Measured(
                clean=_rows(clean[name], triples.source),
                noisy=_rows(found[name], slice(count)),
                adversarial=_rows(found[name], slice(count, None)),
                source=triples.source,
                attack=examples.attack,
            )
            for name in methods
        }
