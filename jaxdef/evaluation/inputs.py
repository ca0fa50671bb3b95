"""Opening an evaluation's models and data, and fitting them to one another."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters import as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.channels import with_models_channels
from jaxdef.adapters.datasets import DataOptions
from jaxdef.adapters.named import NamedModel, is_named, open_named
from jaxdef.adapters.named.card import Card, describe_shape
from jaxdef.adapters.normalisation import Normalisation, is_meant_for, with_normalisation
from jaxdef.adapters.source import open_defense
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, check_labels, to_float
from jaxdef.data import Dataset, Split
from jaxdef.data.classes import match_classes
from jaxdef.data.fitting import Fitted
from jaxdef.data.guards import MAX_CLASSES
from jaxdef.data.rows import Rows
from jaxdef.data.sampling import limited, unsorted
from jaxdef.defenses import Subset
from jaxdef.evaluation.models import OpenModel, open_model
from jaxdef.evaluation.naming import Entry, entries, told_apart, without_repeats

_START_IMAGES, _IDENTIFYING_IMAGES = 1000, 8


@dataclasses.dataclass(frozen=True)
class Request:
    """The models and the data, as the user gave them."""

    models: Any
    sources: Any
    data: str | Dataset
    limit: int | None
    options: DataOptions = dataclasses.field(default_factory=DataOptions)
    hide: bool = False
    normalisation: Normalisation | None = None
    """From the command line, where the models and the sources are all strings."""

    def normalisation_for(self, model: Any) -> Normalisation | None:
        if self.normalisation and is_meant_for(model, [*self.models, *self.sources]):
            return self.normalisation
        return None


@dataclasses.dataclass
class Inputs:
    """One model's."""

    model: OpenModel
    sources: list[OpenModel]
    data: Dataset
    starts: Split
    """From the whole split, so that they neither depend on --limit nor share one class."""
    outputs: np.ndarray
    """For each label, the model's own number. They differ if some classes are hidden."""
    class_names: Sequence[str]
    normalisation: Normalisation | None

    @property
    def ordered_names(self) -> Sequence[str]:
        return self.data.class_names if self.data._by_name else ()

    def training_images(self, count: int) -> Split:
        return unsorted(self.data.train)[:count]


def _hiding(model: OpenModel, kept: np.ndarray) -> OpenModel:
    return model._replace(defense=Subset(model.defense, kept), identity=(model.identity, kept))  # type: ignore[arg-type]


class _Loaded(NamedTuple):
    """A model as the user gave it, loaded if that was a string, and with --normalise in front."""

    defense: Defense
    named: NamedModel | None = None
    opened: tuple[Defense, Sequence[str]] | None = None


def _load(model: Any, step: Normalisation | None) -> _Loaded:
    def finished(given: Any) -> Defense:
        return with_normalisation(given, step) if step else as_defense(given)

    if not isinstance(model, str):
        return _Loaded(as_defense(model))
    if is_named(model):
        named = open_named(model)
        defense = finished(named.module)
        return _Loaded(defense, named=named._replace(module=defense))  # type: ignore[arg-type]
    given, class_names = open_defense(model)
    defense = finished(given)
    return _Loaded(defense, opened=(defense, class_names))


def _among(split: Split, kept: np.ndarray) -> Split:
    if not (inside := np.isin(split.labels, kept)).all():
        split = split[np.flatnonzero(inside)]
    return dataclasses.replace(split, labels=np.searchsorted(kept, split.labels).astype(np.int32))


def as_data(images: Any, labels: Any) -> str | Dataset:
    if isinstance(images, str | os.PathLike | Dataset | Split) and labels is not None:
        raise InputError("these images bring their own labels; pass None for labels")
    if isinstance(images, str | os.PathLike | Dataset):
        return images if isinstance(images, Dataset) else os.fspath(images)
    split = images if isinstance(images, Split) else Split(images, labels)
    if not isinstance(pixels := split.pixels, Rows):
        pixels = check_images(pixels)
        pixels = pixels if pixels.dtype == np.uint8 else to_float(pixels)
    labels = check_labels(split.labels, len(pixels), MAX_CLASSES)
    indices = np.arange(len(labels)) if split.indices is None else split.indices
    names = tuple(map(str, range(labels.max() + 1)))
    return Dataset("the given set", names, Split(pixels, labels, indices, split.files))


@contextlib.contextmanager
def naming_model(name: str | None) -> Iterator[None]:
    """Among several models, an error must say which it is about."""
    try:
        yield
    except InputError as error:
        if name is None or str(error).startswith(name):
            raise
        raise InputError(f"{name}: {error}") from error


class _Shared:
    """What models with the same preprocessing open only once."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._plain: Dataset | None = None
        self._sources: dict[Any, list[OpenModel]] = {}

    def data(self, card: Card | None) -> Dataset:
        source, options = self.request.data, self.request.options
        if isinstance(source, Dataset):
            return _fitted(source, options, card)
        if card:
            return options.read(source, card, lazy=True)
        self._plain = self._plain or options.read(source, None, lazy=True)
        return self._plain

    def sources(self, few: np.ndarray) -> list[OpenModel]:
        if (key := (few.shape, few.tobytes())) not in self._sources:
            self._sources[key] = []
            for name, item in entries(self.request.sources, "sources", required=False):
                _, named, opened = _load(item, self.request.normalisation_for(item))
                source = open_model(item, few, named, opened)
                self._sources[key].append(source._replace(name=name or source.name))
        return self._sources[key]


def _fitted(data: Dataset, options: DataOptions, card: Card | None) -> Dataset:
    if card is None or data.image_shape == card.shape:
        return data
    fit = options._wanted(card).fit
    note = (
        f"The images were brought from {describe_shape(data.image_shape)} to "
        f"{describe_shape(card.shape)}, as the model's library does, and the radius applies "
        "there. If they had been cropped before, pass the path of the originals."
    )
    data = data._mapped(lambda x: dataclasses.replace(x, pixels=Fitted(data.name, x.pixels, fit)))  # type: ignore[arg-type]
    return dataclasses.replace(data, _warnings=(*data._warnings, note))


def _open(model: Any, shared: _Shared, like: Split | None) -> Inputs:
    """`like` are the images that an earlier model gets."""
    data_options, hide = shared.request.options, shared.request.hide
    step = shared.request.normalisation_for(model)
    defense, named, opened = _load(model, step)
    data = shared.data(named.card if named else None)
    if not named:  # A model by name has had its channels from its card.
        data = with_models_channels(data, defense)
    few = np.asarray(data.test.pixels[:_IDENTIFYING_IMAGES])
    models = [open_model(model, few, named, opened), *shared.sources(few)]
    count, known = count_classes(models[0].defense, few.shape[1:]), models[0].class_names
    data = match_classes(data, data_options.classes, known if len(known) == count else (), count)
    outputs = np.arange(count, dtype=np.int32)
    # Names that are tied to the outputs only by their order serve if there are as many.
    names = data.class_names if data.num_classes == count else known
    if hide and data._by_name and data.num_classes != count:
        raise InputError(
            f"to hide the other outputs, the data's {data.num_classes} classes must be found among "
            f"the model's {count}; pass --classes"
        )
    if hide:
        outputs = np.unique(check_labels(data.test.labels, len(data.test), count))
        names = [names[x] if x < len(names) else str(x) for x in outputs.tolist()]
        models = [_hiding(x, outputs) for x in models]
        by_name = data._by_name and len(names) == data.num_classes
        data = data._mapped(lambda split: _among(split, outputs))
        data = dataclasses.replace(data, _by_name=by_name)
    stride = 1 if isinstance(data.test.pixels, Rows) else len(data.test) // _START_IMAGES | 1
    chosen = limited(data, shared.request.limit)
    # A sample across the classes follows their numbers, which models may assign differently.
    if like is not None and not np.array_equal(like.indices, chosen.test.indices):  # type: ignore[arg-type]
        rows = np.flatnonzero(np.isin(data.test.indices, like.indices))  # type: ignore[arg-type]
        chosen = dataclasses.replace(chosen, test=data.test[rows])
    return Inputs(models[0], models[1:], chosen, data.test[::stride], outputs, names, step)


def _folders(models: Sequence[Any]) -> list[str]:
    return [Path(x).absolute().parent.name if isinstance(x, str) else "" for x in models]


def _description(entry: Entry, number: int) -> str:
    return entry.name or (entry.item if isinstance(entry.item, str) else f"model {number + 1}")


def open_inputs(request: Request) -> tuple[list[Inputs], list[str]]:
    """Each model's, under a name of its own, and any warning about comparing them."""
    listed, shared = without_repeats(entries(request.models, "models")), _Shared(request)
    opened: list[Inputs] = []
    for number, entry in enumerate(listed):
        with naming_model(_description(entry, number) if len(listed) > 1 else None):
            opened.append(_open(entry.item, shared, opened[0].data.test if opened else None))
    names = told_apart(listed, [x.model.name for x in opened], "models", differences=_folders)
    for inputs, name in zip(opened, names, strict=True):
        inputs.model = inputs.model._replace(name=name)
    sizes = dict.fromkeys(describe_shape(x.data.image_shape) for x in opened)
    note = (
        f"The models see images of different sizes ({', '.join(sizes)}). Each radius applies at "
        "the model's own size, so they do not face quite the same attacker."
    )
    return opened, [note] * (len(sizes) > 1)
