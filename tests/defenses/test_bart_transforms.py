"""Each BaRT transform, at fixed parameters, against an independent implementation."""

import functools
import io
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import fft, ndimage, stats
from skimage import color, exposure, filters, morphology, restoration, transform, util

from jaxdef.defenses.bart import (
    blur,
    clahe,
    colour,
    contrast,
    fourier,
    grey,
    jpeg,
    noise,
    nonlocal_means,
    precision,
    rank,
    seams,
    swirl,
    total_variation,
    wavelet,
    zoom,
)
from jaxdef.defenses.bart.dice import POOL, Dice


def picture(height=35, width=41):
    """Blobs, an edge and grain. Odd, unequal sides expose mistakes in padding and axes."""
    rng = np.random.default_rng(1)
    blobs = ndimage.gaussian_filter(rng.normal(size=(height, width, 3)), (3, 3, 0.6))
    blobs[: height // 2, width // 3 :] += 0.1
    blobs += rng.normal(0, 0.008, blobs.shape)
    return exposure.rescale_intensity(blobs, out_range=(0.02, 0.98)).astype(np.float32)


IMAGE = picture()
BYTES = util.img_as_ubyte(IMAGE)
# These programs run once or twice, so optimising them would be most of the tests' time.
quick = functools.cache(
    functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
)


def run(function, image, *parameters):
    """Call a channels-first transform on a channels-last image."""
    planes = np.moveaxis(util.img_as_float32(image), -1, 0)
    with jax.default_matmul_precision("highest"):
        return np.moveaxis(np.asarray(quick(function)(planes, *map(np.asarray, parameters))), 0, -1)


def by_channel(reference, image, *parameters):
    planes = np.moveaxis(image, -1, 0).copy()
    return np.dstack([reference(*row) for row in zip(planes, *parameters, strict=True)])


def test_precision_quantises_every_channel():
    steps = [8, 31, 200]
    result = run(precision.reduce_precision, IMAGE, steps) * steps
    assert_allclose(result, result.round(), atol=1e-4)
    assert np.abs(result - IMAGE * steps).max() <= 0.5001


def test_jpeg_is_close_to_pillow():
    file = io.BytesIO()
    Image.fromarray(BYTES).save(file, "jpeg", quality=55)
    expected = np.asarray(Image.open(file), float)
    error = np.abs(run(jpeg.jpeg, BYTES, 55) * 255 - expected).mean()
    assert error < 0.9 < np.abs(BYTES - expected).mean() / 2


@pytest.mark.parametrize(("strength", "radius", "row", "column"), [(2, 27, 3, 38), (0.7, 9, 20, 9)])
def test_swirl(strength, radius, row, column):
    expected = transform.swirl(IMAGE, (column, row), strength, radius, order=1)
    assert_allclose(run(swirl.swirl, IMAGE, strength, radius, row, column), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "function", "extra"),
    [
        ("gaussian", noise.gaussian, ()),
        ("speckle", noise.speckle, ()),
        ("salt", noise.salt, ()),
        ("pepper", noise.pepper, ()),
        ("s&p", noise.salt_and_pepper, ()),
        ("poisson", noise.poisson, (True,)),
        ("poisson", noise.poisson, (False,)),
    ],
)
def test_noise_has_the_reference_distribution(mode, function, extra):
    # Each channel has 16 levels and the image has 48, which sets the Poisson noise's strength.
    image = ((np.floor(picture(120, 120) * 16) + np.arange(3) / 4) / 17).astype(np.float32)
    rng = np.random.default_rng(5)
    reference = functools.partial(util.random_noise, mode=mode, rng=rng)
    expected = by_channel(reference, image) if extra == (False,) else reference(image)
    result = run(function, image, rng.uniform(size=(3, 120, 120)), *extra).clip(0, 1)
    ours, theirs = (result - image).ravel(), (expected - image).ravel()
    assert stats.ks_2samp(ours.round(4), theirs.astype(np.float32).round(4)).statistic < 0.012
    assert ours.std() == pytest.approx(theirs.std(), rel=0.05)


def test_poisson_quantile():
    rate, uniform = np.meshgrid([0, 0.1, 1, 3.9, 4, 9, 100, 4000], np.linspace(1e-4, 0.9999, 999))
    error = quick(noise.poisson_quantile)(rate, uniform) - stats.poisson.ppf(uniform, rate)
    assert np.abs(error).max() <= 1
    assert (error != 0).mean(0).max() < 0.01


def test_fourier():
    rng = np.random.default_rng(2)
    keep, gain = [0.1, 0.3, 0.7], rng.uniform(0.98, 1.02, IMAGE.shape[:2])
    spared = rng.uniform(size=(3, *gain.shape)) < np.reshape([0, 0.3, 0], (3, 1, 1))

    def reference(plane, keep, spared):
        mask = np.ones(plane.shape, bool)
        mask[int(35 * keep) : int(35 * (1 - keep))] = False
        mask[:, int(41 * keep) : int(41 * (1 - keep))] = False
        return fft.ifft2(fft.fft2(plane) * gain * (mask | spared)).real

    result = run(fourier.perturb_spectrum, IMAGE, keep, gain, spared)
    assert_allclose(result, by_channel(reference, IMAGE, keep, spared), atol=1e-5)


def test_crop():
    expected = transform.resize(IMAGE[1:-6, 4:-2], IMAGE.shape)
    assert_allclose(run(zoom.crop, IMAGE, 1, 6, 4, 2), expected, atol=1e-5)


def test_seam_energy():
    expected = filters.sobel(color.rgb2gray(IMAGE))
    assert_allclose(run(seams.sobel, IMAGE).T, expected, atol=1e-4)


def test_the_seam_is_the_cheapest_of_all_paths():
    paths = np.array(list(itertools.product(range(5), repeat=6)))
    paths = paths[(np.abs(np.diff(paths)) <= 1).all(1)]
    for energy in np.random.default_rng(3).uniform(size=(20, 6, 5)):
        best = paths[energy[np.arange(6), paths].sum(1).argmin()]
        assert_array_equal(quick(seams.cheapest_seam)(energy), best)


def test_carving_removes_the_flat_band_and_enlarges_the_rest():
    image = picture(20, 20)
    image[:, 8:13] = 0.5
    expected = transform.resize(np.delete(image, [9, 10, 11], axis=1), image.shape)
    assert_allclose(run(zoom.carve, image, 3, 0), expected, atol=1e-5)
    assert_allclose(run(zoom.carve, image.swapaxes(0, 1), 0, 3), expected.swapaxes(0, 1), atol=1e-5)


@pytest.mark.filterwarnings("ignore:Conversion from CIE-LAB")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("space", "offset", "low", "high"),
    [
        ("hsv", [0.05, -0.2, 0.25], 0, 1),
        ("xyz", [0.05, -0.03, 0.04], 0, 1),
        ("lab", [5, -2, 1.5], [0, -200, -200], [100, 200, 200]),
        ("yuv", [0.05, -0.02, 0.01], [0, -1, -1], 1),
    ],
)
def test_colour_offsets(space, offset, low, high, sign):
    image, offset = IMAGE.copy(), sign * np.array(offset)
    image[0, :8] = list(itertools.product([0, 1], repeat=3))
    shifted = np.clip(getattr(color, f"rgb2{space}")(image.astype(float)) + offset, low, high)
    expected = getattr(color, f"{space}2rgb")(shifted).clip(0, 1)
    result = run(getattr(colour, f"shift_{space}"), image, offset).clip(0, 1)
    assert_allclose(result, expected, atol=2e-3)


@pytest.mark.parametrize("bins", [40, 256])
def test_equalise(bins):
    expected = by_channel(lambda plane: exposure.equalize_hist(plane, bins), IMAGE)
    assert_allclose(run(contrast.equalise, IMAGE, bins), expected, atol=1e-3)


@pytest.mark.parametrize("shared", [False, True])
def test_stretch(shared):
    def reference(pixels, low, high):
        return exposure.rescale_intensity(pixels, tuple(np.quantile(pixels, [low, high])))

    low, high = [0.01, 0.02, 0.04], [0.97, 0.99, 0.96]
    expected = reference(IMAGE, 0.01, 0.97) if shared else by_channel(reference, IMAGE, low, high)
    assert_allclose(run(contrast.stretch, IMAGE, low, high, shared), expected, atol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("limit", "tolerance"), [(1.0, 2e-4), (0.01, 0.025), (0.04, 0.025)])
def test_clahe_differs_only_in_spreading_the_clipped_counts(shared, limit, tolerance):
    def reference(pixels, tall, wide):
        return exposure.equalize_adapthist(pixels, (tall, wide), limit)

    tall, wide = [4, 5, 6], [7, 4, 5]
    expected = reference(IMAGE, 4, 7) if shared else by_channel(reference, IMAGE, tall, wide)
    result = run(clahe.clahe, IMAGE, tall, wide, [limit] * 3, shared)
    assert np.abs(result - expected).mean() < tolerance < np.abs(IMAGE - expected).mean() / 3


def test_toward_grey():
    mean = np.average(IMAGE, axis=-1, weights=[1, 2, 5])
    expected = np.dstack([IMAGE[..., 0], (IMAGE[..., 1] + mean) / 2, mean])
    assert_allclose(run(grey.toward_grey, IMAGE, [1, 2, 5], [0, 0.5, 1]), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("sampler", "changed", "dimensions"),
    [
        (grey.random_grey, 3, 1),
        (grey.random_partial, 3, 3),
        (grey.random_pair, 2, 2),
        (grey.random_single, 1, 3),
    ],
)
def test_grey_samplers_mix_convexly(sampler, changed, dimensions):
    # On the three primaries, the result is the mixing matrix.
    primaries = np.eye(3, dtype=np.float32)[:, None]
    mixing = quick(lambda pool: sampler(Dice(None, pool), primaries)[:, 0])
    for pool in np.random.default_rng(4).uniform(size=(10, POOL)):
        matrix = np.asarray(mixing(pool))
        assert matrix.min() >= 0
        assert_allclose(matrix.sum(1), 1, atol=1e-6)
        assert (matrix != np.eye(3)).any(1).sum() == changed
        assert np.linalg.matrix_rank(matrix, tol=1e-5) == dimensions


def test_blur():
    sigma = [0.1, 1.2, 3]
    expected = by_channel(filters.gaussian, IMAGE, sigma)
    assert_allclose(run(blur.blur, IMAGE, sigma), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "radii"), [("median", [2, 4, 5]), ("mean", [3, 2, 3])])
def test_disk_filters(name, radii):
    expected = by_channel(getattr(filters.rank, name), BYTES, map(morphology.disk, radii))
    assert_allclose(run(getattr(rank, name), BYTES, radii) * 255, expected, atol=1e-3)


def test_bilateral():
    def reference(plane, radius, darker, lighter):
        return filters.rank.mean_bilateral(plane, morphology.disk(radius), s0=lighter, s1=darker)

    parameters = [2, 9, 20], [5, 20, 11], [20, 5, 14]
    expected = by_channel(reference, BYTES, *parameters)
    assert_allclose(run(rank.bilateral, BYTES, *parameters) * 255, expected, atol=1e-3)


def test_chambolle():
    weight = [0.05, 0.1, 0.25]
    expected = by_channel(restoration.denoise_tv_chambolle, IMAGE.astype(float), weight)
    assert_allclose(run(total_variation.chambolle, IMAGE, weight), expected, atol=5e-4)


@pytest.mark.parametrize(
    ("soft", "spin", "ycbcr"), list(itertools.product([False, True], repeat=3))
)
def test_haar_shrinkage(soft, spin, ycbcr):
    pytest.importorskip("pywt")
    # More grain keeps every coefficient above the size that is taken for a flat region.
    image = IMAGE + np.random.default_rng(6).normal(0, 0.05, IMAGE.shape)
    options = {"mode": "soft" if soft else "hard", "convert2ycbcr": ycbcr, "channel_axis": -1}
    denoise = functools.partial(restoration.denoise_wavelet, **options)
    shifts = [(0, 0), (0, 1), (1, 0), (1, 1)] if spin else [(0, 0)]
    spun = [np.roll(denoise(np.roll(image, s, (0, 1))), np.negative(s), (0, 1)) for s in shifts]
    assert_allclose(run(wavelet.shrink, image, soft, spin, ycbcr), np.mean(spun, 0), atol=1e-4)


def test_noise_estimate():
    pytest.importorskip("pywt")
    expected = restoration.estimate_sigma(IMAGE, channel_axis=-1)
    assert_allclose(run(wavelet.estimate_noise, IMAGE), expected, rtol=1e-3)


@pytest.mark.parametrize(("patch", "distance", "shared"), [(5, 6, 0), (6, 11, 0), (7, 8, 1)])
def test_nonlocal_means(patch, distance, shared):
    denoise = functools.partial(
        restoration.denoise_nl_means, patch_size=patch, patch_distance=distance
    )
    if shared:
        expected = denoise(IMAGE, h=0.03, channel_axis=-1)
    else:
        expected = by_channel(lambda plane: denoise(plane, h=0.03), IMAGE)
    result = run(nonlocal_means.nonlocal_means, IMAGE, 0.03, patch, distance, bool(shared))
    assert np.abs(result - expected).mean() < np.abs(IMAGE - expected).mean() / 30
