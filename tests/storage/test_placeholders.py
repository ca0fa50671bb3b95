"""A stage's result may hold a user's objects, which come back from the stage's inputs."""

import json
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdef
from jaxdef import defenses
from jaxdef.adapters.behaviour import stage_cache

IMAGES = np.random.default_rng(0).random((4, 2, 2, 1), np.float32)


class Linen(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, images):
        return nn.Dense(self.width)(images.reshape(len(images), -1))


class Nnx(nnx.Module):
    def __init__(self):
        self.layer, self.drop = (
            nnx.Linear(4, 3, rngs=nnx.Rngs(0)),
            nnx.Dropout(0.5, rngs=nnx.Rngs(1)),
        )

    def __call__(self, images):
        return self.drop(self.layer(images.reshape(len(images), -1)))


class Brightness(jaxdef.Detector):
    gain: float

    def __post_init__(self):
        object.__setattr__(self, "gain", 2 * self.gain)  # So it must run only once.

    def __call__(self, key, images):
        return self.gain * images.mean((1, 2, 3))


def pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3))


MODELS = {
    "function": lambda: lambda images: jnp.sin(9 * images).reshape(len(images), -1),
    "linen": lambda: jaxdef.Classifier(Linen().apply, Linen().init(jax.random.key(0), IMAGES)),
    "nnx": Nnx,
    "pytorch": pytorch,
    "black box": lambda: jaxdef.BlackBox(lambda x: x[:, 0, :, 0], 2, "logits", version="1"),
}


def twice(folder, function, make_input=lambda: None):
    """The second run has objects of its own, as another process would."""
    first = stage_cache(folder).run("stage", function, make_input())
    second = (stages := stage_cache(folder)).run("stage", function, make_input())
    return first, second, stages


def assert_same_verdicts(one, other):
    for x, y in zip(jaxdef.predict(one, IMAGES), jaxdef.predict(other, IMAGES), strict=True):
        np.testing.assert_array_equal(x, y)


def guard(model):
    return defenses.Guard(model, Brightness(1.0), 0.9)


@pytest.mark.parametrize("kind", MODELS)
def test_a_guard_of_a_users_model_is_reused_and_keeps_the_next_stages_key(tmp_path, kind):
    first, second, stages = twice(tmp_path, guard, MODELS[kind])
    assert stages.times["stage"]["reused"] and not stages.notes
    assert_same_verdicts(first, second)
    assert stages.name_of("next", first) == stages.name_of("next", second)
    (stage,) = tmp_path.glob("stage-*")
    assert json.loads((stage / "jaxdef.json").read_text())["format_version"] == 2
    assert not (stage / "arrays").exists()


class Report(NamedTuple):
    defense: jaxdef.Defense
    key: jax.Array


def test_a_users_trainer_may_build_its_own_linen_module(tmp_path):
    def trainer(_):
        module, key = Linen(5), jax.random.key(3)
        return Report(jaxdef.Classifier(module.apply, module.init(key, IMAGES)), key)

    first, second, stages = twice(tmp_path, trainer)
    assert stages.times["stage"]["reused"] and second.key == first.key
    assert_same_verdicts(first.defense, second.defense)


def train_in_place(module):
    module[1].bias.data += 1
    return module


@pytest.mark.parametrize(
    ("trainer", "make_input", "cause"),
    [
        (lambda _: pytorch()[1], lambda: None, "a new Linear"),
        (train_in_place, pytorch, "an input that it has changed"),
        (lambda _: lambda x: x, lambda: None, "made inside it"),
        (lambda _: {(1, 2): 3, None: 4}, lambda: None, "a new dict"),
        (lambda _: np.array(["text"]), lambda: None, "a new ndarray"),
    ],
)
def test_a_result_that_cannot_be_stored_is_returned_with_one_note(
    tmp_path, trainer, make_input, cause
):
    stages = stage_cache(tmp_path)
    results = [stages.run("stage", trainer, make_input()) for _ in range(2)]
    assert all(type(x) is type(trainer(make_input())) for x in results)
    (note,) = stages.notes
    assert cause in note and not list(tmp_path.iterdir())


def test_with_no_folder_nothing_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stages, calls = stage_cache(None), []
    for _ in range(2):
        stages.run("stage", calls.append, 1)
    assert calls == [1, 1] and not stages.times["stage"]["reused"] and not list(tmp_path.iterdir())
