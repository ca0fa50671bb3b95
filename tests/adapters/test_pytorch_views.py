"""The views that are measured from a network's inputs, against the transforms that made them."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from jaxdef.adapters.pytorch.mending.views import measure_views  # noqa: E402

IMAGES = np.random.default_rng(0).random((5, 12, 10, 3), np.float32)
ORDER = np.random.default_rng(1).permutation(360)


def resized(images, size, mode):
    planes = torch.tensor(images.copy()).movedim(3, 1)
    return torch.nn.functional.interpolate(planes, size, mode=mode).movedim(1, 3).numpy()


TRANSFORMS = {
    "mirrored crop": lambda x: resized(x[:, 1:-1, -2:0:-1], (12, 10), "nearest"),
    "bilinear": lambda x: resized(x, (17, 13), "bilinear"),
    "padded": lambda x: np.pad(x, ((0, 0), (3, 0), (0, 2), (0, 0)), constant_values=0.5),
    "shuffled and negated": lambda x: (
        (x.reshape(len(x), -1)[:, ORDER] - 0.4) * np.where(ORDER % 2, -4, 4)
    ).reshape(x.shape),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_view_agrees_with_its_transform_on_other_images(name):
    transform = TRANSFORMS[name]
    views = measure_views([lambda x: transform(x)[:, None]], IMAGES[:3])
    np.testing.assert_allclose(views(IMAGES[3:]), transform(IMAGES[3:]), atol=0.02)
    assert views.moves_pixels(IMAGES.shape[1:])


def test_each_draw_of_a_random_module_gives_a_view_to_choose_from():
    views = measure_views([lambda x, n=n: np.roll(x, n, 1)[:, None] for n in range(3)], IMAGES[:3])
    shifted = np.stack([np.roll(IMAGES[3], n, 0) for n in range(3)])
    drawn = views.drawn(jax.random.key(0), 30)(IMAGES[3:4])
    matches = np.abs(drawn[:, None] - shifted).max((2, 3, 4)) < 1e-6
    assert matches.any(0).all() and matches.any(1).all()


def test_repeats_and_inputs_that_are_no_views_are_left_out():
    def inputs_for(x):
        return np.stack([x, np.sin(40 * x), x + 0.01, x[:, ::-1]], 1)

    views = measure_views([inputs_for], IMAGES[:3])
    np.testing.assert_allclose(views(IMAGES[3:4]), [IMAGES[3], IMAGES[3, ::-1]], atol=1e-6)
    unmoved = measure_views([lambda x: inputs_for(x)[:, :3]], IMAGES[:3])
    assert not unmoved.moves_pixels(IMAGES.shape[1:])
    assert measure_views([lambda x: inputs_for(x)[:, 1:2]], IMAGES[:3]) is None
