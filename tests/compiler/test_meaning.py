"""A compiled call means what NumPy and Python would: views and copies, layouts, kinds of number, errors."""

import copy
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import tinygrad_mlp as tm
from tests.compiler.programs import LAYOUTS, aliasing_program, mixing_program, pick

SEEDS = st.integers(0, 2**32)
DTYPES = [np.float64, np.float32, bool, np.uint8, np.int8, np.int64]
X = np.arange(3.0)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert type(a) is type(b)
        a, b = np.asarray(a), np.asarray(b)
        if b.dtype.kind in "fc":
            np.testing.assert_allclose(a, b, rtol=1e-3 if b.itemsize == 2 else 1e-5, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def check_aliasing(jit, seed, length):
    rng, f = np.random.default_rng(seed), aliasing_program(seed, length)
    jitted, dtype = jit(f), pick(rng, DTYPES)
    for _ in range(3):
        values = [rng.integers(4, size=shape).astype(dtype) for shape in [(3, 4), (2, 3, 2), (4,)]]
        layouts = [pick(rng, LAYOUTS) for _ in values]
        ours, theirs = ([lay(x.copy()) for lay, x in zip(layouts, values, strict=True)] for _ in range(2))
        assert_same([*jitted(*ours), *ours], [*f(*theirs), *theirs])


@given(SEEDS, st.integers(1, 12))
def test_random_writes_through_views_in_changing_layouts(jit, seed, length):
    check_aliasing(jit, seed, length)


def check_mixing(jit, seed, length):
    rng, f = np.random.default_rng(seed), mixing_program(seed, length)
    jitted, dtype = jit(f), pick(rng, DTYPES)
    for _ in range(3):
        x = rng.integers(4, size=3).astype(dtype)
        numbers = pick(rng, [0.0, 0.75, -2.0]), pick(rng, [0.25, 3.0]), np.float32(rng.integers(3))
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = f(x.copy(), *numbers)
            except (ArithmeticError, TypeError, ValueError):
                with pytest.raises((ArithmeticError, TypeError, ValueError)):
                    jitted(x, *numbers)
            else:
                assert_same(jitted(x, *numbers), expected)


@given(SEEDS, st.integers(1, 4))
def test_random_mixes_of_pythons_numbers_and_numpys(jit, seed, length):
    check_mixing(jit, seed, length)


def test_a_row_at_a_computed_index_is_a_view(jit):
    @jit
    def nudge(M, d):
        row = M[np.argmin(d)]
        row += 1
        return M

    assert [nudge(np.zeros((2, 1)), d).tolist() for d in (X[:2], -X[:2])] == [[[1], [0]], [[0], [1]]]
    assert nudge.traces == 1


def test_ravel_is_a_view_or_a_copy_by_each_calls_layout(jit):
    @jit
    def shift(A):
        K = A * 2
        K.ravel()[::3] += 100
        return K

    assert [np.trace(shift(A)) for A in (np.eye(2).T, np.eye(2), np.eye(2).T)] == [4, 204, 4]


@pytest.mark.parametrize("new", [np.zeros_like, np.copy, lambda x: x.astype(float)])
def test_a_new_array_lies_in_memory_as_numpys_does(jit, new):
    def f(x):
        y = new(x)
        y.ravel()[0] = 7
        return [y]

    jitted = jit(f)
    for x in (lay(np.ones(shape)) for lay in LAYOUTS for shape in [(4,), (2, 3, 2)]):
        assert_same(jitted(x), f(x))


def test_a_layout_counts_only_where_it_could_show(jit):
    f = jit(lambda A: np.tanh(A.reshape(-1)))
    for lay in LAYOUTS:
        f(lay(np.eye(3)))
    assert f.traces == 1


def test_a_result_that_is_a_view_stays_one(jit):
    M, w, table = np.zeros((2, 2)), tm.Tensor(np.zeros(2)), np.zeros((2, 2))
    row, data, part = jit(lambda M: (M.T[0], w.data[1:], table[0]))(M)
    row[:] = data[:] = part[:] = 1
    assert (M.tolist(), w.data.tolist(), table.tolist()) == ([[1, 0], [1, 0]], [0, 1], [[1, 1], [0, 0]])
    y, same, tail = jit(lambda x: (y := x * 2, y, y[1:]))(X)
    tail[:] = 0
    assert y is same and not y.any()
    jit(lambda M: M[np.argmax(M[:, 0])])(M)[:] = 7
    assert M[0, 1] == 7


def test_pythons_truth_values_add_up(jit):
    f = jit(lambda g, p: g * 0.1 ** ((p > 0.5) + (p > 0.75)))
    assert [f(X, p)[1] for p in (0.9, 0.6, 0.1)] == pytest.approx([0.01, 0.1, 1])
    g = jit(lambda g, p: np.where(p > 0.5, g, -g) * (0.5 * (p < 0.95)))
    assert ([g(X, p)[1] for p in (0.9, 0.1, 1.0)], g.traces) == ([0.5, -0.5, 0], 1)


def test_pythons_floats_raise_as_they_would(jit):
    f = jit(lambda x, p: x * (1 / p) * p**0.5)
    assert (f(X, 4.0)[1], f(X, 16.0)[1], f.traces) == (0.5, 0.25, 1)
    assert f(X, -4.0)[1] == pytest.approx(-0.5j)
    with pytest.raises(ZeroDivisionError):
        f(X, 0.0)


def test_exact_types_are_those_of_eager_code(jit):
    def f(x, p):
        return (
            type(x) is np.ndarray,
            type(p) is float,
            isinstance(x, tm.Tensor),
            isinstance(p > 0, bool),
            str(p),
        )

    assert jit(f)(X, 0.5) == (True, True, False, True, "0.5")


@pytest.mark.parametrize(
    ("strictly", "name"), [(lambda: np.errstate(all="raise"), "errstate"), (tm.detect_anomaly, "anomaly")]
)
def test_floating_point_errors_are_raised_at_every_call(jit, strictly, name):
    def inside(x):
        with strictly():
            return np.log(tm.Tensor(x))

    inside, outside = jit(inside), jit(lambda x: np.log(tm.Tensor(x)))
    with pytest.warns(tm.EagerWarning, match=name):
        inside(X + 1)
    outside(X + 1)
    with pytest.raises(FloatingPointError):
        inside(X)
    with pytest.raises(FloatingPointError), strictly():
        outside(X)


def test_a_steps_result_refuses_a_second_backward_by_name(jit):
    w, v = (tm.Tensor(X, True) for _ in range(2))

    @jit
    def step():
        (w * w).sum().backward()
        return (v * v).sum()

    with pytest.raises(tm.TapeError, match=r"(?s)compiled step.*test_meaning.py:\d+"):
        (step() + v.sum()).backward()
    assert v.grad is None


def copying(x, p):
    y, z = copy.copy(x), copy.deepcopy([x, p])[0]
    y[0] = z[1] = p
    return x, y, z


@pytest.mark.parametrize(
    "f",
    [
        lambda x, p: [x * hasattr(p, "shape"), x * hasattr(x, "detach"), x * getattr(x, "grad", 2)],
        lambda x, p: [x * hasattr(x, "flags"), x * x.nbytes, x * p.is_integer(), x * p.as_integer_ratio()[1]],
        lambda x, p: [x * (type("Made", (), {}).__module__ == __name__)],
        copying,
    ],
)
def test_stand_ins_have_the_attributes_of_what_they_stand_for(jit, f):
    jitted = jit(f)
    for p in 0.5, 2.0:
        assert_same(jitted(X, p), f(X, p))


def test_an_attribute_that_cannot_be_compiled_names_its_line():
    with pytest.raises(tm.TraceError, match=r"(?s)\.flat.*x.flat\[0\]"):
        tm.jit(lambda x: x.flat[0])(X)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_array"])
def test_a_captured_sparse_matrix_multiplies_an_argument(jit, kind):
    dense = np.triu(np.ones((3, 3)))
    S = getattr(sparse, kind)(dense)
    f = jit(lambda x: [S @ x, x @ S, tm.scan(lambda h, _: (S @ h, None), x, length=2)[0]])
    for _ in range(3):
        assert_same(f(X), [dense @ X, X @ dense, dense @ dense @ X])
        S *= 2
        dense *= 2


def test_a_captured_array_shows_the_writes_to_its_tensor():
    total = tm.Tensor(np.zeros(3))
    data = total.data

    def f(x):
        total[...] += x
        return x * data

    jitted = tm.jit(f)
    with pytest.warns(tm.EagerWarning, match=r"(?s)\.data.*total\[...\] \+= x"):
        assert_same([jitted(X), jitted(X)], [X * X, 2 * X * X])
