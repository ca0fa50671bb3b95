"""Equinox, Haiku and Keras models work as they come. One network is written in each library."""

import json
import os
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxdef
from jaxdef import InputError, Linf, attacks
from jaxdef.adapters import as_defense
from jaxdef.adapters.access import gradient_of
from jaxdef.cli import main
from jaxdef.compiler import has_cpu_kernels, program_for
from jaxdef.testing.toy import toy_problem

eqx, hk, keras = map(pytest.importorskip, ("equinox", "haiku", "keras"))
layers, KEY = keras.layers, jax.random.key(0)

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.random((8, 6, 9, 3), np.float32)
KERNEL, MEAN, HEAD = (GENERATOR.normal(size=x).astype("f") for x in [(3, 3, 3, 16), 16, (16, 4)])
VARIANCE = GENERATOR.uniform(0.5, 2, 16).astype("f")


def reference(images):
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2))
    maps = (np.einsum("nyxchw,hwco->nyxo", windows, KERNEL) - MEAN) / np.sqrt(VARIANCE + 1e-5)
    return np.maximum(maps, 0).mean((1, 2)) @ HEAD


class Net(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    head: jax.Array

    def __init__(self):
        conv = eqx.nn.Conv2d(3, 16, 3, use_bias=False, key=KEY)
        self.conv = eqx.tree_at(lambda x: x.weight, conv, jnp.asarray(KERNEL.transpose(3, 2, 0, 1)))
        self.norm, self.drop = eqx.nn.BatchNorm(16, "batch", mode="ema"), eqx.nn.Dropout(0.5)
        self.head = jnp.asarray(HEAD)

    def __call__(self, image, key, context):
        x, context = self.norm(self.conv(image), context)
        return self.drop(jax.nn.relu(x), key=key).mean((1, 2)) @ self.head, context


def in_equinox():
    model, state = eqx.nn.make_with_state(Net)()
    return model, state.set(model.norm.ema_state_index, (MEAN, VARIANCE))


def forward(images, is_training=True):
    x = hk.Conv2D(16, 3, padding="VALID", with_bias=False, name="conv")(images)
    x = jax.nn.relu(hk.BatchNorm(False, False, 0.9, name="norm")(x, is_training))
    x = hk.dropout(hk.next_rng_key(), 0.5, x) if is_training else x
    return hk.Linear(4, with_bias=False, name="head")(x.mean((1, 2)))


def in_haiku():
    def average(x):
        return dict.fromkeys(("average", "hidden"), x.reshape(1, 1, 1, -1)) | {"counter": 1}

    state = {"norm/~/mean_ema": average(MEAN), "norm/~/var_ema": average(VARIANCE)}
    return hk.transform_with_state(forward), {"conv": {"w": KERNEL}, "head": {"w": HEAD}}, state


def in_keras(*first, dtype="float32", activation=None):
    steps = [
        layers.Conv2D(16, 3, use_bias=False),
        layers.BatchNormalization(epsilon=1e-5, center=False, scale=False),
        layers.ReLU(),
        layers.Dropout(0.5),
        layers.GlobalAveragePooling2D(),
        layers.Dense(4, activation, use_bias=False),
    ]
    x = pixels = keras.Input((6, 9, 3), dtype=dtype, name="pixels")
    for step in (*first, *steps):
        x = step(x)
    for step, weights in {0: [KERNEL], 1: [MEAN, VARIANCE], 5: [HEAD]}.items():
        steps[step].set_weights(weights)
    return keras.Model({"pixels": pixels}, {"classes": x})


def scores(model, images=IMAGES, seed=0):
    return jaxdef.predict(model, images, seed=seed).scores


def assert_is_the_network(model, images=IMAGES):
    np.testing.assert_allclose(scores(model, images), reference(images), atol=1e-4)


@pytest.mark.parametrize("build", [in_equinox, in_haiku, in_keras])
def test_a_model_in_training_mode_is_evaluated_and_its_layers_are_compiled(build):
    model = build()
    assert_is_the_network(model)
    program = program_for(gradient_of, as_defense(model), KEY, IMAGES)
    assert program.leaves_convolutions_to_xla != has_cpu_kernels()


@pytest.mark.slow
@pytest.mark.parametrize("build", [in_equinox, in_haiku, in_keras])
def test_a_model_is_one_model_of_a_grid_and_its_results_are_reused(build, tmp_path):
    def reused(model):
        labels = reference(IMAGES).argmax(1)
        jaxdef.evaluate("fgsm", model, IMAGES, labels, Linf(0.1), out=tmp_path)
        return json.loads((tmp_path / "run.json").read_text())["stages"]["fgsm"]["reused"]

    assert [reused(build()), reused(build())] == [False, True]


def test_a_jitted_or_mapped_equinox_module_is_evaluated_too():
    model, state = in_equinox()
    assert_is_the_network((eqx.filter_jit(model), state))
    dropping = eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), eqx.nn.Dropout()])
    found = scores(eqx.filter_jit(eqx.filter_vmap(dropping)))
    np.testing.assert_array_equal(found, IMAGES.transpose(0, 3, 1, 2).reshape(8, -1))


def test_haiku_takes_each_way_to_hold_the_weights():
    transformed, params, state = in_haiku()
    assert_is_the_network((hk.without_apply_rng(transformed), (params, state)))
    plain = hk.transform(lambda x: x.mean((0, 1)) @ hk.get_parameter("w", (3, 4)))
    found = scores(jaxdef.Classifier(plain.apply, {"~": {"w": HEAD[:3]}}))
    np.testing.assert_allclose(found, IMAGES.mean((1, 2)) @ HEAD[:3], atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: in_equinox()[0], r"pass the pair \(model, state\)"),
        (lambda: jax.vmap(eqx.nn.Dropout()), "pass the Equinox module itself"),
        (lambda: eqx.nn.MLP(5, 4, 4, 1, key=KEY), "data's size, and need no other argument"),
        (lambda: in_haiku()[0], r"\(transformed, params, state\)"),
        (lambda: in_haiku()[:2], r"\(transformed, params, state\)"),
        (lambda: forward, r"pass Haiku's \(transformed, params\)"),
        (lambda: keras.Sequential([layers.Dense(4)]), "is not built"),
        (lambda: keras.Sequential([keras.Input((5,)), layers.Dense(4)]), r"shape \(None, 5\)"),
    ],
)
def test_what_is_missing_is_named(build, message):
    with pytest.raises(InputError, match=message):
        scores(build())


def test_a_flattening_equinox_model_gets_channels_first_and_the_other_order_is_found():
    toy, images, labels = toy_problem(64)
    linear = eqx.nn.Linear(48, 4, key=KEY)
    weights = jnp.asarray(toy.weights.T), -0.5 * jnp.asarray(toy.weights).sum(0)
    model = eqx.tree_at(lambda x: (x.weight, x.bias), linear, weights)
    expected = (images.transpose(0, 3, 1, 2).reshape(64, -1) - 0.5) @ toy.weights
    np.testing.assert_allclose(scores(model, images), expected, atol=1e-4)
    with pytest.raises(InputError, match="--normalise channels-last"):
        jaxdef.run(attacks.FGSM(), model, images, labels, Linf(0.1))
    mended = jaxdef.normalised(model, 0, 1, layout="channels-last")
    assert (jaxdef.predict(mended, images).label == labels).all()


def test_keras_gets_bytes_only_if_it_scales_them_down():
    shrink, same_size = layers.Rescaling(1 / 255), layers.Resizing(6, 9)
    assert_is_the_network(in_keras(same_size, shrink))
    assert_is_the_network(in_keras(lambda x: x * 255, shrink))
    assert_is_the_network(jaxdef.normalised(in_keras(lambda x: x / 255), 0, 1 / 255))
    assert_is_the_network(in_keras(shrink, dtype="uint8"), np.round(IMAGES * 255) / 255)


def test_keras_gets_bytes_if_it_subtracts_their_mean():
    model = in_keras(keras.applications.resnet50.preprocess_input)
    expected = reference(255 * IMAGES[..., ::-1] - [103.939, 116.779, 123.68])
    np.testing.assert_allclose(scores(model), expected, atol=0.05)


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_a_keras_model_with_one_output_has_two_classes(activation):
    head = layers.Dense(1, activation)
    model = keras.Sequential([keras.Input((6, 9, 3)), layers.Flatten(), head])
    # These weights saturate the sigmoid, so the gradient must come from the logit behind it.
    head.set_weights([np.full((162, 1), 1000.0), np.array([-81_000.0])])
    labels = (IMAGES.mean((1, 2, 3)) > 0.5).astype(int)
    assert jaxdef.predict(model, IMAGES).label.tolist() == labels.tolist()
    examples = jaxdef.craft(attacks.FGSM(), model, IMAGES, labels, Linf(0.2))
    assert ((examples.mean((1, 2, 3)) > 0.5) != labels).all()


def test_a_keras_model_that_was_trained_on_small_pixels_despite_its_rescaling_is_found():
    toy, images, labels = toy_problem(64)
    head = layers.Dense(4)
    model = keras.Sequential([keras.Input((48,)), layers.Rescaling(1 / 255), head])
    head.set_weights([255 * toy.weights, -0.5 * toy.weights.sum(0)])
    with pytest.raises(InputError, match="--normalise 0 255"):
        jaxdef.run(attacks.FGSM(), model, images, labels, Linf(0.1))


def test_a_keras_layer_that_always_draws_is_random():
    model = in_keras(lambda x: layers.GaussianNoise(0.1)(x, training=True))
    assert (scores(model, seed=0) != scores(model, seed=1)).all()


def test_another_keras_backend_is_refused_with_the_fix(monkeypatch):
    model = in_keras()
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(InputError, match="KERAS_BACKEND=jax"):
        scores(model)


class Loss(keras.losses.MeanSquaredError):
    pass


def test_a_keras_file_opens_and_is_attacked_behind_its_softmax(tmp_path):
    model = in_keras(layers.Rescaling(1 / 255), activation="softmax")
    model.compile("adam", Loss())  # This is not loaded, so it may be any code.
    model.save(path := tmp_path / "net.keras")
    np.testing.assert_allclose(scores(jaxdef.load(path)), softmax(reference(IMAGES), 1), atol=1e-5)
    arguments = IMAGES, reference(IMAGES).argmax(1), Linf(0.3)
    found, expected = (jaxdef.craft(attacks.FGSM(), x, *arguments) for x in (model, in_haiku()))
    assert np.isclose(found, expected, atol=1e-5).mean() > 0.99


def with_activation(path, entry):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["config.json"] = files["config.json"].replace(b'"linear"', json.dumps(entry).encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "entry",
    [
        {"class_name": "__lambda__", "config": {"value": ""}},
        {"class_name": "function", "config": "mine", "module": "my_module"},
        {"class_name": "load_model", "config": {}, "module": "keras.models"},
        {"class_name": "TorchModuleWrapper", "config": {}, "module": "keras.layers"},
        {"class_name": "Mine", "config": {}, "module": None},
    ],
)
def test_a_keras_file_that_names_code_never_reaches_keras(tmp_path, monkeypatch, entry):
    keras.Sequential([keras.Input((3,)), layers.Dense(4)]).save(path := tmp_path / "net.keras")
    with_activation(path, entry)
    monkeypatch.delattr(keras.saving, "load_model")
    with pytest.raises(InputError, match="could run code"):
        jaxdef.load(path)


def test_a_missing_or_older_keras_file_is_named(tmp_path):
    (tmp_path / "old.h5").write_bytes(b"\x89HDF")
    for name, message in ("old.h5", "save it again as net.keras"), ("no.keras", "there is no file"):
        with pytest.raises(SystemExit, match=message):
            main(["predict", "--model", str(tmp_path / name), "a.png"])


FRESH_PROCESS = """
import os, sys, jaxdef, numpy as np
from jaxdef.cli import main
jaxdef.predict(lambda image: image.ravel(), np.ones((1, 2, 2, 1)))
assert not {"equinox", "haiku", "keras", "tenacity"} & sys.modules.keys()
flags = "--model net.keras --data data.npz --attacks auto --norm linf --eps 0.5 --out run"
main(["evaluate", *flags.split()])
assert os.environ["KERAS_BACKEND"] == "tensorflow"
"""


@pytest.mark.slow
def test_the_command_imports_keras_only_for_its_file_and_then_on_jax(tmp_path):
    in_keras(layers.Rescaling(1 / 255), activation="softmax").save(tmp_path / "net.keras")
    np.savez(tmp_path / "data.npz", x_test=IMAGES, y_test=reference(IMAGES).argmax(1))
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], cwd=tmp_path, env=environment, check=True)
    examples = np.load(tmp_path / "run/adversarial/auto.npz")
    broken = reference(examples["x_adv"]).argmax(1) != reference(IMAGES).argmax(1)
    assert broken.all() and examples["success"].all()
