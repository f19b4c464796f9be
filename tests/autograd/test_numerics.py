"""Points at which a literal rule gives NaN, infinity or a wrong number."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close
from tinygrad_mlp.autograd import ops

INF, NAN = np.inf, np.nan
W = np.array([[1.0, 2.0], [3.0, 4.0]])

# The function, a point, and the gradient of the function's sum there.
UNSELECTED = {
    "where, sqrt": (lambda x: np.where(x > 0, np.sqrt(x), x), -4.0, 1),
    "where, exp": (lambda x: np.where(x < 0, np.exp(x), x), 1000.0, 1),
    "where, a chain": (lambda x: np.where(x != 0, np.sin(x) / x * np.log(x * x), 1), 0.0, 0),
    "index": (lambda x: np.sqrt(x)[1], [0, 4], [0, 0.25]),
    "mask": (lambda x: np.log(x)[x > 0], [0, 4], [0, 0.25]),
    "assignment": (lambda x: np.nan_to_num(np.sqrt(x)), [-1, 4], [0, 0.25]),
    "max": (lambda x: np.sqrt(x).max(), [0, 4], [0, 0.25]),
    "min": (lambda x: (1 / x).min(), [0, 2], [0, -0.25]),
    "maximum": (lambda x: np.maximum(np.log(x), -100), [0, 4], [0, 0.25]),
    "minimum": (lambda x: np.minimum(100, 1 / x), [0, 2], [0, -0.25]),
    "clip": (lambda x: np.clip(np.exp(x), 0, 2), [1000, 0], [0, 1]),
    "relu": (lambda x: tm.relu(np.log(x)), [0, 4], [0, 0.25]),
    "triu": (lambda x: np.triu(np.sqrt(x), 1), [[0, 4], [4, 0]], [[0, 0.25], [0, 0]]),
    "a large mask": (lambda x: np.where(x > 0, np.sqrt(x), 0), [0, 4] * 200, [0, 0.25] * 200),
    "rows of a product": (lambda w: (np.array([[NAN, INF], [1, 2]]) @ w)[1], W, [[1, 1], [2, 2]]),
    "columns of a product": (lambda w: (w @ np.array([[NAN, 1], [INF, 2]]))[:, 1], W, [[1, 2], [1, 2]]),
    "a matrix by a vector": (lambda v: (np.array([[NAN, INF], [1, 2]]) @ v)[1], [1, 1], [1, 2]),
    "a dot product": (lambda v: np.where(False, v @ np.array([NAN, 1]), v[0]), [1, 1], [1, 0]),
    "rows of a norm": (lambda x: np.linalg.norm(x, axis=1)[1], [[INF, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "rows of a softmax": (lambda x: tm.softmax(x)[1, 0], [[-INF, -INF], [0, 0]], [[0, 0], [0.25, -0.25]]),
    "rows of a logsumexp": (lambda x: tm.logsumexp(x, 1)[1], [[-INF, -INF], [0, 0]], [[0, 0], [0.5, 0.5]]),
}
EXACT = {
    "a repeated index": (lambda x: x[[0, 0, 2]], [1, 1, 1], [2, 0, 1]),
    "maximum of itself": (lambda x: np.maximum(x, x), 3.0, 1),
    "ties in maximum": (
        lambda x: np.maximum(x[0], x[1]) + 4 * np.minimum(x[1], x[2]),
        [1, 1, 1],
        [0.5, 2.5, 2],
    ),
    "ties in max": (lambda x: x.max() + 3 * x.min(), [2, 1, 2, 1, 1], [0.5, 1, 0.5, 1, 1]),
    "relu and abs at 0": (lambda x: tm.relu(x) + abs(x), 0.0, 0),
    "leaky_relu at 0": (lambda x: tm.leaky_relu(x, 0.25), 0.0, 0.25),
    "elu far out": (lambda x: tm.elu(x, 2.0), [800, 0, -800], [1, 2, 0]),
    "powers of 0": (lambda x: x ** np.array([0.0, 1, 2]), 0.0, 1),
    "powers of 0, by numbers": (lambda x: x**0 + x**1 + x**2, 0.0, 1),
    "0 to a power": (lambda y: 0**y, 2.0, 0),
    "prod with a zero": (np.prod, [2, 0, 5], [0, 10, 0]),
    "prod with two zeros": (np.prod, [2, 0, 0], [0, 0, 0]),
    "cumprod with a zero": (np.cumprod, [2, 0, 5], [1, 12, 0]),
    "norm at 0": (np.linalg.norm, [0, 0], [0, 0]),
    "its square": (lambda x: np.linalg.norm(x) ** 2, [0, 0], [0, 0]),
    "a p-norm at 0": (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
    "a huge norm": (np.linalg.norm, [3e200, 4e200], [0.6, 0.8]),
    "a tiny norm": (np.linalg.norm, [3e-200, 4e-200], [0.6, 0.8]),
    "a huge p-norm": (lambda x: np.linalg.norm(x, 3), [1e200, 1e200], [2 ** (-2 / 3)] * 2),
    "a huge spread": (np.std, [-1e200, 1e200], [-0.5, 0.5]),
    "a singular det": (np.linalg.det, [[1, 3], [2, 6]], [[6, -2], [-3, 1]]),
    "a det that underflows": (lambda a: np.linalg.det(a) * 1e200, np.eye(2) * 1e-200, np.eye(2)),
    "clip between equal bounds": (lambda x: np.clip(x, 1, 1), 1.0, 0),
    "clip between recorded bounds": (lambda x: np.clip(x[0], x[1], x[1]), [1, 1], [0, 1]),
    "hypot at 0": (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
    "std of a constant": (np.std, [0.1, 0.1, 0.1], [0, 0, 0]),
    "a tiny divisor": (lambda y: 1e-200 / y, 1e-200, -1e200),
    "saturated sigmoid": (tm.sigmoid, [800, -800], [0, 0]),
    "saturated tanh": (np.tanh, [800, -800], [0, 0]),
    "saturated softplus": (tm.softplus, [800, -800], [1, 0]),
    "saturated gelu and silu": (lambda x: tm.gelu(x) + tm.silu(x), [800, -800], [2, 0]),
    "logaddexp far out": (
        lambda x: np.logaddexp(x[0], x[1]),
        [[800, -INF], [-800, -INF]],
        [[1, 0.5], [0, 0.5]],
    ),
    "a logsumexp of nothing": (
        lambda x: tm.logsumexp(np.stack([tm.logsumexp(x[:2] - INF), x[2]])),
        [1, 2, 3],
        [0, 0, 1],
    ),
    "a logsumexp of infinity": (
        lambda x: np.minimum(tm.logsumexp(x + np.array([INF, 0])), 1),
        [1, 2],
        [0, 0],
    ),
    "a masked softmax": (lambda x: tm.softmax(x + np.array([0, 0, -INF]))[0], [1, 1, 1], [0.25, -0.25, 0]),
    "a masked loss": (lambda x: tm.nn.cross_entropy(x, [0]), [[0, 0, -INF]], [[-0.5, 0.5, 0]]),
    "xlogy at 0": (lambda y: tm.xlogy(np.array([0, 0, 2]), y), [0, INF, 4], [0, 0, 0.5]),
    "xlogy by x at 0": (lambda x: tm.xlogy(x, np.array([0, np.e])), [0, 0], [0, 1]),
    "entropy with a mask": (lambda x: tm.xlogy(np.array([1, 0]), tm.softmax(x)), [0, -INF], [0, 0]),
    "an empty batch": (lambda w: np.tanh(np.ones((0, 2)) @ w), W, 0 * W),
}


def gradient_of_sum(f, point):
    x = tm.Tensor(point, requires_grad=True)
    total = f(x).sum()
    total.backward()
    assert_close(tm.grad(lambda x: f(x).sum())(x.numpy()), x.grad, 0)
    return total.item(), x.grad


@pytest.mark.parametrize(("f", "point", "expected"), UNSELECTED.values(), ids=UNSELECTED)
def test_what_is_not_selected_contributes_exactly_zero(f, point, expected):
    with np.errstate(all="ignore"):
        assert np.array_equal(gradient_of_sum(f, point)[1], expected)
        point = np.array(point, float)
        assert np.isfinite(tm.hvp(lambda x: f(x).sum(), point, np.ones(point.shape))).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("f", "point", "expected"), EXACT.values(), ids=EXACT)
def test_awkward_points(f, point, expected):
    assert_close(gradient_of_sum(f, point)[1], expected, 1e-15)


@pytest.mark.filterwarnings("ignore")
def test_a_bad_value_that_is_selected_stays_visible():
    np.testing.assert_equal(gradient_of_sum(lambda x: np.sqrt(x)[:2], [0, -1, -1])[1], [INF, NAN, 0])
    np.testing.assert_equal(gradient_of_sum(lambda x: np.sqrt(x) * 0, 0.0)[1], NAN)
    assert np.isnan(np.median(tm.Tensor([1, 2, NAN])).item())
    assert gradient_of_sum(np.max, [1, NAN])[1].tolist() == [0, 1]


def test_the_sparing_product_against_its_definition():
    rng = np.random.default_rng(0)
    a, b = (rng.choice([0, 0, 0, 2, -3, INF, -INF, NAN], shape) for shape in [(40, 2), (2, 40)])
    with np.errstate(all="ignore"):
        expected = np.where((a[:, :, None] == 0) | (b == 0), 0, a[:, :, None] * b).sum(1)
        np.testing.assert_equal(ops.sparing_matmul(a, b).numpy(), expected)
        np.testing.assert_equal(ops.sparing_matmul(a, b.T, transposed=True).numpy(), expected)


def test_a_gradient_that_happens_to_be_zero_keeps_its_second_derivative():
    assert tm.hessian(lambda x: (np.exp(x)[0] - 1) ** 2)(np.zeros(1)) == [[2]]
    assert tm.grad(tm.grad(lambda x: np.where(x < 1, np.sin(x), x) ** 2))(0.0) == 2


@pytest.mark.parametrize("square", [lambda n: n**2, lambda n: n * n, np.square, lambda n: np.multiply(n, n)])
@pytest.mark.parametrize("length", [np.abs, np.linalg.norm, lambda x: np.hypot(x[0], x[1])])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_square_has_no_corner(square, length, compiled):
    hessian = tm.hessian(lambda x: np.sum(square(length(x))))
    hessian = tm.jit(hessian, backend="numpy") if compiled else hessian
    for x in ([0.0, 0], [0.0, -2], [3.0, 4]):
        assert_close(hessian(np.array(x)), 2 * np.eye(2))


def test_the_square_of_a_norm_has_its_hessian_at_zero():
    assert_close(tm.hessian(lambda x: np.linalg.norm(x) ** 2)(np.zeros(2)), 2 * np.eye(2))
    assert_close(tm.hessian(lambda x: np.power(np.std(x), 2))(np.ones(2)), np.eye(2) - 0.5)
    rows = tm.hessian(lambda x: np.sum(np.linalg.norm(x.reshape(2, 2), axis=1) ** 2))(
        np.array([0.0, 0, 3, 4])
    )
    assert_close(rows, 2 * np.eye(4))
    assert_close(tm.grad(lambda x: np.linalg.norm(x) ** 3)(np.array([3.0, 4.0])), [45, 60])


@pytest.mark.filterwarnings("ignore")
def test_jacobians_keep_zeros_and_infinities_apart():
    x = np.array([0.0, 4, 4, 4, 4])
    np.testing.assert_equal(tm.jacobian(np.sqrt)(x), np.diag([INF, 0.25, 0.25, 0.25, 0.25]))
    assert tm.jvp(np.sqrt, (x,), (x,))[1].tolist() == [0, 1, 1, 1, 1]
    assert not np.isfinite(
        tm.jvp(lambda x: tm.softmax(np.sqrt(x)), (x[:2] * 0,), (np.array([1, 0]),))[1]
    ).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "moved", [lambda p: p, lambda p: p[:, None].T.reshape(2), lambda p: p[[0, 1]], lambda p: p.copy()]
)
def test_the_log_of_an_underflowed_probability(dtype, moved):
    z = np.array([1000, -1000], dtype)
    for f, value, gradient in [(tm.softmax, -2000, [-1, 1]), (tm.sigmoid, -1000, [0, 1])]:
        found, slope = tm.value_and_grad(lambda z, f=f: np.log(moved(f(z)))[1])(z)
        assert (found, found.dtype, slope.tolist()) == (value, dtype, gradient)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_log_of_a_sigmoid_is_right_all_the_way_down(dtype):
    z = -np.arange(40, 800, dtype=dtype)
    value, slope = tm.vjp(lambda z: tm.sigmoid(z).log(), z)
    np.testing.assert_allclose(value, z, rtol=1e-6)
    np.testing.assert_allclose(slope(np.full_like(z, 1000))[0], 1000, rtol=1e-6)


def test_in_the_ordinary_range_softmax_and_log_stay_two_records():
    p = tm.softmax(tm.Tensor([0.0, 0.0], True))
    p.retain_grad()
    logs = p.log()
    logs.sum().backward()
    assert ([record.op for record in tm.tape(logs)], p.grad.tolist()) == (["softmax", "log"], [2, 2])


def test_a_probability_that_was_changed_or_made_a_leaf_is_taken_literally():
    p = tm.sigmoid([-1000.0, -1000.0])
    p[0] = 1
    with np.errstate(divide="ignore"):
        assert p.log().tolist() == [0, -INF]
    q = tm.sigmoid([-700.0])
    q.requires_grad = True
    q.log().backward()
    assert q.grad == pytest.approx(np.exp(700))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)])
def test_the_normal_distribution_function_is_accurate_in_its_tail(dtype, tolerance):
    z = np.linspace(-12 if dtype == np.float32 else -37, 6, 80).astype(dtype)
    np.testing.assert_allclose(tm.normal_cdf(z).numpy(), [float(mpmath.ncdf(float(x))) for x in z], tolerance)


@pytest.mark.parametrize(
    "f", [tm.sigmoid, tm.softplus, tm.gelu, tm.silu, tm.elu, tm.log_sigmoid, tm.softmax, tm.std]
)
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
def test_integer_input_gives_the_float_answer(f, dtype):
    x = np.array([0, 1, 200]).astype(dtype)
    assert_close(f(x), f(x.astype(float)))


@pytest.mark.parametrize("x", [np.arange(300), 2.5])
def test_a_gate_takes_integers_and_numbers(x):
    mask = np.arange(300) % 2 == 0
    assert_close(ops.gate(mask, x), mask * x)


def test_xlogy_of_a_masked_probability_is_zero_only_where_x_is():
    p = tm.softmax([0.0, 0, -INF, -INF])
    assert scipy.special.xlogy(np.array([1.0, 0, 0, 1]), p).tolist() == [np.log(0.5), 0, 0, -INF]
    assert_close(tm.grad(lambda x: scipy.special.xlogy(x, p[:2]).sum())(np.zeros(2)), np.log([0.5, 0.5]))


@pytest.mark.filterwarnings("ignore")
def test_an_unselected_product_with_infinities_contributes_nothing():
    c = np.array([INF, 1.0])
    assert_close(tm.grad(lambda x: np.where(False, x @ c, x[1]))(np.ones(2)), [0, 1])
    M = np.array([[INF, 1.0], [2, 3]])
    assert_close(tm.grad(lambda W: (M @ W)[1, 0])(np.ones((2, 2))), [[2, 0], [3, 0]])


def test_astype_without_a_copy_still_converts():
    x = tm.Tensor([1.0], True)
    assert x.astype(np.float64, copy=False) is x
    assert x.astype(np.float32, copy=False).dtype == np.float32


def test_cholesky_of_a_batch_whose_length_is_not_its_side():
    variances = np.arange(1.0, 7).reshape(3, 2)
    slopes = tm.grad(lambda v: np.linalg.cholesky(v[..., None] * np.eye(2)).sum())(variances)
    assert_close(slopes, 0.5 / np.sqrt(variances))


def eager_and_compiled(f):
    return [f, tm.jit(f, backend="numpy"), tm.jit(f)]


@pytest.mark.parametrize("scale", [1e20, 1, 1e-25])
def test_a_float32_norm_whose_squares_are_out_of_range(scale):
    for f in eager_and_compiled(tm.value_and_grad(np.linalg.norm)):
        length, slope = f(np.float32([3, 4]) * scale)
        np.testing.assert_allclose([length / scale, *slope], [5, 0.6, 0.8], 1e-6)


ROWS = np.zeros((10**6, 2), np.float32)


@pytest.mark.parametrize(
    "f",
    [
        lambda b: (ROWS + b).mean(),
        lambda b: (ROWS.reshape(1000, 1000, 2) + b).mean(),
        lambda b: ((ROWS + 1) @ b).mean() / 2,
        lambda b: b[np.arange(10**6) % 2].mean(),
        lambda b: np.cumsum(b[0] + ROWS[:, 0])[-1] / 2e6 + b[1] / 2,
    ],
)
def test_a_million_float32_shares_add_up(f):
    b = np.float32([0.1, 0.1])
    assert_close(tm.grad(f)(b), [0.5, 0.5], 2e-5)
    assert_close(tm.grad(f)(tm.Tensor(b, True)), [0.5, 0.5], 2e-5)


def by_permutations(a):
    rows = range(len(a))
    signs = {p: np.linalg.det(np.eye(len(a))[list(p)]) for p in itertools.permutations(rows)}
    return sum(sign * math.prod(a[i, p[i]] for i in rows) for p, sign in signs.items())


@pytest.mark.parametrize(
    "a",
    [
        np.arange(1, 10).reshape(3, 3) / 10,
        np.zeros((3, 3)),
        np.ones((3, 3)),
        np.eye(3),
        np.array([[1.0, 2, 0], [2, 4, 0], [1, 5, 3]]) * np.outer([1e-9, 1, 1e9], [1e3, 1, 1e-3]),
    ],
)
def test_det_is_a_polynomial_to_every_order(a):
    ours, theirs, units = np.linalg.det, by_permutations, np.abs(a).max(1, keepdims=True) + (not a.any())
    scaled = [lambda x, f=f: f(x * units) / units.prod() for f in (ours, theirs)]
    for _ in range(3):
        scaled = list(map(tm.jacobian, scaled))
        assert_close(scaled[0](a / units), scaled[1](a / units), 1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-10)])
@pytest.mark.parametrize("probability", [tm.sigmoid, lambda z: tm.softmax(np.stack([z, 0 * z]), 0)[0]])
@pytest.mark.parametrize(
    "log_against",
    [
        lambda p: np.log(1 - p),
        lambda p: np.log1p(-p),
        lambda p: np.log(np.subtract(1.0, p[None].flatten())[np.arange(7)]),
        lambda p: np.stack([np.log(1 - one) for one in p]),
        lambda p: np.log2(1 - p) * math.log(2),
        lambda p: scipy.special.xlogy(1, 1 - p),
        lambda p: np.log(p) - scipy.special.logit(p),
    ],
)
def test_the_log_of_one_minus_a_probability(log_against, probability, dtype, tolerance):
    z = np.array([-5, 0, 4, 12, 20, 40, 1000], dtype)

    def total(z):
        logs = log_against(probability(z))
        return logs.sum(), logs

    for f in eager_and_compiled(tm.value_and_grad(total, has_aux=True))[:2]:
        (_, logs), slopes = f(z)
        np.testing.assert_allclose(logs, scipy.special.log_expit(-z), tolerance, tolerance)
        assert_close(slopes, -scipy.special.expit(z), tolerance)


# Each uses `x[0]`, with a slope of 0 against the infinite one of `root`, and leaves `x[1]` out.
BY_CHANCE = {
    "an index": lambda r: (r**2)[0] + r[2],
    "an index first": lambda r: r[0] ** 2 + r[2],
    "where": lambda r: np.where([True, False, True], np.cos(r), 0).sum(),
    "a product": lambda r: (r[:, None] @ r[None])[::2, ::2].trace(),
    "a dot product": lambda r: tm.relu(1 + r[::2] @ r[::2]),
    "rows of a softmax": lambda r: (tm.softmax(np.stack([r, r], 1)) ** 2)[::2].sum(),
    "a difference": lambda r: np.diag(r - r)[0, 0] + r[2],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("f", BY_CHANCE.values(), ids=BY_CHANCE)
@pytest.mark.parametrize("root", [np.sqrt, lambda x: x**0.25, lambda x: np.arccos(1 - x)])
def test_a_zero_by_chance_is_not_taken_for_an_entry_left_out(f, root):
    x, gradient = np.array([0, 0, 0.5]), tm.grad(lambda x: f(root(x)))
    rows = tm.jacobian(lambda x: f(root(x)) * np.ones(9))
    for found in (gradient(x), rows(x)[0], tm.jit(gradient)(x), gradient_of_sum(lambda x: f(root(x)), x)[1]):
        assert np.isnan(found[0]) and found[1] == 0 and np.isfinite(found[2])


def test_the_log_of_one_minus_a_compiled_probability():
    p = tm.jit(lambda z: tm.sigmoid(z), backend="numpy")(np.array([0.0, 40]))
    assert_close(np.log(1 - p), [-np.log(2), -40])
