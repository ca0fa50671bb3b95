from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, stats

import jaxdef
from jaxdef import L2, Linf, attacks
from jaxdef.adapters import as_defense
from jaxdef.attacks import BSR, MIM, InputDiversity, TranslationSmoothing, VarianceTuning
from jaxdef.attacks.transfer.bsr import draw_layout, rearrange
from jaxdef.attacks.transfer.diversity import diversify, resize_and_pad
from jaxdef.testing import check_attack
from jaxdef.testing.toy import toy_problem

KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)
IMAGE = RANDOM.uniform(0.3, 0.7, (11, 14, 2)).astype(np.float32)
WEIGHTS = RANDOM.normal(size=IMAGE.shape).astype(np.float32)


def scoring(loss):
    """A model on which an attack on class 0 climbs `loss`."""
    return as_defense(lambda x: jnp.stack([0 * x[:, 0, 0, 0], jax.vmap(loss)(x)], 1))


def linear(image):
    return jnp.vdot(image, WEIGHTS)


def cubic(image):
    return (image**3).sum() / 3


def probes(attack, loss, threat=Linf(0.1), steps=1):
    task = jaxdef.Task(IMAGE, jaxdef.Untargeted(jnp.array(0)), threat, IMAGE[None][:0], 2)

    def step(state, key):
        return attack.step(jaxdef.Objective(task, key, scoring(loss), KEY), state)

    @jax.jit
    def whole(key):
        return jax.lax.scan(step, attack.init(key, task), jax.random.split(key, steps))[1]

    return jax.tree.map(np.asarray, whole(KEY))


@pytest.mark.parametrize("seed", range(4))
def test_a_copy_is_the_image_cut_rotated_and_put_together(seed):
    layout = jax.jit(draw_layout, static_argnums=(1, 2))(jax.random.key(seed), IMAGE.shape, 3, 24.0)
    upright, strips, angles, blocks = jax.tree.map(np.asarray, layout)
    image, pieces = IMAGE.swapaxes(0, 1) if upright else IMAGE, []
    for start, breadth, angle, *cuts in zip(*strips, angles, *blocks, strict=True):
        strip = image[start : start + breadth]
        strip = ndimage.rotate(
            strip, -np.degrees(angle), reshape=False, order=1, mode="grid-constant"
        )
        pieces.append(np.hstack([strip[:, a : a + b] for a, b in zip(*cuts, strict=True)]))
    expected = np.vstack(pieces).swapaxes(0, 1) if upright else np.vstack(pieces)
    np.testing.assert_allclose(jax.jit(rearrange)(layout, IMAGE), expected, atol=1e-4)


def test_layouts_are_drawn_as_the_authors_draw_them():
    draw = jax.jit(jax.vmap(lambda key: draw_layout(key, (224, 224, 3), 3, 24.0)))
    upright, strips, angles, blocks = jax.tree.map(np.asarray, draw(jax.random.split(KEY, 2000)))
    shares = RANDOM.uniform(1, 2, (2000, 3))
    lengths = np.round(shares[:, 0] / shares.sum(1) * 224)
    for cuts in (strips, jax.tree.map(lambda leaf: leaf[:, 1], blocks)):
        assert stats.ks_2samp(cuts.lengths[:, 0], lengths).pvalue > 0.001
        orders = np.unique(cuts.starts.argsort(1), axis=0, return_counts=True)[1]
        assert len(orders) == 6
        assert stats.chisquare(orders).pvalue > 0.001
    assert stats.kstest(np.degrees(angles).ravel(), "uniform", (-24, 48)).pvalue > 0.001
    assert 0.45 < upright.mean() < 0.55


def test_without_rotation_a_copy_holds_each_pixel_once_however_small_the_image():
    image = IMAGE[:2, :5]
    copy = jax.jit(BSR(blocks=3, degrees=0.0)._warp)(KEY, image)
    assert not np.array_equal(copy, image)
    np.testing.assert_allclose(np.sort(copy, None), np.sort(image, None), atol=1e-6)


def test_only_small_images_get_gentler_defaults_than_the_authors():
    def traced(side, **settings):
        image = jax.ShapeDtypeStruct((side, 300, 3), np.float32)
        return str(jax.make_jaxpr(BSR(**settings)._warp)(KEY, image))

    assert traced(64) == traced(64, blocks=3, degrees=24.0)
    assert traced(32) == traced(32, blocks=2, degrees=0.0) != traced(32, blocks=2, degrees=24.0)


def test_input_diversity_is_two_bilinear_resizings_around_a_padding():
    resize = partial(jax.image.resize, method="linear", antialias=False)
    line = IMAGE[0, :, 0]
    expected = jax.jit(lambda x: resize(jnp.pad(resize(x, (16,)), (1, 3)), (14,)))(line)
    matrix = jax.jit(resize_and_pad, static_argnums=0)(14, 16, 1, 20)
    np.testing.assert_allclose(np.asarray(matrix) @ line, expected, atol=1e-5)


def test_input_diversity_changes_its_share_of_the_copies_in_every_way():
    copies = jax.jit(jax.vmap(lambda key: diversify(key, IMAGE[:10, :10], 1.2, 0.25)))
    _, counts = np.unique(copies(jax.random.split(KEY, 1000)), axis=0, return_counts=True)
    # Unchanged; 10 wide at four places on a canvas of 12; and 11 wide at one.
    assert len(counts) == 6
    assert 700 < counts.max() < 800


def test_smoothing_convolves_the_gradient_with_the_papers_kernel():
    bell = stats.norm.pdf(np.linspace(-3, 3, 7))
    kernel = np.outer(bell, bell)[..., None] / bell.sum() ** 2
    found = probes(TranslationSmoothing(size=7), linear).gradient[0]
    np.testing.assert_allclose(found, ndimage.convolve(WEIGHTS, kernel, mode="constant"), atol=1e-5)


def test_the_default_kernel_is_the_papers_at_224_pixels_and_shrinks_with_the_image():
    for side, width in ((224, 15), (28, 3)):
        dot = np.zeros((side, side, 1), np.float32)
        dot[side // 2, side // 2] = 1
        assert np.count_nonzero(jax.jit(TranslationSmoothing()._smooth)(dot)) == width**2


def test_the_gradient_is_the_mean_over_the_copies_and_all_else_is_the_points_own():
    class Scaled(BSR):
        def _warp(self, key, image):
            return 2 * image[::-1]

    probe = probes(Scaled(copies=3), lambda x: linear(x) - linear(IMAGE) - 1e-2)
    np.testing.assert_allclose(probe.gradient[0], 2 * WEIGHTS[::-1], atol=1e-5)
    np.testing.assert_allclose(probe.loss, -1e-2, atol=1e-4)
    np.testing.assert_array_equal(probe.point[0], IMAGE)


@pytest.mark.parametrize("threat", [Linf(0.1), L2(1.0)])
def test_variance_tuning_adds_the_last_points_neighbourhood_to_the_gradient(threat):
    attack = VarianceTuning(base=MIM(steps=2), neighbours=3)
    found = probes(attack, cubic, threat, steps=5)
    first, *around, second = found.point
    distances = [float(threat.distance(first, x)) / threat.eps for x in around]
    np.testing.assert_allclose(distances, 1.5, rtol=0.03)
    variance = np.mean(np.square(around), 0) - first**2
    np.testing.assert_allclose(found.gradient[0], IMAGE**2, atol=1e-5)
    np.testing.assert_allclose(found.gradient[4], second**2 + variance, atol=1e-5)


def test_wrappers_nest_in_any_order_and_take_a_loss_that_is_a_vector():
    class Both(attacks.FGSM):
        def step(self, objective, point):
            return point, objective.probe(point, lambda z: jnp.stack([z[1], -2 * z[1]]))

    warp, smooth = partial(InputDiversity, copies=2, scale=1.3), TranslationSmoothing
    one = probes(smooth(base=warp(), size=5), cubic).gradient[0]
    other = probes(warp(base=smooth(base=Both(), size=5)), cubic).gradient[0]
    np.testing.assert_allclose(other, [one, -2 * one], atol=1e-5)
    with pytest.raises(jaxdef.InputError, match="one gradient a step"):
        probes(VarianceTuning(base=Both()), linear)


def test_a_wrapper_keeps_anneals_softened_gradient():
    attack = TranslationSmoothing(base=attacks.Anneal())
    assert probes(attack, lambda x: jax.nn.relu(x.mean() - 0.9)).gradient.all()


def test_a_success_on_a_copy_is_no_success():
    """The model errs where a corner is black, as on most copies and on no image in the radius."""
    model = scoring(lambda x: 0.1 - x.min() + 1e-4 * linear(x))
    attack = InputDiversity(base=MIM(steps=3), scale=1.5, probability=1.0)
    outcome = jaxdef.run(attack, model, IMAGE[None], [0], Linf(0.05))
    assert (outcome.success[0], outcome.vanished[0], outcome.queries[0]) == (False, False, 3)


def test_lanes_are_sized_by_the_most_copies():
    assert (
        TranslationSmoothing(base=InputDiversity(base=BSR(), copies=5)).traits().images_per_lane
        == 21
    )
    assert VarianceTuning().traits().images_per_lane == 1


def test_a_base_that_would_bypass_the_wrapper_is_refused():
    class Direct(attacks.FGSM):
        def step(self, objective, point):
            return point, jax.grad(lambda x: objective.verdict(x).scores[1])(point)

    with pytest.raises(jaxdef.InputError, match="Direct never calls"):
        probes(BSR(base=Direct()), linear)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: BSR(base=attacks.CW()), "base is a CW"),
        (lambda: BSR(base=attacks.Square()), "base is a Square"),
        (lambda: BSR(base=attacks.Adaptive()), r"Adaptive\(base=BSR"),
        (lambda: BSR(copies=0), "copies is 0"),
        (lambda: BSR(blocks=2.5), "whole number"),
        (lambda: InputDiversity(scale=0.9), "scale is 0.9"),
        (lambda: TranslationSmoothing(size=4), "odd"),
        (lambda: VarianceTuning(neighbours=0), "neighbours is 0"),
    ],
)
def test_bad_settings_are_refused(make, cause):
    with pytest.raises(jaxdef.InputError, match=cause):
        make()


def gentle(base):
    """All four wrappers, set so that a linear model's gradient survives them."""
    warps = InputDiversity(base=BSR(base=base, copies=2, blocks=1, degrees=2.0))
    return VarianceTuning(base=TranslationSmoothing(base=warps), neighbours=1)


@pytest.mark.slow
def test_all_wrappers_together_serve_apgd_t_inside_adaptive_and_through_a_hard_step():
    toy, images, labels = toy_problem()
    attack = attacks.Adaptive(base=gentle(attacks.APGDT(steps=5)))
    model = lambda x: toy(KEY, jnp.round(x * 64) / 64).scores  # noqa: E731
    assert jaxdef.run(attack, model, images, labels, Linf(0.2), eight_bit=True).success.all()


@pytest.mark.slow
def test_all_wrappers_together_lower_for_accelerators_with_no_callback():
    toy, images, labels = toy_problem()
    program = jax.jit(lambda x: jaxdef.perturb(gentle(MIM()), toy, KEY, x, labels, L2(1.0)))
    text = program.trace(images).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "scatter" in text
    assert "callback" not in text


@pytest.mark.slow
def test_all_wrappers_together_reach_targets():
    check_attack(gentle(MIM()), "targets")
