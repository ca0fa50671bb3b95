"""Turning a user's choice of defenses, detectors, attacks or threat models into named entries.

An entry is one row or column of a study. It is either ready to use, or something that the study
trains or builds when it is needed: an architecture, a trainer, or a `FromStudy`.
"""

import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxdef import attacks
from jaxdef.adapters.checkpoints import MODEL_FOLDER, read_checkpoint
from jaxdef.adapters.jax_models.flax_modules import is_untrained_module
from jaxdef.adapters.named import is_named
from jaxdef.attacks.cascade import map_members, members
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.core.output.text import printable
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import Linf, Threat
from jaxdef.evaluation.attacks_and_threats import known_attacks
from jaxdef.loading.naming import split_name
from jaxdef.loading.saved import load
from jaxdef.loading.specs import name_of_function, names_a_function, names_a_users_model
from jaxdef.loading.user_files import call_factory
from jaxdef.search.compatibility import check_pairing
from jaxdef.storage.checkpoints.folder import MANIFEST
from jaxdef.storage.fingerprints.contents import is_from, is_module
from jaxdef.storage.runs.rows import subject_name

T = TypeVar("T")

Entries = Mapping[str, Any] | Sequence[str] | None
"""A choice of entries: by their names in tables, as a list of strings, or None for the paper's."""
Attacks = dict[str, tuple[Attack, Threat]]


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
    # How many times an image passes through the entry's networks, for a dry run's estimate.
    _passes: float = dataclasses.field(default=1, repr=False)


def required_by(function: Callable[..., Any]) -> list[str]:
    """The names of a function's parameters that have no default."""
    parameters = inspect.signature(function).parameters.values()
    single = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return [x.name for x in single if x.default is x.empty]


def is_trainer(entry: Any) -> bool:
    """Whether an entry is a function of images and labels. A model takes only images."""
    if not callable(entry) or isinstance(entry, type | Pytree) or is_module(entry):
        return False
    if is_from("equinox", "Module", entry):  # Its call may need a state too.
        return False
    needed = [name for name in required_by(entry) if name != "key"]
    return len(needed) > 1 and needed[0] != "params"


def is_built_in_function(function: Callable[..., Any]) -> bool:
    """Whether a function, or the one inside a `partial`, is jaxdef's own."""
    return getattr(function, "func", function).__module__.startswith("jaxdef.")


def train_own(
    trainer: Callable[..., T], images: np.ndarray, labels: np.ndarray, /, **options: Any
) -> T:
    """Call a user's trainer on copies of the data, which it may change, in types PyTorch takes."""
    if next(iter(inspect.signature(trainer).parameters)) == "key":
        trainer = functools.partial(trainer, options.pop("key"))
    return trainer(np.array(to_float(images)), labels.astype(np.int64), **options)


def is_architecture(entry: Any) -> bool:
    """Whether an entry is a linen module without weights, or an NNX module's class."""
    bases = entry.__mro__ if isinstance(entry, type) else ()
    return is_untrained_module(entry) or any(x.__module__.startswith("flax.nnx") for x in bases)


def is_ready(entry: Any) -> bool:
    """Whether an entry can be used as it is, with nothing to train or build."""
    return not (isinstance(entry, FromStudy) or is_architecture(entry) or is_trainer(entry))


def opened(entry: Any, class_names: Sequence[str], models: Sequence[Any], features: bool) -> Any:
    """Load what a string names: `file.py:function`, a model by name, or a checkpoint.

    `models` are the user's own, which a checkpoint may need since it holds no code. With
    `features`, a model by name is loaded as a feature extractor. An entry that is no string or path
    is returned as it is.
    """
    if not isinstance(entry, str | Path):
        return entry
    spec = str(entry)
    if names_a_function(spec):
        return call_factory(spec)
    if is_named(spec) or names_a_users_model(spec):
        return load(spec, features=features)
    folders = [x for x in (Path(spec, MODEL_FOLDER), Path(spec)) if (x / MANIFEST).is_file()]
    if not folders:
        raise InputError(f"{spec} is no checkpoint, timm:NAME, hf:NAME or file.py:function")
    found, notes = read_checkpoint(folders[0], models, must_use_models=False)
    own = list(notes.get("class_names", ()))
    if own != list(class_names) and sorted(own) == sorted(class_names):
        raise InputError(f"{spec} has the data's classes in another order; match it with --classes")
    return found


def name_of(spec: str) -> str:
    """A short name for the model that a string names."""
    if names_a_function(spec):
        return name_of_function(spec)
    return Path(spec).resolve().name if Path(spec).is_dir() else spec


def _name_in_list(text: str) -> str:
    name, spec = split_name(text)
    return name or name_of(spec)


def spellings(*choices: Entries) -> dict[str, str]:
    """How the user spelled the entries that they named, by short name, where the two differ."""
    names: list[str] = []
    for wanted in filter(None, choices):
        if isinstance(wanted, Mapping):
            names += map(str, wanted)
            continue
        for text in map(str, [wanted] if isinstance(wanted, str) else wanted):
            name, spec = split_name(text)
            if name or Path(spec).is_dir():
                names.append(name or name_of(spec))
    return {subject_name(name): printable(name) for name in names if subject_name(name) != name}


def choose(
    kind: str,
    wanted: Entries,
    built_in: Mapping[str, Any],
    open_entry: Callable[[Any], Any],
    other: Callable[[str], Any] = lambda name: None,
) -> dict[str, Any]:
    """Resolve a user's choice into entries, by the names that they get in tables.

    Args:
        kind: What is being chosen, such as `defense`, for error messages.
        wanted: The user's choice.
        built_in: The entries that are chosen by default.
        open_entry: Loads an entry that names a file or a checkpoint.
        other: Looks up a built-in entry that is not chosen by default.
    """

    def find(entry: Any) -> Any:
        if isinstance(entry, str) and (known := built_in.get(entry) or other(entry)):
            return known
        if isinstance(entry, str) and not (":" in entry or Path(entry).exists()):
            raise InputError(
                f"the study has no {kind} named {entry!r}; pass file.py:function or a checkpoint, "
                f"or choose from {', '.join(built_in)}"
            )
        found = open_entry(entry)
        if isinstance(found, type) and not is_architecture(found):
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
        entries = {str(spec): find(split_name(str(spec))[1]) for spec in specs}
        names = {spec: tidy(spec if spec in built_in else _name_in_list(spec)) for spec in entries}
        uses = Counter(names.values())
        # Entries whose short names collide are named by their whole strings.
        found = [
            (name if uses[name] == 1 else subject_name(spec), entries[spec])
            for spec, name in names.items()
        ]
    # Results give "all", "none" and "clean" meanings of their own.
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


def _with_budget(queries: int, attack: Attack) -> Attack:
    """Give a query attack the study's budget, unless the user has changed its default."""
    if isinstance(attack, QueryAttack | attacks.Auto) and attack.queries == type(attack).queries:
        return attack.replace(queries=queries)
    return attack


def paired(
    name: str, entry: Any, radius: float, for_minimal: Threat, queries: int
) -> tuple[Attack, Threat]:
    """Complete an attack entry as `(attack, threat)`.

    A lone threat gets PGD. A lone attack gets the study's budget of `queries`, and the L∞ ball of
    `radius`; or `for_minimal`, if it is a gradient attack that minimises the L2 distance.
    """
    if isinstance(entry, Threat):
        entry = attacks.PGD(), entry
    elif isinstance(entry, Attack):
        gradients = all(isinstance(x, GradientAttack) for x in members(entry))
        unbounded = gradients and entry.minimal and "l2" in entry.norms
        attack = map_members(entry, functools.partial(_with_budget, queries))
        entry = attack, (for_minimal if unbounded else Linf(radius))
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
    """A phrase for the report, such as `RayS, within 0.1 in linf and 150 queries`."""
    queries = sum(x.traits().queries for x in members(attack))
    budget = f" and {queries:,} queries" if queries else ""
    bound = f"within {threat.eps:.3g}" if np.isfinite(threat.eps) else "unbounded"
    return f"{type(attack).__name__}, {bound} in {threat.name}{budget}"
