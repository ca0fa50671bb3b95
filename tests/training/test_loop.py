import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import Recipe
from jaxdef.training.loop import augment
from jaxdef.training.recipe import rate_at


def test_a_short_run_learns(network, sample):
    test = sample.test[:500]
    assert (jaxdef.predict(network, test.pixels).label == test.labels).mean() > 0.75


def test_the_seed_alone_fixes_the_weights(sample):
    def head(seed):
        train = sample.train[:128]
        network = jaxdef.train(train.pixels, train.labels, recipe=Recipe(epochs=1), seed=seed)
        return network.params["head"]["kernel"]

    np.testing.assert_array_equal(head(0), head(0))
    assert (head(0) != head(1)).all()


def test_divergence_stops_the_run(sample):
    train, recipe = sample.train[:256], Recipe(2, optimizer="sgd", learning_rate=1e6)
    with pytest.raises(jaxdef.InputError, match="diverged"):
        jaxdef.train(train.pixels, train.labels, recipe=recipe)


def test_augmentation_gives_exactly_the_shifts_and_mirrors():
    image = np.arange(25, dtype=np.float32).reshape(5, 5)
    found = augment(jax.random.key(0), np.tile(image[..., None], (400, 1, 1, 1)), 1, True)
    expected = {
        np.pad(x, 1, "reflect")[i : i + 5, j : j + 5].tobytes()
        for x in (image, image[:, ::-1])
        for i, j in np.ndindex(3, 3)
    }
    assert {x.tobytes() for x in np.asarray(found)} == expected


def test_the_stepped_schedule_is_the_papers():
    recipe = Recipe(learning_rate=0.01, schedule="steps")
    assert [rate_at(recipe, x) for x in (0.59, 0.6, 0.9)] == pytest.approx([1e-2, 1e-3, 1e-4])
