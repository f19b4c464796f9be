"""Functions that NumPy lacks. A derivation carries a copy of each one it calls, so none calls another.

They are forward values only, and the tests hold each equal to the op of the same name.
"""

# The copies are for reading, and plain NumPy reads best without annotations.
# mypy: allow-untyped-defs

import numpy as np


def given(x, shape, dtype=float):
    """An argument as an array. The formulas have its shape built in."""
    x = np.asarray(x, dtype)
    if x.shape != shape:
        raise ValueError(f"Derived for an argument of shape {shape}, not {x.shape}. Derive it again.")
    return x


def expect(found, assumed, use):
    """Refuse arguments at which the function would have recorded other steps."""
    if not np.array_equal(found, assumed):
        raise ValueError(f"{use} saw {assumed} when this was derived, and now {found}. Derive it again.")


def checked(x, ok):
    if not np.all(ok):
        raise ValueError("The function refuses these arguments. Call it to see why.")
    return x


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def relu(z):
    return np.maximum(z, 0)


def softplus(z):
    return np.logaddexp(0, z)


def softmax(z, axis):
    e = np.exp(z - np.max(z, axis, keepdims=True))
    return e / np.sum(e, axis, keepdims=True)


def log_softmax(z, axis):
    z = z - np.max(z, axis, keepdims=True)
    return z - np.log(np.sum(np.exp(z), axis, keepdims=True))


def logsumexp(z, axis=None, keepdims=False):
    return np.logaddexp.reduce(z, axis, keepdims=keepdims)


def norm(x, axis=None, keepdims=False):
    return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))


def erf(x):
    """2 / √π ∫ exp(-t²) from 0 to x, by quadrature. From 6 on it is 1."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    x = np.clip(x, -6, 6)
    return np.exp(-(np.multiply.outer(x, (nodes + 1) / 2) ** 2)) @ weights * x / np.sqrt(np.pi)


def normal_cdf(z):
    """Φ(z), from the density's integral over the tail beyond |z|, by quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    x = np.minimum(np.abs(z), 40)
    reach = 40 / (x + 4)
    t = x[..., None] + np.multiply.outer(reach, (nodes + 1) / 2)
    tail = np.exp(-t * t / 2) @ weights * reach / np.sqrt(8 * np.pi)
    return np.where(z < 0, tail, 1 - tail)


def rescued_log(p, log_p):
    """log p, taken from log space where p has underflowed."""
    return np.where(p < 1e-292, log_p, np.log(np.maximum(p, 1e-292)))


def corner(g, length):
    return np.where(length != 0, g, 0)


def cofactors(a):
    """The gradient of det: entry i, j is the determinant with row i replaced by unit vector j."""
    eye = np.eye(a.shape[-1])
    return np.linalg.det(np.where(eye[:, None, :, None], eye[:, None], a[..., None, None, :, :]))


def cofactor_slopes(a, e):
    """The derivative of the cofactors along e: each other row in turn is replaced by that of e."""
    eye, total = np.eye(a.shape[-1]), 0
    for row in eye[:, :, None]:
        b = np.where(row, e, a)[..., None, None, :, :]
        total = total + (1 - row) * np.linalg.det(np.where(eye[:, None, :, None], eye[:, None], b))
    return total


def nll(log_p, target, count):
    """-Σ target log_p / count, with 0 · -inf as 0."""
    return -np.sum(target * np.where(target == 0, 0, log_p)) / count


def one_hot(labels, classes):
    if not np.isin(labels, np.arange(classes)).all():
        raise ValueError(f"Labels must be the whole numbers 0 to {classes - 1}.")
    return np.eye(classes)[np.asarray(labels, int)]


def scatter(values, index, shape):
    """Zeros, with the values added at the index."""
    total = np.zeros(shape)
    np.add.at(total, index, values)
    return total


def setitem(x, index, values):
    x = np.array(x)
    x[index] = values
    return x


def keep_zero(g, share):
    """What was not selected has gradient 0, and passes on 0 even where its slope is infinite."""
    return np.where((g == 0) & np.isnan(share), 0, share)


def sparing_matmul(a, b):
    """a @ b, with 0 · inf and 0 · NaN as 0."""
    product = a @ b
    if not np.isnan(product).any():
        return product
    left, right = np.atleast_2d(a), b[:, None] if b.ndim == 1 else b
    pairs = ((left[..., k, None], right[..., k, None, :]) for k in range(left.shape[-1]))
    return np.reshape(sum(np.where((p == 0) | (q == 0), 0, p * q) for p, q in pairs), product.shape)


def factorise(a, by, **options):
    """The results of np.linalg.<by>, in one row. An option that is not given is False."""
    options = {"full_matrices": False} | options if by == "svd" else options
    return np.concatenate([x.reshape(*a.shape[:-2], 1, -1) for x in getattr(np.linalg, by)(a, **options)], -1)


def substitute(a, b, lower=False):
    return np.linalg.solve(np.tril(a) if lower else np.triu(a), b)


def sparse_matmul(x, entries, rows, columns, height):
    total = np.zeros((height, *x.shape[1:]))
    np.add.at(total, rows, (entries * x[columns].T).T)
    return total


def expm(a):
    """The Taylor series of a small fraction of a, squared back up."""
    halvings = max(np.frexp(np.abs(a).sum(-1).max())[1], 0)
    total = eye = np.eye(a.shape[-1])
    for k in range(18, 0, -1):
        total = eye + a @ total / (k * 2.0**halvings)
    return np.linalg.matrix_power(total, 2 ** int(halvings))


# These stand for SciPy's functions, which the derived code called too.


def inverse_mills(z):
    from scipy.special import erfcx

    return np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))


def polygamma(x, n):
    from scipy.special import polygamma

    return polygamma(n, x)


def bessel_i(x, n):
    from scipy.special import iv

    return iv(n, x)


def erfc(x):
    from scipy.special import erfc

    return erfc(x)


def erfinv(x):
    from scipy.special import erfinv

    return erfinv(x)


def ndtri(x):
    from scipy.special import ndtri

    return ndtri(x)


def log_ndtr(x):
    from scipy.special import log_ndtr

    return log_ndtr(x)


def gammaln(x):
    from scipy.special import gammaln

    return gammaln(x)


def gamma(x):
    from scipy.special import gamma

    return gamma(x)


def psi(x):
    from scipy.special import psi

    return psi(x)


def i1(x):
    from scipy.special import i1

    return i1(x)


def entr(x):
    from scipy.special import entr

    return entr(x)


def betaln(x, y):
    from scipy.special import betaln

    return betaln(x, y)


def rel_entr(x, y):
    from scipy.special import rel_entr

    return rel_entr(x, y)
