"""The built-in classifiers by name: a `Blueprint` before training, and a `Network` after it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static
from jaxdef.models.fast import FastCNN
from jaxdef.models.layers import Activations, ImageClassifier, Variables, fold, initialise
from jaxdef.models.plain import VGG16, MediumCNN, SmallCNN, SmallVGG, Substitute
from jaxdef.models.residual import ResNet, ResNet56V2, SmallWideResNet, WideResNet28
from jaxdef.models.transformer import ViT

# Checkpoints store these names, so the layers behind a name must never change.
ARCHITECTURES: dict[str, Callable[[int, bool], ImageClassifier]] = {
    "small-cnn": SmallCNN,
    "medium-cnn": MediumCNN,
    "small-vgg": SmallVGG,
    "small-wrn": SmallWideResNet,
    "fast-cnn-narrow": partial(FastCNN, widths=(16, 32, 64)),
    "fast-cnn": FastCNN,
    "fast-cnn-wide": partial(FastCNN, widths=(32, 128, 256)),
    "substitute": Substitute,
    "resnet18": ResNet,
    "resnet34": partial(ResNet, depths=(3, 4, 6, 3)),
    "resnet20": partial(ResNet, widths=(16, 32, 64), depths=(3, 3, 3), pad_shortcuts=True),
    "resnet56": partial(ResNet, widths=(16, 32, 64), depths=(9, 9, 9), pad_shortcuts=True),
    "resnet56-v2": ResNet56V2,
    "vgg16": VGG16,
    "wrn28": WideResNet28,
    "small-vit": partial(ViT, width=64, depth=3, heads=2),
    "vit-tiny": ViT,
}


class Blueprint(Pytree, saved_as="blueprint"):
    """A network without its weights: all that the training loop needs to know about it.

    Training calls `init`, then `train_logits` at each step, and `fold` at the end.

    Attributes:
        arch: A name in `ARCHITECTURES`.
        image_shape: Height, width and channels.
        num_classes: The number of logits.
        mean: What the network subtracts from pixels in [0, 1].
        deviation: What it then divides them by.
    """

    arch: str = static()
    image_shape: tuple[int, ...] = static()
    num_classes: int = static()
    mean: Any = 0.5
    deviation: Any = 0.25

    def __post_init__(self) -> None:
        if not isinstance(self.arch, str):
            raise InputError(
                f"arch is a {type(self.arch).__name__}, but here only a built-in architecture will "
                f"do; choose from {', '.join(ARCHITECTURES)}"
            )
        if self.arch not in ARCHITECTURES:
            raise InputError(
                f"no architecture is named {self.arch!r}; choose from {', '.join(ARCHITECTURES)}"
            )

    def module(self, train: bool) -> ImageClassifier:
        return ARCHITECTURES[self.arch](self.num_classes, train)

    def normalise(self, images: Array) -> Array:
        if images.shape[1:] != self.image_shape:
            raise InputError(
                f"the network takes images of shape {self.image_shape}, but these have shape "
                f"{images.shape[1:]}; use data of the shape that it was trained on"
            )
        return (images - self.mean) / self.deviation

    def init(self, seed: int) -> Variables:
        """The initial `params` and `batch_stats`."""
        example = jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32)
        return initialise(self.module(train=True), seed, example)

    def train_logits(self, variables: Variables, key: Array, images: Array) -> tuple[Array, Any]:
        """The logits in training mode, and the updated `batch_stats`."""
        activations, updates = self.module(train=True).apply(
            variables, self.normalise(images), rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return activations["logits"], updates.get("batch_stats", {})

    def fold(self, variables: Variables) -> "Network":
        """The finished classifier, with BatchNorm folded into its weights."""
        return Network(self, fold(variables["params"], variables["batch_stats"]))


class Network(Defense, saved_as="network"):
    """A trained built-in classifier, as `train` and `load` return it.

    BatchNorm is folded into the weights, so an image's logits do not depend on its batch. `train`
    takes these names as `arch`:

    | Name | Network |
    |---|---|
    | `small-cnn` | Three strided convolutions; enough for Fashion-MNIST |
    | `medium-cnn` | Five convolutions with BatchNorm; enough for CIFAR-10 on a CPU |
    | `fast-cnn`, `fast-cnn-narrow`, `fast-cnn-wide` | Six convolutions, for `Recipe.fast` |
    | `small-vgg`, `small-wrn`, `small-vit` | Cheap stand-ins for `vgg16`, `wrn28` and `vit-tiny` |
    | `substitute` | The attacker's network in Table 4 of the BUZZ supplement |
    | `resnet20`, `resnet56` | He et al.'s CIFAR networks, with zero-padded shortcuts |
    | `resnet18`, `resnet34` | With a 3×3 stem and no first pooling, for small images |
    | `resnet56-v2`, `vgg16` | The BUZZ authors' networks for CIFAR-10 and Fashion-MNIST |
    | `wrn28` | WRN-28-10 |
    | `vit-tiny` | A 12-layer vision transformer on an 8×8 grid of patches |

    The three `fast-cnn` networks have the widths 32-128-128, 16-32-64 and 32-128-256. `small-cnn`
    and `medium-cnn` lengthen their first stride on larger images, so their cost barely grows.

    Args:
        params: Its weights. Use `replace` to change them.

    Example:
        >>> model.activations(images)["logits"].shape
        (16, 10)
    """

    _blueprint: Blueprint
    params: Variables

    def activations(self, images: Array) -> Activations:
        """Compute the outputs of the network's layers.

        Args:
            images: A batch, as float32 NHWC in [0, 1].

        Returns:
            The outputs of `stage1`, `stage2` and so on, then `features` and `logits`.
        """
        module = self._blueprint.module(train=False)
        return module.apply({"params": self.params}, self._blueprint.normalise(images))  # type: ignore[return-value]

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(self.activations(images)["logits"])


class Encoder(Pytree, saved_as="encoder"):
    """A network that was trained without labels. It has activations, but no logits or verdict."""

    _network: Network

    def activations(self, images: Array) -> Activations:
        return {
            name: x for name, x in self._network.activations(images).items() if name != "logits"
        }
