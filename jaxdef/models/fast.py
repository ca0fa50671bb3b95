"""A network that learns in few epochs, after the CIFAR-10 speed records (Jordan, 2024)."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

from jaxdef.models.layers import (
    Activations,
    Architecture,
    ConvNorm,
    Norm,
    WhitenedConv,
    conv,
    window_pool,
)

# A maximum over the image is large, and would start the logits far from zero.
_LOGIT_SCALE = 0.125


class FastCNN(Architecture):
    """Three blocks of two convolutions. It works at the image's own size, whatever that is."""

    widths: tuple[int, ...] = (32, 128, 128)
    starts_as_identity: ClassVar[bool] = True

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        seen, stem = {}, WhitenedConv(self.train, self.widths[0], name="stem")
        for number, width in enumerate(self.widths, 1):
            x = stem(x) if number == 1 else conv(width, use_bias=False)(x)
            x = nn.silu(Norm(self.train)(window_pool(x)))
            x = seen[f"stage{number}"] = nn.silu(ConvNorm(self.train, width)(x))
        features = x.max((1, 2))
        logits = nn.Dense(self.num_classes, name="head")(features * _LOGIT_SCALE)
        return {**seen, "features": features, "logits": logits}
