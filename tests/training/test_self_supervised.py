import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxdef
from jaxdef import Recipe
from jaxdef.models.network import Blueprint
from jaxdef.training.loop import fit_variables
from jaxdef.training.mae import _MaskedAutoencoder
from jaxdef.training.simclr import _SimCLR, contrastive_loss


def test_the_contrastive_loss_is_nt_xent():
    z = np.random.default_rng(0).normal(size=(6, 4))
    unit = z / np.linalg.norm(z, axis=1, keepdims=True)
    logits = unit @ unit.T / 0.5
    terms = [logsumexp(np.delete(logits[i], i)) - logits[i, (i + 3) % 6] for i in range(6)]
    assert contrastive_loss(z) == pytest.approx(np.mean(terms), rel=1e-5)


@pytest.mark.parametrize(
    "trainer",
    [
        _SimCLR(Blueprint("small-cnn", (14, 14, 1), 256)),
        _MaskedAutoencoder(Blueprint("small-vit", (14, 14, 1), 2)),
    ],
    ids=["simclr", "mae"],
)
@pytest.mark.slow
def test_the_loss_falls_on_unseen_images(trainer, sample):
    train, test = sample.train.pixels[:640, ::2, ::2], sample.test[:64].images[:, ::2, ::2]
    before = trainer.init(0)
    after = fit_variables(trainer, before, train, np.zeros(640), Recipe(2, 32, "adam", 0.003), 0)
    loss = jax.jit(lambda variables: trainer.loss(variables, jax.random.key(0), test, None)[0])
    assert loss(after) < 0.95 * loss(before)
    assert "logits" not in jax.eval_shape(trainer.finish(after).activations, test)


def test_mae_needs_a_transformer(sample):
    with pytest.raises(jaxdef.InputError, match="needs a transformer"):
        jaxdef.detectors.train_mae(sample.test.pixels[:8], "small-cnn")
