"""How to call every op and every NumPy function that Tensors take, by name."""

import math
import operator

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

import tinygrad_mlp as tm
from tests.autograd.calls import call
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.dispatch import UFUNCS
from tinygrad_mlp.autograd.core.op import POSITIVE, REALS, REGISTRY, named
from tinygrad_mlp.explain import standalone


def elementwise(function, count=1, domain=REALS):
    return lambda d: call(function, *d.operands(count, domain))


def ufunc(name):
    function = getattr(np if isinstance(getattr(np, name, None), np.ufunc) else scipy.special, name)
    domain = next((op.domain for op in REGISTRY if op.name == name), REALS)
    return elementwise(function, function.nin, domain)


def ours(function, reference):
    return lambda d: call(function, d.array()).against(reference)


def on_integers(function, count=2):
    return lambda d: call(
        lambda *xs: function(*((x * 9).astype(int) for x in xs)), *d.broadcast(count, POSITIVE)
    )


def reduction(function, empty=True, **options):
    def case(d):
        x = d.array(empty=empty)
        chosen = {name: d.pick(*choices) for name, choices in options.items()}
        return call(function, x, axis=d.axes(x), keepdims=d.flag(), **chosen)

    return case


def by_position(function):
    def case(d):
        x = d.filled(1)
        ddof = [0.5] if function in (np.var, np.std) else []
        return call(function, x, d.axes(x), None, None, *ddof, d.flag())

    return case


def masked(function, **options):
    def case(d):
        x = d.of((3, *d.pick((), (2,), (3,))))
        mask = d.mask(x.shape)
        mask[:2] = True
        return call(function, x, axis=d.pick(0, None), keepdims=d.flag(), where=mask, **options)

    return case


def along(function, dims=0):
    return lambda d: call(function, x := d.filled(dims), axis=d.axis_or_none(x))


def scores(function, reference):
    return lambda d: call(function, x := d.filled(1), axis=d.axes(x)).against(reference)


def one(function, dims=0, most=3):
    return lambda d: call(function, d.array(dims, most))


def joining(function, dims=0, most=3):
    return lambda d: call(function, [d.of(shape) for shape in [d.shape(dims, most)] * d.int(1, 3)])


def splitting(function, dims):
    return lambda d: call(function, d.filled(dims), d.pick(1, [1], [2, 1], [-1, 5]))


def with_nans(function):
    def case(d):
        x = d.filled(1)
        holes = d.mask(x.shape)
        holes[0] = False
        axis, keepdims = d.pick(0, None), d.flag()
        return call(lambda x: function(np.where(holes, np.nan, x), axis, keepdims=keepdims), x)

    return case


def in_place(write):
    """`write(x, ...)` on a copy of `x`, which is returned."""

    def function(x, *args):
        recorded = any(isinstance(arg, tm.Tensor) for arg in args)
        x = tm.Tensor(x) if recorded and isinstance(x, np.ndarray) else x.copy()
        write(x, *args)
        return x

    return function


def place_and_values(d):
    x = d.array()
    index = d.index(x.shape)
    shape = np.shape(x[index])
    return x, index, d.pick(d.of(shape), d.of(shape[1:]), d.of(()), 0.5)


def concatenate(d):
    x = d.array(1)
    axis = d.axis(x)
    shape = list(x.shape)
    shape[axis] = d.int(0, 2)
    return call(np.concatenate, d.pick(list, tuple)([x, d.of(shape), d.of(x.shape)]), axis=d.pick(axis, None))


def tensordot(d):
    a, b = d.of((2,) * d.int(1, 3)), d.of((2,) * d.int(1, 3))
    n = d.int(0, min(a.ndim, b.ndim))
    return call(np.tensordot, a, b, d.pick(n, (d.order(a.ndim)[:n], d.order(b.ndim)[:n]), (-1, -1)))


def einsum(d):
    side = {letter: d.pick(2, 2, 3, 1) for letter in "ijkB"}
    terms = ["".join(d.pick(*side) for _ in range(d.int(0, 3))) for _ in range(d.int(1, 3))]
    used = sorted(set("".join(terms)))
    output = "".join(used[i] for i in d.order(len(used))[: d.int(0, len(used))])
    dots = d.pick("", "", "...")
    operands = []
    for term in terms:
        stretched = d.pick(None, None, None, *side)
        batch = d.pick((), (2,), (1,)) if dots else ()
        operands.append(d.of(batch + tuple(1 if letter == stretched else side[letter] for letter in term)))
    spec = ",".join(dots + term for term in terms) + d.pick("", f" -> {output}{dots}")
    return call(np.einsum, spec, *operands)


def pad(d):
    x = d.filled(1, 2)
    width = d.pick(1, 0, (0, 4), [(d.int(0, 2), d.int(0, 2)) for _ in x.shape])
    if d.flag():
        return call(np.pad, x, width, constant_values=d.pick(0, 1.5, (1, 2)))
    return call(np.pad, x, width, mode=d.pick("constant", "edge", "reflect", "symmetric", "wrap"))


def repeat(d):
    x = d.array()
    axis = d.axis_or_none(x)
    return call(np.repeat, x, d.pick(2, 0, 1, d.integers(np.size(x, axis), 0, 3)), axis=axis)


def take(d):
    x = d.filled()
    axis = d.axis_or_none(x)
    return call(np.take, x, d.pick(-1, [0, 0], d.integers((2, 2), 0, np.size(x, axis))), axis=axis)


def take_along_axis(d):
    x = d.filled(1)
    axis = d.axis(x)
    shape = list(x.shape)
    shape[axis] = d.int(1, 4)
    return call(np.take_along_axis, x, d.integers(shape, -x.shape[axis], x.shape[axis]), axis)


def norm(d):
    x = d.filled(1)
    if x.ndim > 1 and d.flag():
        return call(np.linalg.norm, x, d.pick(None, "fro"), d.order(x.ndim)[:2], d.flag())
    order = d.pick(None, 2, 1, 0, 3, 1.5, np.inf, -np.inf)
    return call(np.linalg.norm, x, ord=order, axis=d.axis(x), keepdims=d.flag())


def average(d):
    x = d.filled(1)
    axis = d.axis(x)
    weights = d.pick(None, d.of(x.shape, (1.1, 4)), d.of(x.shape[axis], (1.1, 4)))
    return call(np.average, x, axis, weights, keepdims=d.flag())


def solve(d):
    a = d.matrix()
    n = a.shape[-1]
    return call(np.linalg.solve, a, d.of(d.pick((n,), (n, 2), (2, n, n))))


def diagonal(function):
    return lambda d: call(function, x := d.array(2), d.int(-3, 3), *d.order(x.ndim)[:2])


def nll(d):
    log_p = d.array()
    return call(ops.nll, log_p, d.of(log_p.shape), count=3).against(
        lambda a, b, count: -(a * b).sum() / count
    )


def scatter(d):
    def reference(g, index, key, shape):
        return np.array([g[index == i].sum() for i in range(shape[0])], g.dtype)

    return call(ops.scatter, d.of(4), d.integers(4, 0, 3), key=(ops.ARRAY,), shape=(3,)).against(reference)


def rescued_log(d):
    """Some probabilities underflow, in float32 and in float64."""
    x = d.filled(1)
    far = d.integers(x.shape, 0, 2).astype(np.int16) * np.int16(800)
    return call(lambda z: np.log(tm.softmax(z - far)), x).against(
        lambda z: scipy.special.log_softmax(z - far, -1)
    )


def positive_definite(a):
    return np.abs(a) + np.eye(a.shape[-1], dtype=a.dtype)


def oblong(d, rows=None, columns=None):
    """Matrices of full rank, whose singular values are well apart."""
    m, n = rows or d.int(1, 3), columns or d.int(1, 3)
    return d.of((*d.pick((), (2,)), m, n), (-0.4, 0.4)) + np.eye(m, n) * (2 + 2 * np.arange(n))


def unsigned(factorise):
    """The factors, squared: their signs are arbitrary, and may change under a small step."""
    return lambda *args, **kwargs: [x * x for x in factorise(*args, **kwargs)]


def eigh(d):
    return call(unsigned(np.linalg.eigh), oblong(d, n := d.int(1, 3), n), d.pick("L", "U"))


def svd(d):
    a = oblong(d)
    return call(unsigned(np.linalg.svd), a, abs(a.shape[-1] - a.shape[-2]) < 2 and d.flag())


def qr(d):
    a = oblong(d)
    return (
        call(unsigned(np.linalg.qr), a, d.pick("reduced", "complete"))
        if a.shape[-2:] != (3, 1)
        else call(np.linalg.qr, a, "r")
    )


def lstsq(d):
    a = oblong(d)
    a = a[0] if a.ndim > 2 else a
    return call(np.linalg.lstsq, a, d.of((len(a), *d.pick((), (2,)))))


def solve_triangular(d):
    a = d.of((3, 3), (1, 3))
    options = {"trans": d.pick(0, "T"), "lower": d.flag(), "unit_diagonal": d.flag()}
    b = d.of((len(a), *d.pick((), (2,))))
    return call(tm.solve_triangular, a, b, **options).against(scipy.linalg.solve_triangular)


def cho_solve(d):
    factor, b = (d.of((2, 2), (1, 3)), d.flag()), d.of(d.pick(2, (2, 3)))
    return call(tm.cho_solve, factor, b).against(scipy.linalg.cho_solve)


def sparse_matmul(d):
    kind = d.pick(scipy.sparse.csr_array, scipy.sparse.coo_matrix, scipy.sparse.csc_matrix)
    matrix, x = kind(np.float32([[0, 2, 0], [-1, 0, 0.5]])), d.of((3, *d.pick((), (1,), (2,))))
    f = d.pick(lambda x: matrix @ x, lambda x: x.T @ matrix.T)
    return call(lambda x: f(tm.multiply(x, 1)), x).against(f)


def quantile(function, whole):
    def case(d):
        x, q = d.filled(1), d.pick(0.3 * whole, 0, whole, [0.1 * whole, whole / 2])
        method = d.pick("linear", "lower", "midpoint", "hazen")
        return call(function, x, q, d.axes(x) or None, method=method, keepdims=d.flag())

    return case


def interp(d):
    knots = np.cumsum(d.of(n := d.int(1, 4), (0.5, 1.5))) - 2
    options = d.pick({}, {"left": 7, "right": d.of(())}, {"period": 6.5})
    return call(np.interp, d.array(0, 2), knots, d.of(n), **options)


def gradient(d):
    f, order = d.of(d.pick(3, (4, 3))), d.int(1, 2)
    if d.flag():
        return call(np.gradient, f, *d.pick((), (0.5,), (d.of((), (1, 2)),)), edge_order=order)
    return call(np.gradient, f, np.cumsum(d.of(3, (2, 3))), axis=-1, edge_order=order)


def linspace(d):
    options = d.pick({}, {"endpoint": False}, {"axis": -1}, {"retstep": True})
    return call(np.linspace, *d.operands(2), d.int(2 if "retstep" in options else 0, 4), **options)


def sliding_window_view(d):
    widths, axis = d.pick(((2, 3), None), (1, 0), (3, -1), (4, 1), ((2, 2), (1, 1)))
    return call(np.lib.stride_tricks.sliding_window_view, d.of((2, 4)), widths, axis)


def insert(d):
    place, shape, axis = d.pick((1, (), None), (-1, (2,), 1), ([0, 2], (2, 1), 1), (slice(2), (3,), 0))
    return call(np.insert, d.of((2, 3)), place, d.of(shape), axis)


def by_series(a):
    return sum(
        np.linalg.matrix_power(a.astype(float), k) / float(math.factorial(k)) for k in range(30)
    ).astype(a.dtype)


def normal_cdf(z):
    return scipy.special.ndtr(z)


CASES = {name: ufunc(name) for name in UFUNCS if "mat" not in name} | {
    # Ufuncs that want other operands
    "matmul": lambda d: call(d.pick(np.matmul, np.linalg.matmul), *d.signature("(m?,k),(k,n?)->(m?,n?)", 2)),
    "vecdot": lambda d: call(np.vecdot, *d.signature("(k),(k)->()", 2)),
    # Before NumPy 2.2 these two are not there to call.
    "matvec": lambda d: call(getattr(np, "matvec", np.matmul), d.of((2, 3, 3)), d.of(3)),
    "vecmat": lambda d: call(getattr(np, "vecmat", np.matmul), d.of(3), d.of((2, 3, 3))),
    "xlog1py": lambda d: call(scipy.special.xlog1py, d.array(), d.of(d.pick((), 1), POSITIVE)),
    "polygamma": lambda d: call(tm.polygamma, d.int(0, 2), d.array(domain=(0.5, 3))).against(
        lambda n, x: scipy.special.polygamma(n, x).astype(x.dtype)
    ),
    "inverse_mills": ours(ops.inverse_mills, lambda z: np.exp(-z * z / 2) / normal_cdf(z) / math.tau**0.5),
    "bessel_i": ours(lambda x: ops.bessel_i(x, n=2), lambda x: scipy.special.iv(x.dtype.type(2), x)),
    "NumPy's i0": one(np.i0),
    "sinc": lambda d: call(np.sinc, d.array(domain=d.pick(REALS, (-0.3, 0.3)))),
    "xlogy": lambda d: call(scipy.special.xlogy, d.array(), d.of(d.pick((), 1), POSITIVE)),
    "logit": elementwise(scipy.special.logit, 1, (0.1, 0.9)),
    **{f.__name__: on_integers(f) for f in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.right_shift)},
    "invert": on_integers(np.invert, 1),
    "power of a negative": lambda d: call(operator.pow, d.array(), d.pick(0, 1, 2, 3, 2.0)),
    "add.reduce": lambda d: call(d.pick(np.add, np.multiply, np.maximum, np.minimum).reduce, d.filled(1)),
    "logaddexp.reduce": along(np.logaddexp.reduce, 1),
    "add.accumulate": lambda d: call(d.pick(np.add, np.multiply).accumulate, d.array(1)),
    "add.outer": lambda d: call(d.pick(np.subtract, np.multiply).outer, d.array(0, 2), d.array(0, 1)),
    "add.at": lambda d: call(in_place(np.add.at), *place_and_values(d)),
    # Activations and probabilities
    "sigmoid": ours(tm.sigmoid, scipy.special.expit),
    "log_sigmoid": ours(tm.log_sigmoid, scipy.special.log_expit),
    "relu": ours(tm.relu, lambda z: z * (z > 0)),
    "leaky_relu": ours(tm.leaky_relu, lambda z: np.maximum(z, z / 100)),
    "elu": ours(tm.elu, lambda z: np.where(z > 0, z, np.exp(z) - 1)),
    "softplus": ours(tm.softplus, lambda z: np.log(1 + np.exp(z))),
    "normal_cdf": ours(tm.normal_cdf, normal_cdf),
    "gelu": ours(tm.gelu, lambda z: z * normal_cdf(z)),
    "silu": ours(tm.silu, lambda z: z / (1 + np.exp(-z))),
    "softmax": scores(tm.softmax, scipy.special.softmax),
    "log_softmax": scores(tm.log_softmax, scipy.special.log_softmax),
    "logsumexp": scores(tm.logsumexp, lambda z, axis: np.log(np.exp(z).sum(axis))),
    "rescued log": rescued_log,
    "nll": nll,
    "one_hot": lambda d: call(lambda x: ops.one_hot(x > 0, classes=3, dtype=x.dtype), d.array()).against(
        lambda x: np.eye(3, dtype=x.dtype)[(x > 0) * 1]
    ),
    # Selection
    "where": lambda d: call(lambda c, a, b: np.where(c > 0, a, b), *d.broadcast(3)),
    "gate": lambda d: call(lambda c, x: ops.gate(c > 0, x), *d.broadcast(2)).against(
        lambda c, x: x * (c > 0)
    ),
    "keep_zero": lambda d: call(ops.keep_zero, x := d.array(), d.of(x.shape)).against(
        lambda g, x: x.copy("K")
    ),
    "corner": ours(lambda x: ops.corner(x, np.ceil(x) != 1), lambda x: x * (np.ceil(x) != 1)),
    "flush": lambda d: call(lambda x: ops.flush(np.floor(x), np.True_), d.array()).against(np.floor),
    "checked": ours(lambda x: ops.checked(x, x == x, error=ValueError), np.copy),
    "clip": lambda d: call(np.clip, d.array(), *d.pick((-1, 1), (None, 0.5), (d.of(()), None), (1, -1))),
    "nan_to_num": lambda d: call(
        lambda x: np.nan_to_num(np.where(x > 2, np.nan, np.where(x < -2, -np.inf, x)), neginf=-7), d.array()
    ),
    "select": lambda d: call(lambda a, b: np.select([a > 1, a > -1], [a * a, b], 2.0), *d.broadcast(2)),
    "fmax with NaN": lambda d: call(lambda a, b: np.fmax(np.where(a > 1, np.nan, a), b), *d.broadcast(2)),
    "fmin with NaN": lambda d: call(lambda a, b: np.fmin(b, np.where(a > 1, np.nan, a)), *d.broadcast(2)),
    "tril": lambda d: call(np.tril, d.array(2), d.int(-2, 2)),
    "triu": lambda d: call(np.triu, d.array(2), k=d.int(-2, 2)),
    # Reductions
    **{f.__name__: reduction(f) for f in (np.sum, np.prod, np.any, np.all, np.count_nonzero)},
    **{
        f.__name__: reduction(f, False)
        for f in (np.mean, np.max, np.min, np.amax, np.amin, np.ptp, np.median)
    },
    **{f.__name__: reduction(f, False, ddof=(0, 0.5)) for f in (np.var, np.std)},
    **{f.__name__: along(f) for f in (np.cumsum, np.cumprod, np.argmax, np.argmin, np.sort, np.argsort)},
    **{f"{f.__name__} by position": by_position(f) for f in (np.sum, np.mean, np.prod, np.var, np.std)},
    **{f"{f.__name__} with where": masked(f) for f in (np.sum, np.mean, np.prod, np.var, np.std)},
    **{f"{f.__name__} with initial": masked(f, initial=0.3) for f in (np.sum, np.max, np.min)},
    "max of nothing": reduction(np.max, initial=(-1.5,)),
    "var with correction": reduction(np.var, False, correction=(0.5,)),
    "vector_norm": reduction(np.linalg.vector_norm, False, ord=(2, 1, 3, np.inf)),
    "matrix_norm": lambda d: call(
        np.linalg.matrix_norm, d.filled(2), keepdims=d.flag(), ord=d.pick("fro", 1, -1, np.inf, -np.inf)
    ),
    "norms by singular values": lambda d: call(
        np.linalg.norm, oblong(d), d.pick(2, -2, "nuc"), d.pick((-2, -1), (-1, -2)), d.flag()
    ),
    **{
        f.__name__: with_nans(f)
        for f in (np.nansum, np.nanprod, np.nanmean, np.nanmax, np.nanmin, np.nanvar, np.nanmedian)
    },
    **{f.__name__: with_nans(f) for f in (np.nanargmax, np.nanargmin)},
    "nanstd": masked(lambda x, where, **options: np.nanstd(np.where(where, x, np.nan), **options)),
    "nancumsum": with_nans(lambda x, axis, keepdims: np.nancumsum(x, axis)),
    "nancumprod": with_nans(lambda x, axis, keepdims: np.nancumprod(x, axis)),
    "nanquantile": with_nans(lambda x, axis, keepdims: np.nanquantile(x, [0.2, 1], axis, keepdims=keepdims)),
    "nanpercentile": with_nans(lambda x, axis, keepdims: np.nanpercentile(x, 70, axis, keepdims=keepdims)),
    "quantile": quantile(np.quantile, 1),
    "quantile by its level": lambda d: call(np.percentile, d.filled(1), d.of(d.pick((), 2), (1, 99)), 0),
    "percentile": quantile(np.percentile, 100),
    "partition": lambda d: call(np.partition, x := d.filled(1), d.pick(0, -1, [0, -1]), d.axis_or_none(x)),
    "bincount": lambda d: call(np.bincount, [3, 0, 3], d.of(3), minlength=d.pick(0, 6)),
    # Grids
    "interp": interp,
    "gradient": gradient,
    "linspace": linspace,
    "searchsorted": lambda d: call(np.searchsorted, np.sort(d.of(3)), d.array(), d.pick("left", "right")),
    "sliding_window_view": sliding_window_view,
    "correlate": lambda d: call(
        np.correlate, d.of(d.int(1, 5)), d.of(d.int(1, 5)), d.pick("full", "same", "valid")
    ),
    "vander": lambda d: call(np.vander, d.array(1, 1), d.pick(None, 0, 4), d.flag()),
    "norm": norm,
    "average": average,
    "cov": lambda d: call(np.cov, d.of(d.pick(3, (2, 3))), **d.pick({}, {"rowvar": False}, {"bias": True})),
    "trapezoid": lambda d: call(
        np.trapezoid, y := d.filled(1), d.pick(None, d.of(y.shape), d.of(len(y))), axis=0
    ),
    # Products and linear algebra
    "dot": lambda d: call(np.dot, *(d.of((2,) * d.int(0, 3)) for _ in "ab")),
    "inner": lambda d: call(np.inner, *(d.of((2,) * d.int(0, 2)) for _ in "ab")),
    "vdot": lambda d: call(np.vdot, x := d.array(), d.of(x.size)),
    "outer": lambda d: call(np.outer, d.array(0, 2), d.array(0, 1)),
    "kron": lambda d: call(np.kron, d.filled(1, 2), d.filled(1, 2)),
    "cross": lambda d: call(np.cross, *d.signature("(3),(3)->(3)", 1)),
    "convolve": lambda d: call(
        np.convolve, d.of(d.int(1, 5)), d.of(d.int(1, 5)), d.pick("full", "same", "valid")
    ),
    "polyval": lambda d: call(np.polyval, d.filled(1, 1), d.array(0, 2)),
    "multi_dot": lambda d: call(np.linalg.multi_dot, d.signature("(a,b),(b,c),(c)->(a)")),
    "matrix_power": lambda d: call(np.linalg.matrix_power, d.matrix(), d.int(-2, 3)),
    "transposed matmul": lambda d: call(
        ops.matmul_op, *d.signature("(m?,k),(n,k)->(m?,n)"), transposed=True
    ).against(lambda a, b, transposed: a @ b.T),
    "sparing_matmul": lambda d: call(ops.sparing_matmul, *d.signature("(m?,k),(k,n?)->(m?,n?)")).against(
        np.matmul
    ),
    "tensordot": tensordot,
    "einsum": einsum,
    "einsum with lists": lambda d: call(
        np.einsum, d.of((2, 2)), [0, 1], d.of(2), [..., 1], *d.pick([], [[1, 0]])
    ),
    "trace": diagonal(np.trace),
    "solve": solve,
    **{
        f.__name__: lambda d, f=f: call(f, d.matrix())
        for f in (np.linalg.inv, np.linalg.det, np.linalg.slogdet)
    },
    "logabsdet": lambda d: call(named("logabsdet"), d.matrix()).against(
        lambda a: np.log(abs(np.linalg.det(a)))
    ),
    "cofactors": lambda d: call(ops.cofactors, d.matrix()).against(
        lambda a: standalone.cofactors(a).astype(a.dtype)
    ),
    "cofactor_slopes": lambda d: call(ops.cofactor_slopes, a := d.matrix(), d.of(a.shape)).against(
        lambda a, e: standalone.cofactor_slopes(a, e).astype(a.dtype)
    ),
    "det_sign": lambda d: call(named("det_sign"), d.matrix()).against(lambda a: np.sign(np.linalg.det(a))),
    "cholesky": lambda d: call(np.linalg.cholesky, positive_definite(d.matrix()), upper=d.flag()),
    "eigh": eigh,
    "svd": svd,
    "qr": qr,
    "eigvalsh": lambda d: call(np.linalg.eigvalsh, oblong(d, 3, 3), d.pick("L", "U")),
    "svdvals": lambda d: call(np.linalg.svdvals, oblong(d)),
    "pinv": lambda d: call(np.linalg.pinv, a := oblong(d), hermitian=a.shape[-1] == a.shape[-2] and d.flag()),
    "lstsq": lstsq,
    "solve_triangular": solve_triangular,
    "cho_solve": cho_solve,
    "expm": lambda d: call(tm.expm, d.matrix() / 2).against(by_series),
    "sparse_matmul": sparse_matmul,
    # Shapes
    "reshape": lambda d: call(
        np.reshape, x := d.filled(), d.pick(-1, x.shape[::-1], (1, -1), [x.size]), order=d.pick("C", "F")
    ),
    "ravel": lambda d: call(np.ravel, d.array(), d.pick("C", "F")),
    "transpose": lambda d: call(np.transpose, x := d.array(), d.pick(d.order(x.ndim), None)),
    "swapaxes": lambda d: call(np.swapaxes, x := d.array(1), d.axis(x), d.axis(x)),
    "moveaxis": lambda d: call(np.moveaxis, x := d.array(1), d.order(x.ndim)[:2], d.order(x.ndim)[:2]),
    "matrix_transpose": one(np.matrix_transpose, 2),
    "broadcast_to": lambda d: call(
        np.broadcast_to, x := d.array(0, 2), (2, *(n + (n == 1) for n in x.shape))
    ),
    "squeeze": lambda d: call(np.squeeze, d.of((1, *d.shape(0, 2), 1)), axis=d.pick(None, 0, -1, (0, -1))),
    "expand_dims": lambda d: call(np.expand_dims, d.array(), d.pick(0, -1, (0, -1))),
    **{f.__name__: one(f) for f in (np.atleast_1d, np.atleast_2d, np.atleast_3d, np.real, np.diagflat)},
    **{f.__name__: one(f) for f in (np.shape, np.ndim, np.size, np.zeros_like, np.ones_like)},
    "empty_like": one(lambda x: np.empty_like(x).shape),
    "full_like": lambda d: call(np.full_like, d.array(), 2.5, **d.pick({}, {"shape": 2}, {"dtype": int})),
    "copy": lambda d: call(np.copy, d.array(), **d.pick({}, {"order": "C"}, {"order": "F"})),
    "astype": lambda d: call(np.astype, d.array(), d.pick(np.float64, int, bool)),
    "round": lambda d: call(np.round, d.array(), d.int(-1, 1)),
    "around": one(np.around),
    "concatenate": concatenate,
    "stack": lambda d: call(np.stack, [x := d.array(0, 2), d.of(x.shape)], d.int(-x.ndim - 1, x.ndim)),
    **{f.__name__: joining(f, 0, 2) for f in (np.vstack, np.hstack, np.dstack, np.column_stack)},
    "block": lambda d: call(
        np.block, d.pick([[d.of((2, 1)), d.of((2, 2))], [d.of(2), d.of(())]], [d.of((2, 2)), d.of((2, 1))])
    ),
    "broadcast_arrays": lambda d: call(lambda *xs: np.stack(np.broadcast_arrays(*xs)), *d.broadcast(2)),
    "meshgrid": lambda d: call(np.meshgrid, d.of(2), d.of(3), indexing=d.pick("xy", "ij")),
    "append": lambda d: call(np.append, x := d.array(1, 2), d.of(x.shape), d.axis_or_none(x)),
    **{f.__name__: splitting(f, 1) for f in (np.split, np.hsplit)},
    "vsplit": splitting(np.vsplit, 2),
    "dsplit": splitting(np.dsplit, 3),
    "array_split": lambda d: call(np.array_split, x := d.array(1), d.int(1, 4), d.axis(x)),
    "unstack": lambda d: call(np.unstack, x := d.filled(1), axis=d.axis(x)),
    # Indexing and rearranging
    "getitem": lambda d: call(operator.getitem, x := d.array(), d.index(x.shape)),
    "setitem": lambda d: call(in_place(operator.setitem), *place_and_values(d)),
    "scatter": scatter,
    "take": take,
    "take with a mode": lambda d: call(np.take, d.filled(1), [9, -7, 0], 0, None, d.pick("wrap", "clip")),
    "put_along_axis": lambda d: call(
        in_place(lambda x, v, at, axis: np.put_along_axis(x, at, v, axis)),
        d.of((2, 2)),
        d.of(()),
        *d.pick((np.array([[1], [0]]), -1), (np.array([3, 0]), None)),
    ),
    "take_along_axis": take_along_axis,
    "delete": lambda d: call(
        np.delete, x := d.filled(1), d.pick(-1, [0, 0], slice(1, None)), d.axis_or_none(x)
    ),
    "flip": lambda d: call(np.flip, x := d.array(), d.axes(x)),
    "insert": insert,
    "rot90": lambda d: call(np.rot90, x := d.array(2), d.int(-2, 4), d.order(x.ndim)[:2]),
    "apply_along_axis": lambda d: call(
        np.apply_along_axis,
        d.pick(lambda v, by: v @ v * by, lambda v, by: np.outer(v, v[:2]) + by),
        d.int(-2, 1),
        d.filled(2),
        by=2,
    ),
    "flipud": one(np.flipud, 1),
    "fliplr": one(np.fliplr, 2),
    "roll": lambda d: call(
        np.roll, x := d.array(1), d.pick(d.int(-4, 4), (1, 1)), d.pick(None, d.axis(x), (0, -1))
    ),
    "repeat": repeat,
    "tile": lambda d: call(np.tile, d.array(0, 2), d.pick(2, 1, (2, 1), (1, 2, 1), 0)),
    "pad": pad,
    "diff": lambda d: call(
        np.diff,
        x := d.array(1),
        d.int(0, 2),
        d.axis(x),
        **d.pick({}, {"prepend": d.of(())}, {"append": x * 2}),
    ),
    "diagonal": diagonal(np.diagonal),
    "diag": lambda d: call(np.diag, d.array(1, 2), d.int(-2, 2)),
    "fill_diagonal": lambda d: call(in_place(np.fill_diagonal), d.filled(2, 2), d.pick(math.pi, d.of(2))),
}

# Ops that only the engine calls, and calls for which most such inputs have no meaning.
FOR_FLOATS = {
    "rescued log", "nll", "gate", "keep_zero", "flush", "checked", "corner", "scatter", "sparing_matmul",
    "transposed matmul", "cofactors", "cofactor_slopes", "logabsdet", "det_sign",
    "add.at", "power of a negative", "inverse_mills", "bessel_i", "interp", "quantile by its level",
    "expm",
}  # fmt: skip
# Ops that are steps of the function whose case covers them.
STEPS = {
    "factorise", "eigenvalues", "eigenvectors", "singular_values", "singular_vectors", "orthonormal",
    "completion", "substitute",
}  # fmt: skip
