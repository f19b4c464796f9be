"""Squares of `abs`, `hypot` and `norm`. Each has a corner at 0, and its square has none.

A second derivative through the corner would be refused, so the square is taken as `Σ x²`.
"""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor, apply, wrap
from tinygrad_mlp.autograd.ops.arithmetic import multiply, power, square
from tinygrad_mlp.autograd.ops.corners import absolute, hypot
from tinygrad_mlp.autograd.ops.norms import norm_op
from tinygrad_mlp.autograd.ops.primitives import add
from tinygrad_mlp.autograd.ops.reductions import sum_op

_NUMBERS = (int, float)
_SQUARES: dict[Any, Any] = {
    absolute: square,
    hypot: lambda a, b: add(a * a, b * b),
    norm_op: lambda x, **params: sum_op(square(x), **params),
}


def _without_corner(result: Tensor, base: Tensor) -> Tensor:
    """`result`, which is the square of `base`, in a form that has its true derivatives."""
    node = result._node and result._node.parents[0]
    if node is None or node.op not in _SQUARES or node.released or not mode.runner.differentiating:
        return result
    if not mode.runner.possibly(not np.all(base._read())):
        return result
    pairs = zip(node.inputs or (), node.parents, strict=True)
    operands = [mode.runner.plain(x) if type(x) in _NUMBERS else wrap(x, parent) for x, parent in pairs]
    return _SQUARES[node.op](*operands, **node.params)  # type: ignore[no-any-return]


def raised(a: Any, b: Any) -> Tensor:
    """`np.power`."""
    result = apply(power, a, b)
    return _without_corner(result, a) if type(b) in _NUMBERS and b == 2 else result


def to_the(a: Any, b: Any) -> Tensor:
    """`a ** b`, which NumPy hands to `square` if it can. Only for a mask does that show: it gives int8."""
    if type(b) is not int or b != 2:
        return raised(a, b)
    if a._node is None and a.dtype.kind == "b" and a.ndim:
        return apply(square, a)
    return _without_corner(apply(power, a, b), a)


def times(a: Any, b: Any) -> Tensor:
    """`a * b`."""
    result = apply(multiply, a, b)
    return _without_corner(result, a) if a is b else result


def squared(x: Any) -> Tensor:
    """`x²`."""
    return _without_corner(apply(square, x), x)
