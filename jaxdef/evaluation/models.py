"""A model, or its name on the command line, with what identifies it to the stage cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters import as_defense
from jaxdef.adapters.access import count_classes, counts_queries
from jaxdef.adapters.identity import Behaviour
from jaxdef.adapters.named import NamedModel, is_named, open_named
from jaxdef.adapters.named.card import describe_shape
from jaxdef.adapters.source import name_of_function, names_a_function, open_defense
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.secrecy import repeatable
from jaxdef.diagnostics.pixels import check_layout
from jaxdef.storage.digests import digest_of_file


class OpenModel(NamedTuple):
    name: str
    defense: Defense
    identity: Any
    """Something that the stage cache can hash, and that changes whenever the model does."""
    class_names: Sequence[str] = ()
    warnings: tuple[str, ...] = ()


def _open_by_name(named: NamedModel, images: np.ndarray) -> OpenModel:
    defense, notes, shape = as_defense(named.module), [], images.shape[1:]
    identity = Behaviour(defense, images)
    mismatch = (
        f"{named.name} was made for {describe_shape(named.card.shape)}, and the data are "
        f"{describe_shape(shape)}"
    )
    try:
        count_classes(defense, shape)
    except InputError as error:
        if shape == named.card.shape:
            raise
        raise InputError(f"{mismatch}; bring the data to that size") from error
    if shape != named.card.shape:
        notes.append(f"{mismatch}, so its accuracy may be lower.")
    return OpenModel(named.name, defense, identity, named.card.class_names, tuple(notes))


def _in_memory(model: Any, images: np.ndarray) -> OpenModel:
    defense = repeatable(as_defense(model))
    identity = Behaviour(defense, images)
    check_layout(defense, images.shape)
    count_classes(defense, images.shape[1:])
    name = getattr(model, "__name__", None) or type(model).__name__
    return OpenModel("model" if name == "<lambda>" else name, defense, identity)


def open_model(
    spec: Any,
    images: np.ndarray,
    named: NamedModel | None = None,
    opened: tuple[Defense, Sequence[str]] | None = None,
) -> OpenModel:
    """Open a model, unless it is `named` or `opened`, and check that it takes images like these."""
    if not isinstance(spec, str):
        return _in_memory(spec, images)
    if is_named(spec):
        return _open_by_name(named or open_named(spec), images)
    defense, class_names = opened or open_defense(spec)
    defense = repeatable(defense)
    identity: Any = Behaviour(defense, images)
    count_classes(defense, images.shape[1:])
    if not names_a_function(spec):
        return OpenModel(Path(spec).resolve().name, defense, identity, class_names)
    if counts_queries(defense):
        # A BlackBox is never probed, and its owner may edit its file and forget its version.
        identity = identity, digest_of_file(spec.rpartition(":")[0])
    return OpenModel(name_of_function(spec), defense, identity)
