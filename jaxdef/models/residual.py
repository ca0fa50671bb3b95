"""The built-in residual networks, in their forms for small images: with a 3×3 stem."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxdef.models.layers import (
    Activations,
    ConvNorm,
    ImageClassifier,
    Norm,
    conv,
    flatten,
    max_pool,
)


class ResNet(ImageClassifier):
    """ResNet (He et al., 2016), with two convolutions a block and no pooling after the stem."""

    widths: tuple[int, ...] = (64, 128, 256, 512)
    depths: tuple[int, ...] = (2, 2, 2, 2)
    pad_shortcuts: bool = False
    """Widen a shortcut with zeros, as their CIFAR networks do, in place of a 1×1 convolution."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        x = nn.relu(ConvNorm(self.train, self.widths[0])(x))
        activations["stem"] = x
        for number, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True), 1):
            for _ in range(depth):
                added = width - x.shape[-1]  # A block that adds channels also halves the size.
                y = nn.relu(ConvNorm(self.train, width, stride=2 if added else 1)(x))
                y = ConvNorm(self.train, width)(y)
                if added and self.pad_shortcuts:
                    x = jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(added // 2, added // 2)])
                elif added:
                    x = ConvNorm(self.train, width, size=1, stride=2)(x)
                x = nn.relu(x + y)
            activations[f"stage{number}"] = x
        features = x.mean((1, 2))
        return self.with_head(activations, features)


class ResNet56V2(ImageClassifier):
    """The pre-activation bottleneck network that BUZZ uses on CIFAR-10."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        x = nn.relu(ConvNorm(self.train, 16)(x))
        activations["stem"] = x
        for number, (inner, outer) in enumerate(((16, 64), (64, 128), (128, 256)), 1):
            for block in range(6):
                stride = 2 if number > 1 and block == 0 else 1
                y = x if (number, block) == (1, 0) else nn.relu(Norm(self.train)(x))
                y = nn.relu(ConvNorm(self.train, inner, 1, stride)(y))
                y = conv(outer, 1)(nn.relu(ConvNorm(self.train, inner)(y)))
                x = y + (conv(outer, 1, stride)(x) if block == 0 else x)
            activations[f"stage{number}"] = x
        # The pooling is 8×8 and not global, so larger images get a wider last layer.
        window = (min(8, x.shape[1]), min(8, x.shape[2]))
        features = flatten(nn.avg_pool(nn.relu(Norm(self.train)(x)), window, window))
        return self.with_head(activations, features)


class WideResNet28(ImageClassifier):
    """A wide residual network of depth 28 (Zagoruyko and Komodakis, 2016); by default WRN-28-10."""

    widen: int = 10

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        activations = {}
        x = conv(16, use_bias=False)(x)
        activations["stem"] = x
        for number, base in enumerate((16, 32, 64), 1):
            width = base * self.widen
            for block in range(4):
                stride = 2 if number > 1 and block == 0 else 1
                y = nn.relu(Norm(self.train)(x))
                if block == 0:
                    x = conv(width, 1, stride, use_bias=False)(y)
                y = nn.relu(ConvNorm(self.train, width, stride=stride)(y))
                x = x + conv(width, use_bias=False)(y)
            activations[f"stage{number}"] = x
        features = nn.relu(Norm(self.train)(x)).mean((1, 2))
        return self.with_head(activations, features)


class SmallWideResNet(ImageClassifier):
    """A pooled stem and two pre-activation blocks: a cheap stand-in for WRN-28."""

    @nn.compact
    def __call__(self, x: Array) -> Activations:
        x = max_pool(conv(32, use_bias=False)(x), self.train)
        x = nn.relu(Norm(self.train)(x))
        activations = {"stage1": x}
        for number, width in enumerate((64, 128), 2):
            y = nn.relu(ConvNorm(self.train, width, stride=2)(x))
            x = conv(width, 1, 2, use_bias=False)(x) + conv(width, use_bias=False)(y)
            x = nn.relu(Norm(self.train)(x))
            activations[f"stage{number}"] = x
        features = x.mean((1, 2))
        return self.with_head(activations, features)
