"""The built-in convolutional classifiers that have no residual connections."""

import flax.linen as nn
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.models.layers import (
    Activations,
    ConvNorm,
    ImageClassifier,
    Norm,
    conv,
    flatten,
    max_pool,
)


def _stride_factor(x: Array) -> int:
    """The image's side in multiples of 32 pixels, rounded.

    The small networks multiply their first stride by it, so that large images cost little more.
    """
    return max(1, (min(x.shape[1:3]) + 16) // 32)


class SmallCNN(ImageClassifier):
    """Three strided convolutions: enough for Fashion-MNIST, and quick on a CPU."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        stride = 2 * _stride_factor(x)
        layers = conv(24, stride + 3, stride), conv(48, 3, 2), conv(64, 3, 2)
        for number, layer in enumerate(layers, 1):
            x = nn.relu(layer(x))
            activations[f"stage{number}"] = x
        features = nn.relu(nn.Dense(128)(flatten(x)))
        return self.with_head(activations, features)


class MediumCNN(ImageClassifier):
    """Five convolutions with BatchNorm: enough for CIFAR-10 on a CPU."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        stride = _stride_factor(x)
        for number, widths in enumerate(((24,), (64, 64), (128, 128)), 1):
            size = 3 + stride // 2 * 2  # An odd size that is larger than the stride.
            x = conv(widths[0], size, stride, use_bias=False)(x)
            stride = 1
            # Pool before BatchNorm, which would otherwise cost as much as the convolution.
            x = max_pool(x, self.train)
            x = nn.relu(Norm(self.train)(x))
            for width in widths[1:]:
                x = nn.relu(ConvNorm(self.train, width)(x))
            activations[f"stage{number}"] = x
        features = nn.relu(nn.Dense(128)(flatten(x)))
        return self.with_head(activations, features)


class SmallVGG(ImageClassifier):
    """Five narrow convolutions and no hidden dense layer: a cheap stand-in for VGG16."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        for number, width in enumerate((16, 32, 64), 1):
            if number == 3:
                x = nn.relu(ConvNorm(self.train, width)(x))
            x = max_pool(conv(width, use_bias=False)(x), self.train)
            x = nn.relu(Norm(self.train)(x))
            activations[f"stage{number}"] = x
        features = nn.relu(ConvNorm(self.train, 128)(x)).mean((1, 2))
        return self.with_head(activations, features)


class Substitute(ImageClassifier):
    """The attacker's network in Table 4 of the BUZZ supplement."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        if min(x.shape[1:3]) < 16:
            raise InputError("the substitute network needs images of at least 16×16; use small-cnn")
        activations = {}
        for number, width in enumerate((64, 128), 1):
            for _ in range(2):
                x = nn.relu(nn.Conv(width, (3, 3), padding="VALID")(x))
            x = max_pool(x, self.train)
            activations[f"stage{number}"] = x
        x = nn.Dropout(0.5, deterministic=not self.train)(nn.relu(nn.Dense(256)(flatten(x))))
        features = nn.relu(nn.Dense(256)(x))
        return self.with_head(activations, features)


class VGG16(ImageClassifier):
    """The BUZZ authors' network for Fashion-MNIST.

    It has thirteen convolutions, each followed by ReLU and BatchNorm, and two hidden dense layers.
    """

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        stages = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
        for number, (width, depth) in enumerate(stages, 1):
            for layer in range(depth):
                x = Norm(self.train)(nn.relu(conv(width)(x)))
                if layer < depth - 1:
                    x = nn.Dropout(0.3 if number == 1 else 0.4, deterministic=not self.train)(x)
            x = max_pool(x, self.train)
            activations[f"stage{number}"] = x
        x = flatten(x)
        for _ in range(2):
            x = nn.Dropout(0.5, deterministic=not self.train)(x)
            x = Norm(self.train)(nn.relu(nn.Dense(512)(x)))
        return self.with_head(activations, x)
