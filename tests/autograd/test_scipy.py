"""SciPy's functions on Tensors: in their tails, on sparse matrices, and where they refuse."""

import mpmath
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse
import scipy.spatial
import scipy.stats
from scipy import special

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close

TAILS = [
    (special.log_ndtr, lambda z: mpmath.log(mpmath.ncdf(z)), [-300, -20, 0, 9]),
    (special.erfc, mpmath.erfc, [0, 20]),
    (special.erfinv, mpmath.erfinv, [0.1, 0.999999]),
    (special.gammaln, lambda x: mpmath.log(abs(mpmath.gamma(x))), [-2.5, 1e-8, 1e8]),
    (special.gamma, mpmath.gamma, [-1.5, 100]),
    (special.digamma, mpmath.digamma, [-0.3, 1e6]),
    (special.i0, lambda x: mpmath.besseli(0, x), [0, -1e-9, 300]),
    (special.i1, lambda x: mpmath.besseli(1, x), [0, 1e-9, -300]),
    (np.sinc, mpmath.sincpi, [0, 1e-9, 0.159, 0.16, 40.3]),
]


@pytest.mark.parametrize(("ours", "exact", "points"), TAILS, ids=lambda f: getattr(f, "__name__", ""))
def test_two_derivatives_far_out(ours, exact, points):
    for x in map(float, points):
        with mpmath.workdps(60):
            expected = [float(mpmath.diff(exact, x, n, h=mpmath.mpf(10) ** -25)) for n in (1, 2)]
        np.testing.assert_allclose([tm.grad(ours)(x), tm.grad(tm.grad(ours))(x)], expected, 1e-9, 1e-40)


@pytest.mark.filterwarnings("error")
def test_entropies_of_probabilities_that_reach_zero_or_one():
    z, target = np.array([0.0, 0, -1000]), np.array([0.5, 0, 0.5])
    value, slopes = tm.value_and_grad(lambda z: special.entr(tm.softmax(z)).sum())(z)
    assert_close(np.r_[value, slopes], [np.log(2), 0, 0, 0])
    value, slopes = tm.value_and_grad(lambda z: special.rel_entr(target, tm.softmax(z)).sum())(z)
    assert_close(np.r_[value, slopes], [500, 0, 0.5, -0.5])
    assert tm.grad(lambda q: special.rel_entr(target, q).sum())(target).tolist() == [-1, 0, -1]
    assert tm.value_and_grad(lambda z: special.xlog1py(2, -tm.sigmoid(z)))(1000.0) == (-2000, -2)
    assert tm.value_and_grad(lambda y: special.xlog1py(0, y))(-1.0) == (0, 0)


def test_a_sparse_matrix_stays_sparse_and_as_it_was():
    n = 10**5
    matrix, x = scipy.sparse.eye_array(n, format="csr") * 2, tm.Tensor(np.ones(n), True)
    loss = x @ matrix @ x + matrix.dot(x).sum()
    matrix.data[:] = 0
    loss.backward()
    assert np.array_equal(x.grad, np.full(n, 6))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (special.logsumexp, tm.TapeError, r"scipy.special.logsumexp .* tm\.logsumexp"),
        (special.softmax, tm.TapeError, r"tm\.softmax"),
        (lambda x: special.polygamma(1, x), tm.TapeError, r"tm\.polygamma"),
        (scipy.linalg.expm, tm.TapeError, r"tm\.expm"),
        (lambda x: scipy.linalg.solve_triangular(x, x), tm.TapeError, r"tm\.solve_triangular"),
        (lambda x: scipy.linalg.cho_solve((x, True), x), tm.TapeError, r"tm\.cho_solve"),
        (scipy.linalg.cho_factor, tm.TapeError, r"np\.linalg\.cholesky\(a\), True"),
        (scipy.linalg.cholesky, tm.TapeError, "upper=True"),
        (scipy.linalg.eigh, tm.TapeError, r"np\.linalg\.eigh"),
        (lambda x: scipy.linalg.solve(x, x), tm.TapeError, r"np\.linalg\.solve"),
        (scipy.stats.norm.cdf, tm.TapeError, r"special\.ndtr"),
        (scipy.stats.norm(0, 2).logpdf, tm.TapeError, r"-z\*\*2 / 2"),
        (scipy.stats.entropy, tm.TapeError, r"special\.entr"),
        (lambda x: scipy.spatial.distance.cdist(x, x), tm.TapeError, r"np\.linalg\.norm"),
        (
            lambda x: scipy.integrate.solve_ivp(lambda t, y: x[0] * y, (0, 1), [1, 1]),
            tm.TapeError,
            r"tm\.scan",
        ),
        (scipy.linalg.schur, tm.TapeError, r"scipy\.linalg\.schur .*custom_op"),
        (lambda x: x * scipy.sparse.eye_array(2), tm.UnsupportedError, "with @"),
        (lambda x: scipy.sparse.eye_array(3) @ x, tm.ShapeError, "3 columns against 2 rows"),
        (lambda x: tm.cho_solve(x, x), TypeError, "a pair"),
    ],
)
def test_a_refusal_names_the_spelling_that_works(mistake, error, message):
    with pytest.raises(error, match=message) as caught:
        mistake(tm.Tensor(np.eye(2), True))
    assert "a.dot(x)" not in str(caught.value)
