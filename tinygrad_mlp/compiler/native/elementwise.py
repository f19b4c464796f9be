"""The native form of each elementwise op and reduction that has one."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.native import elementary, libm, trigonometry
from tinygrad_mlp.compiler.native.ir import BOOL, F32, F64, Value
from tinygrad_mlp.compiler.planning.places import Task

Form = Callable[..., Any]
# On this few entries, the C library beats a trip back to NumPy, which may have vector code.
_C_LIBRARY_UP_TO = 256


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


def _divided(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's `divmod` of integers, and as in NumPy 0 for a divisor of 0."""
    zero = b.test("==", 0)
    negated = b.test("==", -1) & (a.dtype.kind == "i")  # the processor traps on the least integer over -1
    divisor = (zero | negated).select(1, b)
    quotient, rest = a / divisor, a % divisor
    short = rest.test("!=", 0) & ((rest ^ divisor) < 0)
    quotient = zero.select(0, negated.select(-a, short.select(quotient - 1, quotient)))
    return quotient, short.select(rest + divisor, rest)


def _remainder(a: Value, b: Value) -> Value:
    rest = libm.call("fmod", a, b)
    moved = (rest < 0).test("!=", b < 0).select(rest + b, rest)
    return rest.test("==", 0).select(a.like(0).intrinsic("copysign", b), moved)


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
    "trunc": lambda x: x.intrinsic("trunc"),
    "rint": lambda x: x.intrinsic("rint"),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x.intrinsic("fabs"))),
    "remainder": _remainder,
    "isnan": lambda x: x.either_nan(x),
    "isinf": lambda x: x.intrinsic("fabs").test("==", math.inf),
    "isfinite": lambda x: x.intrinsic("fabs") < math.inf,
}
_SERIES: dict[str, Form] = {
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "logaddexp")},
    **{
        name: getattr(trigonometry, name)
        for name in ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2")
    },
}
_FOR_INTEGERS: dict[str, Form] = {
    **_FOR_ANY,
    **_FOR_NUMBERS,
    **_FOR_BITS,
    "right_shift": _shifted_right,
    "floor_divide": lambda a, b: _divided(a, b)[0],
    "remainder": lambda a, b: _divided(a, b)[1],
    "absolute": lambda x: (x < 0).select(-x, x),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
}
_BY_KIND = {
    "f": _FOR_ANY | _FOR_NUMBERS | _FOR_FLOATS | _SERIES,
    "i": _FOR_INTEGERS,
    "u": _FOR_INTEGERS,
    "b": _FOR_ANY | _FOR_BITS | {"add": operator.or_, "multiply": operator.and_},
}
_COMBINED_BY = {"sum": "add", "max": "maximum", "min": "minimum"}
COSTLY = {*_SERIES, *libm.NAMES}


def has_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype in (F32, F64) or dtype.kind in "iub"


def form_of(task: Task) -> Form | None:
    """The function from input Values to the result; for a reduction, the one that combines two."""
    name, dtype = task.op.name, task.args[-1].dtype
    if task.op.kind == "reduce":
        return _BY_KIND[task.out.dtype.kind].get(_COMBINED_BY.get(name, ""))
    if name not in ("where", "checked") and any(arg.dtype != dtype for arg in task.args):
        return None
    if name in libm.NAMES and dtype.kind == "f" and task.out.size <= _C_LIBRARY_UP_TO:
        return functools.partial(libm.call, libm.NAMES[name])
    return _BY_KIND[dtype.kind].get(name)


def identity_of(task: Task) -> Any:
    """The value that a reduction starts from."""
    dtype, least = task.out.dtype, task.op.name == "max"
    if task.op.name == "sum":
        return 0
    if dtype.kind == "f":
        return -math.inf if least else math.inf
    return not least if dtype == BOOL else np.iinfo(dtype).min if least else np.iinfo(dtype).max
