"""Linear algebra, special functions and the rarer parts of NumPy against JAX, to second order."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close

jax = pytest.importorskip("jax")
jax_sparse = pytest.importorskip("jax.experimental.sparse")

SPARSE = np.array([[0, 2.0, 0], [1, 0, -3]])
OURS = SimpleNamespace(
    np=np, linalg=tm, special=scipy.special, polygamma=tm.polygamma, sparse=scipy.sparse.csr_array, length={},
    windows=np.lib.stride_tricks.sliding_window_view,
)  # fmt: skip
THEIRS = SimpleNamespace(
    np=jax.numpy, linalg=jax.scipy.linalg, special=jax.scipy.special, polygamma=jax.scipy.special.polygamma,
    sparse=lambda dense: jax_sparse.BCOO.fromdense(dense, nse=3), length={"length": 3},
    windows=lambda x, n: x[np.arange(len(x) - n + 1)[:, None] + np.arange(n)],
)  # fmt: skip


def squares(m, factors):
    """Their signs are arbitrary."""
    return m.np.concatenate([x.ravel() ** 2 for x in factors])


def with_holes(m, x):
    return m.np.where(np.eye(3, dtype=bool), np.nan, x)


def special(name, arguments=1):
    return lambda m, x: getattr(m.special, name)(*[x, x.T][:arguments])


def skipping(name):
    return lambda m, x: getattr(m.np, name)(with_holes(m, x), axis=1)


ONE_ARGUMENT = "gammaln gamma digamma erfc erfinv ndtri log_ndtr entr i0 i1"
SKIPPING = "nanmax nanmin nansum nanprod nanmean nanvar nanstd nanmedian nancumsum nancumprod"
FUNCTIONS = {
    "det": lambda m, x: m.np.linalg.det(x),
    "eigh": lambda m, x: squares(m, m.np.linalg.eigh(x + x.T)),
    "eigvalsh": lambda m, x: m.np.linalg.eigvalsh(x @ x.T),
    "svd": lambda m, x: squares(m, m.np.linalg.svd(x)),
    "svd, wide": lambda m, x: squares(m, m.np.linalg.svd(x[:2], full_matrices=False)),
    "qr": lambda m, x: squares(m, m.np.linalg.qr(x[:, :2])),
    "lstsq": lambda m, x: m.np.concatenate(m.np.linalg.lstsq(x[:, :2], x[:, 2])[:2]),
    "pinv": lambda m, x: m.np.linalg.pinv(x[:2]),
    "norms": lambda m, x: m.np.stack([m.np.linalg.norm(x, order) for order in (2, -2, "nuc")]),
    "solve_triangular": lambda m, x: m.linalg.solve_triangular(x, x[0], trans=1, lower=True),
    "cho_solve": lambda m, x: m.linalg.cho_solve((x, False), x.T),
    "expm": lambda m, x: m.linalg.expm(3 * x),
    **{name: special(name) for name in ONE_ARGUMENT.split()},
    **{name: special(name, 2) for name in ("betaln", "xlog1py", "rel_entr")},
    "polygamma": lambda m, x: m.polygamma(2, x),
    **{name: skipping(name) for name in SKIPPING.split()},
    "interp": lambda m, x: m.np.interp(2 * x[0], m.np.cumsum(x[1]), x[2]),
    "gradient": lambda m, x: m.np.gradient(x, 0.5, axis=0) + m.np.gradient(x[0], m.np.cumsum(x[1])),
    "linspace": lambda m, x: m.np.linspace(x[0], x[1], 4),
    "quantile": lambda m, x: m.np.quantile(x, x[0], axis=1),
    "percentile": lambda m, x: m.np.percentile(x, 30),
    "partition": lambda m, x: m.np.partition(x, 1),
    "bincount": lambda m, x: m.np.bincount(np.array([2, 0, 2]), x[0], **m.length),
    "correlate": lambda m, x: m.np.correlate(x[0, :2], x.ravel(), "same"),
    "sliding_window_view": lambda m, x: m.windows(x.ravel(), 4),
    "apply_along_axis": lambda m, x: m.np.apply_along_axis(lambda v: v * v.sum(), 0, x),
    "matvec and vecmat": lambda m, x: m.np.matvec(x, x) + m.np.vecmat(x[0], x),
    "sinc": lambda m, x: m.np.sinc(x - 0.5),
    "logaddexp2": lambda m, x: m.np.logaddexp2(x, x[0]),
    "rot90": lambda m, x: m.np.rot90(x[:2]),
    "insert": lambda m, x: m.np.insert(x, 1, x[0], axis=1),
    "vander": lambda m, x: m.np.vander(x[0], 4),
    "a sparse matrix": lambda m, x: m.sparse(SPARSE) @ x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_jax(name):
    f, x = FUNCTIONS[name], np.random.default_rng(0).uniform(0.1, 0.9, (3, 3))

    def derivatives(module, m, x):
        curvature = module.hessian(lambda x: ((f(m, x) + 1) ** 2).sum())
        return module.jacobian(lambda x: f(m, x))(x), curvature(x)

    with jax.enable_x64(True):
        expected = jax.jit(lambda x: (f(THEIRS, x), *derivatives(jax, THEIRS, x)))(x)
    for ours, theirs in zip((f(OURS, tm.Tensor(x)), *derivatives(tm, OURS, x)), expected, strict=True):
        assert_close(ours, theirs, 1e-8)
