import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxdef
from jaxdef.models.layers import max_pool
from jaxdef.models.network import ARCHITECTURES, Blueprint

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("arch", "published"),
    [
        ("resnet20", 269_722),
        ("resnet56", 853_018),
        ("resnet18", 11_173_962),
        ("resnet34", 21_282_122),
        ("wrn28", 36_479_194),
    ],
)
def test_parameter_counts_are_the_usual_ones(arch, published):
    module = Blueprint(arch, (32, 32, 3), 10).module(train=True)
    shapes = jax.eval_shape(module.init, KEY, np.zeros((1, 32, 32, 3), np.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == published


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_names_its_activations(arch):
    blueprint = Blueprint(arch, (28, 20, 1), 7)
    images = np.zeros((2, 28, 20, 1), np.float32)
    variables = {"batch_stats": {}, **jax.eval_shape(blueprint.module(True).init, KEY, images)}
    seen = jax.eval_shape(lambda v: blueprint.fold(v).activations(images), variables)
    assert seen["logits"].shape == (2, 7) and seen["features"].ndim == 2
    shrinks = seen["stage1"].shape[1] > seen["stage2"].shape[1]
    assert shrinks == ("vit" not in arch)  # A transformer keeps all of its patches.


@pytest.mark.parametrize("arch", ["medium-cnn", "resnet20"])
def test_folding_equals_batch_norm_and_ignores_the_batch(arch):
    generator = np.random.default_rng(0)
    blueprint, images = Blueprint(arch, (16, 16, 3), 5), generator.random((8, 16, 16, 3), "f")
    start = blueprint.init(0)
    start["params"] = jax.tree.map(
        lambda x: x + generator.normal(0, 0.3, x.shape).astype("f") * (x.ndim == 1), start["params"]
    )
    expected, moved = jax.jit(blueprint.train_logits)(start, KEY, images)
    # Undo the momentum, so that the running statistics are exactly this batch's.
    stats = jax.tree.map(lambda new, old: (new - 0.9 * old) / 0.1, moved, start["batch_stats"])
    network = jax.jit(blueprint.fold)({"params": start["params"], "batch_stats": stats})
    np.testing.assert_allclose(jaxdef.predict(network, images[:3]).scores, expected[:3], atol=2e-3)


def test_max_pool_matches_flax_on_odd_sizes():
    x = jax.random.normal(KEY, (2, 7, 6, 3))
    np.testing.assert_array_equal(max_pool(x), nn.max_pool(x, (2, 2), (2, 2)))


def test_the_wrong_shape_is_named():
    blueprint = Blueprint("small-cnn", (28, 28, 1), 10)
    network = blueprint.fold(blueprint.init(0))
    with pytest.raises(jaxdef.InputError, match=r"\(28, 28, 1\).*\(32, 32, 3\)"):
        jaxdef.predict(network, np.zeros((1, 32, 32, 3), np.uint8))
