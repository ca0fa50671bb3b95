"""Networks without shortcuts."""

import flax.linen as nn
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.models.layers import Activations, Architecture, ConvNorm, Norm, conv, flatten, max_pool


def _scale(x: Array) -> int:
    """The CPU networks' first stride grows with the image, so that their cost barely does."""
    return max(1, (min(x.shape[1:3]) + 16) // 32)


class SmallCNN(Architecture):
    """Three strided convolutions: enough for Fashion-MNIST, and quick on a CPU."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        seen, stride = {}, 2 * _scale(x)
        layers = conv(24, stride + 3, stride), conv(48, 3, 2), conv(64, 3, 2)
        for number, layer in enumerate(layers, 1):
            x = seen[f"stage{number}"] = nn.relu(layer(x))
        features = nn.relu(nn.Dense(128)(flatten(x)))
        logits = nn.Dense(self.num_classes, name="head")(features)
        return {**seen, "features": features, "logits": logits}


class MediumCNN(Architecture):
    """Five convolutions with BatchNorm: enough for CIFAR-10 on a CPU."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        seen = {}
        stride = _scale(x)
        for number, (first, *others) in enumerate(((24,), (64, 64), (128, 128)), 1):
            # Pooling before the normalisation quarters its cost, which rivals the convolution's.
            x = max_pool(conv(first, 3 + stride // 2 * 2, stride, use_bias=False)(x), self.train)
            x, stride = nn.relu(Norm(self.train)(x)), 1
            for width in others:
                x = nn.relu(ConvNorm(self.train, width)(x))
            seen[f"stage{number}"] = x
        features = nn.relu(nn.Dense(128)(flatten(x)))
        logits = nn.Dense(self.num_classes, name="head")(features)
        return {**seen, "features": features, "logits": logits}


class SmallVGG(Architecture):
    """Five narrow convolutions and no hidden dense layer: VGG16's stand-in on a CPU."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        seen = {}
        for number, width in enumerate((16, 32, 64), 1):
            if number == 3:
                x = nn.relu(ConvNorm(self.train, width)(x))
            x = max_pool(conv(width, use_bias=False)(x), self.train)
            x = seen[f"stage{number}"] = nn.relu(Norm(self.train)(x))
        features = nn.relu(ConvNorm(self.train, 128)(x)).mean((1, 2))
        logits = nn.Dense(self.num_classes, name="head")(features)
        return {**seen, "features": features, "logits": logits}


class Substitute(Architecture):
    """The attacker's network in Table 4 of the BUZZ supplement."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        if min(x.shape[1:3]) < 16:
            raise InputError("the substitute network needs images of at least 16×16; use small-cnn")
        seen = {}
        for number, width in enumerate((64, 128), 1):
            for _ in range(2):
                x = nn.relu(nn.Conv(width, (3, 3), padding="VALID")(x))
            x = seen[f"stage{number}"] = max_pool(x, self.train)
        x = nn.Dropout(0.5, deterministic=not self.train)(nn.relu(nn.Dense(256)(flatten(x))))
        features = nn.relu(nn.Dense(256)(x))
        logits = nn.Dense(self.num_classes, name="head")(features)
        return {**seen, "features": features, "logits": logits}


class VGG16(Architecture):
    """Thirteen convolutions, each followed by ReLU and BatchNorm, and two dense layers."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        seen = {}
        stages = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
        for number, (width, depth) in enumerate(stages, 1):
            for layer in range(depth):
                x = Norm(self.train)(nn.relu(conv(width)(x)))
                if layer < depth - 1:
                    x = nn.Dropout(0.3 if number == 1 else 0.4, deterministic=not self.train)(x)
            x = seen[f"stage{number}"] = max_pool(x, self.train)
        x = flatten(x)
        for _ in range(2):
            x = nn.Dropout(0.5, deterministic=not self.train)(x)
            x = Norm(self.train)(nn.relu(nn.Dense(512)(x)))
        return {**seen, "features": x, "logits": nn.Dense(self.num_classes, name="head")(x)}
