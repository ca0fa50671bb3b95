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


@pytest.mark.slow
def test_16_bit_gray_files_give_a_colour_model_its_exact_figures(tmp_path):
    """One FGSM step is the best attack on a linear model of two classes."""
    levels = GENERATOR.integers(-100, 100, (24, 6, 6))
    direction = WEIGHTS[..., 1] - WEIGHTS[..., 0]
    margins = (levels[..., None] * direction).sum((1, 2, 3))
    for number, (image, margin) in enumerate(zip(levels, margins, strict=True)):
        (folder := tmp_path / "data" / str(int(margin > 0))).mkdir(parents=True, exist_ok=True)
        Image.fromarray((1024 + image).astype(np.uint16)).save(folder / f"{number}.png")

    def model(x):
        return colour(65535 * x - 1024) / 1000

    threat, out = jaxdef.Linf(4 / 65535), tmp_path / "out"
    results = jaxdef.evaluate("fgsm", model, tmp_path / "data", None, threat, out=out)
    figures = {(row.attack, row.metric): row.value for row in results.rows}
    surviving = np.mean(abs(margins) > 4 * abs(direction).sum())
    assert figures["none", "clean_accuracy"] == 1
    assert 0.2 < figures["fgsm", "correct_rate"] == pytest.approx(surviving)
    assert any("gray was repeated" in note for note in results.warnings)
    saved = np.load(out / "adversarial/fgsm.npz")
    clean = 1024 + levels[[int(name[2:-4]) for name in saved["file"]]][..., None]
    np.testing.assert_allclose(abs(65535 * saved["x_adv"] - clean).max(), 4, atol=0.01)
