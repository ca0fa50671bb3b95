"""Gray files for a colour model, and colour files for a gray one."""

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.adapters import as_defense
from jaxdef.adapters.channels import with_models_channels

GENERATOR = np.random.default_rng(0)
PHOTOS = GENERATOR.integers(0, 256, (4, 6, 6, 3), np.uint8)
WEIGHTS = GENERATOR.normal(size=(6, 6, 3, 2)).astype(np.float32)


def colour(x):
    return x.reshape(len(x), -1) @ WEIGHTS.reshape(-1, 2)


def gray(x):
    return x.reshape(len(x), -1) @ WEIGHTS[:, :, 0].reshape(-1, 2)


def normalising(x):
    return colour(x - np.array([0.485, 0.456, 0.406], np.float32))


def averaging(x):
    return gray(x.mean(3))


def write(root, mode):
    for number, photo in enumerate(PHOTOS):
        (root / str(number // 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).convert(mode).save(root / f"{number // 2}/{number}.png")
    return root


@pytest.mark.parametrize(
    ("model", "saved", "given"),
    [
        (colour, "L", "RGB"),
        (normalising, "L", "RGB"),
        (averaging, "L", "L"),
        (gray, "RGB", "L"),
        (averaging, "RGB", "RGB"),
    ],
)
def test_files_get_the_models_channels_as_pillow_converts_them(tmp_path, model, saved, given):
    data = with_models_channels(jaxdef.load_data(write(tmp_path, saved)), as_defense(model))
    expected = [np.atleast_3d(Image.open(tmp_path / x).convert(given)) for x in data.test.files]
    np.testing.assert_array_equal(data.test.pixels, np.stack(expected), strict=True)
    assert len(data._warnings) == (saved != given)
