"""Ops that have kernels of their own, against NumPy. Under `same`, nothing may leave native code."""

import numpy as np
import pytest

import tinygrad_mlp as tm

RNG = np.random.default_rng(0)


@pytest.fixture
def same(monkeypatch):
    monkeypatch.delattr("tinygrad_mlp.compiler.backend._driver")

    def check(f, *args):
        with np.errstate(all="ignore"):
            for found, expected in zip(tm.jit(f, "native")(*args), f(*args), strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)

    return check


@pytest.mark.parametrize("dtype", ["f", "d", "i1", "u8", "?"])
@pytest.mark.parametrize("shape", [(1,), (128,), (37, 5), (3, 1, 130)])
def test_argmax_and_cumsum(same, dtype, shape):
    x = RNG.integers(0, 7, shape).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[50::41] = np.nan

    def f(x):
        positions = x.argmax(), x.argmin(0), x.argmax(-1, keepdims=True), x.T.argmin(keepdims=True)
        return *positions, x.cumsum(), x.cumsum(0), x[::-1].cumsum(-1)

    same(f, x)


def test_a_long_float32_cumsum_keeps_its_digits():
    totals = tm.jit(np.cumsum, "native")(np.full(10**6, 0.1, np.float32))
    np.testing.assert_allclose(totals[-1], 1e5, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["i1", "i8", "u1", "u8"])
def test_integer_arithmetic(same, dtype):
    info = np.iinfo(dtype)
    x = np.array([0, 1, 2, 7, info.max, info.min, *([-1, -2, -7] if info.min else [info.max - 1])], dtype)
    same(
        lambda a, b: (a // b, a % b, abs(a), np.sign(a), (a > 1) + (b > 1), (a > 1) * (b > 1)), x[:, None], x
    )


@pytest.mark.parametrize("dtype", ["f", "d"])
@np.errstate(all="ignore")
def test_whole_and_half_powers(monkeypatch, dtype):
    monkeypatch.delattr("tinygrad_mlp.compiler.backend._driver")
    x = np.concatenate([RNG.normal(0, 3, 300), [0, -0.0, np.inf, -np.inf, np.nan, 1e-42]], dtype=dtype)
    exponents = [-16, -7, -2, -1.5, -0.5, 1.5, 2.5, 5, 12]
    for found, n in zip(tm.jit(lambda x: [x**k for k in exponents], "native")(x), exponents, strict=True):
        np.testing.assert_allclose(
            found, np.power(x, n), rtol=(abs(n) + 1) * np.finfo(dtype).eps, strict=True
        )


def test_a_negative_power_of_an_integer_raises_and_changes_nothing(jit):
    calls = tm.Tensor(np.zeros(2))

    @jit
    def power(n):
        result = 2**n
        calls.data = calls.data + 1
        return result

    assert power(np.array([3, 0])).tolist() == [8, 1]
    with pytest.raises(ValueError, match="negative"):
        power(np.array([3, -1]))
    assert calls.numpy().tolist() == [1, 1]


def test_rounding(same):
    same(lambda x: (np.rint(x), np.trunc(x)), np.array([0.5, 1.5, -2.5, -0.2, 1e300, np.nan, -np.inf]))


KEYS = [
    lambda i, j: i[0],
    lambda i, j: (i, 2),
    lambda i, j: (1, slice(None), i),
    lambda i, j: (slice(1, None), 0, i),
    lambda i, j: (..., i),
    lambda i, j: (i, ..., j),
    lambda i, j: (None, i, None, j),
    lambda i, j: (slice(None), i[:, None], j, None),
    lambda i, j: (..., -1, i[1], slice(None, None, -1)),
]


@pytest.mark.parametrize("key", KEYS)
def test_computed_indices_among_other_parts(same, key):
    x, i, j = (
        RNG.integers(9, size=(3, 4, 3, 5)).astype(float),
        np.array([2, -1, 0, 2]),
        np.array([1, 1, 0, 1]),
    )

    def f(x, i, j):
        index, written, filled = key(i, j), x.copy(), x.copy()
        picked = x[index]
        written[index] = picked + np.arange(picked.size).reshape(picked.shape)  # the last write stays
        filled[index] = 7
        return picked, written, filled, tm.grad(lambda x: np.sum(x[index] ** 2))(x)

    same(f, x, i, j)


def test_a_write_out_of_range_raises_and_changes_nothing(jit):
    state = tm.Tensor(np.zeros(3))

    @jit
    def write(i):
        state[i] = 1.0

    write(np.array([0, 0]))
    with pytest.raises(IndexError):
        write(np.array([1, 3]))
    assert state.numpy().tolist() == [1, 0, 0]


def test_a_scan_with_indices_and_solves_is_one_native_loop(same):
    def step(carry, row):
        table, i = carry
        table = table.copy()
        table[i % 3, 0] = np.linalg.solve(np.diag(row), row)[1] + row.cumsum()[row.argmax()]
        return (table, i + 1), table[i // 2, 0]

    def f(rows):
        (table, _), seen = tm.scan(step, (np.zeros((3, 2)), np.array(0)), rows)
        return table, seen

    same(f, 2.0 ** RNG.integers(4, size=(6, 4)))


SINGULAR = [
    [[1, 2], [2, 4]],
    [[3, 6], [1, 2]],
    [[49, 7], [49, 7]],
    [[0, 0], [0, 0]],
    [[1, 1], [1, 1 + 2e-16]],
]


@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky, np.linalg.slogdet])
@pytest.mark.parametrize(
    "matrix", [*SINGULAR, [[1, 2], [2, 1]], [[np.nan, 0], [0, 1]], [[1, 0], [0, np.inf]]]
)
@np.errstate(all="ignore")
def test_numpy_decides_on_singular_matrices(function, matrix):
    compiled, matrix = tm.jit(lambda a: function(a), "native"), np.array(matrix, float)
    compiled(np.eye(2))
    try:
        expected = function(matrix)
    except np.linalg.LinAlgError:
        with pytest.raises(np.linalg.LinAlgError):
            compiled(matrix)
    else:
        np.testing.assert_allclose(compiled(matrix), expected, rtol=1e-15)


def test_steps_that_numpy_finishes_are_each_taken_once():
    total = tm.Tensor(np.zeros(2))

    def step(a):
        total.data = total.data + tm.scan(lambda c, x: (c + np.linalg.slogdet(x).sign, c), 0.0, a)[0]

    compiled = tm.jit(step, "native")
    compiled(np.stack([np.eye(2)] * 3))
    compiled.repeat(5, np.array([np.eye(2), np.ones((2, 2)), np.eye(2)]))
    assert total.numpy().tolist() == [13, 13]


def test_a_handful_of_numbers_in_registers(same):
    a, y = RNG.integers(-3, 4, (2, 3, 3)).astype(float), np.array([1.0, -2.0, 3.0])

    def f(a, y):
        def energy(y):
            z = np.stack([y[2] * y[0], -y[0], y[1]])[::-1]
            return z @ a[0] @ y + (a[:, :1] @ a[1].T).sum(0).max()

        ys = [y]
        for _ in range(30):  # too long for one kernel
            ys.append(tm.grad(energy)(ys[-1]) % 5 - 2)
        return np.stack(ys), (ys[7] > 0).sum(), np.concatenate([-0.0 * abs(y), y]) + np.zeros(6)

    same(f, a, y)
    assert not np.signbit(tm.jit(f, "native")(a, y)[2][:3]).any()  # a user's zero is added
