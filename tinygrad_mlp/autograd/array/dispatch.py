"""NumPy's functions, called on Tensors: each is recorded, answered without a gradient, or refused by name."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.op import REGISTRY
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops.table import FUNCTIONS

# Ufuncs that are spelled with other ops, which would each promote integers in their own way.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "fabs": ops.absolute, "conjugate": ops.positive, "deg2rad": ops.deg2rad, "radians": ops.deg2rad,
    "rad2deg": ops.rad2deg, "degrees": ops.rad2deg, "vecdot": ops.vecdot,
    "expit": ops.sigmoid, "log_expit": ops.log_sigmoid, "xlogy": ops.xlogy, "ndtr": ops.normal_cdf,
    "logit": ops.logit, "xlog1py": ops.xlog1py, "entr": ops.entr, "rel_entr": ops.rel_entr,
    "logaddexp2": ops.logaddexp2,
}  # fmt: skip
UFUNCS: dict[str, Callable[..., Any]] = {
    op.name: op for op in REGISTRY if isinstance(getattr(np, op.name, None), np.ufunc)
} | _COMPOSED | {
    "log": ops.log, "log1p": ops.log1p, "log2": ops.log2, "log10": ops.log10, "matmul": ops.matmul,
    "subtract": ops.minus, "negative": ops.negated, "positive": ops.positive, "power": ops.raised,
    "multiply": ops.times, "square": ops.squared, "fmax": ops.fmax, "fmin": ops.fmin,
    "matvec": ops.matvec, "vecmat": ops.vecmat,
    "erf": ops.erf, "erfc": ops.erfc, "erfinv": ops.erfinv, "ndtri": ops.ndtri, "log_ndtr": ops.log_ndtr,
    "gammaln": ops.gammaln, "gamma": ops.gamma, "psi": ops.psi, "betaln": ops.betaln,
    "i0": ops.i0, "i1": ops.i1,
}  # fmt: skip

# These give NumPy's own masks, counts and indices rather than Tensors.
GRADIENT_FREE = frozenset({
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite",
    "logical_and", "logical_or", "logical_xor", "logical_not",
    "any", "all", "count_nonzero", "argmax", "argmin", "argsort", "nanargmax", "nanargmin", "searchsorted",
})  # fmt: skip

# Their results do not vary smoothly with the input, so running them on the values loses nothing.
_INSPECTING = """allclose isclose array_equal array_equiv nonzero flatnonzero argwhere searchsorted
    digitize isin argpartition lexsort isneginf isposinf signbit matrix_rank
    array2string array_str array_repr may_share_memory shares_memory""".split()  # noqa: SIM905
_SHAPE_ONLY = """result_type can_cast iscomplexobj isrealobj
    tril_indices_from triu_indices_from diag_indices_from""".split()  # noqa: SIM905
_DEFAULTS = {"where": True, "dtype": None, "subok": True, "order": "K", "casting": "same_kind"}
_ALONG_AN_AXIS: dict[str, Callable[..., Any]] = {
    "add.reduce": np.sum,
    "multiply.reduce": np.prod,
    "maximum.reduce": np.max,
    "minimum.reduce": np.min,
    "logaddexp.reduce": lambda x, **kwargs: ops.logsumexp(*_promoted(np.exp, (x,)), **kwargs),
    "add.accumulate": np.cumsum,
    "multiply.accumulate": np.cumprod,
}


def without_gradient(result: Tensor) -> Any:
    """A mask or an index as NumPy itself would return it."""
    return mode.runner.plain(result._value)


def _promoted(function: np.ufunc, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands in the dtype of the ufunc's result."""
    given = [x if type(x) in (int, float) else as_tensor(x) for x in inputs]
    if all(x.dtype.char in "fd" for x in given if isinstance(x, Tensor)):
        return tuple(given)
    dtype = function(*(np.empty((0, 0), x.dtype) if isinstance(x, Tensor) else x for x in given)).dtype
    return tuple(x.astype(dtype, copy=False) if isinstance(x, Tensor) else x for x in given)


def ufunc(function: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    ours = UFUNCS.get(name)
    if ours is not None and method == "__call__" and not kwargs:
        result = ours(*(_promoted(function, inputs) if name in _COMPOSED else inputs))
        return without_gradient(result) if name in GRADIENT_FREE else result
    if idle := [key for key, value in kwargs.items() if _DEFAULTS.get(key, _DEFAULTS) is value]:
        return ufunc(function, method, inputs, {key: kwargs[key] for key in kwargs.keys() - idle})
    if "out" in kwargs and function.nout == 1:
        (target,) = kwargs.pop("out")
        unsafe = kwargs.get("casting") == "unsafe" and kwargs.pop("casting")
        if method != "__call__" or "where" not in kwargs:
            result = ufunc(function, method, inputs, kwargs)
            result = result.astype(target.dtype) if unsafe else result
            return _write_out(name, target, _spread(result, target) if method == "__call__" else result)
        mask = kwargs.pop("where")
        with np.errstate(all="ignore"):  # the entries left out are usually those that would warn
            return _write_out(name, target, ops.where(mask, ufunc(function, method, inputs, kwargs), target))
    if ours is not None and method == "__call__" and kwargs.keys() == {"dtype"}:
        return ufunc(function, method, tuple(ops.astype(x, kwargs["dtype"]) for x in inputs), {})
    if ours is not None and method == "outer" and not kwargs:
        a, b = map(as_tensor, inputs)
        return ufunc(function, "__call__", (a.reshape(a.shape + (1,) * b.ndim), b), {})
    label = name if method == "__call__" else f"{name}.{method}"
    if label in _ALONG_AN_AXIS:
        return _ALONG_AN_AXIS[label](*inputs, **{"axis": 0, **kwargs})
    if label == "add.at" and isinstance(inputs[0], Tensor):
        return writes.assign(inputs[0], ops.added_at(*inputs))
    return _on_values(getattr(function, method), label + _listed(kwargs), inputs, kwargs)


def function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ours = FUNCTIONS.get(function)
    name = function.__name__
    if ours is None:
        if name in _SHAPE_ONLY:
            return function(*tree.map_leaves(_blank, args), **tree.map_leaves(_blank, kwargs))
        return _on_values(function, name, args, kwargs)
    positional, accepted = _parameters(ours)
    if kwargs or len(args) > positional:
        if len(args) > positional:
            names = _argument_names(function)[positional : len(args)]
            args, kwargs = args[:positional], dict(zip(names, args[positional:], strict=True)) | kwargs
        target = kwargs.pop("out", None)
        unknown = {key: value for key, value in kwargs.items() if accepted and key not in accepted}
        if unknown:
            result = _on_values(function, name + _listed(unknown), args, kwargs)
            return result if target is None else _write_out(name, target, result)
        if target is not None:
            result = ours(*args, **kwargs)
            return _write_out(name, target, _spread(result, target) if name == "clip" else result)
    result = ours(*args, **kwargs)
    return without_gradient(result) if name in GRADIENT_FREE else result


@cache
def _parameters(ours: Callable[..., Any]) -> tuple[int, frozenset[str]]:
    """How many arguments it takes by position, which are NumPy's first ones, and the names of all.

    One that passes any keyword on has no names.
    """
    spec = inspect.getfullargspec(ours)
    names = frozenset(() if spec.varkw else spec.args + spec.kwonlyargs)
    return sys.maxsize if spec.varargs else len(spec.args), names


@cache
def _argument_names(function: Callable[..., Any]) -> list[str]:
    if function in (np.dot, np.concatenate):  # written in C, so older NumPy gives no signature
        return ["", "", "out"]
    return list(inspect.signature(function).parameters)


def _listed(kwargs: dict[str, Any]) -> str:
    return " with " + ", ".join(f"{key}=" for key in kwargs) if kwargs else ""


def _blank(x: Any) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x


def _spread(result: Any, target: Any) -> Any:
    """A ufunc broadcasts its operands to the shape of `out=`."""
    return result if result.shape == target.shape else np.broadcast_to(result, target.shape).copy()


def _write_out(name: str, target: Any, result: Any) -> Any:
    if isinstance(target, Tensor):
        writes.assign(target, result)
    elif isinstance(result, Tensor) and result.requires_grad:
        raise TapeError(
            f"{name} cannot write a recorded result into a NumPy array, as `array += x` asks. "
            "Write `array = array + x`, or start from np.zeros_like(x), which is a Tensor."
        )
    else:
        values = result._concrete("Writing into a NumPy array") if isinstance(result, Tensor) else result
        np.copyto(target, values)
    return target


def _on_values(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let NumPy run a function that we do not record, provided that no gradient is lost."""

    def values(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if mode.recording and x.requires_grad and name.split()[0] not in _INSPECTING:
            raise UnsupportedError(
                f"{name} cannot be recorded. Spell it with supported functions, give it a derivative "
                "with custom_op, or pass x.detach() if no gradient should flow through it."
            )
        array = x._concrete(f"{name}, which is not an op,").copy()
        array.flags.writeable = False  # a function that writes to its argument must not seem to succeed
        return array

    if name.endswith(".at") and isinstance(args[0], Tensor):  # ufunc.at ignores the read-only flag
        raise UnsupportedError(f"{name} cannot write to a Tensor. Assign to x[index], or see custom_op.")
    return function(*tree.map_leaves(values, tuple(args)), **tree.map_leaves(values, kwargs))
