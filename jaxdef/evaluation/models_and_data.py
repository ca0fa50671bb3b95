"""Opens an evaluation's models and data, and fits the data to each model.

All the models get the same images, but each in its own size, channels and numbering of the classes.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef.adapters.access import count_classes
from jaxdef.adapters.channels import with_models_channels
from jaxdef.adapters.named.card import Card, describe_shape
from jaxdef.adapters.normalisation import Normalisation
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, check_labels, to_float
from jaxdef.data import Dataset, Split
from jaxdef.data.classes import match_classes
from jaxdef.data.resizing import Fitted
from jaxdef.data.rows import Rows
from jaxdef.data.safe_reading import MAX_CLASSES
from jaxdef.data.sampling import limited
from jaxdef.evaluation.models import EvaluatedModel, load_model, open_model
from jaxdef.evaluation.unique_names import (
    Entry,
    entries,
    refuse_repeats,
    unique_names,
    without_repeats,
)
from jaxdef.loading.datasets import DataOptions
from jaxdef.loading.specs import is_meant_for, names_a_function
from jaxdef.storage.runs.rows import subject_name

# About this many images that are in memory are offered to attacks as starts.
_START_IMAGES = 1000
# A model is identified by its behaviour on this many images.
_IDENTIFYING_IMAGES = 8


@dataclasses.dataclass(frozen=True)
class Request:
    """The models and the data, as the user gave them. The last three are the command's flags."""

    models: Any
    sources: Any
    data: str | Dataset
    limit: int | None
    data_options: DataOptions = dataclasses.field(default_factory=DataOptions)
    hide_other_classes: bool = False
    normalisation: Normalisation | None = None

    def normalisation_for(self, spec: Any) -> Normalisation | None:
        """What goes in front of one of the models or sources, if anything."""
        if not self.normalisation:
            return None
        specs = [entry.item for entry in entries([*self.models, *self.sources], "models")]
        return self.normalisation if is_meant_for(spec, specs) else None


@dataclasses.dataclass
class ModelWithData:
    """One model, with the sources and the data in the form that it takes."""

    model: EvaluatedModel
    sources: list[EvaluatedModel]
    data: Dataset
    """Its test split holds the images to attack."""
    starts: Split
    """Images from all over the test split, whatever `--limit` is. Attacks may start from them."""
    outputs: np.ndarray
    """For each class, its number among the model's own. They differ if some classes are hidden."""
    class_names: Sequence[str]
    normalisation: Normalisation | None

    @property
    def ordered_names(self) -> Sequence[str]:
        """The data's classes, if only their order ties them to the model's outputs."""
        return self.data.class_names if self.data._by_name else ()


def as_data(images: Any, labels: Any) -> str | Dataset:
    """The `images` and `labels` that `jaxdef.evaluate` takes, as a `Dataset` or a name to load."""
    if isinstance(images, str | os.PathLike | Dataset | Split) and labels is not None:
        raise InputError("these images bring their own labels; pass None for labels")
    if isinstance(images, Dataset):
        return images
    if isinstance(images, str | os.PathLike):
        return os.fspath(images)
    split = images if isinstance(images, Split) else Split(images, labels)
    pixels = split.pixels
    if not isinstance(pixels, Rows):
        pixels = check_images(pixels)
        pixels = pixels if pixels.dtype == np.uint8 else to_float(pixels)
    labels = check_labels(split.labels, len(pixels), MAX_CLASSES)
    indices = np.arange(len(labels)) if split.indices is None else split.indices
    names = tuple(map(str, range(labels.max() + 1)))
    return Dataset("the given set", names, Split(pixels, labels, indices, split.files))


@contextlib.contextmanager
def errors_naming(name: str | None) -> Iterator[None]:
    """Put a model's name in front of any `InputError`, so that it is known among several."""
    try:
        yield
    except InputError as error:
        if name is None or str(error).startswith(name):
            raise
        raise InputError(f"{name}: {error}") from error


def _resized(data: Dataset, options: DataOptions, card: Card | None) -> Dataset:
    """Data that are already loaded, brought to the size on a model's card, with a warning."""
    if card is None or data.image_shape == card.shape:
        return data
    fit = options.pixel_options(card).fit
    note = (
        f"The images were brought from {describe_shape(data.image_shape)} to "
        f"{describe_shape(card.shape)}, as the model's library does, and the radius applies "
        "there. If they had been cropped before, pass the path of the originals."
    )
    data = data._mapped(lambda x: dataclasses.replace(x, pixels=Fitted(data.name, x.pixels, fit)))  # type: ignore[arg-type]
    return dataclasses.replace(data, _warnings=(*data._warnings, note))


class _Opener:
    """Opens the data and the sources, once for all the models that take them in the same form."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._unresized: Dataset | None = None
        self._sources: dict[tuple[tuple[int, ...], bytes], list[EvaluatedModel]] = {}

    def data_for(self, model: EvaluatedModel) -> Dataset:
        """The data, in the model's size and number of channels."""
        given, options = self._request.data, self._request.data_options
        if isinstance(given, Dataset):
            data = _resized(given, options, model.card)
        elif model.card:
            data = options.read(given, model.card, lazy=True)
        else:
            data = self._unresized = self._unresized or options.read(given, None, lazy=True)
        return data if model.card else with_models_channels(data, model.defense)

    def sources_for(self, images: np.ndarray) -> list[EvaluatedModel]:
        """The sources, checked and identified on these images."""
        key = images.shape, images.tobytes()
        if key not in self._sources:
            self._sources[key] = []
            for name, spec in entries(self._request.sources, "sources", required=False):
                source = open_model(load_model(spec, self._request.normalisation_for(spec)), images)
                self._sources[key].append(source._replace(name=name or source.name))
        return self._sources[key]


def _among_classes(split: Split, kept: np.ndarray) -> Split:
    """The images of the `kept` classes, each labelled by its class's place among them."""
    inside = np.isin(split.labels, kept)
    if not inside.all():
        split = split[np.flatnonzero(inside)]
    return dataclasses.replace(split, labels=np.searchsorted(kept, split.labels).astype(np.int32))


def _hide_other_classes(inputs: ModelWithData) -> ModelWithData:
    """Let the model and its sources choose only among the classes that the test images have."""
    from jaxdef.defenses import Subset  # Here, so that other runs start without Flax.

    data, count = inputs.data, len(inputs.outputs)
    if data._by_name and data.num_classes != count:
        raise InputError(
            f"to hide the other outputs, the data's {data.num_classes} classes must be found among "
            f"the model's {count}; pass --classes"
        )
    kept: Any = np.unique(check_labels(data.test.labels, len(data.test), count))
    names = inputs.class_names
    names = [names[x] if x < len(names) else str(x) for x in kept.tolist()]
    model, *sources = (
        x._replace(defense=Subset(x.defense, kept), identity=(x.identity, kept))
        for x in (inputs.model, *inputs.sources)
    )
    by_name = data._by_name and len(names) == data.num_classes
    data = data._mapped(lambda split: _among_classes(split, kept))
    data = dataclasses.replace(data, _by_name=by_name)
    return ModelWithData(model, sources, data, data.test, kept, names, inputs.normalisation)


def _choose_images(inputs: ModelWithData, limit: int | None, like: Split | None) -> ModelWithData:
    """Apply `--limit`, and pick the starts. `like` are the images that the first model gets."""
    test: Any = inputs.data.test
    # The stride is odd, so that it does not keep meeting the same classes where they alternate.
    stride = 1 if isinstance(test.pixels, Rows) else (len(test) // _START_IMAGES) | 1
    starts = test[::stride]
    starts = starts[np.flatnonzero(starts.labels < len(inputs.outputs))]
    chosen: Any = limited(inputs.data, limit)
    # A sample across the classes follows their numbers, which models may assign differently.
    if like is not None and not np.array_equal(np.asarray(like.indices), chosen.test.indices):
        rows = np.flatnonzero(np.isin(test.indices, np.asarray(like.indices)))
        chosen = dataclasses.replace(chosen, test=test[rows])
    return dataclasses.replace(inputs, data=chosen, starts=starts)


def _open(spec: Any, request: Request, opener: _Opener) -> ModelWithData:
    """One model with all of the data, whose classes are numbered as the model numbers them."""
    normalisation = request.normalisation_for(spec)
    model = load_model(spec, normalisation)
    data = opener.data_for(model)
    few = np.asarray(data.test.pixels[:_IDENTIFYING_IMAGES])
    model, sources = open_model(model, few), opener.sources_for(few)
    count = count_classes(model.defense, few.shape[1:])
    own_names = model.class_names if len(model.class_names) == count else ()
    data = match_classes(data, request.data_options.classes, own_names, count)
    # The data's names serve for the model's outputs if there are as many of each.
    names = data.class_names if data.num_classes == count else model.class_names
    outputs = np.arange(count, dtype=np.int32)
    inputs = ModelWithData(model, sources, data, data.test, outputs, names, normalisation)
    return _hide_other_classes(inputs) if request.hide_other_classes else inputs


def _parent_folders(specs: Sequence[Any]) -> list[str]:
    return [Path(x).absolute().parent.name if isinstance(x, str) else "" for x in specs]


def _name_in_errors(entry: Entry, number: int) -> str:
    return entry.name or (entry.item if isinstance(entry.item, str) else f"model {number + 1}")


def _tidied(name: str, entry: Entry) -> str:
    """A name as a person chose it, or with hyphens if it was made from a class or a function."""
    is_path = isinstance(entry.item, str) and not names_a_function(entry.item)
    return name if entry.name or is_path else subject_name(name)


def open_models_and_data(request: Request) -> tuple[list[ModelWithData], list[str]]:
    """Each model with its data, under a name of its own, and any warning about comparing them."""
    listed, opener = without_repeats(entries(request.models, "models")), _Opener(request)
    opened: list[ModelWithData] = []
    for number, entry in enumerate(listed):
        like = opened[0].data.test if opened else None
        with errors_naming(_name_in_errors(entry, number) if len(listed) > 1 else None):
            opened.append(_choose_images(_open(entry.item, request, opener), request.limit, like))
    defaults = [_tidied(x.model.name, entry) for x, entry in zip(opened, listed, strict=True)]
    names = unique_names(listed, defaults, "models", str, _parent_folders)
    for inputs, entry, name in zip(opened, listed, names, strict=True):
        inputs.model = inputs.model._replace(name=_tidied(name, entry))
    refuse_repeats((inputs.model.name for inputs in opened), "models")
    sizes = dict.fromkeys(describe_shape(inputs.data.image_shape) for inputs in opened)
    if len(sizes) == 1:
        return opened, []
    note = (
        f"The models see images of different sizes ({', '.join(sizes)}). Each radius applies at "
        "the model's own size, so they do not face quite the same attacker."
    )
    return opened, [note]
