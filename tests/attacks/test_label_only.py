"""ADBA and TtBA against plain references and the closed forms of linear models."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import fft, integrate, optimize

import jaxdef
from jaxdef import L2, Linf
from jaxdef.attacks import ADBA, TtBA
from jaxdef.attacks.query.adba import _median_gain
from jaxdef.attacks.query.corners import block_paths, point_on_ray
from jaxdef.attacks.query.ttba_probes import band_noise, probe_direction
from jaxdef.core.runtime.policy import ACCELERATOR, using
from jaxdef.testing.toy import toy_problem

KEY = jax.random.key(0)


def task_for(image, threat, starts=None, **more):
    starts = np.stack([image] * 32) if starts is None else starts
    return jaxdef.Task(image, jaxdef.Untargeted(0), threat, starts, 2, **more)


def converse(attack, task, achieves, count):
    """The points that the attack asks an oracle about, and its result."""

    @jax.jit
    def whole(attack, task):
        def step(state, key):
            point = task.snap(attack.ask(key, task, state).clip(0, 1))
            return attack.tell(task, state, point, jaxdef.Answer(achieves(point), None)), point

        state, points = jax.lax.scan(step, attack.init(KEY, task), jax.random.split(KEY, count))
        return points, task.snap(attack.result(task, state))

    return jax.tree.map(np.asarray, whole(attack, task))


def half_space(shape):
    """A grey image, a normal, and an oracle whose boundary is 0.2 away in L2."""
    normal = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    normal /= np.linalg.norm(normal)
    image = np.full(shape, 128 / 255, np.float32)
    return image, normal, lambda point: ((point - image) * normal).sum() > 0.2


def plain_adba(image, achieves):
    """The paper's two algorithms as loops, which yield each query."""
    signs, best = np.ones(image.size), 1.0
    blocks = [np.arange(image.size).reshape(image.shape).transpose(2, 0, 1).ravel()]
    median = jax.jit(_median_gain)
    for block in blocks:
        halves = np.array_split(block, 2)
        blocks += halves
        pair = [np.where(np.isin(np.arange(image.size), x), -signs, signs) for x in halves]
        low, high, trial = 0.0, best, best
        for turn in range(9):
            points = [(image + trial * x.reshape(image.shape)).clip(0, 1) for x in pair]
            yield from points
            won = [bool(achieves(x)) for x in points]
            low, high = (low, trial) if any(won) else (trial, high)
            if won[0] != won[1] or (turn == 0 and not any(won)) or high - low <= best / 600:
                break
            trial = best * (1 - float(median(1 - high / best, 1 - low / best)))
        if turn or any(won):
            signs, best = pair[won == [False, True]], high


def test_adba_asks_what_the_plain_loops_ask():
    image, _, achieves = half_space((5, 7, 3))
    points, _ = converse(ADBA(), task_for(image, Linf()), achieves, 200)
    expected = np.stack(list(itertools.islice(plain_adba(image, achieves), 200)))
    assert np.abs(expected[-1] - image).max() < 0.2
    np.testing.assert_allclose(points, expected, atol=1e-5)


@pytest.mark.parametrize(("least", "most"), [(0.0, 1.0), (0.09, 1.0), (0.0, 0.09), (0.3, 0.4)])
def test_a_trial_radius_halves_the_published_density(least, most):
    def mass(end):
        return integrate.quad(lambda u: 0.0313 / (u + 0.134) ** 3.066 + 0.168, least, end)[0]

    median = optimize.brentq(lambda u: mass(u) - mass(most) / 2, least, most)
    assert float(jax.jit(_median_gain)(least, most)) == pytest.approx(median, abs=1 / 600)


@pytest.mark.parametrize("tiles", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 3, 1), (1, 9, 5), (28, 28, 3)])
def test_blocks_end_as_single_values(shape, tiles):
    paths, depth = block_paths(shape, tiles)
    assert paths.shape == shape and len(np.unique(paths)) == paths.size and paths.max() < 2**depth


def test_blocks_are_runs_of_rows_or_tiles():
    for attack, expected in ((ADBA(), (2, 32)), (ADBA(tiles=True), (8, 8))):
        paths, depth = attack._paths(task_for(np.zeros((32, 32, 1), "f"), Linf()))
        rows, columns, _ = np.nonzero(paths >> (depth - 4) == 5)
        assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == expected


def test_adba_starts_from_the_closest_image_when_no_corner_succeeds():
    image, _, _ = half_space((4, 4, 3))
    pattern = np.resize([1, -1, 0], image.size).reshape(image.shape).astype(np.float32)
    slopes = np.float32([0, 0.5, 0, 1, 0.25, 0, 0, 0])[:, None, None, None]
    starts = image + 0.4 * pattern * np.where(np.arange(3) == 1, slopes, 1).astype(np.float32)

    def achieves(point):  # No corner leaves the last channel alone.
        change = point - image
        return (abs(change[..., 2]).max() < 1e-6) & ((change * pattern).sum() > 32 * 0.25)

    points, result = converse(ADBA(), task_for(image, Linf(), starts), achieves, 32 + 8 + 2 * 8)
    assert not any(map(achieves, points[:32])) and achieves(result)
    assert np.abs(result - image).max() == pytest.approx(0.25, abs=0.005)


def test_in_eight_bits_a_ray_grows_evenly_between_grey_levels():
    image, _, _ = half_space((10, 10, 3))
    task = task_for(image, Linf(), eight_bit=True)
    levels = 255 * (np.asarray(point_on_ray(task, np.ones_like(image), 3.3 / 255)) - image)
    assert set(levels.round(3).ravel()) == {3, 4} and levels.mean() == pytest.approx(3.3, abs=0.01)


@pytest.mark.parametrize(
    ("shape", "band", "kept"),
    [((224, 200, 3), None, (56, 50)), ((9, 5, 1), 6, (6, 5))],
)
def test_probes_fill_their_band_and_no_more(shape, band, kept):
    noise = jax.jit(band_noise, static_argnums=(1, 2))(KEY, shape, band)
    held = np.abs(fft.dctn(np.asarray(noise), axes=(0, 1), norm="ortho")) > 0.01
    assert held[: kept[0], : kept[1]].all() and held.sum() == np.prod(kept) * shape[2]


def test_probes_lean_toward_brightness_the_centre_and_the_change_so_far():
    image = np.full((16, 16, 3), 0.5, np.float32)
    point = image.copy()
    point[:, :8] += 0.1
    draw = jax.jit(jax.vmap(lambda key: probe_direction(key, image, point, None)))
    probes = np.asarray(draw(jax.random.split(KEY, 200)))
    energy = (probes**2).mean(0).sum(-1)
    assert energy.sum() == pytest.approx(1, abs=1e-4) and energy.min() > 0
    assert 3 * (probes.mean(-1) ** 2).mean(0).sum() == pytest.approx(9 / 11, abs=0.02)
    assert energy[8, 4] / energy[8, 11] == pytest.approx((2.1 / 0.1) ** 0.5, rel=0.25)
    assert energy[8, 4] / energy[0, 4] == pytest.approx(np.exp(0.7), rel=0.25)


@pytest.mark.parametrize("bend", [0.0, 4.0])
def test_ttba_nears_the_closest_point_of_a_flat_or_curved_boundary(bend):
    image, normal, _ = half_space((6, 5, 3))

    def achieves(point):  # A paraboloid whose tip is 0.2 away.
        along = ((point - image) * normal).sum()
        return along > 0.2 + bend * (((point - image) ** 2).sum() - along**2)

    aside = np.roll(normal, 1) - np.vdot(np.roll(normal, 1), normal) * normal
    starts = np.stack([(image + 1.2 * normal + 0.4 * aside).clip(0, 1)] * 32)
    _, result = converse(TtBA(), task_for(image, L2(), starts), achieves, 3000)
    # From n signs in d dimensions, their mean leads πd/4n too far. Twice that is allowed.
    assert achieves(result) and np.linalg.norm(result - image) < 0.2 * (1 + 2 * np.pi * 90 / 12000)


def test_ttba_descends_from_the_closest_of_its_starts():
    image, normal, achieves = half_space((6, 5, 3))
    starts = np.stack([image - normal] * 32)
    starts[3], starts[29] = image + 0.4 * np.sign(normal), image + normal
    _, result = converse(TtBA(), task_for(image, L2(), starts), achieves, 80)
    assert achieves(result) and np.linalg.norm(result - image) < 0.2 * 1.02


@pytest.mark.slow
def test_ttba_asks_many_probes_a_step_with_the_results_of_one():
    arguments = TtBA(queries=157), *toy_problem(3), L2()
    one = jaxdef.run(*arguments)
    with using(dataclasses.replace(ACCELERATOR, probes_at_once=4)):
        many = jaxdef.run(*arguments)
    assert TtBA()._has_independent_queries() and one.success.all() and (many.queries == 157).all()
    np.testing.assert_allclose(many.curve, one.curve, atol=1e-5)
    np.testing.assert_allclose(many.x_adv, one.x_adv, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (ADBA, {"rounds": 0}),
        (ADBA, {"tiles": "rows"}),
        (TtBA, {"initial_probes": 0}),
        (TtBA, {"probe_length": 0.0}),
        (TtBA, {"band": 0}),
        (TtBA, {"band": 0.25}),
    ],
)
def test_bad_settings_are_refused_by_name(kind, setting):
    with pytest.raises(jaxdef.InputError, match=f"{kind.__name__}'s {next(iter(setting))} is"):
        kind(**setting)
