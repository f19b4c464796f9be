import itertools

import numpy as np
import pytest
from hypothesis import example, given

import tinygrad_mlp as tm
from benchmarks.diagnosis.scoring import by_numbers
from tinygrad_mlp import testing

BOTH_WAYS = pytest.mark.parametrize("convert", [lambda x: x, np.asarray], ids=["tape", "differences"])
x = np.array([-1.0, 0.0, 2.0])


@BOTH_WAYS
@pytest.mark.parametrize(
    ("f", "left"),
    [
        (lambda z: np.maximum(z, 0), 0),
        (lambda z: z * (z > 0), 0),
        (np.abs, -1),
        (lambda z: np.where(z > 0, z, 0.1 * z), 0.1),
        (lambda z: np.maximum(z, 0.1 * z), 0.1),
        (lambda z: z * np.where(z > 0, 1, 0.1), 0.1),
    ],
)
def test_any_slope_between_the_two_sides_passes_and_no_other(f, left, convert):
    def verdict(slope):
        return tm.compare(lambda z: np.sum(f(convert(z))), lambda z: np.array([left, slope, 1]), x).verdict

    assert [verdict(slope) for slope in (left, 0.37, 1)] == ["pass"] * 3
    assert [verdict(slope) for slope in (left - 0.01, 1.01)] == ["fail"] * 2


@BOTH_WAYS
@pytest.mark.parametrize(
    ("shares", "verdict"),
    [
        ([1, 0, 0], "pass"),
        ([0, 0, 1], "pass"),
        ([0.2, 0.5, 0.3], "pass"),
        ([1, 1, 1], "fail"),
        ([0, 0, 0], "fail"),
    ],
)
def test_a_tie_is_shared_out_once(shares, verdict, convert):
    report = tm.compare(
        lambda z: convert(z).max(), lambda z: np.array([*shares, 0.0]), np.array([2.0, 2, 2, 1])
    )
    assert report.verdict == verdict
    assert shares != [1, 1, 1] or report.cause.kind == "tie"


def test_both_operands_of_a_maximum_cannot_have_it_all():
    def loss(a, b):
        return np.sum(np.maximum(a, b))

    other = np.array([0.0, 0.0, 1.0])
    tm.compare(loss, lambda a, b: (a >= b, a < b), x, other).assert_ok()
    assert tm.compare(loss, lambda a, b: (a >= b, a <= b), x, other).cause.kind == "tie"


def test_the_norm_at_zero_allows_the_unit_ball():
    assert tm.compare(np.linalg.norm, lambda z: np.array([0.6, -0.7]), np.zeros(2)).verdict == "pass"
    assert tm.compare(np.linalg.norm, lambda z: np.array([0.8, -0.8]), np.zeros(2)).verdict == "fail"


def two_layers(slopes, factor=1.0, compare=tm.compare):
    rng = np.random.default_rng(1)
    W, v = rng.normal(size=(3, 3)), rng.normal(size=3)

    def loss(b1, b2):
        return v @ np.maximum(W @ np.maximum(b1, 0) + b2, 0)

    def hand(b1, b2):
        db2 = v * slopes[1]
        return factor * (W.T @ db2) * slopes[0], db2

    return compare(loss, hand, np.zeros(3), np.zeros(3))


@given(testing.arrays((2, 3), domain=(0, 1)))
@example(np.array([[1e-100, 0, 0], [1, 0, 0]]))
@example(np.full((2, 3), 2e-9))
def test_every_entry_of_nested_kinks_may_have_its_own_slope(slopes):
    two_layers(slopes).assert_ok()


def test_a_mistake_on_a_kink_is_still_diagnosed():
    report = two_layers(np.ones((2, 3)), factor=-1, compare=by_numbers)
    assert (report.first_wrong, report.cause.kind) == ("db1", "sign")


def test_too_many_unusual_slopes_are_inconclusive_but_usual_ones_pass():
    def loss(z):
        return np.sum(np.maximum(z, 0))

    z = np.zeros(20_000)
    assert tm.compare(loss, lambda z: z >= 0, z).verdict == "pass"
    assert tm.compare(loss, lambda z: np.linspace(0, 1, z.size), z).verdict == "inconclusive"


def test_a_smooth_function_made_of_kinked_steps():
    tm.compare(
        lambda z: np.sum(np.sign(z) * np.log1p(np.abs(z))), lambda z: 1 / (1 + np.abs(z)), x
    ).assert_ok()


@pytest.mark.parametrize("order", list(itertools.permutations([0, 2, 3, 5])))
def test_tied_entries_of_a_sort_may_stand_in_any_order(order):
    x, g = np.array([1.0, 0.0, 1.0, 1.0, 2.0, 1.0]), np.array([0.5, 1.5, -1.75, 2.0, -2.25, 3.0])
    dx = np.zeros(6)
    dx[[1, *order, 4]] = g
    tm.compare(lambda x: g @ np.sort(x), lambda x: dx, x).assert_ok()


@pytest.mark.parametrize("seed", range(8))
def test_a_long_tie_in_a_sort(seed):
    rng = np.random.default_rng(seed)
    g, order = rng.normal(size=7), rng.permutation(7)
    tm.compare(lambda x: g @ np.sort(x), lambda x: g[order], np.ones(7)).assert_ok()
    assert tm.compare(lambda x: g @ np.sort(x), lambda x: g[order] / 2, np.ones(7)).verdict == "fail"
    tm.compare(np.sort, lambda x: np.eye(7)[order], np.ones(7)).assert_ok()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_tied_sort_along_an_axis_takes_even_shares_but_no_share_twice(axis):
    def verdict(dx):
        g, dx = (np.moveaxis(np.array(a), 1, axis) for a in ([[1.0, 5.0, 3.0], [2.0, -1.0, 8.0]], dx))
        return tm.compare(lambda x: np.sum(g * np.sort(x, axis)), lambda x: dx, np.ones(g.shape)).verdict

    assert verdict([[3.0, 3.0, 3.0], [8.0, 2.0, -1.0]]) == "pass"
    assert verdict([[5.0, 5.0, 3.0], [8.0, 2.0, -1.0]]) == "fail"
