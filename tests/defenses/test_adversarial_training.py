import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxdef import L1, InputError, Linf, Recipe, defenses
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem(16)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(4)(images.reshape(len(images), -1) - 0.5)


def madry(threat, recipe):
    return defenses.train_madry(IMAGES, LABELS, threat, Linear(), recipe, steps=2)


def tramer(threat, recipe):
    return defenses.train_tramer(IMAGES, LABELS, threat, [TOY], Linear(), recipe)


@pytest.mark.slow
@pytest.mark.parametrize("train", [madry, tramer])
def test_a_flax_module_learns_from_examples_in_l1_too(train):
    recipe = Recipe(epochs=3, batch_size=8, optimizer="sgd")
    clean, attacked = (jax.tree.leaves(train(L1(eps), recipe).params)[-1] for eps in (0, 2))
    assert np.isfinite(attacked).all() and np.abs(attacked - clean).max() > 1e-5


@pytest.mark.parametrize("train", [madry, tramer])
def test_the_attack_takes_the_recipe_s_precision(train, monkeypatch):
    monkeypatch.setattr(f"jaxdef.defenses.{train.__name__}.fit", lambda trainer, *_: trainer)
    trainer = train(Linf(0.1), Recipe(precision="bfloat16"))
    step = jax.jit(trainer.loss).trace(trainer.init(0), jax.random.key(0), IMAGES, LABELS)
    # On a CPU the search's loop is marked for the bfloat16 kernels. Elsewhere it holds casts.
    assert "bfloat16=True" in str(step.jaxpr) or "bf16" in str(step.jaxpr)


@pytest.mark.parametrize("train", [madry, tramer])
def test_an_infinite_radius_is_refused(train):
    with pytest.raises(InputError, match="needs a finite radius"):
        train(Linf(), Recipe())


def test_a_source_with_too_few_classes_is_refused():
    with pytest.raises(InputError, match="source 0 has 2 classes"):
        defenses.train_tramer(IMAGES, LABELS, Linf(0.1), [toy_problem(classes=2)[0]], Linear())
