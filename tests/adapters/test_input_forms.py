"""A JAX function gets images in the form that it takes, and is never misread."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdef
from jaxdef import InputError
from jaxdef.adapters import as_defense

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.random((3, 2, 5, 3), np.float32)
WEIGHTS = GENERATOR.normal(size=(2, 5, 3, 4)).astype(np.float32)
MATRIX, LOGITS = WEIGHTS.reshape(30, 4), np.einsum("nhwc,hwck->nk", IMAGES, WEIGHTS)
FIRST = WEIGHTS.transpose(2, 0, 1, 3)


def scores(model, images=IMAGES):
    return jaxdef.predict(model, images).scores


@pytest.mark.parametrize(
    "function",
    [
        lambda image: image.ravel() @ MATRIX,
        lambda image: image.reshape(1, -1) @ MATRIX,
        lambda image: (image.reshape(-1, 30) @ MATRIX).squeeze(),
        # On a batch this runs too, and gives a row of scores for each row of pixels.
        lambda image: (image[..., None] * WEIGHTS).sum((0, 1, 2)),
        lambda image: jnp.einsum("chw,chwk->k", image, FIRST),
        lambda batch: jnp.einsum("nchw,chwk->nk", batch, FIRST),
        lambda batch: jnp.einsum("hwc,hwck->k", batch.squeeze(0), WEIGHTS)[None],
        lambda vectors: {"logits": vectors @ MATRIX},
    ],
)
def test_each_form_gives_the_same_logits(function):
    np.testing.assert_allclose(scores(function), LOGITS, atol=1e-5)


def test_pooling_one_image_is_not_taken_for_pooling_a_batch():
    found = scores(lambda image: image.mean((0, 1)) @ MATRIX[:3])
    np.testing.assert_allclose(found, IMAGES.mean((1, 2)) @ MATRIX[:3], atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x[::-1].reshape(1, -1) @ MATRIX, "cannot tell which is meant"),
        (lambda x: x.reshape(-1, 10) @ MATRIX[:10], r"shape \(3, 4\) for one image"),
        (lambda x: x.reshape(len(x), -1).mean(1), "one number an image"),
        (jaxdef.Classifier(lambda w, x: x.ravel() @ w, MATRIX), "takes single HWC images"),
        (jaxdef.Classifier(lambda w, x: x.mean((0, 1)) @ w, MATRIX[:3]), "takes single HWC"),
    ],
)
def test_what_could_be_misread_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        scores(model)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, images, train=True):
        x = nn.Dropout(0.5, deterministic=not train)(images.reshape(len(images), -1))
        return nn.Dense(4, use_bias=False)(x) + jax.random.normal(self.make_rng("noise"), [4]) / 1e3


def test_a_linen_pair_is_evaluated_and_stays_random_behind_a_normalisation():
    params = {"Dense_0": {"kernel": MATRIX}}
    model = jaxdef.normalised((Noisy(), params), 0, 0.5)
    one, other = (jaxdef.predict(model, IMAGES, seed=x).scores for x in (0, 1))
    np.testing.assert_allclose(one, 2 * LOGITS, atol=0.01)
    assert (one != other).all()
    with pytest.raises(InputError, match=r"pair \(module, variables\)"):
        scores(jaxdef.Classifier(Noisy().apply, {"params": params}))


def test_a_bound_linen_module_is_evaluated_too():
    bound = Noisy().bind({"params": {"Dense_0": {"kernel": MATRIX}}})
    np.testing.assert_allclose(scores(bound), LOGITS, atol=0.01)


class NoisyNnx(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(5)

    def __call__(self, images):
        return images.reshape(-1, 30) @ MATRIX + jax.random.normal(self.rngs.noise(), [4])


def test_an_nnx_module_that_always_draws_is_random_and_checkpoints_still_know_it():
    one, other = (jaxdef.predict(NoisyNnx(), IMAGES, seed=x).scores for x in (0, 1))
    assert (one != other).all()
    under_zero = as_defense(NoisyNnx())(jax.random.key(0), IMAGES).scores
    np.testing.assert_allclose(under_zero, NoisyNnx()(IMAGES), atol=1e-5)
