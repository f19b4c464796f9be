"""The quick spellings, on both sides of the sizes at which they take over."""

import mpmath
import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import quick


@pytest.mark.parametrize("shape", [(3, 2), (40, 7), (20, 20), (1025, 2), (2, 1024), (0, 3), (20, 3, 5)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("order", "CF")
def test_each_equals_the_plain_call(shape, dtype, order):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype, order)
    if x.size and dtype is not np.int64:
        x[0, 0], x[-1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        pairs = [(quick.positive_part(x), np.maximum(x, 0)), (quick.product(x, x, transposed=True), x @ x.mT)]
        for keepdims in (False, True):
            pairs += [
                (quick.total(x, axis, keepdims), x.sum(axis, keepdims=keepdims))
                for axis in [(0,), (1,), (0, 1)]
            ]
            pairs += [(quick.largest(x, (1,), keepdims), x.max(1, keepdims=keepdims))]
    for ours, plain in pairs:
        np.testing.assert_array_equal(ours, plain, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shapes", [((1, 1), (1, 1)), ((1, 1), (1, 3)), ((3, 1), (1, 1)), ((3, 1), (1, 3))])
def test_zero_times_nan_stays_nan_in_the_smallest_products(shapes):
    for a, b in [(0.0, np.nan), (np.inf, 0.0)]:
        assert np.isnan(quick.product(np.full(shapes[0], a), np.full(shapes[1], b))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("largest", [1, 39.9, 40.1, 500])
@pytest.mark.parametrize("n", [16, 17, 1024])
def test_the_softmax_is_accurate_on_both_sides_of_its_shortcut(dtype, largest, n):
    z = np.array([[-largest, *[largest] * (n - 1)], [-largest] * n, np.linspace(-largest, 0, n)], dtype)
    assert (quick.small_softmax(z, (1,)) is None) == (largest > 40)
    with mpmath.workdps(50):
        exact = [np.array(row) - mpmath.log(sum(map(mpmath.exp, row))) for row in z.tolist()]
    exact, eps = np.array(exact, float), np.finfo(dtype).eps
    summing = n / 4 * eps  # what n additions in a row can lose
    np.testing.assert_allclose(tm.log_softmax(z).numpy(), exact, rtol=4 * eps, atol=summing)
    np.testing.assert_allclose(tm.softmax(z).numpy(), np.exp(exact), rtol=100 * eps + summing, atol=1e-37)


@pytest.mark.parametrize(
    "rows, depth, columns", [(1, 300, 200), (200, 1, 300), (8, 500, 300), (49, 200, 200)]
)
def test_products_of_awkward_shapes(rows, depth, columns):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-9, 9, (rows, depth)), rng.integers(-9, 9, (columns, depth))
    for product in quick.product, tm.jit(lambda x, w, _: x @ w.T, backend="numpy"):
        found = product(x.astype(float), w.astype(float), True)
        assert found.flags.c_contiguous
        np.testing.assert_array_equal(found, x @ w.T)


def test_a_backward_pass_is_quiet_and_leaves_the_error_settings_alone():
    x = tm.Tensor([0.0], True)
    with np.errstate(all="raise"):
        np.sqrt(x).backward()
        gradient = tm.jit(tm.grad(lambda x: np.sqrt(x).sum()), backend="numpy")(np.zeros(1))
        assert set(np.geterr().values()) == {"raise"}
    assert x.grad[0] == gradient[0] == np.inf
    assert np.geterr()["divide"] == "warn"
