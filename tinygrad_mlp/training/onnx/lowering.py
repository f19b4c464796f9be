"""A function's program in the ops that ONNX has, with the model's weights as constants."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError, UnsupportedError
from tinygrad_mlp.graph.canonical import Canonical
from tinygrad_mlp.graph.program import Output, State, Var, ordered
from tinygrad_mlp.graph.trace import RunEagerly, trace


def _log1p(x: Any) -> Any:
    """`1 + x` is rounded, and the quotient makes up for that."""
    u = 1 + x
    return np.where(u == 1, x, np.log(u) * np.where(u == math.inf, 1, x / (u - 1)))


def _expm1(x: Any) -> Any:
    u = np.exp(x)
    return np.where(u == 1, x, (u - 1) * np.where(abs(x) < 1, x / np.log(u), 1))


def _arcsinh(x: Any) -> Any:
    return np.sign(x) * _log1p(abs(x) * (1 + abs(x) / (1 + _hypot(x, 1))))


def _hypot(a: Any, b: Any) -> Any:
    big = np.maximum(abs(a), abs(b))
    return big * np.sqrt(1 + np.square(np.where(big == 0, 0, np.minimum(abs(a), abs(b)) / big)))


def _checked(x: Any, ok: Any, error: Any) -> Any:
    """ONNX has no errors. But a runtime refuses an index that is out of range, so a bad code becomes one."""
    return np.where(ok, x, np.iinfo(np.int32).max) if x.dtype == np.int64 and ok.shape == x.shape else x


def _without_masks(x: Any, *arrays: Any, key: Any) -> Any:
    """A mask can only be a constant here, as a trace refuses any other."""
    indices = (np.flatnonzero(a._read()) if a.dtype == bool and a.ndim == 1 else a for a in arrays)
    return ops.getitem_op(x, *indices, key=key)


# Ops that ONNX lacks, or that ONNX Runtime lacks in float64, in terms of the others.
_SPELLED: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "hypot": _hypot,
    "exp2": lambda x: 2.0**x,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": lambda a, b: np.maximum(a, b) + ops.softplus(np.where(a == b, 0, -abs(a - b))),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "arcsinh": _arcsinh,
    "arccosh": lambda x: np.log(x + np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "erf": lambda x: 2 * ops.normal_cdf(x * math.sqrt(2)) - 1,
    "trunc": lambda x: np.sign(x) * np.floor(abs(x)),
    "remainder": lambda a, b: a - a // b * b,
    "not_equal": lambda a, b: ~(a == b),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "checked": _checked,
}
_KEPT_WHOLE = ("sigmoid", "relu", "softmax", "log_softmax", "mean")


class _Lowering(Canonical):
    def parts(self, e: Var) -> Callable[..., Any] | None:
        op: Any = e.op
        if op.kind == "opaque" or e.kind in _KEPT_WHOLE:
            return None
        if op is ops.getitem_op and any(x.dtype == bool and len(x.shape) == 1 for x in e.args[1:]):
            return _without_masks
        return _SPELLED.get(e.kind) or op.expand or (op.forward if op.composite else None)


def lowered(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[list[Var], list[Var], list[Var]]:
    """The inputs, the ops in order, and the results."""
    try:
        program = trace(function, inputs)
    except (RunEagerly, TraceError) as error:
        raise UnsupportedError(f"This model cannot be exported as a fixed series of ops: {error}") from error
    if not all(isinstance(x, Output | State) for x in program.results) or not program.results:
        raise UnsupportedError("export needs a model that returns a Tensor, or a tuple of them.")
    results = [x.var if isinstance(x, Output) else x.after for x in program.results]
    needed, lowering = ordered(results), _Lowering()
    for state in program.captured:
        if state.after is not state.before and state.before in needed:
            raise UnsupportedError(
                "This model changes a Tensor that it reads, as a counter or a RandomStream does, even in "
                "eval() mode. An ONNX file would give the first call's result each time."
            )
        lowering.new[state.before] = lowering.constant(state.source.numpy())
    with np.errstate(all="ignore"):
        lowering.run(x for x in needed if x.op is not None and x.constant is None)
    results = [lowering.of(x) for x in results]
    arguments = [state.before for state in program.arguments if state is not None]
    return arguments, [x for x in ordered(results) if x.op is not None and x.constant is None], results
