"""The study's defenses by name. Each network is a stage, trained once and shared."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Linf
from jaxdef.data import Dataset, Split
from jaxdef.defenses import (
    Guard,
    OddsDetector,
    Preprocess,
    RandomMember,
    RandomResize,
    SecretTransform,
    Threshold,
    Vote,
    train_adp,
    train_madry,
    train_tramer,
)
from jaxdef.defenses.bart import Barrage
from jaxdef.defenses.buzz import SIZES, train_member
from jaxdef.defenses.muldef import train_next_member
from jaxdef.models.network import Network
from jaxdef.store.stages import Stages
from jaxdef.studies.buzz.presets import Preset
from jaxdef.studies.splits import hold_out
from jaxdef.training.supervised import train

T = TypeVar("T")

_NAMES = re.compile(
    r"vanilla|liu|adp|xie|madry|tramer|odds|buzz-random|vanillat-0\.\d+|muldef-[1-9]\d*|bart-\d+"
    r"|buzz-(1|2(-needs-[12])?|4(-needs-[1-4])?|8(-needs-[1-8])?)"
)
# Keeps the attacker's secrets and weights apart from the defender's.
ATTACKER_SEED = 1_000_003


def all_subjects(channels: int) -> tuple[str, ...]:
    """The paper's twenty rows, in its order, and the randomised BUZZ."""
    bart = (1, 4, 6, 8) if channels == 1 else (1, 4, 7, 10)
    return (
        *("vanilla", "buzz-1", "buzz-2", "buzz-4", "buzz-8", "liu", "adp"),
        *("vanillat-0.7", "vanillat-0.95", "vanillat-0.99", "xie", "madry", "tramer"),
        *("muldef-4", "muldef-8", *(f"bart-{count}" for count in bart), "odds", "buzz-random"),
    )


def check_subject(name: str, channels: int) -> None:
    if not _NAMES.fullmatch(name):
        raise InputError(
            f"no defense is named {name!r}; choose from {', '.join(all_subjects(channels))}, or "
            "loosen a vote as in buzz-8-needs-6"
        )


def split_training_images(data: Dataset, preset: Preset) -> tuple[Split, Split]:
    return hold_out(data, preset.held_out, preset.train_images)


class Lineup:
    def __init__(self, stages: Stages, data: Dataset, preset: Preset, seed: int) -> None:
        self.stages, self.data, self.preset, self.seed = stages, data, preset, seed
        self.train, self.held_out = split_training_images(data, preset)
        self._trained: dict[str, Any] = {}

    def fit(self, name: str, trainer: Callable[..., T], **settings: Any) -> T:
        """Call `trainer` on the training images, as a stage."""
        if name not in self._trained:
            defaults = {"arch": self.preset.arch, "recipe": self.preset.recipe, "seed": self.seed}
            self._trained[name] = self.stages.run(
                f"train-{name}",
                trainer,
                self.train.pixels,
                self.train.labels,
                num_classes=self.data.num_classes,
                **defaults | settings,
            )
        return self._trained[name]

    def vanilla(self) -> Network:
        return self.fit("vanilla", train)

    def _second(self) -> Network:
        arch, recipe = self.preset.second_arch, self.preset.robust_recipe
        return self.fit("second", train, arch=arch, recipe=recipe, seed=self.seed + 1)

    def members(self, count: int, attacker: bool = False) -> list[Preprocess]:
        seed = self.seed + attacker * ATTACKER_SEED
        return [
            self.fit(
                f"{'own-' * attacker}member-{size}",
                train_member,
                secret=SecretTransform.draw(self.data.image_shape, size, seed=seed),
                recipe=self.preset.member_recipe,
                seed=seed + size,
            )
            for size in SIZES[count]
        ]

    def _muldef(self, count: int) -> RandomMember:
        members = [self.vanilla()]
        for number in range(2, count + 1):
            settings = {"earlier": tuple(members), **self._robust()}
            members.append(self.fit(f"muldef-{number}", train_next_member, **settings))
        return RandomMember(members)

    def _robust(self) -> dict[str, Any]:
        return {"threat": Linf(self.preset.training_radius), "recipe": self.preset.robust_recipe}

    def _odds(self) -> Guard:
        vanilla, preset, seed = self.vanilla(), self.preset, self.seed
        fitting, calibrating = self.held_out.pixels[::2], self.held_out.pixels[1::2]

        def fit() -> Guard:
            detector = OddsDetector.fit(vanilla, fitting, draws=preset.odds_draws, seed=seed)
            return Guard.calibrated(vanilla, detector, calibrating, preset.odds_false_alarms)

        inputs = vanilla, self.held_out.pixels, preset.odds_draws, preset.odds_false_alarms, seed
        return self.stages.cached("train-odds", inputs, fit)

    def defense(self, name: str) -> Defense:
        match name.split("-"):
            case ["vanillat", confidence]:
                return Threshold(self.vanilla(), float(confidence))
            case ["buzz", "random"]:
                return Vote(self.members(8), voters=4)
            case ["buzz", count]:
                return Vote(self.members(int(count)))
            case ["buzz", count, "needs", votes]:
                return Vote(self.members(int(count)), int(votes))
            case ["liu"]:
                return Vote([self.vanilla(), self._second()])
            case ["adp"]:
                most = self.data.num_classes - 1  # Each member needs a wrong class of its own.
                return self.fit("adp", train_adp, **({"members": most} if most < 3 else {}))
            case ["xie"]:
                return Preprocess(RandomResize(mirror=self.preset.recipe.flip), self.vanilla())
            case ["madry"]:
                return self.fit(name, train_madry, steps=self.preset.madry_steps, **self._robust())
            case ["tramer"]:
                sources = self.vanilla(), self._second()
                settings = {"sources": sources, "seed": self.seed + 2, **self._robust()}
                return self.fit(name, train_tramer, **settings)
            case ["muldef", count]:
                return self._muldef(int(count))
            case ["bart", count]:
                network = self.fit("bart", train, transform=Barrage(10, at_most=True))
                return Preprocess(Barrage(int(count)), network)
            case ["odds"]:
                return self._odds()
        return self.vanilla()
