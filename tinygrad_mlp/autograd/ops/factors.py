"""QR, and what the other factorisations share with it.

An op has one result, so a factorisation runs once, off the tape. Each factor then goes through an op that
hands it back as it is, and whose rule gives the matrix its share.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op, Rule, Shape, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError, user_line
from tinygrad_mlp.autograd.ops.reductions import inexact
from tinygrad_mlp.autograd.ops.selection import triu, where_op
from tinygrad_mlp.autograd.ops.shapes import concatenate
from tinygrad_mlp.autograd.ops.table import implements


def _in_one_row(a: Any, by: str, **options: Any) -> Any:
    parts = getattr(np.linalg, by)(a, **options)
    batch = a.shape[:-2]
    return np.concatenate([x.reshape(*batch, 1, math.prod(x.shape[len(batch) :])) for x in parts], -1)


factorise = Op("factorise", _in_one_row, kind="matrices", doc="The results of `np.linalg.<by>`, in one row.")


def matrices(a: Any, square: bool = False) -> Tensor:
    x = inexact(a)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise np.linalg.LinAlgError(f"Expected {'square ' * square}matrices, and got shape {x.shape}.")
    return x


def symmetrised(a: Tensor, triangle: str = "L") -> Tensor:
    """The symmetric matrix that NumPy reads from one triangle, which is therefore where the gradient lies."""
    lower = np.tri(a.shape[-1], dtype=bool)
    return where_op(lower if triangle.upper() == "L" else lower.T, a, a.mT)


def factors(a: Tensor, shapes: list[Shape], **settings: Any) -> list[Tensor]:
    """The factors of `a`, as constant matrices of these shapes."""
    row, found, start = factorise(a, **settings), [], 0
    for shape in shapes:
        found.append(row[..., 0, start : (start := start + math.prod(shape))].reshape(*a.shape[:-2], *shape))
    return found


def factor_op(name: str, rule: Rule) -> Op:
    """`op(factor, a, *others)` is `factor`, as a function of `a`.

    The other inputs are constants. So is the first, which a rule gets as `fixed`, to make other factors from.
    """
    return Op(name, lambda factor, *others, **settings: factor, [no_share, rule], kind="matrices")


def no_share(*values: Any, **settings: Any) -> None:
    return None


def undefined(cause: str, advice: str) -> np.linalg.LinAlgError:
    return np.linalg.LinAlgError(f"This derivative cannot be found: {cause}.\n  {user_line()}\n{advice}")


def largest_entry(xp: Any, x: Value) -> Value:
    return xp.max(xp.absolute(x), axis=(x.ndim - 2, x.ndim - 1), keepdims=True)


def noise(xp: Any, x: Value) -> Value:
    """How far rounding alone moves the entries of `x`, which came from a factorisation."""
    return largest_entry(xp, x) * ((8 + 2 * math.sqrt(x.shape[-1])) * float(np.finfo(x.dtype).eps))


def slack(xp: Any, x: Value) -> Value:
    """The size below which a difference counts for nothing beside `x`."""
    return largest_entry(xp, x) * math.sqrt(np.finfo(x.dtype).eps)


def _arbitrary_columns() -> np.linalg.LinAlgError:
    return undefined(
        "it depends on which extra columns complete the basis, and any would do",
        "Pass full_matrices=False to svd, or mode='reduced' to qr.",
    )


def _completion_rule(xp: Any, g: Value, out: Value, rest: Value, basis: Value) -> Value:
    """The extra columns must stay at right angles to the basis. How they turn among themselves is open."""
    turn = out.mT @ g
    g = xp.checked(g, ~(xp.absolute(turn - turn.mT) > slack(xp, g)), error=_arbitrary_columns)
    return -(out @ (g.mT @ basis))


completion = factor_op("completion", _completion_rule)


def completed(basis: Tensor, whole: Tensor) -> Tensor:
    """Orthonormal columns, and after them any more that the constant `whole` has."""
    rest = whole[..., basis.shape[-1] :]
    return concatenate([basis, completion(rest, basis)], -1) if rest.shape[-1] else basis


def _dependent_columns() -> np.linalg.LinAlgError:
    return undefined("the columns given to qr are dependent", "Leave out those that repeat others.")


def _q_rule(xp: Any, g: Value, q: Value, fixed: Value, a: Value) -> Value:
    """`(g - Q S) R⁻ᵀ`, where `S` is the symmetric matrix with the lower triangle of `gᵀ Q`."""
    r, m, n = q.mT @ a, g.mT @ q, a.shape[-1]
    g = xp.checked(g, ~((xp.absolute(r) <= noise(xp, r)) & np.eye(n, dtype=bool)), error=_dependent_columns)
    share = g - q @ xp.where(np.tri(n, dtype=bool), m, m.mT)
    return xp.substitute(r, share.mT, lower=False).mT


orthonormal = factor_op("orthonormal", _q_rule)


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(f"qr with mode={mode!r} cannot be recorded. Use 'reduced', 'complete' or 'r'.")
    x = matrices(a)
    rows, k = x.shape[-2], min(x.shape[-2:])
    full = mode == "complete"
    (whole,) = factors(x, [(rows, rows if full else k)], by="qr", mode="complete" if full else "reduced")
    q = orthonormal(whole[..., :k], x[..., :k]) if k else whole[..., :k]
    r = triu(q.mT @ x)
    if full and rows > k:
        r = concatenate([r, as_tensor(np.zeros((*x.shape[:-2], rows - k, k), x.dtype))], -2)
    return r if mode == "r" else QR(completed(q, whole), r)
