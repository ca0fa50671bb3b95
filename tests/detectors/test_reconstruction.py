import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import detectors
from jaxdef.detectors.reconstruction.autoencoder import coding_for, principal_components
from jaxdef.detectors.reconstruction.spectrum import join, split
from jaxdef.models.vae import Shortcut
from jaxdef.search.predict import map_images
from jaxdef.storage.checkpoints.codec import decode, encode
from jaxdef.storage.fingerprints.objects import Identity

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((2, 7, 10, 3), np.float32)


def test_splitting_matches_numpy_and_joining_returns_the_image():
    amplitude, phase = split(IMAGES)
    spectrum = np.fft.fft2(IMAGES, axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(amplitude * phase, spectrum, atol=1e-5)
    np.testing.assert_allclose(amplitude, abs(spectrum), atol=1e-5)
    np.testing.assert_allclose(phase, np.exp(1j * np.angle(spectrum)), atol=1e-3)
    np.testing.assert_allclose(join(amplitude, phase), IMAGES, atol=1e-5)


@pytest.mark.parametrize("level", [0.0, 0.5])
def test_gradients_are_finite_on_a_constant_image(level):
    def total(images):
        return sum((x.real + x.imag).sum() for x in (*split(images), join(*split(images))))

    assert np.isfinite(jax.jit(jax.grad(total))(jnp.full((1, 8, 8, 3), level))).all()


@pytest.mark.parametrize("domain", ["pixel", "amplitude", "phase"])
def test_a_perfect_autoencoder_would_return_the_image(domain):
    coding = coding_for(IMAGES, domain, 1, shortcut=False, seed=0)
    np.testing.assert_allclose(coding.decode(coding.encode(IMAGES), IMAGES), IMAGES, atol=1e-4)


def test_principal_components_are_exact_even_where_their_spreads_fall_a_thousandfold():
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.normal(size=(64, 64)))[0]
    rows = (random.normal(size=(500, 64)) * np.geomspace(1, 1e-4, 64) @ axes).astype(np.float32)
    shortcut = Shortcut.of(rows, np.ones(64, np.float32), 48, seed=0)
    exact = np.linalg.svd(rows - rows.mean(0, np.float64), compute_uv=False)
    np.testing.assert_allclose(shortcut.spreads - 1e-4, exact[:48] / 500**0.5, rtol=0.01)
    error = ((shortcut.decode(shortcut.encode(rows)) - rows) ** 2).sum()
    assert error == pytest.approx((exact[48:] ** 2).sum(), rel=0.01)


@pytest.fixture(scope="module")
def vaes(sample):
    images = sample.train.pixels[:256]
    return {x: detectors.train_vae(images, x, latent=32) for x in ("pixel", "amplitude", "phase")}


@pytest.mark.slow
def test_with_its_shortcut_a_vae_is_as_good_as_principal_components(sample, vaes):
    train, test = sample.train[:256].images.reshape(256, -1), sample.test[:64].images
    axes = np.linalg.svd(train - train.mean(0), full_matrices=False)[2][:32]
    centred = test.reshape(64, -1) - train.mean(0)
    best = np.mean((centred - centred @ axes.T @ axes) ** 2)
    assert np.mean((map_images(vaes["pixel"], test, KEY) - test) ** 2) < 1.05 * best


@pytest.mark.slow
def test_refined_it_beats_them(sample):
    train, test = sample.train.pixels[:3000], sample.test[:128].images
    refined = detectors.train_vae(train, "pixel", latent=32, kl_weight=0, refine=True)
    found, best = (
        np.mean((map_images(x, test, KEY) - test) ** 2)
        for x in (decode(*encode(refined)), principal_components(train, "pixel", 32, 0))
    )
    assert found < 0.98 * best


@pytest.mark.slow
def test_without_it_the_vae_learns(sample):
    train, test = sample.train[:2000], sample.test[:64]
    recipe = jaxdef.Recipe(2, 64, "adam", 0.003)
    vae = detectors.train_vae(train.pixels, "pixel", recipe, latent=32, shortcut=False)
    error = np.mean((map_images(vae, test.pixels, KEY) - test.images) ** 2)
    assert error < 0.5 * np.mean((train.images.mean(0) - test.images) ** 2)


@pytest.mark.slow
def test_each_frequency_vae_replaces_only_its_own_part(sample, vaes):
    # Mid-gray images, which no reconstruction clips.
    images = 0.4 + 0.2 * sample.test[:4].images
    amplitude, phase = (
        jax.jit(type(vaes[x])._unclipped)(vaes[x], images) for x in ("amplitude", "phase")
    )
    spectra = [np.fft.fft2(x, axes=(1, 2)) for x in (images, amplitude, phase)]
    np.testing.assert_allclose(
        np.angle(spectra[1] / spectra[0])[np.abs(spectra[1]) > 1e-3], 0, atol=0.05
    )
    assert np.abs(np.abs(spectra[2] / spectra[0]) - 1).mean() < 0.05

    joint = detectors.JointReconstruction(vaes["amplitude"], vaes["phase"])
    expected = np.fft.ifft2(np.abs(spectra[1]) * np.exp(1j * np.angle(spectra[2])), axes=(1, 2))
    np.testing.assert_allclose(map_images(joint, images, KEY), expected.real.clip(0, 1), atol=1e-3)
    with pytest.raises(jaxdef.InputError, match="amplitude must be"):
        detectors.JointReconstruction(vaes["phase"], vaes["amplitude"])


@pytest.mark.slow
@pytest.mark.parametrize("domain", ["pixel", "amplitude", "phase", "joint"])
def test_prd_and_frd_take_their_own_domains_and_are_saved_as_the_general_form(
    network, vaes, domain
):
    vae = vaes.get(domain) or detectors.JointReconstruction(vaes["amplitude"], vaes["phase"])
    right, wrong = (detectors.PRD, detectors.FRD)[:: 1 if domain == "pixel" else -1]
    with pytest.raises(jaxdef.InputError, match=f"in the {domain} domain"):
        wrong(network, vae)
    with pytest.raises(jaxdef.InputError, match="is a RandomResize"):
        right(network, jaxdef.defenses.RandomResize())
    with pytest.raises(jaxdef.InputError, match="compare is 'ratio'"):
        right(network, vae, "ratio")
    method, general = right(network, vae), detectors.ActivationChange(network, vae, "absolute")
    assert Identity().of(method) == Identity().of(general)
    assert type(decode(*encode(method))) is detectors.ActivationChange


@pytest.mark.slow
def test_cd_vae_reconstructs(sample):
    train, test = sample.train[:128], sample.test[:32].images
    vae = detectors.train_cd_vae(train.pixels, train.labels, latent=32)
    assert np.abs(vae.params["gates"]).min() > 0
    error = np.mean((map_images(vae, test, KEY) - test) ** 2)
    assert error < 0.5 * np.mean((train.images.mean(0) - test) ** 2)


@pytest.mark.parametrize(
    ("options", "cause"), [({"domain": "amp"}, "no domain"), ({"domain": "pixel"}, "latent is 512")]
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(jaxdef.InputError, match=cause):
        detectors.train_vae(IMAGES, **options)
