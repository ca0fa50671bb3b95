"""What both papers' studies share: the images, the victim, and running each stage once.

A study holds parts and trains them on demand. The protocols that measure those parts are
`buzz.ranking` and `detection.comparison`.
"""

import contextlib
import copy
import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jaxdef.adapters import adopt_modules, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.channels import with_models_channels
from jaxdef.core.defense import Defense, Detector
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.errors import InputError, cause_of, collecting_warnings
from jaxdef.core.metrics import Estimate
from jaxdef.core.output.warnings import show, warn
from jaxdef.core.runtime.policy import capping_batches
from jaxdef.core.threats import Linf
from jaxdef.data.dataset import Dataset, Split, in_memory
from jaxdef.data.sampling import unsorted
from jaxdef.detectors.method import Method
from jaxdef.engine.judge import judge
from jaxdef.loading.datasets import load_data
from jaxdef.report.results import Results
from jaxdef.report.workspace import describe, open_stages
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.storage.runs.publish import holding
from jaxdef.studies.entries import (
    FromStudy,
    is_architecture,
    is_built_in_function,
    is_ready,
    is_trainer,
    name_of,
    opened,
    required_by,
    train_own,
)
from jaxdef.studies.planning import Plan
from jaxdef.studies.presets import changed, check_names
from jaxdef.studies.stage import Stage
from jaxdef.training.supervised import train

T = TypeVar("T")
Folder = str | os.PathLike[str]

_CHECKED_IMAGES = 200


def checked_model(name: str, model: Any, data: Dataset, images: Split, notes: list[str]) -> Defense:
    """Check that a user's model answers for these data, and return it as a defense.

    The set-up checks run on a few of `images`. A refusal raises `InputError` under `name`, and
    warnings are appended to `notes`.
    """
    try:
        defense = as_defense(model)
        classes = count_classes(defense, data.image_shape)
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
        preset: `quick`, `cpu` or `paper`. The BUZZ study also has `gpu`.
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

    _preset_names: tuple[str, ...] = "quick", "cpu", "paper"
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
        check_names("preset", [preset], self._preset_names)
        self.data = data if isinstance(data, Dataset) else load_data(data)
        self.seed = seed
        if batch_size is not None and batch_size < 1:
            raise InputError(f"the batch size is {batch_size}; it must be at least 1")
        self._batch_size = batch_size
        self._cache = None if cache is None else Path(cache)
        self._stages = open_stages(self._cache)
        # Set only in the copy that a dry run works on.
        self._plan: Plan | None = None
        # The result and arguments of each call of `cached`, by the call's digest.
        self._made: dict[str, tuple[Any, Any]] = {}
        # The networks that are in use, by name.
        self._built: dict[str, Any] = {}
        # The user's trained models. A checkpoint holds no code, so opening one may need them.
        self._models: list[Any] = []
        self._settings: dict[str, Any] = {"preset": f"{preset} with changes" if changes else preset}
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
        """Open the models that a subclass takes beside the victim, before the data are split."""

    def _open(self, entry: Any, features: bool = False) -> Any:
        """Load what a string or path names. Any other entry is returned as it is."""
        return opened(entry, self.data.class_names, self._models, features)

    def _given(self, role: str, entry: Any, *, features: bool = False) -> Any:
        """Open a model that the user gave for a role such as `victim`, and record its name."""
        if entry is not None:
            spec, named = entry, isinstance(entry, str | Path)
            entry = self._open(spec, features)
            if is_ready(entry):
                self._models.append(entry)
            self._settings[role] = name_of(str(spec)) if named else type(entry).__name__
        return entry

    def _split(self, count: int, seen: bool) -> None:
        """Set `train`, `held_out` and `test`.

        With `seen`, a user's model may have learnt the whole training split, so the `count`
        held-out images come from the test split if that is large enough.
        """
        if len(self.data.train) < 2 * count:
            raise InputError(
                f"{self.data.name} has {len(self.data.train)} training images and the preset holds "
                f"out {count}; lower that with --set held_out=N"
            )
        images, self.test = (unsorted(in_memory(x)) for x in (self.data.train, self.data.test))
        self.train = images[:-count][: self.preset.train_images]
        self.held_out = images[-count:]
        if seen and len(self.test) >= 2 * count:
            self.test, self.held_out = self.test[:-count], self.test[-count:]
        elif seen:
            self._warnings.append(
                f"The test split is too small to hold out {count} images, so detectors are fitted "
                "and calibrated on training images. If your model has learnt those, false alarms "
                "on others will be more frequent; lower held_out to avoid that."
            )

    def _checked(self, name: str, model: Any, notes: list[str]) -> Defense:
        """As `checked_model`, on the held-out images."""
        if self._plan:  # A model that is built from placeholders would fail the checks.
            return as_defense(model)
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
        """Train the victim, for a study that was given none."""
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
        if self._plan:
            return self._plan.add_call(name, function, *arguments, **options)
        call = name, function, arguments, options
        digest = Identity().of(call)
        if digest not in self._made:
            # Keep the arguments alive, since an object that cannot be hashed is known by its id.
            made = self._stages.run(name, function, *arguments, **options), call
            # A function with state, such as a log, hashes differently now; file it under both.
            self._made[digest] = self._made[Identity().of(call)] = made
        return self._made[digest][0]

    def _perform(self, stage: Stage[T], remember: bool = False) -> T:
        """Compute a protocol's stage or read it from the cache. A dry run only lists it.

        With `remember`, the result is also kept in memory, as by `cached`.
        """
        if self._plan:
            return self._plan.add(stage)
        call = stage.compute
        if stage.key is not None:
            return self._stages.cached(stage.name, stage.key, call)
        run: Callable[..., T] = self.cached if remember else self._stages.run
        return run(stage.name, call.func, *call.args, **call.keywords)

    def _dry_run(self, work: Callable[[Self], Any]) -> Plan:
        """List the stages that `work(study)` would run, leaving this study as it is."""
        study = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | list):
                setattr(study, name, value.copy())
        study._plan = plan = Plan(self.data.image_shape, self.data.num_classes, self.preset.arch)
        with warnings.catch_warnings(action="ignore"):  # They would be about placeholders.
            work(study)
        return plan

    def _build(self, entry: Any, make: Callable[[], T], fallback: Any = None) -> T:
        """Return `make()`, which builds `entry`. For a dry run, see `Plan.build`."""
        if not self._plan:
            return make()
        # Forget the networks meanwhile, so that the plan sees each one that this entry uses.
        earlier, self._built = self._built, {}
        passes = entry._passes if isinstance(entry, FromStudy) else 1
        built = self._plan.build(make, fallback or self._plan.network(), passes)
        self._built |= earlier
        return built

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
        ours = is_built_in_function(trainer)
        usual = {"num_classes": self.data.num_classes, "seed": self.seed}
        needed = {
            "arch": self.preset.arch,
            "recipe": self.preset.recipe,
            "key": jax.random.key(self.seed),
        }
        for key, parameter in inspect.signature(trainer).parameters.items():
            wanted = usual | (needed if ours or parameter.default is parameter.empty else {})
            if key in wanted and key not in getattr(trainer, "keywords", ()):
                options.setdefault(key, wanted[key])
        # The first two parameters are the images and the labels.
        if missing := [x for x in required_by(trainer) if x not in options][2:]:
            raise InputError(f"the trainer of {name} needs {missing[0]}; give that a default")
        images, labels = self.train.pixels, self.train.labels
        if ours:
            return self.cached(f"train-{name}", trainer, images, labels, **options)
        return self.cached(f"train-{name}", train_own, trainer, images, labels, **options)

    def _resolve(self, name: str, entry: Any) -> Any:
        """Build or train an entry until it is ready to use."""
        if isinstance(entry, FromStudy):
            return self._resolve(name, entry.build(self))
        if is_architecture(entry):
            return self.fit(name, train, arch=entry)
        return self._resolve(name, self.fit(name, entry)) if is_trainer(entry) else entry

    def _run(self, work: Callable[[], T]) -> T:
        """Run a protocol with the cache folder locked, and add its warnings to its results."""
        lock = holding(self._cache, None) if self._cache else contextlib.nullcontext()
        with lock, capping_batches(self._batch_size), collecting_warnings(show) as texts:
            show(self._warnings)
            found = work()
        if isinstance(found, Results):
            found.warnings += [x for x in texts if not any(y.endswith(x) for y in found.warnings)]
        return found

    def _check_alarms(self, name: str, alarms: Estimate) -> None:
        """Warn if a calibrated detector rejects far more clean test images than it should."""
        wanted = self.preset.false_alarms
        if alarms.low > 2 * wanted:
            note = (
                f"{name} rejects {alarms.value:.0%} of clean test images, though it was calibrated "
                f"for {wanted:.0%}, so its detection rates flatter it. It may have learnt from the "
                "held-out images, which are the last of the training split."
            )
            warn([note])

    def _finish(self, command: str, results: Results, **settings: Any) -> Results:
        """Record in `results` the study's warnings, settings and stage times."""
        results.warnings = [*dict.fromkeys([*self._warnings, *results.warnings])]
        settings = self._settings | settings | {command: dataclasses.asdict(self.preset)}
        return describe(results, command, self.data.name, self.seed, settings, self._stages.times)
