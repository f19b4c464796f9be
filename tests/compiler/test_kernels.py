"""Native products and loops against NumPy, at the edges of tiles and blocks, for several machines."""

import dataclasses

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tinygrad_mlp.compiler.native import machine

HOST = machine.host()
# LLVM splits vectors that are wider than the host's, so each machine's tiling runs anywhere.
MACHINES = [(16, 32, 8), (32, 16, 2), (64, 32, 3)]
sides = st.integers(1, 40) | st.sampled_from([48, 64, 65, 100, 129, 257, 300, 513])
dtypes = st.sampled_from("fd")
few = settings(
    max_examples=max(settings().max_examples // 8, 6),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(autouse=True, params=MACHINES, ids=str)
def target(request, monkeypatch):
    vector_bytes, registers, cores = request.param
    changed = dataclasses.replace(HOST, vector_bytes=vector_bytes, registers=registers, cores=cores)
    monkeypatch.setattr(machine, "host", lambda: changed)
    monkeypatch.delattr("tinygrad_mlp.compiler.backend._driver")  # so nothing here is left to NumPy


def whole_numbers(dtype, *shapes):
    """Their sums are exact in any order, so results must be equal."""
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(dtype) for shape in shapes]


@few
@given(sides, sides, sides, dtypes, st.booleans(), st.booleans())
@example(300, 17, 513, "f", True, False)  # prefetched, with a ragged last tile both ways
@example(33, 9, 37, "f", False, True)  # finished at once
@example(40, 1, 257, "d", True, False)  # a column times a row
@example(129, 300, 100, "d", False, True)  # one panel to a block
def test_products_alone_followed_by_ops_and_in_place(m, k, n, dtype, turn_a, turn_b):
    shapes = (k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n), n, (m, n)
    a, b, bias, start = whole_numbers(dtype, *shapes)
    weight = tm.Tensor(start)

    def product(a, b):
        return (a.T if turn_a else a) @ (b.T if turn_b else b)

    def update(a, b):
        weight.data = weight.data * 2 - product(a, b)

    expected = product(a, b)
    np.testing.assert_array_equal(tm.jit(product, "native")(a, b), expected)
    layer = tm.jit(lambda a, b, bias: np.maximum(product(a, b) + bias, 0), "native")
    np.testing.assert_array_equal(layer(a, b, bias), np.maximum(expected + bias, 0))
    np.testing.assert_array_equal(tm.jit(lambda a, b: abs(product(a, b)), "native")(a, b), abs(expected))
    tm.jit(update, "native").repeat(2, a, b)
    np.testing.assert_array_equal(weight.numpy(), start * 4 - 3 * expected)


@few
@given(sides, sides, sides, dtypes)
@example(40, 100, 300, "f")
@example(1, 9, 21, "d")
def test_an_unselected_infinity_leaves_a_products_gradient_finite(m, k, n, dtype):
    x, w = whole_numbers(dtype, (m, k), (k, n))
    chosen = np.arange(m)[:, None] < m - 1
    expected = np.broadcast_to(x[:-1].sum(axis=0)[:, None], w.shape)
    x[-1] = np.inf
    slope = tm.jit(tm.grad(lambda w, x, chosen: np.sum(np.where(chosen, x @ w, 0))), "native")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(slope(w, x, chosen), expected)


@few
@given(sides | st.integers(510, 5000), sides, dtypes)
@example(2051, 10, "d")  # tall and narrow, with rows left over
@example(129, 257, "f")
def test_loops_with_rows_and_columns_broadcast(m, n, dtype):
    x, row, column = whole_numbers(dtype, (m, n), n, (m, 1))
    total = tm.Tensor(x)

    def f(x, row, column):
        total.data = total.data * column + row
        e = np.exp(x * column / 8 - row)
        return e / e.sum(axis=1, keepdims=True), (x * column).sum(axis=0), (x - row).max(axis=1)

    ours = tm.jit(f, "native")(x, row, column)
    np.testing.assert_array_equal(total.numpy(), x * column + row)
    for found, expected in zip(ours, f(x, row, column), strict=True):
        np.testing.assert_allclose(found, expected, rtol=40 * np.finfo(dtype).eps)


@few
@given(sides, sides, sides, dtypes, st.sampled_from([(3,), (2, 3), (5, 1)]), st.booleans())
@example(2, 2, 2, "d", (2000,), False)  # threads share the members
@example(129, 100, 65, "f", (2,), True)  # and the blocks of each
@example(40, 100, 1, "f", (2, 3), True)  # dot products
@example(5, 1, 7, "f", (3,), False)
def test_batches_of_products(m, k, n, dtype, batch, turned):
    a, b, bias = whole_numbers(
        dtype, (*batch, m, k), (batch[-1], *((n, k) if turned else (k, n))), (*batch, 1, n)
    )

    def f(a, b, bias):
        b = b.mT if turned else b
        return (
            a @ b,
            np.maximum(-a @ b + bias, 0),
            (2 * a @ b).swapaxes(0, -2).ravel(),
            a[(0,) * len(batch)] @ b,
        )

    for found, expected in zip(tm.jit(f, "native")(a, b, bias), f(a, b, bias), strict=True):
        np.testing.assert_array_equal(found, expected)


@few
@given(st.integers(1, 60), st.integers(1, 60), dtypes, st.sampled_from([(), (3,), (2, 2)]))
@example(1, 1, "d", ())
@example(101, 53, "d", ())  # several panels
@example(9, 2, "f", (300,))  # threads
def test_solves_and_factorisations(n, columns, dtype, batch):
    rng = np.random.default_rng(0)
    a = (np.linalg.qr(rng.normal(size=(*batch, n, n))).Q * rng.uniform(0.5, 2, n)).astype(dtype)
    b = rng.normal(size=(*batch[1:], n, columns)).astype(dtype)
    positive = np.tril(a @ a.mT + np.eye(n, dtype=dtype)) + np.triu(a, 1)  # only the lower triangle counts

    def f(a, b, positive):
        la = np.linalg
        return la.solve(a, b), la.solve(a.mT, b), la.inv(a), *la.slogdet(a), la.cholesky(positive)

    for found, expected in zip(tm.jit(f, "native")(a, b, positive), f(a, b, positive), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(
            found, expected, atol=1e4 * np.finfo(dtype).eps * max(abs(expected).max(), 1)
        )


def test_a_column_times_a_row_keeps_nan_and_has_no_negative_zero():
    column = np.array([[0.0], [-0.0], [-2.0], [np.inf], [np.nan]])
    with np.errstate(all="ignore"):
        expected = 0.0 + column * column.T
        ours = tm.jit(lambda a, b: a @ b, "native")(column, column.T)
    np.testing.assert_array_equal(ours, expected)
    assert not np.signbit(ours[ours == 0]).any()


def test_an_unselected_row_gets_no_gradient_from_an_infinite_weight():
    x, w, chosen = np.ones((2, 3)), np.array([[2], [np.inf], [-1]]), np.array([[True], [False]])
    slope = tm.jit(tm.grad(lambda x, w, chosen: np.sum(np.where(chosen, x @ w, 0))), "native")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(slope(x, w, chosen), [[2, np.inf, -1], [0, 0, 0]])
