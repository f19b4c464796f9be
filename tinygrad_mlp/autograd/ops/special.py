"""The special functions of `scipy.special`, which computes their values."""

import functools
import math
import operator
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import POSITIVE, REALS, UNIT, Op, Rule, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.autograd.ops.arithmetic import multiply
from tinygrad_mlp.autograd.ops.links import logs_of
from tinygrad_mlp.autograd.ops.probability import log1p, xlogy
from tinygrad_mlp.autograd.ops.reductions import inexact
from tinygrad_mlp.autograd.ops.selection import where_op
from tinygrad_mlp.autograd.ops.table import implements

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_PROBABILITIES = (0.1, 0.9)


@functools.cache
def _scipy() -> Any:
    return require("scipy.special", "scipy")


def _special(name: str, *rules: Rule, domain: tuple[float, float] = REALS) -> Op:
    return Op(
        name, lambda *x: getattr(_scipy(), name)(*x), rules, domain=domain, doc=f"`scipy.special.{name}`."
    )


erf = _special("erf", lambda xp, g, out, x: g * xp.exp(-x * x) * (2 / _ROOT_PI))
erfc = _special("erfc", lambda xp, g, out, x: g * xp.exp(-x * x) * (-2 / _ROOT_PI))
erfinv = _special("erfinv", lambda xp, g, out, x: g * xp.exp(out * out) * (_ROOT_PI / 2), domain=UNIT)
ndtri = _special(
    "ndtri", lambda xp, g, out, p: g * xp.exp(out * out / 2) * (_ROOT_2 * _ROOT_PI), domain=_PROBABILITIES
)
log_ndtr = _special("log_ndtr", lambda xp, g, out, z: g * xp.inverse_mills(z))
inverse_mills = Op(
    "inverse_mills",
    lambda z: _ROOT_2 / _ROOT_PI / _scipy().erfcx(z / -_ROOT_2),
    [lambda xp, g, out, z: -g * out * (z + out)],
    doc="φ(z) / Φ(z), also far to the left, where both underflow.",
)

gammaln = _special("gammaln", lambda xp, g, out, x: g * xp.psi(x), domain=POSITIVE)
gamma = _special("gamma", lambda xp, g, out, x: g * out * xp.psi(x), domain=POSITIVE)
psi = _special("psi", lambda xp, g, out, x: g * xp.polygamma(x, n=1), domain=POSITIVE)
betaln = _special(
    "betaln",
    lambda xp, g, out, a, b: g * (xp.psi(a) - xp.psi(a + b)),
    lambda xp, g, out, a, b: g * (xp.psi(b) - xp.psi(a + b)),
    domain=POSITIVE,
)
polygamma_op = Op(
    "polygamma",
    lambda x, n: _scipy().polygamma(n, x).astype(x.dtype)[()],
    [lambda xp, g, out, x, n: g * xp.polygamma(x, n=n + 1)],
    domain=POSITIVE,
)


def polygamma(n: int, x: Any) -> Tensor:
    """The `n`th derivative of the digamma function, for a whole number `n`. It needs SciPy.

    >>> polygamma(1, 1.0) * 6 / np.pi**2
    Tensor(1.)
    """
    if operator.index(n) < 0:
        raise ValueError(f"polygamma needs an order of 0 or more, not {n}.")
    return polygamma_op(inexact(x), n=operator.index(n))


def _bessel_slope(xp: Any, g: Value, out: Value, x: Value, n: int = 1) -> Value:
    """The mean of the neighbouring orders. The usual `I₀ - I₁ / x` is 0 / 0 at 0."""
    return g * (xp.bessel_i(x, n=abs(n - 1)) + xp.bessel_i(x, n=n + 1)) / 2


i0 = _special("i0", lambda xp, g, out, x: g * xp.i1(x))
i1 = _special("i1", _bessel_slope)
bessel_i = Op("bessel_i", lambda x, n: _scipy().iv(x.dtype.type(n), x), [_bessel_slope])
implements(np.i0)(lambda x: i0(inexact(x))[...])


def _ratio(x: Value, y: Value) -> Value:
    """`x / y`, and 0 for 0 / 0."""
    return x / (y + ((x == 0) & (y == 0)))


entr_op = _special("entr", lambda xp, g, out, x: -g * (xp.log(x) + 1), domain=POSITIVE)
rel_entr_op = _special(
    "rel_entr",
    lambda xp, g, out, x, y: g * (xp.log(_ratio(x, y)) + 1),
    lambda xp, g, out, x, y: -g * _ratio(x, y),
    domain=POSITIVE,
)


def _is_probability(x: Any) -> bool:
    return isinstance(x, Tensor) and logs_of(x) is not None


def entr(x: Any) -> Tensor:
    """`-x log x`. The slope is infinite at 0, which a softmax may reach, so that goes by its logarithm."""
    return -xlogy(x, x) if _is_probability(x) else entr_op(x)


def rel_entr(x: Any, y: Any) -> Tensor:
    if not (_is_probability(x) or _is_probability(y)):
        return rel_entr_op(x, y)
    own = -entr(x) if isinstance(x, Tensor) else -float(entr_op.forward(x))
    return where_op((x < 0) | (y < 0), np.inf, own - xlogy(x, y))


def xlog1py(x: Any, y: Any) -> Tensor:
    """`x log(1 + y)`, and 0 where `x` is 0 even if `y` is -1."""
    y = Tensor(y, dtype=x.dtype) if type(y) in (int, float) else y
    with np.errstate(all="ignore"):
        logs = log1p(y)
    return multiply(x, where_op((x == 0) & ~np.isfinite(logs) & ~np.isnan(y), 0, logs))
