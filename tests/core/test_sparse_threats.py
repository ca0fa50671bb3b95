"""`L0`, `Patch` and `Masked` as sets, against brute force."""

import itertools

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import L0, L2, InputError, Linf, Masked, Patch, attacks
from jaxdef.attacks.query.packed import Packing
from jaxdef.core.sparse_threats import largest, place_of_largest
from jaxdef.testing.toy import toy_problem

IMAGE = np.random.default_rng(0).random((3, 4, 2), np.float32)
POINTS = np.random.default_rng(1).uniform(-1, 2, (20, 3, 4, 2)).astype(np.float32)
PIXELS = np.arange(12).reshape(3, 4)
PAIRS = [np.isin(PIXELS, pair) for pair in itertools.combinations(range(12), 2)]
SQUARES = [np.isin(PIXELS, PIXELS[i : i + 2, j : j + 2]) for i in range(2) for j in range(3)]
MASK = PIXELS % 3 > 0


@pytest.mark.parametrize(
    ("threat", "sets"),
    [(L0(2), PAIRS), (Patch(2), SQUARES), (Masked(Patch(2), MASK), [x & MASK for x in SQUARES])],
    ids=["l0", "patch", "masked"],
)
def test_the_projection_is_the_nearest_allowed_point(threat, sets):
    found = jax.jit(jax.vmap(threat.project, (None, 0)))(IMAGE, POINTS)
    for point, projected in zip(POINTS, found, strict=True):
        allowed = [np.where(x[..., None], point.clip(0, 1), IMAGE) for x in sets]
        nearest = min(allowed, key=lambda x, point=point: np.square(x - point).sum())
        np.testing.assert_array_equal(projected, nearest)


def test_distances_count_pixels_and_sides_and_ignore_rounding():
    point = IMAGE + np.float32(1e-7)
    assert L0().distance(IMAGE, point) == Patch().distance(IMAGE, point) == 0
    point[0, 1], point[1, 3, 0] = 0, 0
    assert L0().distance(IMAGE, point) == 2 and Patch().distance(IMAGE, point) == 3
    assert Masked(L0(), MASK).distance(IMAGE, point) == 2
    assert Masked(L0(), ~MASK).distance(IMAGE, point) == np.inf


def test_largest_marks_no_more_than_it_is_asked_to():
    values = np.float32([3, 0, 1e-30, 2, 2, -5])
    marked = [np.flatnonzero(largest(values, count)).tolist() for count in (0, 1, 2, 3, 9)]
    assert marked == [[], [0], [0], [0, 3, 4], [0, 2, 3, 4]]


def test_largest_agrees_with_a_sort_for_every_count_and_scale():
    generator = np.random.default_rng(3)
    spread = generator.normal(size=60) * 10.0 ** generator.integers(-30, 30, 60)
    close, tied = 1 + generator.permutation(60) * 2.0**-23, generator.integers(0, 9, 60)
    for values in np.float32([spread, close, tied, np.zeros(60)]):
        bars = np.append(np.sort(values)[::-1], 0).clip(0)
        marked = jax.vmap(largest, (None, 0))(values, np.arange(61.0))
        np.testing.assert_array_equal(marked, values > bars[:, None])
        assert tuple(place_of_largest(values.reshape(6, 10))) == divmod(values.argmax(), 10)


def test_packing_keeps_a_rectangle_and_loses_no_pixel_of_any_region():
    rectangle = np.isin(PIXELS, PIXELS[1:, :3])
    np.testing.assert_array_equal(Packing.of(rectangle).pack(IMAGE), IMAGE[1:, :3])
    packing = Packing.of(MASK)
    np.testing.assert_array_equal(packing.unpack(packing.pack(IMAGE), 0), IMAGE * MASK[..., None])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L0(8 / 255), "counts pixels, so pass a whole number"),
        (lambda: Masked(Patch(), MASK).replace(eps=2.5), "Patch's eps is 2.5"),
        (lambda: Masked(Linf(), MASK).replace(eps=8), "pass 8/255"),
        (lambda: Masked(L2(1), MASK * 0), "no pixel may change"),
        (lambda: Masked(L2(1), MASK / 2), "shades"),
        (lambda: Masked(L2(1), IMAGE > 0.5), "holds for all channels"),
        (lambda: Masked(L2(1), "mask.png"), "is a str"),
        (lambda: Masked(MASK, L2(1)), "pass a threat and one mask"),
    ],
)
def test_a_bad_threat_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("attack", "threat", "message"),
    [
        (attacks.SparsePGD(), L0(13), "at most 12"),
        (attacks.Auto(), Patch(4), "side and not its area, so it can be at most 3"),
        (attacks.PGD(), Masked(L2(1), MASK.T), "4 by 3 pixels, and the model is given .* 3 by 4"),
        (attacks.PGD(), Masked(L0(1), MASK), "PGD does not work in l0"),
        (attacks.SparseRS(), Patch(1), "SparseRS does not work in patch"),
    ],
)
def test_a_threat_that_does_not_fit_is_refused(attack, threat, message):
    with pytest.raises(InputError, match=message):
        jaxdef.run(attack, *toy_problem(4, IMAGE.shape), threat)
