"""The trainers take a user's Flax module wherever they take an architecture's name."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdef
from jaxdef import InputError, Linf, Recipe, attacks, defenses, detectors
from jaxdef.adapters.jax_models.flax_modules import is_untrained_module
from jaxdef.models.custom import blueprint_of
from jaxdef.storage.cache.stages import Stages

GENERATOR = np.random.default_rng(0)
LABELS = np.arange(96, dtype=np.int32) % 3
IMAGES = (0.5 * GENERATOR.random((96, 6, 6, 3)) + 0.5 * np.eye(3)[LABELS, None, None]).astype("f")
RECIPE = Recipe(8, 16, "adam", 0.03)


def layers(images, train, classes=3):
    x = nn.BatchNorm(not train, momentum=0.8)(nn.Conv(8, (3, 3), 2)(images))
    return nn.Dense(classes)(nn.Dropout(0.2, deterministic=not train)(nn.relu(x).mean((1, 2))))


class Linen(nn.Module):
    classes: int = 3

    @nn.compact
    def __call__(self, images, train):
        self.sow("losses", "brightness", images.mean())
        return layers(images, train, self.classes)


class Deterministic(nn.Module):
    @nn.compact
    def __call__(self, images, *, deterministic=True):
        return layers(images, not deterministic)


class WithField(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, images):
        return layers(images, self.training)


class Nnx(nnx.Module):
    def __init__(self, *, rngs):
        self.conv, self.head = nnx.Conv(3, 8, (3, 3), 2, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.norm, self.drop = (
            nnx.BatchNorm(8, momentum=0.8, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
        )

    def __call__(self, images):
        return self.head(self.drop(nnx.relu(self.norm(self.conv(images))).mean((1, 2))))


LINEN = Linen()
MODULES = {"linen": lambda: LINEN, "nnx": lambda: Nnx(rngs=nnx.Rngs(0)), "nnx class": lambda: Nnx}


def accuracy(defense):
    return (jaxdef.predict(defense, IMAGES).label == LABELS).mean()


@pytest.mark.parametrize("make", [*MODULES.values(), Deterministic, WithField])
def test_dropout_and_batch_statistics_apply_in_training_alone(make):
    blueprint = blueprint_of(make(), (6, 6, 3), 3)
    variables, keys = blueprint.init(0), jax.random.split(jax.random.key(0))

    @jax.jit
    def both_modes(key):
        network = blueprint.fold(variables)
        return *blueprint.train_logits(variables, key, IMAGES), network(key, IMAGES).scores

    (logits, state, scores), (other_logits, _, other_scores) = map(both_modes, keys)
    assert not np.allclose(logits, other_logits) and np.array_equal(scores, other_scores)
    changed = jax.tree.map(lambda x, y: (x != y).any(), state, variables["batch_stats"])
    assert jax.tree.leaves(changed) == [True, True]


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_trained_module_is_a_defense_an_extractor_and_a_stage(kind, tmp_path):
    for _ in range(2):
        stages = Stages(tmp_path)
        trained = stages.run("train", jaxdef.train, IMAGES, LABELS, MODULES[kind](), RECIPE)
    assert stages.times["train"]["reused"] and accuracy(trained) == 1
    own = trained.module(IMAGES, **({"train": False} if kind == "linen" else {}))
    np.testing.assert_allclose(jaxdef.predict(trained, IMAGES).scores, own, atol=1e-5)
    assert jaxdef.run(attacks.PGD(), trained, IMAGES[:8], LABELS[:8], Linf(0.5)).success.all()
    assert detectors.Layers(trained).activations(IMAGES)["features"].shape == (96, 8)


def test_an_nnx_module_trains_as_in_its_own_loop_and_is_left_as_it_was():
    module = Nnx(rngs=nnx.Rngs(0))
    module.drop.rate = 0.0
    before = np.array(module.head.kernel[...])
    trained = jaxdef.train(IMAGES, LABELS, module, Recipe(3, 96, "sgd", 0.1, "constant")).module
    np.testing.assert_array_equal(module.head.kernel[...], before)

    @nnx.jit
    def step(module, optimizer):
        loss = optax.softmax_cross_entropy_with_integer_labels
        optimizer.update(module, nnx.grad(lambda x: loss(x(IMAGES), LABELS).mean())(module))

    optimizer = nnx.Optimizer(module, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    for _ in range(3):
        step(module, optimizer)
    module.eval()
    np.testing.assert_allclose(trained(IMAGES), module(IMAGES), atol=1e-4)


DATA = IMAGES, LABELS
TRAINERS = {
    "adp": lambda x: defenses.train_adp(*DATA, 2, x, RECIPE),
    "buzz": lambda x: defenses.train_buzz(*DATA, 1, x, RECIPE, secret_seed=0),
    "muldef": lambda x: defenses.train_muldef(*DATA, Linf(0.05), 2, x, RECIPE),
    "madry": lambda x: defenses.train_madry(*DATA, Linf(0.05), x, RECIPE, steps=2),
    "tramer": lambda x: defenses.train_tramer(*DATA, Linf(0.05), [brightest], x, RECIPE),
    "substitute": lambda x: jaxdef.train_substitute(brightest, IMAGES, x, RECIPE, rounds=2).network,
}


def brightest(images):
    return images.mean((1, 2))


# MulDef only calls `train` and `craft`, and Tramèr's trainer treats its module as Madry's does.
WITH_NNX = "adp", "buzz", "madry", "substitute"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "kind"), [(x, "linen") for x in TRAINERS] + [(x, "nnx class") for x in WITH_NNX]
)
def test_each_trainer_takes_a_module(trainer, kind):
    assert accuracy(TRAINERS[trainer](MODULES[kind]())) > 0.9


@pytest.mark.slow
def test_simclr_makes_an_extractor_of_a_module():
    extractor = detectors.train_simclr(IMAGES, Linen(16), RECIPE.replace(epochs=1))
    assert detectors.Layers(extractor).activations(IMAGES)["features"].shape == (96, 8)


class AlwaysTraining(nn.Module):
    @nn.compact
    def __call__(self, images):
        return layers(images, True)


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (Linen, r"pass an instance .* Linen\(\)"),
        (Linen(2), "gives 2 logits an image, and there are 3 classes"),
        (AlwaysTraining(), "give it an argument `train`"),
        (nn.Dense(3), r"returned shape \(2, 6, 6, 3\)"),
        (lambda rngs: 1, "must take an nnx.Rngs and return an nnx.Module"),
        (None, "arch is a NoneType"),
    ],
)
def test_what_cannot_be_trained_is_refused(arch, message):
    with pytest.raises(InputError, match=message):
        jaxdef.train(IMAGES, LABELS, arch)


def test_pytorch_modules_and_adp_members_that_would_be_equal_are_refused():
    with pytest.raises(InputError, match="must start from different weights"):
        defenses.train_adp(IMAGES, LABELS, 2, MODULES["nnx"]())
    with pytest.raises(InputError, match="Linear is a PyTorch module"):
        jaxdef.train(IMAGES, LABELS, pytest.importorskip("torch").nn.Linear(3, 3))


def test_only_an_unbound_linen_module_is_untrained():
    found = map(is_untrained_module, (LINEN, LINEN.bind({}), Linen, MODULES["nnx"](), "small-cnn"))
    assert list(found) == [True, False, False, False, False]
