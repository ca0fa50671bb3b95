"""A network that learns in few epochs, after the CIFAR-10 speed records (Jordan, 2024)."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

from jaxdef.models.layers import (
    Activations,
    ConvNorm,
    ImageClassifier,
    Norm,
    WhitenedConv,
    conv,
    window_pool,
)

# Scales the features down, since global max-pooling would start the logits far from zero.
_LOGIT_SCALE = 0.125


class FastCNN(ImageClassifier):
    """Three blocks of two convolutions, to be trained with `Recipe.fast`.

    The first convolution is whitened, and the others start as the identity. Unlike in the other
    small networks, the strides do not grow with the image.
    """

    widths: tuple[int, ...] = (32, 128, 128)
    starts_as_identity: ClassVar[bool] = True

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        stem = WhitenedConv(self.train, self.widths[0], name="stem")
        for number, width in enumerate(self.widths, 1):
            x = stem(x) if number == 1 else conv(width, use_bias=False)(x)
            x = nn.silu(Norm(self.train)(window_pool(x)))
            x = nn.silu(ConvNorm(self.train, width)(x))
            activations[f"stage{number}"] = x
        features = x.max((1, 2))
        logits = nn.Dense(self.num_classes, name="head")(features * _LOGIT_SCALE)
        return {**activations, "features": features, "logits": logits}
