"""Several attacks in turn, each on the images that are still unbroken."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static
from jaxdef.core.threat_models import strongest
from jaxdef.core.threats import hyphenated


class Nearness(NamedTuple):
    """Which unbroken images count as near misses, and how many of the nearest are taken."""

    margin: float
    """The share of an image's clean margin that may be left."""
    share: float
    """Of the unbroken images, the most that are taken."""
    fewest: int
    """That limit is never below this."""
    spare_flops: float = 0
    """Nor below the number of images whose forward passes this would pay for."""
    blind: bool = False
    """Whether images with no margin to go by come next: under randomness, or behind a gate."""


class Pass(NamedTuple):
    name: str
    attack: Attack
    images: Literal["all", "near-misses", "masked"] = "all"
    """Of those left: where the gradient attacks nearly succeeded, or a query attack did better."""
    nearness: Nearness = Nearness(0.03, 0.05, 2)


def _default_names(attacks: Sequence[Attack]) -> list[str]:
    names = [attack._saved_name or hyphenated(type(attack)) for attack in attacks]
    turns = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name + f"-{turn}" * (turn > 1) for name, turn in zip(names, turns, strict=True)]


class Cascade(Attack, saved_as="cascade"):
    """Attacks in turn. Each gets only the images that those before it left unbroken.

    `run` keeps each image's most harmful example, and lists the attacks that ran in
    `Outcome.passes`. Each attack has random draws of its own. Put the cheapest first.

    Args:
        attacks: a sequence of attacks, or a mapping from names to attacks. They may be your own,
            other cascades or `Auto`.
        names: one for each attack, as a mapping's keys give them; by default, from their classes.

    Example:
        >>> from jaxdef.attacks import FGSM, Cascade, Square
        >>> cascade = Cascade({"one step": FGSM(), "queries": Square(queries=20)})
        >>> outcome = jaxdef.run(cascade, model, images, labels, jaxdef.Linf(0.01))
        >>> [name for name, given, broken in outcome.passes], outcome.threat_model
        (['one step', 'queries'], 'white-box')
    """

    _keywords_only = False

    attacks: Sequence[Attack] | Mapping[str, Attack]
    names: tuple[str, ...] = static(default=())

    def __post_init__(self) -> None:
        attacks, names = self.attacks, tuple(self.names)
        if isinstance(attacks, Mapping):  # As a pytree, it would be sorted by its keys.
            names, attacks = tuple(attacks), tuple(attacks.values())
        if not isinstance(attacks, Sequence) or isinstance(attacks, str) or not attacks:
            raise InputError("a cascade needs a list of attacks, such as [FGSM(), PGD()]")
        for attack in attacks:
            if not isinstance(attack, GradientAttack | QueryAttack | Cascade):
                raise InputError(
                    f"the cascade holds {attack!r}; pass instances such as attacks.PGD()"
                )
        if names and len({x for x in names if isinstance(x, str) and x}) != len(attacks):
            raise InputError(f"the cascade's names are {names}; give each attack a text of its own")
        object.__setattr__(self, "attacks", tuple(attacks))
        object.__setattr__(self, "names", names)

    def _passes(self) -> list[Pass]:
        """Its attacks in order, with inner cascades spelt out. One that chooses its own stays."""
        attacks: Sequence[Attack] = self.attacks  # type: ignore[assignment]
        passes = []
        for name, attack in zip(self.names or _default_names(attacks), attacks, strict=True):
            inner = attack._passes() if isinstance(attack, Cascade) and attack.attacks else []
            passes += [Pass(f"{name}/{x.name}", x.attack) for x in inner] or [Pass(name, attack)]
        return passes

    @property
    def norms(self) -> tuple[str, ...]:  # type: ignore[override]
        """Those that all of its attacks support."""
        first, *others = (x.attack.norms for x in self._passes())
        return tuple(norm for norm in first if all(norm in norms for norms in others))

    @property
    def minimal(self) -> bool:  # type: ignore[override]
        """Whether all of its attacks are, so that it needs no finite radius."""
        return all(x.attack.minimal for x in self._passes())

    @property
    def threat_model(self) -> str:
        """The strongest of its attacks'. An outcome counts only the attacks that ran."""
        return strongest(x.attack.threat_model for x in self._passes())


def members(attack: Attack) -> list[Attack]:
    """The attacks that a cascade was given, or else the attack itself."""
    listed = isinstance(attack, Cascade) and attack.attacks
    return [x.attack for x in attack._passes()] if listed else [attack]  # type: ignore[attr-defined]


def named_members(attack: Attack) -> dict[str, Attack]:
    listed = isinstance(attack, Cascade) and attack.attacks
    return {x.name: x.attack for x in attack._passes()} if listed else {}  # type: ignore[attr-defined]


def map_members(attack: Attack, function: Callable[[Attack], Attack]) -> Attack:
    if not (isinstance(attack, Cascade) and attack.attacks):
        return function(attack)
    before = named_members(attack)
    after = {name: function(x) for name, x in before.items()}
    return attack if all(after[x] is before[x] for x in before) else Cascade(after)


def is_composite(attack: Attack) -> bool:
    return isinstance(attack, Cascade)
