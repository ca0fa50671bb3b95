"""What a study's mappings hold: things that are ready, and things that it trains or builds."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef import attacks
from jaxdef.adapters.named import is_named
from jaxdef.adapters.saved import MODEL_FOLDER, load
from jaxdef.adapters.source import call_factory, name_of_function, names_a_function
from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import Linf, Threat
from jaxdef.evaluation.naming import known_attacks
from jaxdef.models.flax_modules import is_untrained_module
from jaxdef.report.results import subject_name
from jaxdef.search.problem import check_pairing
from jaxdef.storage.checkpoint import MANIFEST, naming_damage, read_encoded
from jaxdef.storage.codec import decode
from jaxdef.storage.contents import is_module
from jaxdef.storage.external_models import Filling

Entries = Mapping[str, Any] | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class FromStudy:
    """An entry that is built from a study's own parts, such as its victim, once it is needed.

    Args:
        build: Takes the study, and returns any other kind of entry.

    Example:
        >>> cautious = jaxdef.studies.FromStudy(lambda s: jaxdef.defenses.Threshold(s.victim, 0.9))
        >>> jaxdef.studies.BuzzStudy("sample", victim=model).defense(cautious).confidence
        0.9
    """

    build: Callable[[Any], Any]
    # For dry runs: how many times an image passes through its networks.
    _passes: float = dataclasses.field(default=1, repr=False)


def required_by(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    single = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return [x.name for x in single if x.default is x.empty]


def is_trainer(entry: Any) -> bool:
    """A function of images and labels. A model is a function of images alone."""
    if not callable(entry) or isinstance(entry, type | Pytree) or is_module(entry):
        return False
    needed = [name for name in required_by(entry) if name != "key"]
    return len(needed) > 1 and needed[0] != "params"


def is_architecture(entry: Any) -> bool:
    """A linen module that has no weights, or an NNX module's class."""
    bases = entry.__mro__ if isinstance(entry, type) else ()
    return is_untrained_module(entry) or any(x.__module__.startswith("flax.nnx") for x in bases)


def is_ready(entry: Any) -> bool:
    return not (isinstance(entry, FromStudy) or is_architecture(entry) or is_trainer(entry))


def opened(entry: Any, class_names: Sequence[str], models: Sequence[Any], features: bool) -> Any:
    """What a string names: `file.py:function`, a model by name, or a checkpoint of `models`."""
    if not isinstance(entry, str | Path):
        return entry
    if names_a_function(spec := str(entry)):
        return call_factory(spec)
    if is_named(spec):
        return load(spec, features=features)
    folders = [x for x in (Path(spec, MODEL_FOLDER), Path(spec)) if (x / MANIFEST).is_file()]
    if not folders:
        raise InputError(f"{spec} is no checkpoint, timm:NAME, hf:NAME or file.py:function")
    structure, arrays, notes = read_encoded(folders[0].resolve())
    with naming_damage(folders[0]):
        found = decode(structure, arrays, Filling(models))
    own = list(notes.get("class_names", ()))
    if own != list(class_names) and sorted(own) == sorted(class_names):
        raise InputError(f"{spec} has the data's classes in another order; match it with --classes")
    return found


def name_of(spec: str) -> str:
    if names_a_function(spec):
        return name_of_function(spec)
    return Path(spec).resolve().name if Path(spec).is_dir() else spec


def choose(
    kind: str,
    wanted: Entries,
    built_in: Mapping[str, Any],
    open_entry: Callable[[Any], Any],
    other: Callable[[str], Any] = lambda name: None,
) -> dict[str, Any]:
    """Entries by their names in tables. `other` finds those that are not chosen by default."""

    def find(entry: Any) -> Any:
        if isinstance(entry, str) and (known := built_in.get(entry) or other(entry)):
            return known
        if isinstance(entry, str) and not (":" in entry or Path(entry).is_dir()):
            raise InputError(
                f"the study has no {kind} named {entry!r}; pass file.py:function or a checkpoint, "
                f"or choose from {', '.join(built_in)}"
            )
        if isinstance(found := open_entry(entry), type) and not is_architecture(found):
            raise InputError(f"the {kind} {found.__name__} is a class; give an instance of it")
        return found

    def tidy(name: str) -> str:
        return name if name in built_in or other(name) else subject_name(name)

    if wanted is None:
        return dict(built_in)
    if isinstance(wanted, Mapping):
        found = [(tidy(str(name)), find(entry)) for name, entry in wanted.items()]
    else:
        specs = [wanted] if isinstance(wanted, str) else wanted
        if not isinstance(specs, Sequence) or not all(isinstance(x, str | Path) for x in specs):
            raise InputError(f"give each {kind} a name, by passing a mapping such as {{'mine': x}}")
        entries = {str(x): find(str(x)) for x in specs}
        names = {x: tidy(x if x in built_in else name_of(x)) for x in entries}
        uses = Counter(names.values())
        found = [(y if uses[y] == 1 else subject_name(x), entries[x]) for x, y in names.items()]
    for name, count in Counter([*(name for name, _ in found), "all", "none", "clean"]).items():
        if count > 1:
            raise InputError(f"a {kind} would be named {name}, which is taken; rename it")
    if not found:
        raise InputError(f"no {kind} is chosen; name one, or pass None for all")
    return dict(found)


def attack_named(name: str) -> Attack | None:
    """Any of the library's attacks, with its default settings."""
    kind = known_attacks().get(name)
    return kind() if kind else None


def _within(queries: int, attack: Attack) -> Attack:
    """With the study's budget wherever its own is the default."""
    if isinstance(attack, attacks.Cascade) and attack.attacks:
        return attack.replace(attacks=[_within(queries, x) for x in attack.attacks])  # type: ignore[arg-type]
    is_default = getattr(attack, "queries", None) == getattr(type(attack), "queries", 0)
    return attack.replace(queries=queries) if is_default else attack


def paired(
    name: str, entry: Any, radius: float, for_minimal: Threat, queries: int
) -> tuple[Attack, Threat]:
    """An attack with its threat. The study supplies whichever is missing, and a usual budget."""
    if isinstance(entry, Threat):
        entry = attacks.PGD(), entry
    elif isinstance(entry, Attack):
        gradients = all(isinstance(x, GradientAttack) for x in members(entry))
        unbounded = gradients and entry.minimal and "l2" in entry.norms
        entry = _within(queries, entry), for_minimal if unbounded else Linf(radius)
    if not isinstance(entry, tuple) or len(entry) != 2:
        raise InputError(
            f"the attack {name} is a {type(entry).__name__}; give an attack, a threat, or both "
            "as (attack, threat)"
        )
    try:
        check_pairing(*entry)
    except InputError as error:
        raise InputError(f"the attack {name}: {error}, giving both as (attack, threat)") from None
    return entry


def describe_attack(attack: Attack, threat: Threat) -> str:
    queries = sum(getattr(x, "queries", 0) for x in members(attack))
    budget = f" and {queries:,} queries" if queries else ""
    bound = f"within {threat.eps:.3g}" if np.isfinite(threat.eps) else "unbounded"
    return f"{type(attack).__name__}, {bound} in {threat.name}{budget}"
