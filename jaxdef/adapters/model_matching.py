"""Finds, among the models that a user passes to `load`, the one that a checkpoint was saved with.

A detector and its threshold suit only the model that they were fitted on, so any other is refused.
A model is compared with the record from `model_records` in each of these ways that applies:

- its scores on two fixed images, if it is not random;
- the same under a fixed seed, if it is random and its draws come from the same versions and
  hardware as before;
- the norm of each array of weights, and a random projection of each array that it holds or reads;
- its variables' names and shapes, if it is a Flax module whose weights are saved;
- its `version`, `num_classes` and `returns`, if it is a `BlackBox`, which is never queried.

If none applies, as for a `BlackBox` with no version, the model is accepted with a warning.

A timm or Hugging Face model need not be passed. It is opened by the name in its record, which runs
no code from the checkpoint or from the model's files, and is then checked in the same ways.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdef.adapters.conversion import as_defense
from jaxdef.adapters.model_records import (
    TRAINED_MODULE,
    Shape,
    black_box_versions,
    black_boxes,
    probe_scores,
    source_of_draws,
    values_read,
    weight_arrays,
    weight_norms,
)
from jaxdef.adapters.named import open_named
from jaxdef.core.errors import EvaluationWarning, InputError, cause_of
from jaxdef.core.pytree import SAVED_CLASSES, Pytree

# As a fraction of the scores' range. It is loose, since other hardware may use TF32 or bfloat16.
_SCORE_TOLERANCE = 0.02
# As a fraction of an array's norm. It is tight, since weights are summed in float64 on the host.
_WEIGHT_TOLERANCE = 1e-5


class _MismatchError(Exception):
    """A model is not the recorded one. The text says how it differs."""


def _compare_scores(model: Any, probe: dict[str, Any]) -> float:
    """Raise `_MismatchError`, or return the largest difference as a fraction of the range."""
    expected = np.array(probe["scores"])
    if black_boxes(model):
        raise _MismatchError("it is a BlackBox")
    try:
        (found,) = probe_scores(model, probe["shape"])
    except Exception as error:
        raise _MismatchError(f"it fails on a test image ({cause_of(error)})") from error
    if found.shape != expected.shape:
        raise _MismatchError("it has another number of classes")
    gap = float(np.abs(found - expected).max() / (np.ptp(expected) + 1e-6))
    if not gap <= _SCORE_TOLERANCE:
        raise _MismatchError("its scores on a test image differ")
    return gap


def _compare_weights(model: Any, record: dict[str, Any]) -> None:
    """Raise `_MismatchError` unless the norms of the model's weights are the recorded ones."""
    found, saved = weight_norms(model, captured=not record["probe"]), record["weights"]
    if record["probe"] and not (found and saved):  # A function's weights cannot be listed.
        return

    def all_among(norms: list[float], others: list[float]) -> bool:
        return all(np.isclose(x, others, _WEIGHT_TOLERANCE, 0).any() for x in norms)

    # A function may have extra arrays: the release that saved it may have found fewer of them.
    is_function = not weight_arrays(model, captured=False)
    if not (all_among(saved, found) and (is_function or all_among(found, saved))):
        raise _MismatchError("its weights differ")


def _unmatched_shapes(some: list[dict[str, Any]], others: list[dict[str, Any]]) -> set[Shape]:
    """The shapes of the arrays in `some` that match none of `others`."""

    def match(one: dict[str, Any], other: dict[str, Any]) -> bool:
        gap = abs(one["projection"] - other["projection"])
        return one["shape"] == other["shape"] and gap <= _WEIGHT_TOLERANCE * one["norm"]

    return {tuple(x["shape"]) for x in some if not any(match(x, other) for other in others)}


def _compare_values_read(model: Any, saved: dict[str, Any]) -> None:
    """Raise `_MismatchError` if each side has an unmatched array of the same shape.

    An extra array on one side alone proves nothing, since JAX's own constants vary by version.
    """
    shapes = [saved["shape"]] if saved["shape"] else []
    found, recorded = values_read(model, shapes)["arrays"], saved["arrays"]
    if _unmatched_shapes(found, recorded) & _unmatched_shapes(recorded, found):
        raise _MismatchError("its weights differ")


def _identifies_a_model(record: dict[str, Any]) -> bool:
    """Whether the record holds anything by which another model would be refused."""
    versions = [version for version, *_ in record.get("versions", ())]
    if versions:
        return all(versions)
    return bool(record["probe"] or "trained" in record or record["weights"])


class ModelMatcher:
    """The hook for `codec.decode`. It replaces each placeholder with the model that fits it."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._models = models
        # The chosen model for each record's number.
        self.matched: dict[int, Any] = {}
        # Why no given model has been used, or None once one has.
        self.why_unused: str | None = (
            "it holds its own networks, and would not use yours; leave out `model`"
        )

    def _checked(self, record: dict[str, Any], given: Any, visit: Callable[[Any], Any]) -> Any:
        """`given` in the form that the tree held, after every check but that of `probe`."""
        try:
            if "trained" in record:
                return SAVED_CLASSES[TRAINED_MODULE]._of(given, *visit(record["trained"]))  # type: ignore[attr-defined]
            is_extractor = isinstance(given, Pytree) and hasattr(given, "activations")
            model = given if is_extractor else as_defense(given)
        except InputError as error:
            raise _MismatchError(str(error)) from error
        if black_box_versions(model) != record["versions"]:
            raise _MismatchError("it is not a BlackBox of the same version and classes")
        _compare_weights(model, record)
        if "reads" in record:
            _compare_values_read(model, record["reads"])
        seeded = record.get("seeded_probe")
        if seeded and seeded["draws"] == source_of_draws(model):
            _compare_scores(model, seeded)
        return model

    def _opened_by_name(self, record: dict[str, Any], visit: Callable[[Any], Any]) -> Any:
        """The timm or Hugging Face model that the record names, if it is still the same."""
        spec = record["named"]["spec"]
        remedy = "as in jaxdef.load(folder, model=...) or predict --victim"
        try:
            named = open_named(spec, needs_head=False)
        except InputError as error:
            raise InputError(f"{error}. If the model has moved, pass it, {remedy}") from None
        try:
            if named.card.preprocessing != record["named"]["preprocessing"]:
                raise _MismatchError("it resizes or crops photos differently")
            model = self._checked(record, named.module, visit)
            if record["probe"]:
                _compare_scores(model, record["probe"])
        except _MismatchError as cause:
            raise InputError(
                f"{spec} has changed since the checkpoint was saved: {cause}. Fit it again, or "
                f"pass a copy of the earlier model, {remedy}"
            ) from None
        return model

    def _choose(self, record: dict[str, Any], visit: Callable[[Any], Any]) -> Any:
        """The given model whose scores are nearest to the record's, among those that pass."""
        fitting, causes = [], []
        for place, given in enumerate(self._models):
            try:
                model = self._checked(record, given, visit)
                gap = _compare_scores(model, record["probe"]) if record["probe"] else 0
                # Among equal gaps, prefer the model that was passed in the placeholder's position.
                fitting.append((gap, place != record["number"], place, model))
            except _MismatchError as cause:
                causes.append(str(cause))
        if fitting:
            self.why_unused = None
            return min(fitting, key=lambda entry: entry[:3])[-1]
        wanted = f"it leaves out {record['name']}, since checkpoints hold no code"
        if "named" in record:  # The given models may be meant for other placeholders.
            if causes and self.why_unused:
                self.why_unused = (
                    f"it was saved with {record['named']['spec']}, and the model that was given is "
                    f"another: {'; '.join(dict.fromkeys(causes))}. Leave that out"
                )
            return self._opened_by_name(record, visit)
        if "trained" in record and not causes:
            raise InputError(
                f"it holds the weights of {record['name']}, and none of its code. Pass the module, "
                "with any weights or none, as in jaxdef.load(folder, model=Net()). On the command "
                "line, name a file.py:function that makes this call, or use predict --victim"
            )
        if not causes:
            raise InputError(
                f"{wanted}; pass that, as in jaxdef.load(folder, model=...) or predict --victim"
            )
        which = "the model that was given is another" if len(causes) == 1 else "none given is that"
        raise InputError(
            f"{wanted}, and {which}: {'; '.join(dict.fromkeys(causes))}. Pass the model that it "
            "was saved with, or a list if there were several"
        )

    def __call__(self, record: dict[str, Any], visit: Callable[[Any], Any]) -> Any:
        if "number" not in record:
            raise InputError("it is a stage's result, which only its own run can read")
        if record["number"] not in self.matched:
            self.matched[record["number"]] = self._choose(record, visit)
            if not _identifies_a_model(record):
                warnings.warn(
                    f"The checkpoint cannot tell whether it was saved with this model "
                    f"({record['name']}). If it was not, its detector and threshold do not fit.",
                    EvaluationWarning,
                    stacklevel=2,
                )
        return self.matched[record["number"]]
