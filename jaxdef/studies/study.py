"""What both papers' studies share: the images, the victim, and training each network once."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdef.adapters import adopt_modules, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.channels import with_models_channels
from jaxdef.adapters.datasets import load_data
from jaxdef.core.defense import Defense, Detector
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.errors import InputError, cause_of, collecting_warnings
from jaxdef.core.images import to_float
from jaxdef.core.metrics import Estimate
from jaxdef.core.policy import capping_batches
from jaxdef.core.threats import Linf
from jaxdef.core.warnings import show, warn
from jaxdef.data.dataset import Dataset, Split, in_memory
from jaxdef.data.sampling import unsorted
from jaxdef.detectors.method import Method
from jaxdef.engine.judge import judge
from jaxdef.report.results import Results
from jaxdef.storage.identity import Identity
from jaxdef.storage.runs.publish import holding
from jaxdef.storage.runs.workspace import describe, open_stages
from jaxdef.studies.entries import (
    FromStudy,
    is_architecture,
    is_ready,
    is_trainer,
    name_of,
    opened,
    required_by,
)
from jaxdef.studies.presets import changed, check_names
from jaxdef.training.supervised import train

T = TypeVar("T")
Folder = str | os.PathLike[str]

_CHECKED_IMAGES = 200


def train_own(
    trainer: Callable[..., T], images: np.ndarray, labels: np.ndarray, /, **options: Any
) -> T:
    """It gets copies, which it may change, in types that PyTorch takes too."""
    if next(iter(inspect.signature(trainer).parameters)) == "key":
        trainer = functools.partial(trainer, options.pop("key"))
    return trainer(np.array(to_float(images)), labels.astype(np.int64), **options)


def checked_model(name: str, model: Any, data: Dataset, images: Split, notes: list[str]) -> Defense:
    """A user's model, refused if it cannot answer for these data, and else tried on some."""
    try:
        classes = count_classes(defense := as_defense(model), data.image_shape)
        if classes != data.num_classes:
            raise InputError(
                f"it has {classes} outputs and {data.name} has {data.num_classes} classes; match "
                "them with --classes"
            )
        images = images[:_CHECKED_IMAGES]
        with collecting_warnings():
            found = judge(defense, images.pixels, images.labels, images.pixels, Linf(0.1))
    except RefusalError as error:
        raise InputError(str(error.diagnostic._within(name))) from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    notes += [f"{name}: {note}" for note in found.warnings]
    return defense


class Study:
    """The images, budgets and trained networks that a paper's tables are made from.

    Make a `BuzzStudy` or a `DetectionStudy`. Nothing is trained until it is needed.

    Args:
        data: A `Dataset` with a training split, or what `jaxdef.load_data` takes.
        preset: `quick`, `cpu` or `paper`.
        victim: The undefended classifier: a model, a Flax module or function to train, or a
            string as `--model` takes. By default the study trains its own.
        cache: A run's folder, whose finished stages are reused and added to. By default nothing
            is written.
        seed: Fixes every random draw.
        batch_size: The most images in flight in an attack or a prediction. By default it suits
            the device.
        changes: Fields of the preset, such as `queries=5000`.

    Attributes:
        train: The images that networks learn from.
        held_out: Images that no network has seen, for fitting and calibrating detectors. With a
            trained `victim` or `extractor` they come from the test split, since that may have
            seen the others.
        test: The images that only measure.

    Example:
        See `BuzzStudy`.
    """

    _preset_for: Callable[[str, Dataset], Any]

    def __init__(
        self,
        data: Dataset | Folder,
        preset: str = "quick",
        *,
        victim: Any = None,
        cache: Folder | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        **changes: Any,
    ) -> None:
        check_names("preset", [preset], ("quick", "cpu", "paper"))
        self.data, self.seed = data if isinstance(data, Dataset) else load_data(data), seed
        if batch_size is not None and batch_size < 1:
            raise InputError(f"the batch size is {batch_size}; it must be at least 1")
        self._batch_size = batch_size
        self._cache = None if cache is None else Path(cache)
        self._stages = open_stages(self._cache)
        self._made: dict[str, tuple[Any, Any]] = {}
        self._built: dict[str, Any] = {}
        self._models: list[Any] = []
        self._settings: dict[str, Any] = {"preset": preset + " with changes" * bool(changes)}
        self._victim = self._given("victim", victim)
        has_victim = victim is not None and is_ready(self._victim)
        if has_victim:
            self.data = with_models_channels(self.data, as_defense(self._victim))
        self._warnings = list(self.data._warnings)
        self.preset = changed(self._preset_for(preset, self.data), changes)
        self._open_models()
        self._split(self.preset.held_out, seen=bool(self._models))
        if has_victim:
            self._victim = self._checked("victim", self._victim, self._warnings)

    def _open_models(self) -> None:
        """Any beside the victim."""

    def _open(self, entry: Any, features: bool = False) -> Any:
        return opened(entry, self.data.class_names, self._models, features)

    def _given(self, role: str, entry: Any, *, features: bool = False) -> Any:
        if entry is not None:
            named = isinstance(entry, str | Path)
            entry, spec = self._open(entry, features), entry
            self._models += [entry] * is_ready(entry)
            self._settings[role] = name_of(str(spec)) if named else type(entry).__name__
        return entry

    def _split(self, count: int, seen: bool) -> None:
        if len(self.data.train) < 2 * count:
            raise InputError(
                f"{self.data.name} has {len(self.data.train)} training images and the preset holds "
                f"out {count}; lower that with --set held_out=N"
            )
        images, self.test = (unsorted(in_memory(x)) for x in (self.data.train, self.data.test))
        self.train, self.held_out = images[:-count][: self.preset.train_images], images[-count:]
        if seen and len(self.test) >= 2 * count:
            self.test, self.held_out = self.test[:-count], self.test[-count:]
        elif seen:
            self._warnings.append(
                f"The test split is too small to hold out {count} images, so detectors are fitted "
                "and calibrated on training images. If your model has learnt those, false alarms "
                "on others will be more frequent; lower held_out to avoid that."
            )

    def _checked(self, name: str, model: Any, notes: list[str]) -> Defense:
        with capping_batches(self._batch_size):
            return checked_model(name, model, self.data, self.held_out, notes)

    def _try(self, name: str, part: Any) -> None:
        """Trace a user's detector, method or transform, so that its faults show at once."""
        images = jax.ShapeDtypeStruct((2, *self.data.image_shape), np.float32)
        try:
            found = jax.eval_shape(
                type(part).__call__, adopt_modules(part), jax.random.key(0), images
            )
        except Exception as error:
            raise InputError(
                f"{name} fails on images of shape {images.shape[1:]} ({cause_of(error)})"
            ) from error
        if isinstance(part, Detector) and getattr(found, "shape", None) != (2,):
            raise InputError(f"{name} must return one score an image, of shape (images,)")
        is_table = isinstance(found, dict) and all(x.ndim == 2 for x in jax.tree.leaves(found))
        if isinstance(part, Method) and not is_table:
            raise InputError(f"{name} must return a dict of arrays of shape (images, width)")

    @property
    def victim(self) -> Defense:
        """The undefended classifier."""
        if "victim" not in self._built:
            entry = self._own_victim() if self._victim is None else self._victim
            self._built["victim"] = as_defense(self._resolve("victim", entry))
        return self._built["victim"]

    def _own_victim(self) -> Defense:
        raise NotImplementedError

    def cached(
        self, name: str, function: Callable[..., T], /, *arguments: Any, **options: Any
    ) -> T:
        """Call a function once, and keep its result as a stage.

        Args:
            name: The stage's name.
            function: It may depend on nothing but its arguments.
            arguments: For the function.
            options: For the function, by keyword.

        Returns:
            What the function returns. Equal calls get the very same object.
        """
        call = name, function, arguments, options
        if (digest := Identity().of(call)) not in self._made:
            # The call is held, since what cannot be identified is known by its address.
            made = self._stages.run(name, function, *arguments, **options), call
            # A function that keeps a log has changed by now.
            self._made[digest] = self._made[Identity().of(call)] = made
        return self._made[digest][0]

    def fit(self, name: str, trainer: Callable[..., T] = train, /, **options: Any) -> T:  # type: ignore[assignment]
        """Train on the study's training images, once.

        Args:
            name: The stage is `train-NAME`.
            trainer: A function of images and labels, such as `jaxdef.train`. It gets `seed` and
                `num_classes` if it names them. It gets a `key`, and the preset's `arch` and
                `recipe`, if it is one of jaxdef's or has no default for them.
            options: For the trainer, in place of those or beside them.

        Returns:
            What the trainer returns.
        """
        ours = getattr(trainer, "func", trainer).__module__.startswith("jaxdef.")
        usual = {"num_classes": self.data.num_classes, "seed": self.seed}
        needed = {"arch": self.preset.arch, "recipe": self.preset.recipe}
        needed["key"] = jax.random.key(self.seed)
        for key, parameter in inspect.signature(trainer).parameters.items():
            wanted = usual | (needed if ours or parameter.default is parameter.empty else {})
            if key in wanted and key not in getattr(trainer, "keywords", ()):
                options.setdefault(key, wanted[key])
        if missing := [x for x in required_by(trainer) if x not in options][2:]:
            raise InputError(f"the trainer of {name} needs {missing[0]}; give that a default")
        function: Any = (trainer,) if ours else (train_own, trainer)
        return self.cached(
            f"train-{name}", *function, self.train.pixels, self.train.labels, **options
        )

    def _resolve(self, name: str, entry: Any) -> Any:
        if isinstance(entry, FromStudy):
            return self._resolve(name, entry.build(self))
        if is_architecture(entry):
            return self.fit(name, train, arch=entry)
        return self._resolve(name, self.fit(name, entry)) if is_trainer(entry) else entry

    def _run(self, work: Callable[[], T]) -> T:
        """Hold the cache against other runs, and keep the warnings for the results."""
        lock = holding(self._cache, None) if self._cache else contextlib.nullcontext()
        with lock, capping_batches(self._batch_size), collecting_warnings(show) as texts:
            show(self._warnings)
            found = work()
        if isinstance(found, Results):
            found.warnings += [x for x in texts if not any(y.endswith(x) for y in found.warnings)]
        return found

    def _check_alarms(self, name: str, alarms: Estimate) -> None:
        """`alarms` is the share of clean test images that a calibrated detector rejects."""
        if alarms.low > 2 * (wanted := self.preset.false_alarms):
            note = (
                f"{name} rejects {alarms.value:.0%} of clean test images, though it was calibrated "
                f"for {wanted:.0%}, so its detection rates flatter it. It may have learnt from the "
                "held-out images, which are the last of the training split."
            )
            warn([note])

    def _finish(self, command: str, results: Results, **settings: Any) -> Results:
        results.warnings = [*dict.fromkeys([*self._warnings, *results.warnings])]
        settings = self._settings | settings | {command: dataclasses.asdict(self.preset)}
        return describe(results, command, self.data.name, self.seed, settings, self._stages.times)
