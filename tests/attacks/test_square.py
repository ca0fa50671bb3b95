"""Square's moves in L2 and L1, and its restarts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L1, L2, Linf
from jaxdef.attacks import Square
from jaxdef.attacks.query.square_bumps import next_candidate, tiled_start, two_peaks
from jaxdef.testing.toy import toy_problem


def task_for(image, threat):
    return jaxdef.Task(image, jaxdef.Untargeted(jnp.array(0)), threat, image[None][:0], 2)


def peak(height, width, order):
    rows, columns = np.indices((height, width))
    ring = np.maximum(abs(rows - height // 2), abs(columns - width // 2))
    total = sum((ring <= k) / (k + 1) ** (4 / order) for k in range(max(height, width) // 2 + 1))
    return total / np.linalg.norm(total.ravel(), order)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("side", [2, 3, 6, 9])
def test_eta_is_the_papers_sum_of_rectangles(side, order):
    expected = np.zeros((12, 14))
    halves = peak(side // 2, side, order), -peak(side - side // 2, side, order)
    expected[2 : 2 + side, 4 : 4 + side] = np.vstack(halves) / 2 ** (1 / order)
    eta, rows, columns = jax.jit(two_peaks, static_argnums=4), np.arange(12) - 2, np.arange(14) - 4
    np.testing.assert_allclose(eta(rows, columns, side, True, order), expected, atol=1e-6)
    np.testing.assert_allclose(eta(columns, rows, side, False, order), expected.T, atol=1e-6)


def test_a_move_in_l1_spends_the_radius_within_the_pixel_range_and_grows_sparse():
    image = np.random.default_rng(0).normal(0.5, 0.4, (11, 16, 3)).clip(0, 1).astype(np.float32)
    task, move = task_for(image, L1(3.0)), jax.jit(next_candidate)
    points = [np.asarray(jax.jit(tiled_start)(jax.random.key(0), task))]
    for key in jax.random.split(jax.random.key(1), 20):
        points.append(np.asarray(move(key, task, points[-1], 0.2, 100, 0.0)))
    changes = np.abs(np.stack(points) - image).reshape(len(points), -1)
    assert np.min(points) >= 0 and np.max(points) <= 1
    assert changes.sum(1).max() < 3.0001 and np.median(changes.sum(1)) > 2.999
    assert np.count_nonzero(changes[-1]) < np.count_nonzero(changes[0]) / 2


def test_a_move_stays_on_the_sphere_and_touches_two_windows_anywhere():
    task = task_for(jnp.full((11, 16, 3), 0.5), L2(0.4))
    start = jax.jit(tiled_start)(jax.random.key(0), task)
    moves = jax.jit(jax.vmap(next_candidate, (0, *[None] * 5)))
    keys = jax.random.split(jax.random.key(1), 1000)
    points = np.asarray(moves(keys, task, start, 0.0, 100, 0.0))
    changed = (abs(points - np.asarray(start)) > 1e-6).any(-1)
    assert changed.sum((1, 2)).max() == 2 * 3 * 3
    assert changed.any(0).all()
    # What clipping or rounding has taken from the radius is spent again.
    refilled = moves(keys, task, (start + 0.5) / 2, 0.0, 100, 0.0)
    for found in start[None], points, refilled, moves(keys, task, start, 0.0, 100, 1.0):
        lengths = np.linalg.norm(np.reshape(found - 0.5, (len(found), -1)), axis=1)
        np.testing.assert_allclose(lengths, 0.4, rtol=1e-4)


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.3)], ids=repr)
def test_restarts_share_the_queries_and_the_best_of_all_is_kept(threat):
    attack, task = Square(queries=11, restarts=3), task_for(jnp.full((10, 10, 1), 0.5), threat)
    init, ask, tell = map(jax.jit, (Square.init, Square.ask, Square.tell))
    state, asked, kept = init(attack, jax.random.key(99), task), [], []
    for number, margin in enumerate([5, 4, 2, 3, 9, 8, 8.5, 7, 6, 7, 3]):
        asked.append(ask(attack, jax.random.key(number), task, state))
        answer = jaxdef.Answer(jnp.array(False), jnp.array([margin, 0.0]))
        state = tell(attack, task, state, asked[-1], answer)
        kept.append(float(state.loss))
    assert kept == [5, 4, 2, 2, 9, 8, 8, 7, 6, 6, 3]
    for number in 4, 8:
        start = init(attack, jax.random.key(number), task).point
        np.testing.assert_allclose(asked[number], start, atol=1e-6)
    np.testing.assert_array_equal(attack.result(task, state), asked[2])


def test_a_run_goes_on_from_a_start_that_got_no_scores():
    attack, task = Square(restarts=2), task_for(jnp.full((4, 4, 1), 0.5), Linf(0.1))
    state = attack.init(jax.random.key(0), task)
    for margin in np.nan, 3.0:
        answer = jaxdef.Answer(jnp.array(False), jnp.array([margin, 0.0]))
        state = jax.jit(Square.tell)(attack, task, state, task.image, answer)
    assert state.loss == 3


def test_restarts_keep_to_the_budget():
    toy, images, labels = toy_problem()
    outcome = jaxdef.run(Square(queries=7, restarts=20), toy, images, labels, Linf(1e-4))
    assert outcome.queries.tolist() == [7] * 4
    with pytest.raises(jaxdef.InputError, match="restarts is 0"):
        Square(restarts=0)


def test_a_fitted_schedule_is_that_of_ten_thousand_queries():
    fitted, fixed = Square(queries=800, restarts=2, fit_schedule=True), Square(queries=800)
    for made in 0, 1, 30, 399:
        assert fitted._area(made) == fixed._area(25 * made)
    assert fixed._area(399) == pytest.approx(0.8 / 8)
