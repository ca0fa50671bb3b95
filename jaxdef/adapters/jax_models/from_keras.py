"""A Keras 3 model on the JAX backend as a defense.

Many Keras models take pixels from 0 to 255, and scale them down in a first layer such as
`Rescaling`. That is measured here, and such a model is given 255 times jaxdef's pixels.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.adapters.jax_models.input_forms import BATCH_FORMS
from jaxdef.adapters.jax_models.keyed import KeyedClassifier
from jaxdef.core.errors import InputError
from jaxdef.core.interpreter import interpret, perform
from jaxdef.core.output.progress import say_once
from jaxdef.storage.fingerprints.contents import is_from

# A model takes bytes if it multiplies its input by a factor in this range before its first layer.
# That covers 1/255 and 1/127.5, with or without a division by a deviation.
_GAINS_FOR_BYTES = 1e-3, 0.1
# So does one that scales nothing, and subtracts a mean above this, as Caffe's models do.
_LEAST_MEAN_OF_BYTES = 50
_SIDE_IF_FREE = 224


def is_keras_model(item: object) -> bool:
    """Whether it is a model or a layer of any version of Keras, on any backend."""
    bases = ((x.__module__.partition(".")[0], x.__name__) for x in type(item).__mro__)
    return any(package in ("keras", "tf_keras") and name == "Layer" for package, name in bases)


def require_jax_backend() -> None:
    import keras

    if keras.config.backend() != "jax":
        raise InputError(
            f"Keras is running on its {keras.config.backend()} backend; set the environment "
            "variable KERAS_BACKEND=jax before it is imported. Or save the model as net.keras, "
            "and pass that file to the jaxdef command"
        )


def _declared_input(model: Any) -> Any:
    """The symbolic input of a functional or sequential model, which may be in a list or a dict."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    is_lone_tensor = is_from("keras", "Sequential", model) and len(inputs) == 1
    return inputs[0] if is_lone_tensor else getattr(model, "input", inputs)


def _takes_integers(model: Any) -> bool:
    return any("int" in x.dtype for x in jax.tree.leaves(_declared_input(model)))


def _is_seed(variable: Any) -> bool:
    return variable.name == "seed_generator_state"


def _last_activation(model: Any) -> str | None:
    """The name of the activation that a model ends in, if its last step is a layer with one."""
    steps = getattr(model, "layers" if is_from("keras", "Sequential", model) else "operations", ())
    if steps:
        return _last_activation(steps[-1])
    name = getattr(getattr(model, "activation", None), "__name__", None)
    # `Activation("linear")` is only a cast, and may well follow a sigmoid.
    return None if name == "linear" and not model.weights else name


def _for_two_classes(model: Any, score: Array) -> Array:
    """A binary classifier's single score, with that of class 0 before it.

    If its meaning is unknown it stays as it is, and `Verdict` says what to return.
    """
    activation = _last_activation(model)
    if activation not in ("sigmoid", "linear"):
        return score
    return jnp.hstack([1 - score if activation == "sigmoid" else jnp.zeros_like(score), score])


@dataclasses.dataclass(frozen=True)
class _KerasCall:
    model: Any

    def __call__(self, values: list[Array], key: Array, images: Array) -> Any:
        import keras

        variables = self.model.variables
        # A layer that draws even in evaluation mode gets its seed from the key.
        values = [
            jax.random.key_data(jax.random.fold_in(key, place))[:2].astype(value.dtype)
            if _is_seed(variable)
            else value
            for place, (variable, value) in enumerate(zip(variables, values, strict=True))
        ]
        if _takes_integers(self.model):  # Keras's own cast would round down.
            images = jnp.round(images)
        declared = _declared_input(self.model)
        inputs = images if declared is None else jax.tree.map(lambda _: images, declared)
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            try:
                output = self.model(inputs, training=False)
            except ValueError as error:
                # The first line of Keras's own message names only the layer that failed.
                if declared is None:
                    raise
                shape = jax.tree.leaves(declared)[0].shape
                raise ValueError(f"its input is declared with the shape {shape}") from error
        outputs = jax.tree.leaves(output)
        if len(outputs) != 1:
            return output
        (scores,) = outputs
        return _for_two_classes(self.model, scores) if scores.shape[1:] == (1,) else scores


class _Value(NamedTuple):
    """A value of the traced model. It has no array once it has passed through a layer."""

    array: Any
    from_image: bool = False
    from_weights: bool = False


def _first_layers_input(traced: Any, values: list[Any], images: np.ndarray) -> np.ndarray | None:
    """Run a traced `_KerasCall` as far as its first product with weights, and return its input."""
    found: list[Any] = []

    def step(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        pixels = [x.array for x in inputs if x.from_image]
        has_weights = any(x.from_weights for x in inputs)
        is_product = operation.primitive.name in ("dot_general", "conv_general_dilated")
        if is_product and pixels and has_weights:
            found.append(pixels[0])
        if found:
            return [_Value(None)] * len(operation.outvars)
        outputs = perform(operation, [x.array for x in inputs])
        return [_Value(x, bool(pixels), has_weights and not pixels) for x in outputs]

    weights = [_Value(x, from_weights=True) for x in values]
    interpret(traced, [*weights, _Value(jax.random.key(0)), _Value(images, True)], step, _Value)
    return np.asarray(found[0], np.float32) if found else None


def _takes_bytes(call: _KerasCall, values: list[Any]) -> bool:
    """Whether the model declares integer pixels, or scales or centres them as bytes."""
    if _takes_integers(call.model):
        return True
    declared = jax.tree.leaves(_declared_input(call.model))
    try:
        shape = declared[0].shape if declared else call.model.get_build_config()["input_shape"]
        shape = 1, *(x or _SIDE_IF_FREE for x in shape[1:])
        # A smooth ramp keeps its range when it is resized or pooled.
        ramp = np.linspace(0, 1, math.prod(shape), dtype=np.float32).reshape(shape)
        traced = jax.make_jaxpr(call)(values, jax.random.key(0), ramp)
        with jax.ensure_compile_time_eval():
            lit, dark = (_first_layers_input(traced, values, x) for x in (ramp, 0 * ramp))
    except Exception:  # Its input's shape is not known, or it fails, as its real call will report.
        return False
    if lit is None or dark is None:
        return False
    gain = np.abs(lit - dark).max()
    centres_bytes = np.isclose(gain, 1, 0.1) and -dark.min() > _LEAST_MEAN_OF_BYTES
    return bool(_GAINS_FOR_BYTES[0] < gain < _GAINS_FOR_BYTES[1] or centres_bytes)


def from_keras(model: Any) -> KeyedClassifier:
    """The model in evaluation mode, with a copy of its variables as the classifier's weights."""
    if not hasattr(model, "stateless_call"):
        raise InputError(
            f"{model.name} is a Keras 2 model, which runs only on TensorFlow; save it as net.keras "
            "and pass that file to the jaxdef command, or wrap its `predict` in jaxdef.BlackBox"
        )
    require_jax_backend()
    if not model.built:
        raise InputError(
            f"the Keras model {model.name} is not built, so it has no weights; call it on an "
            "image, and then load its weights"
        )
    inputs = len(jax.tree.leaves(_declared_input(model)))
    if inputs > 1:
        raise InputError(
            f"the Keras model {model.name} has {inputs} inputs; pass a model of the images alone"
        )
    # Zero the seeds, which differ each time that a model is built and would defeat the cache.
    values = [np.zeros_like(x.value) if _is_seed(x) else np.array(x.value) for x in model.variables]
    call = _KerasCall(model)
    if not _takes_bytes(call, values):
        return KeyedClassifier(call, values, BATCH_FORMS)
    say_once(f"The Keras model {model.name} takes pixels from 0 to 255, and is given those")
    return KeyedClassifier(call, values, BATCH_FORMS, white=255)
