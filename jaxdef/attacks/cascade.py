"""`Cascade`, a list of attacks, and functions that treat a cascade and a single attack alike.

This is only the list. `jaxdef.search.cascade` carries it out.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static
from jaxdef.core.threat_models import strongest
from jaxdef.core.threats import hyphenated


class Cascade(Attack, saved_as="cascade"):
    """Attacks in turn. Each gets only the images that those before it left unbroken.

    Put the cheapest first. Each place in the list has random draws of its own, so a repeated
    attack is a restart. An attack that does not fit the threat or the model is refused before any
    of them runs. An abstention is not a break, so such an image goes on to the next attack.

    `run` and `evaluate` keep each image's worst example for the defense, or the image itself if no
    attack changed its answer, and list the attacks that ran in `Outcome.passes`. `craft` and
    `perturb` return the first example that fools the model, or else the last attack's.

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
            if not is_attack(attack):
                raise InputError(
                    f"the cascade holds {attack!r}; pass instances such as attacks.PGD()"
                )
        if names and len({x for x in names if isinstance(x, str) and x}) != len(attacks):
            raise InputError(f"the cascade's names are {names}; give each attack a text of its own")
        object.__setattr__(self, "attacks", tuple(attacks))
        object.__setattr__(self, "names", names)

    @property
    def norms(self) -> tuple[str, ...]:  # type: ignore[override]
        """Those that all of its attacks support."""
        first, *others = (attack.norms for attack in members(self))
        return tuple(norm for norm in first if all(norm in norms for norms in others))

    @property
    def minimal(self) -> bool:  # type: ignore[override]
        """Whether all of its attacks are, so that it needs no finite radius."""
        return all(attack.minimal for attack in members(self))

    @property
    def threat_model(self) -> str:
        """The strongest of its attacks'. An outcome counts only the attacks that ran."""
        return strongest(attack.threat_model for attack in members(self))


def is_attack(value: object) -> bool:
    """Whether the engine can run this."""
    return isinstance(value, GradientAttack | QueryAttack | Cascade)


def is_composite(attack: Attack) -> bool:
    """Whether it runs other attacks in turn, as a `Cascade` and `Auto` do."""
    return isinstance(attack, Cascade)


def _listed(attack: Attack) -> Sequence[Attack]:
    """The list that a cascade was given. A single attack has none, and nor has `Auto`."""
    return cast(Sequence[Attack], attack.attacks) if isinstance(attack, Cascade) else ()


def _default_names(attacks: Sequence[Attack]) -> tuple[str, ...]:
    """Each attack's class, with a number from the second of a class on: pgd, square, pgd-2."""
    kinds = [attack._saved_name or hyphenated(type(attack)) for attack in attacks]
    counts = [kinds[: place + 1].count(kind) for place, kind in enumerate(kinds)]
    return tuple(kind if n == 1 else f"{kind}-{n}" for kind, n in zip(kinds, counts, strict=True))


def member_items(attack: Attack) -> list[tuple[str, Attack]]:
    """A cascade's names and attacks, in order. An inner cascade's are named `outer/inner`."""
    if not (listed := _listed(attack)):
        return []
    items = []
    names = cast(Cascade, attack).names or _default_names(listed)
    for name, member in zip(names, listed, strict=True):
        inner = [(f"{name}/{inner_name}", x) for inner_name, x in member_items(member)]
        items += inner or [(name, member)]
    return items


def named_members(attack: Attack) -> dict[str, Attack]:
    """A cascade's attacks by name. It is empty for a single attack, and for `Auto`."""
    return dict(member_items(attack))


def members(attack: Attack) -> list[Attack]:
    """The attacks that a cascade was given, or else the attack itself."""
    return [member for _, member in member_items(attack)] or [attack]


def map_members(attack: Attack, function: Callable[[Attack], Attack]) -> Attack:
    """Apply `function` to each of `members(attack)`. They keep their names.

    If it changes none of them, the result is `attack` itself.
    """
    if not (before := _listed(attack)):
        return function(attack)
    after = [map_members(member, function) for member in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return attack
    names = cast(Cascade, attack).names
    if not names and _default_names(after) != _default_names(before):
        names = _default_names(before)
    return attack.replace(attacks=after, names=names)
