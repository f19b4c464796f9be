"""The C library's mathematics, one entry at a time."""

import functools
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.native.ir import F32, Function, Value

NAMES = {
    **{name: name for name in ("hypot", "cbrt", "exp2", "log2", "log10", "sinh", "cosh", "erf", "erfc")},
    **{f"arc{name}": f"a{name}" for name in ("sinh", "cosh", "tanh")},
    "power": "pow",
}


def call(name: str, *values: Value) -> Value:
    x = values[0]
    function, name = x.function, name + "f" * (x.dtype == F32)
    if x.lanes == 1:
        return function.call(name, values, x.dtype)
    room = function.local(len(values) * x.lanes, x.dtype)
    for i, value in enumerate(values):
        room.at(i * x.lanes).store(value)
    function.call(_each(name, x.dtype, len(values)), [room, x.lanes])
    return room.load(x.lanes)


@functools.cache
def _each(name: str, dtype: np.dtype[Any], operands: int) -> Function:
    """`(rows, length)`: there is a row for each operand, and the results replace the first."""
    function = Function(dtype, None)
    rows, length = function.args

    def entry(i: Value) -> None:
        rows.at(i).store(
            function.call(name, [rows.at(length * k + i).load() for k in range(operands)], dtype)
        )

    function.loop(0, length, entry)
    return function.finish()
