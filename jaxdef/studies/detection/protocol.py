"""The protocol's images, and the methods' features of them. Each is computed once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.adapters import as_defense
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_survives_rounding, to_bytes
from jaxdef.core.threats import Threat
from jaxdef.data import Split
from jaxdef.detectors.bank import measurer
from jaxdef.detectors.triples import Triples, make_triples
from jaxdef.search.predict import predict
from jaxdef.studies.detection.study import THREAT_MODELS, DetectionStudy, Sources

Attacks = dict[str, tuple[Attack, Threat]]
WHITE_BOX = THREAT_MODELS["white-box"]
FEWEST_EXAMPLES = 10


class Examples(NamedTuple):
    """The triples of several attacks on one split."""

    name: str
    split: str
    triples: Triples
    attack: np.ndarray
    """The name of each row's attack."""

    @classmethod
    def joining(cls, name: str, split: str, parts: Sequence[tuple[str, Triples]]) -> "Examples":
        triples = jax.tree.map(lambda *rows: np.concatenate(rows), *(x for _, x in parts))
        attack = np.repeat([name for name, _ in parts], [len(x.source) for _, x in parts])
        return cls(name, split, triples, attack)


class Measured(NamedTuple):
    """One method's features, or one detector's scores, with a row for each triple."""

    clean: Any
    noisy: Any
    adversarial: Any
    source: np.ndarray
    attack: np.ndarray

    def rows(self, chosen: np.ndarray | slice) -> "Measured":
        return jax.tree.map(lambda leaf: leaf[chosen], self)

    @property
    def normal(self) -> Any:
        return jax.tree.map(lambda *both: np.concatenate(both), self.clean, self.noisy)

    def through(self, score: Callable[[Any], np.ndarray]) -> "Measured":
        scores = [score(x) for x in self[:3]]
        if np.isnan(np.concatenate(scores)).any():
            raise InputError("a detector gave NaN for some images; make it score every image")
        return Measured(*scores, *self[3:])  # type: ignore[call-arg]

    def by_attack(self) -> dict[str, "Measured"]:
        return {x: self.rows(self.attack == x) for x in dict.fromkeys(self.attack.tolist())}

    def counted(self) -> dict[str, "Measured"]:
        """The attacks of a mean. One with a handful of examples would add only noise."""
        parts = self.by_attack()
        fewest = min(FEWEST_EXAMPLES, max(len(x.source) for x in parts.values()))
        return {name: x for name, x in parts.items() if len(x.source) >= fewest}


class Protocol:
    def __init__(
        self, study: DetectionStudy, attacks: Attacks, threat_models: dict[str, Sources]
    ) -> None:
        self.study, self.attacks, self.threat_models = study, attacks, threat_models
        self.preset, self.seed = study.preset, study.seed
        self._examples: dict[tuple[str, str], Examples] = {}
        self._features: dict[tuple[str, str], dict[str, Any]] = {}
        self._measurers: dict[str, Callable[[np.ndarray], dict[str, Any]]] = {}

    def _right(self, split: Split) -> Split:
        right = predict(self.study.victim, split.pixels).label == split.labels
        if not right.any():
            raise InputError("the victim gets no image of a split right; train it for longer")
        return split[np.flatnonzero(right)]

    @cached_property
    def splits(self) -> dict[str, Split]:
        """Sources are images that the victim gets right. Alarms are counted on all clean images."""
        study, count = self.study, self.preset.test_images
        parts = study._fitting, study._validation, study.test
        for part in parts:
            check_survives_rounding(part.pixels, "the detection study")
        fitting, validation, test = (Split(to_bytes(x.pixels), x.labels) for x in parts)
        return {
            "fitting": self._right(fitting),
            "validation": self._right(validation),
            "calibration": validation,
            "test": self._right(test)[:count],
            "unfiltered": test[:count],
        }

    def attacks_on(self, sources: Sources) -> Attacks:
        return {sources.only: self.study.attacks[sources.only]} if sources.only else self.attacks

    def attacked(self, split: str, sources: Sources, model: int, attack: str) -> np.ndarray:
        """The images that one attack gets on one source model. Test images are dealt out."""
        count, share = len(self.splits[split]), self.preset.attack_images
        if split != "test" or share is None:
            return np.arange(count)
        share = -(-share * sources.more_images // len(sources.models))
        turn = [*(self.study.attacks | self.attacks)].index(attack) * len(sources.models) + model
        return np.unique((turn * share + np.arange(share)) % count)

    def craft(self, name: str, split: str, sources: Sources, attacks: Attacks) -> Examples:
        """Each attack on each source model, judged by the victim."""
        study, parts = self.study, []
        for number, (source, entry) in enumerate(sources.models.items()):
            options = {"surrogate": as_defense(study._resolve(source, entry)), "seed": self.seed}
            for label, (attack, threat) in attacks.items():
                stage = f"examples-{split}-{source}-{label}"
                images = self.splits[split][rows := self.attacked(split, sources, number, label)]
                inputs = attack, study.victim, images.pixels, images.labels, threat
                noise = self.preset.noise(label, threat)
                triples = study._stages.run(stage, make_triples, *inputs, noise=noise, **options)
                parts.append((label, triples.replace(source=rows[triples.source])))
        return Examples.joining(name, split, parts)

    def examples(self, split: str, setting: str | None = None) -> Examples:
        """Of the chosen attacks; with no setting, on the victim itself."""
        sources = self.threat_models[setting] if setting else WHITE_BOX
        if (key := (split, setting or "")) not in self._examples:
            name = f"{split}-{setting or 'white-box'}"
            self._examples[key] = self.craft(name, split, sources, self.attacks_on(sources))
        return self._examples[key]

    def pgd_examples(self, setting: str | None = None) -> Examples:
        """The test triples of PGD-L∞ alone, which every setting has."""
        sources = self.threat_models[setting] if setting else WHITE_BOX
        attacks = self.attacks_on(sources._replace(only="pgd-linf"))
        return self.craft(f"test-{setting or 'white-box'}-pgd-linf", "test", sources, attacks)

    def _run(
        self, bank: str, name: str, methods: dict[str, Any], images: np.ndarray
    ) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            if bank not in self._measurers:
                examples = self.splits["fitting"].pixels
                self._measurers[bank] = measurer(methods, examples, self.seed)
            return self._measurers[bank](images)

        inputs = methods, images, self.seed
        return self.study._stages.cached(f"features-{bank}-{name}", inputs, compute)

    def of_clean(self, bank: str, methods: dict[str, Any], split: str) -> dict[str, Any]:
        """Each method's features of a split's images. `bank` is a name for just these methods."""
        if (bank, split) not in self._features:
            images = self.splits[split].pixels
            self._features[bank, split] = self._run(bank, split, methods, images)
        return self._features[bank, split]

    def measure(
        self, bank: str, methods: dict[str, Any], examples: Examples
    ) -> dict[str, Measured]:
        triples, clean = examples.triples, self.of_clean(bank, methods, examples.split)
        if not len(triples.source):
            raise InputError(
                f"no example of {examples.name} fooled the victim; raise the radii or held_out "
                "with --set"
            )
        images = np.concatenate([triples.noisy, triples.adversarial])
        found = self._run(bank, examples.name, methods, images)
        count = len(triples.source)
        parts = [
            jax.tree.map(lambda leaf, rows=rows: leaf[rows], features)
            for features, rows in (
                (clean, triples.source),
                (found, slice(count)),
                (found, slice(count, None)),
            )
        ]
        return {
            name: Measured(*(part[name] for part in parts), triples.source, examples.attack)  # type: ignore[call-arg]
            for name in methods
        }
