"""Ops whose results change in steps, and so carry no gradient: comparisons, bits, rounding, positions."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import POSITIVE, Op
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.ops.batching import along_axes
from tinygrad_mlp.autograd.ops.table import implements

equal = Op("equal", np.equal)
not_equal = Op("not_equal", np.not_equal)
less = Op("less", np.less)
less_equal = Op("less_equal", np.less_equal)
greater = Op("greater", np.greater)
greater_equal = Op("greater_equal", np.greater_equal)
isnan = Op("isnan", np.isnan)
isinf = Op("isinf", np.isinf)
isfinite = Op("isfinite", np.isfinite)
logical_and = Op("logical_and", np.logical_and)
logical_or = Op("logical_or", np.logical_or)
logical_xor = Op("logical_xor", np.logical_xor)
logical_not = Op("logical_not", np.logical_not)
bitwise_and = Op("bitwise_and", np.bitwise_and)
bitwise_or = Op("bitwise_or", np.bitwise_or)
bitwise_xor = Op("bitwise_xor", np.bitwise_xor)
invert = Op("invert", np.invert)
right_shift = Op("right_shift", np.right_shift)

sign = Op("sign", np.sign)
floor = Op("floor", np.floor)
ceil = Op("ceil", np.ceil)
trunc = Op("trunc", np.trunc)
rint = Op("rint", np.rint)
floor_divide = Op("floor_divide", np.floor_divide, domain=POSITIVE)
heaviside = Op("heaviside", np.heaviside)
round_op = Op("round", np.round)

argmax_op = Op("argmax", np.argmax, kind="other", batch=along_axes)
argmin_op = Op("argmin", np.argmin, kind="other", batch=along_axes)
argsort_op = Op("argsort", np.argsort, kind="other", batch=along_axes)


@implements(np.round, np.around)
def round(a: Any, decimals: int = 0) -> Tensor:
    return round_op(a, decimals=decimals)


@implements(np.argmax)
def argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return argmax_op(a, axis=axis, keepdims=keepdims)


@implements(np.argmin)
def argmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return argmin_op(a, axis=axis, keepdims=keepdims)


@implements(np.argsort)
def argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return argsort_op(a, axis=axis, kind=kind, stable=stable)


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: DTypeLike | None = None, *, shape: Any = None) -> Tensor:
    """A Tensor, so that recorded values can be written into it."""
    like = as_tensor(a)
    zeros = np.zeros_like(like._value, dtype, shape=shape)  # NumPy chooses the order in memory
    filled = wrap(mode.runner.constant(zeros, True))
    filled[...] = fill_value
    return filled


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: DTypeLike | None = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Any, dtype: DTypeLike | None = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, shape=shape)
