"""The ONNX form of each op. It gets the builder, the value, and the names of the operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.training.onnx.builder import Builder, Twin, not_free
from tinygrad_mlp.training.onnx.indexing import getitem, scatter, setitem

Form = Callable[..., str]

_SAME = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "power": "Pow",
    "reciprocal": "Reciprocal", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "absolute": "Abs", "sign": "Sign",
    "sin": "Sin", "cos": "Cos", "arcsin": "Asin", "arccos": "Acos", "arctan": "Atan", "tanh": "Tanh",
    "sigmoid": "Sigmoid", "relu": "Relu", "maximum": "Max", "minimum": "Min", "where": "Where",
    "floor": "Floor", "ceil": "Ceil", "rint": "Round", "isnan": "IsNaN", "copy": "Identity",
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual", "matmul": "MatMul", "sparing_matmul": "MatMul",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
    "invert": "BitwiseNot",
}  # fmt: skip
# For results that are bools, on which ONNX has no arithmetic.
_LOGICAL = {
    "logical_and": "And", "bitwise_and": "And", "multiply": "And", "minimum": "And",
    "logical_or": "Or", "bitwise_or": "Or", "add": "Or", "maximum": "Or",
    "logical_xor": "Xor", "bitwise_xor": "Xor", "logical_not": "Not", "invert": "Not",
}  # fmt: skip


def write_op(b: Builder, e: Twin) -> None:
    kind, op = e.first.kind, e.first.op
    if len({(x.kind, len(x.args), len(x.shape)) for x in e}) > 1:
        raise not_free("it runs other ops for another number of rows")
    is_logical = e.first.dtype == bool and kind in _LOGICAL
    if op is None or op.kind == "opaque" or not (is_logical or kind in _SAME or kind in _FORMS):
        raise UnsupportedError(f"The op {kind!r} has no ONNX form, so this model cannot be exported.")
    operands = [b.name(arg) for arg in e.args]
    if is_logical:
        b.names[e] = b.node(_LOGICAL[kind], *(b.cast(x, bool) for x in operands))
    else:
        b.names[e] = b.node(_SAME[kind], *operands) if kind in _SAME else _FORMS[kind](b, e, *operands)


def _reduction(name: str) -> Form:
    def form(b: Builder, e: Twin, x: str) -> str:
        params, dtype = e.first.params, e.first.dtype
        wide = np.dtype(np.int32) if dtype.kind == "b" else dtype
        x = x if e.first.args[0].dtype == wide else b.cast(x, wide)
        out = b.node(
            name, x, b.integers(params["axis"]), keepdims=int(params["keepdims"]), noop_with_empty_axes=1
        )
        return out if wide == dtype else b.cast(out, dtype)

    return form


def _softmax(name: str) -> Form:
    def form(b: Builder, e: Twin, x: str) -> str:
        if len(axes := e.first.params["axis"]) != 1:
            raise UnsupportedError(f"The op {e.first.kind!r} has an ONNX form along one axis only.")
        return b.node(name, x, axis=axes[0])

    return form


def _position_of(name: str) -> Form:
    def form(b: Builder, e: Twin, x: str) -> str:
        axis = e.first.params.get("axis")
        x = b.node("Reshape", x, b.integers([-1])) if axis is None else x
        return b.reshape(b.node(name, x, axis=axis or 0), e.shapes)

    return form


def _argsort(b: Builder, e: Twin, x: str) -> str:
    axis = e.first.params.get("axis", -1)
    b.node("TopK", x, b.by_rows([[shape[axis]] for shape in e.shapes]), axis=axis, largest=0)
    b.nodes[-1].output.append(order := f"order_{len(b.nodes)}")
    return order


def _floor_divide(b: Builder, e: Twin, x: str, y: str) -> str:
    if e.first.dtype.kind == "f":
        return b.node("Floor", b.node("Div", x, y))
    return b.node("Div", b.node("Sub", x, b.node("Mod", x, y)), y)


def _round(b: Builder, e: Twin, x: str) -> str:
    factor = b.array(10.0 ** e.first.params.get("decimals", 0), e.first.dtype)
    return b.node("Div", b.node("Round", b.node("Mul", x, factor)), factor)


_FORMS: dict[str, Any] = {
    "astype": lambda b, e, x: b.cast(x, e.first.dtype),
    "reshape": lambda b, e, x: b.reshape(x, e.shapes),
    "broadcast_to": lambda b, e, x: b.expand(x, e.shapes),
    "transpose": lambda b, e, x: b.node("Transpose", x, perm=e.first.params["axes"]),
    "concatenate": lambda b, e, *pieces: b.node(
        "Concat", *(b.cast(x, e.first.dtype) for x in pieces), axis=e.first.params["axis"]
    ),
    "cumsum": lambda b, e, x: b.node("CumSum", b.cast(x, e.first.dtype), b.integers(e.first.params["axis"])),
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "max": _reduction("ReduceMax"),
    "min": _reduction("ReduceMin"),
    "softmax": _softmax("Softmax"),
    "log_softmax": _softmax("LogSoftmax"),
    "argmax": _position_of("ArgMax"),
    "argmin": _position_of("ArgMin"),
    "argsort": _argsort,
    "floor_divide": _floor_divide,
    "round": _round,
    "getitem": getitem,
    "setitem": setitem,
    "scatter": scatter,
}
