"""Training a feature extractor without labels, as a masked autoencoder (He et al., 2022)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.models.layers import Variables, initialise
from jaxdef.models.network import Blueprint, Encoder, Network
from jaxdef.models.transformer import PatchDecoder, ViT, to_patches
from jaxdef.training.loop import Trainer, fit
from jaxdef.training.recipe import Recipe

# The share of the patches that the encoder sees.
_VISIBLE = 0.25


class _MaskedAutoencoder(Trainer):
    """A ViT encodes the visible patches, and a small decoder predicts the others' pixels."""

    blueprint: Blueprint

    def _encoder_and_decoder(self) -> tuple[ViT, PatchDecoder]:
        encoder = self.blueprint.module(train=True)
        if not isinstance(encoder, ViT):
            raise InputError(
                f"MAE needs a transformer; use small-vit or vit-tiny, not {self.blueprint.arch}"
            )
        images = jax.ShapeDtypeStruct((1, *self.blueprint.image_shape), jnp.float32)
        _, patches, values = jax.eval_shape(to_patches, images).shape
        return encoder, PatchDecoder(patches, values, encoder.depth // 3)

    def init(self, seed: int) -> Variables:
        encoder, decoder = self._encoder_and_decoder()
        example = jnp.zeros((1, 1, encoder.width)), jnp.zeros((1, 1), jnp.int32)
        params = {
            "encoder": self.blueprint.init(seed)["params"],
            "decoder": initialise(decoder, seed + 1, *example)["params"],
        }
        return {"params": params, "batch_stats": {}}

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        (encoder, decoder), params = self._encoder_and_decoder(), variables["params"]
        images = self.blueprint.normalise(inputs)
        order = jax.random.uniform(key, (len(images), decoder.patches)).argsort(-1)
        visible, hidden = jnp.split(order, [max(1, round(_VISIBLE * decoder.patches))], -1)
        tokens = encoder.apply({"params": params["encoder"]}, images, visible)["stage3"]  # type: ignore[call-overload]
        errors = decoder.apply({"params": params["decoder"]}, tokens, visible) - to_patches(images)  # type: ignore[operator]
        return jnp.take_along_axis((errors**2).mean(-1), hidden, -1).mean(), {}

    def finish(self, variables: Variables) -> Encoder:
        return Encoder(Network(self.blueprint, variables["params"]["encoder"]))


def train_mae(
    images: ArrayLike,
    arch: str = "small-vit",
    recipe: Recipe = Recipe(10, 128, "adam", 0.003),
    *,
    seed: int = 0,
) -> Encoder:
    """Train an extractor without labels, by predicting three quarters of the patches from the rest.

    Unlike the paper, it uses the recipe's optimiser and not AdamW, and the ViT pools its tokens and
    has no class token.

    Args:
        images: Training images, NHWC, as uint8 or as floats in [0, 1].
        arch: `small-vit` or `vit-tiny`.
        recipe: As in `jaxdef.train`.
        seed: For the first weights, the order of the images and the masks.

    Returns:
        An extractor for a detector. It has activations, and no class scores.

    Example:
        >>> encoder = jaxdef.detectors.train_mae(images, recipe=jaxdef.Recipe(1, 16, "adam", 0.001))
        >>> "features" in encoder.activations(images)
        True

    Reference:
        He et al., "Masked Autoencoders Are Scalable Vision Learners", 2022.
    """
    images = check_images(images)
    trainer = _MaskedAutoencoder(Blueprint(arch, images.shape[1:], 2))
    return fit(trainer, images, np.zeros(len(images), np.int32), recipe, seed)
