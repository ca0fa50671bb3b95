"""The benchmark's images, and the methods' features of them. Each is computed once."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_bytes
from jaxdef.core.threats import Threat
from jaxdef.data import Split
from jaxdef.detectors.bank import Bank
from jaxdef.detectors.triples import Triples, make_triples
from jaxdef.engine.predict import map_images, predict
from jaxdef.studies.detection.zoo import THREAT_MODELS, Zoo, attacks_in
from jaxdef.studies.splits import unsorted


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


class Bench:
    def __init__(self, zoo: Zoo, attacks: Sequence[str]) -> None:
        self.zoo, self.attacks = zoo, attacks
        self.stages, self.preset, self.seed = zoo.stages, zoo.preset, zoo.seed
        self._examples: dict[tuple[str, str], Examples] = {}
        self._features: dict[tuple[str, str], dict[str, Any]] = {}

    def _right(self, split: Split) -> Split:
        right = predict(self.zoo.network("victim"), split.pixels).label == split.labels
        if not right.any():
            raise InputError("the victim gets no image of a split right; train it for longer")
        return split[np.flatnonzero(right)]

    @cached_property
    def splits(self) -> dict[str, Split]:
        """Sources are images that the victim gets right. Alarms are counted on all clean images."""
        held, test = (
            Split(to_bytes(x.pixels), x.labels)
            for x in (self.zoo.held_out, unsorted(self.zoo.data.test))
        )
        fifth, count = len(held) // 5, self.preset.test_images
        return {
            "fitting": self._right(held[: -2 * fifth]),
            "validation": self._right(held[-2 * fifth : -fifth]),
            "calibration": held[-fifth:],
            "test": self._right(test)[:count],
            "unfiltered": test[:count],
        }

    def triples(
        self, split: str, names: tuple[str, ...], name: str, attack: Attack, threat: Threat
    ) -> Triples:
        """`attack` on the networks `names` as one, judged by the victim."""
        sources = self.splits[split]
        return self.stages.run(
            f"examples-{split}-{'+'.join(names)}-{name}",
            make_triples,
            attack,
            self.zoo.network("victim"),
            sources.pixels,
            sources.labels,
            threat,
            surrogate=self.zoo.together(names),
            seed=self.seed,
        )

    def examples(self, split: str, setting: str = "white-box") -> Examples:
        if (split, setting) not in self._examples:
            known = self.preset.attacks()
            parts = [
                (attack, self.triples(split, names, attack, *known[attack]))
                for names in THREAT_MODELS[setting]
                for attack in attacks_in(setting, self.attacks)
            ]
            self._examples[split, setting] = Examples.joining(f"{split}-{setting}", split, parts)
        return self._examples[split, setting]

    def pgd_examples(self, setting: str) -> Examples:
        """The test triples of PGD-L∞ alone, which every setting has."""
        how = "pgd-linf", *self.preset.attacks()["pgd-linf"]
        parts = [(how[0], self.triples("test", names, *how)) for names in THREAT_MODELS[setting]]
        return Examples.joining(f"test-{setting}-pgd-linf", "test", parts)

    def _run(self, name: str, methods: dict[str, Any], images: np.ndarray) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            return map_images(Bank.of(methods), images, jax.random.key(self.seed))

        return self.stages.cached(f"features-{name}", (methods, images, self.seed), compute)

    def of_clean(self, bank: str, methods: dict[str, Any], split: str) -> dict[str, Any]:
        """Each method's features of a split's images. `bank` is a name for just these methods."""
        if (bank, split) not in self._features:
            images = self.splits[split].pixels
            self._features[bank, split] = self._run(f"{bank}-{split}", methods, images)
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
        found = self._run(f"{bank}-{examples.name}", methods, images)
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
