import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdef
from jaxdef import detectors
from jaxdef.adapters.pytorch import compile_modules
from jaxdef.detectors import Layers
from jaxdef.search.predict import map_images

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((12, 8, 8, 3), np.float32)
LABELS = np.arange(12) % 3


def weights(*shapes):
    generator = np.random.default_rng(0)
    return [generator.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]


def seen(model, names=None, images=IMAGES):
    return map_images(jax.tree_util.Partial(_activations, Layers(model, names)), images, KEY)


def _activations(layers, key, images):
    return layers.activations(images)


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-4, err_msg=name)


class Dim(jaxdef.Transform):
    def __call__(self, key, images):
        return images / 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.silu(x + nn.Conv(x.shape[-1], (3, 3))(nn.relu(nn.Conv(5, (3, 3))(x))))


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Block()(nn.Conv(4, (3, 3))(x - 0.5))
        x = Block()(nn.Conv(6, (3, 3), 2, "VALID")(jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))))
        return nn.Dense(3)(x.mean((1, 2)))


@pytest.fixture(scope="module")
def linen():
    return jaxdef.Classifier(Residual().apply, jax.jit(Residual().init)(KEY, IMAGES))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def torch_cnn(torch):
    nn = torch.nn
    first = nn.Conv2d(3, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(
        *first, nn.Conv2d(4, 6, 3, 1, 1), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3)
    )


@pytest.mark.slow
def test_linen_layers_are_its_own_intermediates(linen):
    inner = Residual().apply(linen.params, IMAGES, capture_intermediates=True)[1]["intermediates"]
    first, second = (inner[f"Block_{n}"]["__call__"][0] for n in (0, 1))
    assert_same(seen(linen), {"stage1": first, "stage2": second, "features": second.mean((1, 2))})
    expected = {
        "Block_0": first,
        "Block_1/Conv_0": inner["Block_1"]["Conv_0"]["__call__"][0],
        "block1": inner["Conv_0"]["__call__"][0],
        "scores": inner["__call__"][0],
    }
    assert_same(seen(linen, [*expected]), expected)


def test_nnx_layers_are_named_by_attribute():
    class Small(nnx.Module):
        def __init__(self, rngs):
            self.stem = nnx.Conv(3, 4, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
            self.head = nnx.Linear(4, 3, rngs=rngs)

        def __call__(self, x):
            return self.head(nnx.relu(self.norm(self.stem(x))).mean((1, 2)))

    model = Small(nnx.Rngs(0))
    stem = model.stem(IMAGES)
    expected = {"stem": stem, "norm": model.norm(stem), "stage1": nnx.relu(model.norm(stem))}
    assert_same(seen(model, [*expected]), expected)


def test_a_function_with_channels_first_gives_them_last():
    first, second, head = weights((4, 3, 3, 3), (4, 4, 3, 3), (64, 3))

    def parts(images):
        one = jnp.tanh(jax.lax.conv(images.transpose(0, 3, 1, 2), first, (1, 1), "SAME"))
        return one, jnp.tanh(jax.lax.conv(one, second, (2, 2), "SAME"))

    one, two = parts(IMAGES)
    found = seen(lambda x: jax.nn.log_softmax(parts(x)[1].reshape(len(x), -1) @ head))
    stages = {"stage1": one.transpose(0, 2, 3, 1), "stage2": two.transpose(0, 2, 3, 1)}
    assert_same(found, stages | {"features": two.reshape(12, -1)})


def test_a_transformer_gives_evenly_spaced_blocks():
    embed, mix, expand, head = weights((12, 6), (6, 6), (6, 6), (6, 3))

    def trunk(images):
        tokens = [images.reshape(len(images), 16, 12) @ embed]
        for _ in range(8):
            x = tokens[-1] + jax.nn.softmax(tokens[-1] @ mix @ tokens[-1].mT / 9) @ tokens[-1] / 9
            tokens.append(x + jnp.tanh(x @ expand) / 9)
        return tokens

    tokens = trunk(IMAGES)
    expected = {f"stage{n}": tokens[2 * n] for n in (1, 2, 3, 4)} | {"features": tokens[8][:, 0]}
    assert_same(seen(lambda x: trunk(x)[-1][:, 0] @ head), expected)


def test_a_perceptron_gives_its_hidden_layers_and_a_headless_model_its_output():
    a, b, c, kernel = weights((192, 7), (7, 5), (5, 3), (3, 4))
    one = np.tanh(IMAGES.reshape(12, -1) @ a)
    found = seen(lambda x: jnp.tanh(jnp.tanh(x.reshape(len(x), -1) @ a) @ b) @ c)
    assert_same(found, {"stage1": one, "features": np.tanh(one @ b)})
    maps = np.tanh(IMAGES @ kernel)
    found = seen(lambda x: jnp.tanh(x @ kernel).mean((1, 2)))
    assert_same(found, {"stage1": maps, "features": maps.mean((1, 2))})


def test_pytorch_layers_are_the_modules_own_outputs(torch):
    module = torch_cnn(torch).eval()

    def after(count):
        x = module[:count](torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach()
        return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).numpy()

    assert_same(seen(module), {"stage1": after(3), "stage2": after(6), "features": after(7)})
    assert_same(seen(module, ["3", "features"]), {"3": after(4), "features": after(7)})


def test_a_built_in_network_keeps_its_stages_and_can_be_saved(network, sample, tmp_path):
    images = sample.test[:16].images
    layers = Layers(network, "stage2")
    assert_same(layers.activations(images), {"stage2": network.activations(images)["stage2"]})
    method = detectors.LID.of(layers, images, neighbours=3)
    detector = detectors.fit(method, images, images / 2)
    detector.save(tmp_path / "saved")
    restored = detectors.FittedDetector.restore(tmp_path / "saved")
    np.testing.assert_allclose(restored.score(images), detector.score(images), rtol=1e-5)


def test_an_unknown_name_lists_the_near_ones(linen):
    with pytest.raises(
        jaxdef.InputError, match=r"no layer named 'Blok_1/Conv_0'; try Block_1/Conv_0"
    ):
        Layers(linen, ["Blok_1/Conv_0"]).activations(IMAGES)
    with pytest.raises(jaxdef.InputError, match="one or more"):
        Layers(linen, [])


def test_kd_bu_on_a_networks_function_equals_that_on_the_network(network, sample):
    train, images = sample.train[:100], sample.test[:4].images
    function = jaxdef.Classifier(lambda net, x: net.activations(x)["logits"], network)
    found, expected = (
        map_images(detectors.KDBU.of(model, train.pixels, train.labels), images, KEY)
        for model in (function, network)
    )
    for name, columns in expected.items():
        np.testing.assert_allclose(found[name], columns, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["linen", "torch"])
def test_methods_see_every_layer_of_a_users_model(request, library):
    model = request.getfixturevalue(library)
    model = torch_cnn(model) if library == "torch" else model
    with warnings.catch_warnings(action="error", category=jaxdef.EvaluationWarning):
        change = detectors.ActivationChange(Layers(model), Dim(), three_way=True)
        assert set(map_images(change, IMAGES, KEY)) == {
            "stage1",
            "stage2",
            "features",
            "inconsistent",
        }
        lid = detectors.LID.of(model, IMAGES, neighbours=3)
        assert map_images(lid, IMAGES / 2, KEY)["k=3"].shape == (12, 7 if library == "linen" else 3)
        method = detectors.Mahalanobis.of(model, IMAGES, LABELS, eps=(0, 1e-5))
        found = map_images(method, IMAGES / 2, KEY)
        # The linen model's features are its last stage's mean, which counts once.
        assert found["step=0"].shape == (12, 2 if library == "linen" else 3)
        assert (found["step=1e-05"] > found["step=0"]).all()
        found = map_images(detectors.KDBU.of(model, IMAGES, LABELS), IMAGES, KEY)
        assert (found["bandwidth=1"][:, 1] > 0).all()


def test_a_search_gets_the_gradient_of_a_pytorch_modules_layer(torch):
    module = torch_cnn(torch).eval()
    inputs = torch.tensor(IMAGES).permute(0, 3, 1, 2).requires_grad_()
    module[:6](inputs).mean((2, 3)).sum().backward()

    def energy(method, key, images):
        return method(key, images)["stage2"].sum()

    method, (path,) = compile_modules(detectors.Activations(module), energy, IMAGES[:2])
    found = jax.jit(jax.grad(energy, 2))(method, KEY, IMAGES)
    assert path.compiled
    np.testing.assert_allclose(found, inputs.grad.permute(0, 2, 3, 1), atol=1e-6)


def test_models_that_show_only_scores_say_why(linen):
    box = jaxdef.BlackBox(lambda x: x.mean((1, 2)), 3, returns="logits")
    for model, cause in (
        (box, "BlackBox"),
        (jaxdef.defenses.Preprocess(Dim(), linen), "Preprocess"),
    ):
        with pytest.warns(jaxdef.EvaluationWarning, match=f"only the model's scores.*{cause}"):
            method = detectors.Activations(model)
        assert_same(
            map_images(method, IMAGES, KEY), {"scores": jaxdef.predict(model, IMAGES).scores}
        )
        with pytest.raises(jaxdef.InputError, match=cause):
            Layers(model)
        with pytest.raises(jaxdef.InputError, match=rf"KD\+BU needs.*{cause}"):
            detectors.KDBU.of(model, IMAGES, LABELS)
    with pytest.warns(jaxdef.EvaluationWarning, match="no hidden layer"):
        detectors.LID.of(lambda x: x.mean((1, 2)), IMAGES, neighbours=3)


def test_a_module_on_the_bridge_says_why(torch):
    class Branching(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.min() >= 0 else -x)

    with pytest.warns(jaxdef.EvaluationWarning, match="cannot be compiled"):
        found = map_images(detectors.Activations(Branching(torch_cnn(torch))), IMAGES, KEY)
    assert list(found) == ["scores"]
