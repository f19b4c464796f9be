"""Factorisations where values repeat or vanish, and solvers at sizes that the op harness does not reach."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import eigh, eigvalsh, norm, pinv, qr, svd, svdvals

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close, slope

rng = np.random.default_rng(0)
Q, G = qr(rng.normal(size=(3, 3))).Q, rng.normal(size=(3, 3))
EYE, TWICE, LOW_RANK = np.eye(3), Q @ np.diag([1.0, 1, 3]) @ Q.T, np.outer([1.0, 2, 3], [1, -1, 2])
TALL = rng.normal(size=(5, 2))


def of_matrix(f, a):
    w, v = eigh(a)
    return (v * f(w)) @ v.T


def outside(a):
    rest = svd(a).U[:, 2:]
    return (rest @ rest.T)[0].sum()


DEFINED = {
    "the sum of eigenvalues": (lambda a: eigvalsh(a).sum(), EYE),
    "a symmetric function of them": (lambda a: np.log(eigh(a)[0]).sum(), TWICE),
    "one whose slopes are all near 0": (lambda a: ((svdvals(a) - 1) ** 2).sum(), Q),
    "the nuclear norm": (lambda a: norm(a, "nuc"), Q),
    "the one eigenvalue that differs": (lambda a: eigvalsh(a)[-1], TWICE),
    "its vector": (lambda a: (eigh(a)[1][:, -1] @ G[0]) ** 2, TWICE),
    "the 2 norm at rank 1": (lambda a: norm(a, 2), LOW_RANK),
    "the leading singular vectors": (lambda a: svd(a).U[:, 0] @ G @ svd(a).Vh[0], LOW_RANK),
    "squared singular values of 0": (lambda a: (svdvals(a) ** 2).sum(), LOW_RANK),
    "a null vector": (lambda a: (svd(a).Vh[-1] @ G[0]) ** 2, np.c_[TALL, TALL.sum(1)]),
    "the null vector of a wide matrix": (lambda a: (svd(a).Vh[-1] @ G[0]) ** 2, G[:2]),
    "the space that completes a basis": (outside, TALL),
    "pinv": (lambda a: (pinv(a) * G).sum(), Q),
    "lstsq": (lambda a: np.linalg.lstsq(a, G[0])[0].sum(), EYE),
    "expm": (lambda a: (tm.expm(a) * G).sum(), 0 * EYE),
}
SECOND_ORDER = set(DEFINED) - {
    "the sum of eigenvalues", "a symmetric function of them", "one whose slopes are all near 0",
    "squared singular values of 0", "its vector", "the leading singular vectors", "a null vector",
}  # fmt: skip
REFUSED = {
    "one of two equal eigenvalues": (lambda a: eigvalsh(a)[0], TWICE),
    "its vector": (lambda a: eigh(a)[1][:, 0] @ G[0], TWICE),
    "a function of a matrix": (lambda a: (of_matrix(np.exp, a) * G).sum(), TWICE),
    "one that is 0 there": (lambda a: of_matrix(np.log, a).sum(), EYE),
    "one that is 0 at the repeated values": (lambda a: of_matrix(np.log, a)[0, 1], np.diag([1.0, 1, 2])),
    "a product of singular factors": (
        lambda a: (svd(a).U * svdvals(a) @ svd(a).Vh).sum(),
        np.diag([1.0, 0, 0]),
    ),
    "the 2 norm": (lambda a: norm(a, 2), Q),
    "the nuclear norm at rank 1": (lambda a: norm(a, "nuc"), LOW_RANK),
    "a left vector of 0": (lambda a: svd(a, False).U[0, 2], np.c_[TALL, TALL.sum(1)]),
    "a column that completes a basis": (lambda a: qr(a, "complete").Q[0, 3], TALL),
    "qr of dependent columns": (lambda a: qr(a).Q.sum(), LOW_RANK),
    "a truncated pinv": (lambda a: pinv(a, 0.5).sum(), TWICE),
}


@pytest.mark.parametrize("name", DEFINED)
def test_a_derivative_that_exists_is_given(name):
    f, a = DEFINED[name]
    e = rng.normal(size=a.shape)
    expected = slope(lambda a: np.asarray(f(a)), a, e)
    for gradient in (tm.grad(f), tm.jit(tm.grad(f), backend="numpy")):
        assert_close((gradient(a) * e).sum(), expected, 1e-7)
    assert_close(tm.jvp(f, (a,), (e,))[1], expected, 1e-7)
    assert_close((tm.grad(f)(a.astype(np.float32)) * e).sum(), expected, 1e-3)
    if name in SECOND_ORDER:
        assert_close(tm.hvp(f, a, e), slope(tm.grad(f), a, e), 1e-6)
    else:
        with pytest.raises(np.linalg.LinAlgError, match="cannot be found"):
            tm.hvp(f, a, e)


@pytest.mark.parametrize(("f", "a"), REFUSED.values(), ids=REFUSED)
def test_any_other_is_refused(f, a):
    for gradient in (tm.grad(f), tm.jit(tm.grad(f))):
        with pytest.raises(np.linalg.LinAlgError, match=r"cannot be found.*\n.*test_linalg.py"):
            gradient(a)


def test_a_compiled_gradient_checks_each_matrix():
    gradient = tm.jit(tm.grad(lambda a: eigvalsh(a)[0]))
    assert_close(gradient(np.diag([1.0, 2, 3])), np.diag([1, 0, 0]))
    with pytest.raises(np.linalg.LinAlgError, match="repeated"):
        gradient(TWICE)


@pytest.mark.parametrize("order", [2, "nuc"])
def test_a_matrix_norm_has_slope_zero_at_zero(order):
    assert not tm.grad(lambda a: norm(a, order))(np.zeros((3, 2))).any()


def test_pinv_and_lstsq_along_matrices_of_one_rank():
    def f(v):
        a = np.outer(v, G[0]) + np.outer(G[1], v)
        return (pinv(a, 1e-10) * G).sum() + np.linalg.lstsq(np.stack([v, v], 1), G[2])[0].sum()

    assert_close(tm.grad(f)(Q[0]) @ G[2], slope(f, Q[0], G[2]), 1e-6)


def test_lstsq_under_jit_says_when_its_shapes_would_change():
    solve = tm.jit(lambda a: np.linalg.lstsq(a, np.arange(5.0))[:2])
    assert_close(solve(TALL)[1], np.linalg.lstsq(TALL, np.arange(5.0))[1])
    assert np.linalg.lstsq(tm.Tensor(np.ones((5, 2))), np.arange(5.0))[1].shape == (0,)
    with pytest.raises(tm.UnsupportedError, match="pinv"):
        tm.jit(lambda a: np.linalg.lstsq(a, np.arange(5.0))[0])(np.ones((5, 2)))


@pytest.mark.parametrize("lower", [False, True])
def test_a_large_triangular_system_ignores_the_other_triangle(lower):
    a, b = rng.normal(size=(101, 101)) + 20 * np.eye(101), rng.normal(size=(101, 2))
    a[np.triu_indices(101, 1)[:: 1 if lower else -1]] = np.nan
    expected = scipy.linalg.solve_triangular(a, b, lower=lower, check_finite=False)
    assert_close(tm.solve_triangular(a, b, lower=lower), expected)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_the_gradient_of_expm_at_any_scale(scale):
    found = tm.grad(lambda a: (tm.expm(a) * G * scale).sum())(3 * Q)
    assert_close(found / scale, scipy.linalg.expm_frechet(3 * Q.T, G)[1])


@pytest.mark.parametrize(
    "a",
    [G * 1e-9, G, G * 30, (G - G.T) * 100, np.array([[1, 1e8], [0, -1]]), np.array([[-49.0, 24], [-64, 31]])],
)
def test_expm_of_matrices_large_small_and_lopsided(a):
    with mpmath.workdps(50):
        exact = np.array(mpmath.expm(a.tolist()).tolist(), float)
    found = tm.expm(np.stack([a, 0 * a, np.nan * a])).numpy()
    np.testing.assert_allclose(found[:2], [exact, np.eye(len(a))], 1e-11)
    assert np.isnan(found[2]).all()


def test_a_second_derivative_is_refused_even_where_the_first_is_zero():
    with pytest.raises(np.linalg.LinAlgError, match="repeated"):
        tm.hvp(lambda a: (eigvalsh(a) ** 2).sum(), np.diag([0.0, 0, 1]), np.eye(3, k=-1) * [1, 0, 0])
