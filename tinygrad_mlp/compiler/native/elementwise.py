"""The native form of each elementwise op and reduction that has one."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.native import elementary
from tinygrad_mlp.compiler.native.ir import BOOL, F32, F64, Value
from tinygrad_mlp.compiler.planning.places import Task

Form = Callable[..., Any]
# On this few entries, the C library one entry at a time beats a trip back to NumPy.
_C_LIBRARY_UP_TO = 16
_C_LIBRARY = {
    "power": "pow", "sin": "sin", "cos": "cos", "tan": "tan", "sinh": "sinh", "cosh": "cosh",
    "arctan": "atan", "arcsin": "asin", "arccos": "acos", "arctan2": "atan2",
    "log2": "log2", "log10": "log10",
}  # fmt: skip


def _extreme(bound: Form) -> Form:
    """NumPy's maximum or minimum, in which a NaN on either side wins."""
    return lambda a, b: b.either_nan(b).select(b, bound(a, b)) if a.dtype.kind == "f" else bound(a, b)


def _test(relation: str) -> Form:
    return lambda a, b: a.test(relation, b)


def _logical(combine: Form) -> Form:
    return lambda *values: combine(*(x.cast(BOOL) for x in values))


def _shifted_right(a: Value, b: Value) -> Value:
    width = 8 * a.dtype.itemsize
    beyond = a >> (width - 1) if a.dtype.kind == "i" else a.like(0)
    return ((b < 0) | (b > width - 1)).select(beyond, a >> b)


def _checked(x: Value, ok: Value) -> Value:
    with x.function.when((~ok).any()):
        x.function.finish(1)
    return x


def _by_lane(name: str, *values: Value) -> Value:
    x = values[0]
    name += "f" * (x.dtype == F32)
    return x.function.pack(
        [x.function.call(name, [v.lane(i) for v in values], x.dtype) for i in range(x.lanes)], x.lanes
    )


_FOR_ANY: dict[str, Form] = {
    "copy": lambda x: x,
    "astype": lambda x: x,  # every result is cast to its place's dtype
    "where": lambda mask, a, b: mask.select(a, b),
    "checked": _checked,
    "equal": _test("=="),
    "not_equal": _test("!="),
    "less": _test("<"),
    "less_equal": _test("<="),
    "greater": _test(">"),
    "greater_equal": _test(">="),
    "maximum": _extreme(Value.at_least),
    "minimum": _extreme(Value.at_most),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
}
_FOR_NUMBERS: dict[str, Form] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_FOR_BITS: dict[str, Form] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}
_FOR_FLOATS: dict[str, Form] = {
    "divide": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "absolute": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x.intrinsic("fabs"))),
    "isnan": lambda x: x.either_nan(x),
    "isinf": lambda x: x.intrinsic("fabs").test("==", math.inf),
    "isfinite": lambda x: x.intrinsic("fabs") < math.inf,
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "tanh": elementary.tanh,
}
_FOR_INTEGERS = _FOR_ANY | _FOR_NUMBERS | _FOR_BITS | {"right_shift": _shifted_right}
_BY_KIND = {
    "f": _FOR_ANY | _FOR_NUMBERS | _FOR_FLOATS,
    "i": _FOR_INTEGERS,
    "u": _FOR_INTEGERS,
    "b": _FOR_ANY | _FOR_BITS,
}
_COMBINED_BY = {"sum": "add", "max": "maximum", "min": "minimum"}
COSTLY = {"exp", "expm1", "log", "log1p", "tanh", *_C_LIBRARY}


def has_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype in (F32, F64) or dtype.kind in "iub"


def form_of(task: Task) -> Form | None:
    """The function from input Values to the result; for a reduction, the one that combines two."""
    name, dtype = task.op.name, task.args[-1].dtype
    if task.op.kind == "reduce":
        return _BY_KIND[task.out.dtype.kind].get(_COMBINED_BY.get(name, ""))
    if name not in ("where", "checked") and any(arg.dtype != dtype for arg in task.args):
        return None
    if name in _C_LIBRARY and dtype.kind == "f" and task.out.size <= _C_LIBRARY_UP_TO:
        return functools.partial(_by_lane, _C_LIBRARY[name])
    return _BY_KIND[dtype.kind].get(name)


def identity_of(task: Task) -> Any:
    """The value that a reduction starts from."""
    dtype, least = task.out.dtype, task.op.name == "max"
    if task.op.name == "sum":
        return 0
    if dtype.kind == "f":
        return -math.inf if least else math.inf
    return not least if dtype == BOOL else np.iinfo(dtype).min if least else np.iinfo(dtype).max
