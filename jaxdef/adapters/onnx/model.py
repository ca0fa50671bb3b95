"""`OnnxModel`, the defense that asks ONNX Runtime about a user's file as it was given."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array

from jaxdef.adapters.hosted import Host, Hosted, NoGradientError, on_host
from jaxdef.adapters.onnx import runtime
from jaxdef.adapters.onnx.files import read_model
from jaxdef.adapters.onnx.inputs import Input, InputForm, Shape
from jaxdef.adapters.onnx.outputs import expose_scores, is_picked_probability
from jaxdef.core.defense import ABSTAIN, Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static
from jaxdef.storage.fingerprints.contents import ChoosesFingerprint

# ONNX Runtime lacks the operators of older sets, so such a model is brought up to this one.
_OLDEST_OPSET = 7


def versions_in(model: Any) -> dict[str, int]:
    """The version of each set of operators that a model or a function uses. ONNX's own is ""."""
    return {"" if x.domain == "ai.onnx" else x.domain: x.version for x in model.opset_import}


class Calling(NamedTuple):
    """How the graph is called on images of one shape."""

    form: InputForm
    classes: int
    mixes_batch: bool
    """Whether the images of a fixed batch affect each other, so that each must fill a batch."""


class Session(ChoosesFingerprint):
    """A file's graph and weights as they were when it was opened, loaded into ONNX Runtime.

    Unless the graph fixes a larger batch, it gets one image at a time. A dynamically quantised
    graph takes its scales from the whole batch, and would otherwise mix the images' answers.
    """

    def __init__(self, name: str, model: onnx.ModelProto, output: str | None) -> None:
        if versions_in(model).get("", _OLDEST_OPSET) < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        self.name, self.model, self.host = name, model, Host()
        self.input, self.scores = Input.of(model), expose_scores(model.graph, output)
        content = model.SerializeToString()
        self.digest = f"{hashlib.sha256(content).hexdigest()} {self.scores} {runtime.VERSION}"
        self._session = runtime.start_session(content)
        self._callings: dict[Shape, Calling] = {}
        self.conversions: dict[Shape, Any] = {}
        """What `search_copies` has made of it, for each shape of image."""

    def _fingerprinted(self) -> dict[str, Any]:
        return {"digest": self.digest}

    def _run(self, form: InputForm, images: np.ndarray) -> list[np.ndarray]:
        """The answers and the logits for one call's images, each with a row for an image."""
        feed = {self.input.name: self.input.in_own_type(form.arranged(images))}
        outputs = self._session.run([*dict.fromkeys(self.scores)], feed)
        for x in outputs:
            shape = [size for size in np.shape(x) if size > 1]
            rows = [form.batch_size] if form.batch_size > 1 else []
            if not isinstance(x, np.ndarray) or rows not in (shape, shape[:-1]):
                raise InputError(
                    f"{self.name} gives an output of shape {np.shape(x)} for an input of shape "
                    f"{form.shape}; it must be a classifier, with one score for each class"
                )
        return [x.reshape(form.batch_size, -1) for x in (outputs[0], outputs[-1])]

    def _try(self, form: InputForm, image_shape: Shape) -> Calling:
        images = np.random.default_rng(0).random((form.batch_size, *image_shape), np.float32)
        logits, mixes_batch = self._run(form, images)[1], False
        if logits.shape[1] == 1 and logits.dtype.kind != "f":
            raise InputError(f"{self.name} gives only a label; wrap it in jaxdef.BlackBox")
        if logits.shape[1] == 1 and is_picked_probability(self.model.graph, self.scores.logits):
            raise InputError(
                f"{self.name} gives only one of its probabilities; export it with all of them"
            )
        if form.batch_size > 1:
            images[1:] = 0.5 * images[1:] ** 4
            images[0] *= 0.75
            beside_others, alone = (
                self._run(form, x)[1][0] for x in (images, images[:1].repeat(form.batch_size, 0))
            )
            mixes_batch = not np.array_equal(beside_others, alone, equal_nan=True)
        return Calling(form, max(logits.shape[1], 2), mixes_batch)

    def calling(self, image_shape: Shape) -> Calling:
        """The first way of giving it such images that works."""
        if image_shape in self._callings:
            return self._callings[image_shape]
        failures = []
        for form in self.input.forms_for(image_shape):
            try:
                return self._callings.setdefault(image_shape, self._try(form, image_shape))
            except Exception as error:  # ONNX Runtime's errors have no common base.
                failures.append(error)
        if failures and isinstance(failures[0], InputError):
            raise failures[0]
        height, width, channels = image_shape
        cause = f" (ONNX Runtime: {runtime.reason_in(failures[0])})" if failures else ""
        raise InputError(
            f"{self.name} takes an input of shape {self.input}, and fails on images of "
            f"{height}×{width} pixels with {channels} channel{'s' * (channels > 1)}{cause}; bring "
            "the data to its size, as with --resize and --crop"
        )

    def answer(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each image's label and logits. A lone output z is read as the logits 0 and z."""
        form, _, mixes_batch = self.calling(images.shape[1:])
        step, rows = 1 if mixes_batch else form.batch_size, []
        for start in range(0, len(images), step):
            part = images[start : start + step]
            filled = (
                part
                if len(part) == form.batch_size
                else part[np.arange(form.batch_size) % len(part)]
            )
            rows.append([x[: len(part)] for x in self._run(form, filled)])
        answers, logits = (np.concatenate(x).astype(np.float32) for x in zip(*rows, strict=True))
        if logits.shape[1] == 1:
            answers = logits = np.column_stack([np.zeros_like(logits), logits])
        return np.where(np.isnan(answers).any(1), ABSTAIN, answers.argmax(1)), logits

    def answer_as_rows(self, key_data: np.ndarray, images: np.ndarray) -> np.ndarray:
        """The host callback, which gives each image's label and then its logits."""
        return np.column_stack(self.answer(images.reshape(-1, *images.shape[-3:])))


class OnnxModel(Hosted):
    """An ONNX file as a defense. It has no gradient, but its search copy has.

    The label is the highest of the file's own scores. If those come from a softmax, the verdict's
    scores are the logits before it, which still show how near a confident model is to a mistake.
    """

    _session: Session = static()

    @classmethod
    def open(cls, path: Path, output: str | None) -> Self:
        model = read_model(path)
        try:
            return cls(Session(path.name, model, output))
        except InputError as error:
            raise InputError(f"{path} cannot be used: {error}") from None
        except Exception as error:
            raise InputError(
                f"ONNX Runtime {runtime.VERSION} cannot load {path} ({runtime.reason_in(error)}); "
                "export it again with standard operators, or upgrade onnxruntime"
            ) from error

    def __repr__(self) -> str:
        return f"OnnxModel({self._session.name})"

    @property
    def _host(self) -> Host:
        return self._session.host

    def _weights(self) -> list[np.ndarray]:
        return [*map(onnx.numpy_helper.to_array, self._session.model.graph.initializer)]

    def _diagnostics(self) -> list[Diagnostic]:
        if self._session.scores.answer == self._session.scores.logits:
            return []
        return [Diagnostic("probabilities", {}, {"searched": "the logits behind them"})]

    def __call__(self, key: Array, images: Array) -> Verdict:
        session, image_shape = self._session, images.shape[1:]
        shape = len(images), 1 + session.calling(image_shape).classes

        @jax.custom_jvp
        def ask(key_data: Array, images: Array) -> Array:
            # The key is unused, but keeps XLA from merging two calls of a random graph.
            return on_host(session.host, session.answer_as_rows, shape, key_data, images)

        @ask.defjvp
        def refuse(*_: Any) -> NoReturn:
            conversion = session.conversions.get(image_shape)
            reason = conversion.failure if conversion else ""
            raise NoGradientError(
                f"{session.name} was not converted to JAX because {reason}"
                if reason
                else f"{session.name} has gradients only within jaxdef's attacks"
            )

        rows = ask(jax.random.key_data(key), jnp.asarray(images, jnp.float32))
        labels = jnp.nan_to_num(rows[:, 0], nan=ABSTAIN).astype(jnp.int32)
        return Verdict.from_logits(rows[:, 1:])._replace(label=labels)
