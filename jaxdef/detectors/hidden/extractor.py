"""A user's model as an extractor."""

import difflib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Function, as_defense
from jaxdef.adapters.black_box import BlackBox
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
    """A pytree with an `activations(images)` method, or else any model as a defense."""
    return (
        model if isinstance(model, Pytree) and hasattr(model, "activations") else as_defense(model)
    )


def _is_torch(model: Any) -> bool:
    """By what it offers, so that PyTorch is not imported for other models."""
    return hasattr(model, "twin")


def why_closed(model: Any) -> str | None:
    """Why no image of any size would show this model's layers."""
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
    if isinstance(model, Classifier):  # The paths of its weights can name layers.
        return Graph(
            lambda params, x: _scores(model.replace(params=params), x), model.params, image_shape
        )
    return Graph(lambda _, x: _scores(model, x), (), image_shape)


def _scores(model: Any, images: Array) -> Array:
    return model(jax.random.key(0), images).scores


def _check_names(names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, 5)
            listed = ", ".join(near or [*known][:_LISTED_NAMES])
            raise InputError(f"the model has no layer named {name!r}; try {listed}")


class Layers(Pytree, saved_as="layers"):
    """The hidden layers of a Flax, PyTorch or plain JAX classifier, as a detector's extractor.

    A method that is given the model itself takes the default layers. Use this to choose others,
    or to read activations yourself.

    Args:
        model: A classifier. A PyTorch module must be one that jaxdef can compile.
        names: The layers. By default they are `stage1`, `stage2` and so on, the last tensor of
            the trunk at each resolution, or up to four evenly spaced ones in a transformer; and
            `features`, the input of the final linear layer. You may also name `block1`, `block2`
            and so on, the trunk after each layer or residual block; `affine1` and so on, each
            convolution or linear layer, or `affine*` alone for all those; `scores`; or a
            submodule's path, such as `layer3.0.conv1` in PyTorch and `Block_0/Conv_1` in Flax.

    Example:
        >>> layers = jaxdef.detectors.Layers(model, ["stage1", "features"])
        >>> list(layers.activations(images))
        ['stage1', 'features']
    """

    model: Any
    names: Sequence[str] | None = static(default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_extractor(self.model))
        if cause := why_closed(self.model):
            raise NoLayersError(cause)
        if self.names is not None:
            names = (self.names,) if isinstance(self.names, str) else tuple(self.names)
            if not names or not all(isinstance(name, str) for name in names):
                raise InputError(f"names is {self.names!r}; pass one or more layers' names")
            object.__setattr__(self, "names", names)

    def _traceable(self, image_shape: tuple[int, ...]) -> Any:
        if not _is_torch(self.model):
            return self.model
        try:
            return self.model.twin(image_shape)
        except InputError as error:
            raise NoLayersError(str(error)) from error

    def _chosen_from(self, seen: dict[str, Array]) -> dict[str, Array]:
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
        """The same pass gives the model's scores, if it has any."""
        images = jnp.asarray(images / 255 if images.dtype == jnp.uint8 else images, jnp.float32)
        every = self.names == (EVERY_LAYER,) and isinstance(self.model, Defense)
        if hasattr(self.model, "activations") and not every:
            seen = self.model.activations(images)
            return self._chosen_from(seen), seen.get("logits")

        model, seen = self._traceable(images.shape[1:]), {}
        graph = _trace(model, images.shape[1:])
        if self.names is None or every:
            if not (
                nodes := (naming.affine_layers if every else naming.default_layers)(graph.nodes)
            ):
                raise NoLayersError("the model has no hidden layer; name its 'scores' in Layers")
        else:
            nodes = naming.all_layers(graph.nodes)
            if _is_torch(model):
                seen = model.layer_outputs(images)
            else:
                nodes |= naming.own_layers(graph.nodes)
            _check_names(self.names, nodes | seen)
        names = [*nodes] if every else self.names or [*nodes]

        def one(image: Array) -> tuple[dict[str, Array], Array]:
            values = graph.run(image)
            layers = {x: nodes[x].channels_last(values[nodes[x]]) for x in names if x not in seen}
            return layers, values[graph.nodes[-1]][0]

        layers, scores = jax.vmap(one)(images)
        return {name: (seen | layers)[name].astype(jnp.float32) for name in names}, scores

    def _through_head(self, images: Array, masks: Array) -> tuple[Array, Array]:
        """The scores; and, for each of (masks, images, features), those of the masked features."""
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
