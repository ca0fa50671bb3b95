"""`Layers`: a user's model as an extractor, which shows its hidden layers by name."""

import difflib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Function, as_defense
from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.pytorch import is_compiled_module, is_wrapped_module
from jaxdef.core.defense import Classifier, Defense
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static
from jaxdef.detectors.hidden import naming
from jaxdef.detectors.hidden.graph import Graph

_LISTED_NAMES = 12
EVERY_LAYER = "affine*"


class NoLayersError(InputError):
    """The model shows only its scores. The text gives the cause and the remedy."""


def as_extractor(model: Any) -> Pytree:
    """Keep a pytree that has an `activations(images)` method, and make any other a defense."""
    if isinstance(model, Pytree) and hasattr(model, "activations"):
        return model
    return as_defense(model)


def _is_torch(model: Any) -> bool:
    return is_wrapped_module(model) or is_compiled_module(model)


def why_no_layers(model: Any) -> str | None:
    """Why this kind of model can never show its layers, or None if it may."""
    if (
        hasattr(model, "activations")
        or isinstance(model, Classifier | Function)
        or _is_torch(model)
    ):
        return None
    if isinstance(model, BlackBox):
        return "a BlackBox runs outside JAX; pass a Flax or PyTorch model as the extractor"
    return f"a {type(model).__name__} is not a bare classifier; pass the classifier inside it"


def _trace(model: Any, image_shape: tuple[int, ...]) -> Graph:
    """Trace a model's scores for one image into a `Graph`."""
    if isinstance(model, Classifier):  # The paths of its weights can name layers.
        return Graph(
            lambda params, x: _scores(model.replace(params=params), x), model.params, image_shape
        )
    return Graph(lambda _, x: _scores(model, x), (), image_shape)


def _scores(model: Any, images: Array) -> Array:
    return model(jax.random.key(0), images).scores


def _check_names(names: Sequence[str], known: Collection[str]) -> None:
    """Refuse a layer's name that the model lacks, suggesting the nearest ones."""
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, 5)
            listed = ", ".join(near or [*known][:_LISTED_NAMES])
            raise InputError(f"the model has no layer named {name!r}; try {listed}")


class Layers(Pytree, saved_as="layers"):
    """The hidden layers of a Flax, PyTorch or plain JAX classifier, as a detector's extractor.

    A method that is given the model itself takes the default layers. Use this to choose others,
    or to read activations yourself. Layers are found from the model's structure, in which the
    *trunk* is the tensors that no shortcut passes by. Layers inside a `scan` count as one.

    - `stage1`, `stage2` and so on (default): the trunk's last tensor at each resolution. In a
      transformer or a perceptron, up to four evenly spaced blocks.
    - `features` (default): the input of the final linear layer, or the output if there is none.
    - `block1`, `block2` and so on: the trunk after each layer or residual block.
    - `affine1`, `affine2` and so on: each convolution and linear layer, on the trunk or off it.
      `affine*` alone names them all.
    - `scores`: the model's output.
    - A submodule's path: `layer3.0.conv1` in PyTorch, as in `named_modules()`, with `model.` in
      front for a model by name; `Block_0/Conv_1` in linen or under `jax.named_scope`; and
      `blocks/0/conv` for an NNX layer that has weights of its own.

    A `Network` has only its stages, `features`, `scores` and `affine*`. A `BlackBox`, a PyTorch
    module that cannot be compiled, and a defense such as `Preprocess` or `Ensemble` show no layers.
    `Layers` refuses them; a method that is given one uses its scores, with a warning.

    Args:
        model: A classifier, or any pytree with a method `activations(images)` that returns a dict.
        names: The layers to read. An unknown name gets an error that lists the near ones.

    Example:
        >>> layers = jaxdef.detectors.Layers(model, ["stage1", "features"])
        >>> list(layers.activations(images))
        ['stage1', 'features']
    """

    model: Any
    names: Sequence[str] | None = static(default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_extractor(self.model))
        if cause := why_no_layers(self.model):
            raise NoLayersError(cause)
        if self.names is not None:
            names = (self.names,) if isinstance(self.names, str) else tuple(self.names)
            if not names or not all(isinstance(name, str) for name in names):
                raise InputError(f"names is {self.names!r}; pass one or more layers' names")
            object.__setattr__(self, "names", names)

    def _traceable(self, image_shape: tuple[int, ...]) -> Any:
        """The model as JAX code. For a PyTorch module, that is its compiled form."""
        if not _is_torch(self.model):
            return self.model
        try:
            return self.model.compiled(image_shape)
        except InputError as error:
            raise NoLayersError(str(error)) from error

    def _chosen_from(self, seen: dict[str, Array]) -> dict[str, Array]:
        """Pick the wanted layers from those that a model's own `activations` gave."""
        if self.names is None:
            return {name: x for name, x in seen.items() if name != "logits"}
        seen = {"scores" if name == "logits" else name: x for name, x in seen.items()}
        _check_names(self.names, seen)
        return {name: seen[name] for name in self.names}

    def activations(self, images: Array) -> dict[str, Array]:
        """Read the layers. It works under `jit`.

        Args:
            images: A batch, NHWC, as uint8 or as floats in [0, 1].

        Returns:
            Each layer's output by its name, with channels last.
        """
        return self._with_scores(images)[0]

    def _with_scores(self, images: Array) -> tuple[dict[str, Array], Array | None]:
        """Read the layers, and from the same pass the model's scores, if it has any."""
        images = jnp.asarray(images / 255 if images.dtype == jnp.uint8 else images, jnp.float32)
        wants_affine = self.names == (EVERY_LAYER,) and isinstance(self.model, Defense)
        if hasattr(self.model, "activations") and not wants_affine:
            seen = self.model.activations(images)
            return self._chosen_from(seen), seen.get("logits")

        model = self._traceable(images.shape[1:])
        # The layers that a PyTorch module reports itself. The others are nodes of the graph.
        seen = {}
        graph = _trace(model, images.shape[1:])
        if self.names is None or wants_affine:
            find_layers = naming.affine_layers if wants_affine else naming.default_layers
            nodes = find_layers(graph.nodes)
            if not nodes:
                raise NoLayersError("the model has no hidden layer; name its 'scores' in Layers")
            names: Sequence[str] = list(nodes)
        else:
            nodes = naming.all_layers(graph.nodes)
            if _is_torch(model):
                seen = model.layer_outputs(images)
            else:
                nodes |= naming.own_layers(graph.nodes)
            _check_names(self.names, nodes | seen)
            names = self.names

        def one(image: Array) -> tuple[dict[str, Array], Array]:
            values = graph.run(image)
            layers = {x: nodes[x].channels_last(values[nodes[x]]) for x in names if x not in seen}
            return layers, values[graph.nodes[-1]][0]

        layers, scores = jax.vmap(one)(images)
        return {name: (seen | layers)[name].astype(jnp.float32) for name in names}, scores

    def _through_head(self, images: Array, masks: Array) -> tuple[Array, Array]:
        """The scores, and the scores again with the last hidden layer multiplied by each mask.

        `masks` has shape (masks, images, features). KD+BU uses this for its dropout.
        """
        graph = _trace(self._traceable(images.shape[1:]), images.shape[1:])
        features, scores = naming.default_layers(graph.nodes).get("features"), graph.nodes[-1]
        if features is None or features is scores:
            raise NoLayersError("the model does not end in a hidden layer and a linear one")

        def one(image: Array, masks: Array) -> tuple[Array, Array]:
            values = graph.run(image)
            masked = masks * values[features].ravel()
            again = jax.vmap(lambda x: graph.run(image, {features: x})[scores][0])(masked)
            return values[scores][0], again

        return jax.vmap(one, (0, 1), (0, 1))(images, masks)
