"""What a traced function gets in place of an array or a float."""

import functools
import operator as operators
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.array.methods import ArrayMethods
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.errors import TraceError, user_line
from tinygrad_mlp.autograd.ops.links import Link, View, is_array

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_LOGIC = ("and", "or", "xor")
# The operator that each special method stands for.
_OPERATORS = {
    f"__{prefix}{name}__": name
    for prefix in ("", "r", "i")
    for name in (*_ARITHMETIC, *_COMPARISONS, *_LOGIC, "invert", "rshift", "lshift", "round")
}
_PYTHONS = Link()  # marks a truth value as Python's own, which adds up as an integer where NumPy's does not


class StandIn(Tensor):
    """A Tensor where eager code would have a plain value, so that `jit` can return a plain one too.

    What NumPy or Python would compute from stand-ins alone is a stand-in. Its value may be a Python float,
    which then adapts to the dtype of the other operand as the real one would.
    """

    __slots__ = ()

    shape = property(lambda self: np.shape(self._value))
    ndim = property(lambda self: np.ndim(self._value))
    size = property(lambda self: np.size(self._value))
    dtype = property(lambda self: np.result_type(self._value))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` in the user's code sees the type that eager code would have."""
        # SciPy's sparse matrices would hand what they take for an array straight to compiled code.
        return StandIn if _runs_in(sys._getframe(1), "tinygrad_mlp.", "scipy.sparse.") else real_type(self)

    def __getattr__(self, name: str) -> Any:
        """What the real value has, and a Tensor has not."""
        if name.startswith("_") or not hasattr(kind := real_type(self), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if kind is np.ndarray:
            raise TraceError(
                f"jit cannot compile an array's .{name}.\n  {user_line()}\n"
                "Index or reshape the array, as in x.reshape(-1)[i], or do this outside the function."
            )
        return getattr(self._real_value(f".{name}"), name)

    def __copy__(self) -> Any:
        return self.copy("K") if real_type(self) is np.ndarray else self

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __hash__(self) -> int:
        return hash(self._value if real_type(self) is np.ndarray else self.item())

    def __repr__(self) -> str:
        return repr(self._real_value("Making text of it"))

    def __str__(self) -> str:
        return str(self._real_value("Making text of it"))

    def _real_value(self, use: str) -> Any:
        values = self._concrete(use)
        return values.item() if _is_number(self) else values if values.ndim else values[()]

    def detach(self) -> Tensor:
        value = self._read()
        return wrap(mode.runner.as_array(value) if type(value) is float else value)


def stand_in(value: Any) -> StandIn:
    tensor: Any = wrap(value)
    tensor.__class__ = StandIn
    return tensor  # type: ignore[no-any-return]


def real_type(x: Tensor) -> type:
    """The type of the value that eager code would have."""
    if x._link is _PYTHONS:
        return bool
    return np.bool if type(x._value) is np.ndarray and not is_array(x._value) else type(x._value)


def _runs_in(frame: FrameType, *packages: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(packages)


def _is_float(x: Any) -> bool:
    return type(x._value if type(x) is StandIn else x) is float


def _is_weak(x: Any) -> bool:
    return type(x) is StandIn and _is_float(x)


def _is_number(x: Any) -> bool:
    """Whether eager code would have one of Python's own numbers."""
    return (real_type(x) if type(x) is StandIn else type(x)) in (float, int, bool)


def _as_python(name: str, method: Callable[..., Any], numbers: tuple[Any, ...], careful: bool) -> Any:
    """An operator among Python's numbers. Where no op means the same, it needs their values."""
    operator = _OPERATORS[name]
    are_truths = all(type(x) is not int and not _is_float(x) for x in numbers)
    if operator in _COMPARISONS or (operator in _LOGIC and are_truths):
        truth = stand_in(method(*numbers)._value)
        truth._link = _PYTHONS
        return truth
    if operator in _ARITHMETIC and any(map(_is_float, numbers)):
        floats = [mode.runner.as_float(x) if type(x) is StandIn and not _is_float(x) else x for x in numbers]
        divisor = numbers[0 if name.startswith("__r") else -1]
        may_raise = operator == "pow" or (
            operator in ("truediv", "floordiv", "mod") and type(divisor) is StandIn
        )
        if not (careful and may_raise):
            return mode.runner.as_float(method(*floats))
        with np.errstate(all="ignore"):
            result = method(*floats)
        # Python raises, or goes complex, where NumPy gives inf or NaN. A bad index makes such a call eager.
        if np.isfinite(result._value):
            return mode.runner.as_float(result[None][(~np.isfinite(result)).astype(np.intp)])
    values = [x.item() if type(x) is StandIn else x for x in numbers]
    function = round if operator == "round" else getattr(operators, f"__{operator}__")
    return function(*(values[::-1] if name == f"__r{operator}__" else values))


def _in_numpys_order(result: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Lay a new array out as NumPy would, since that decides whether its `ravel()` is a view."""
    if name == "__array_function__":
        function, _, args, kwargs = args[1:]
    else:
        function = getattr(real_type(args[0]), name, None)
    given = [x for x in tree.flatten((args, kwargs))[0] if isinstance(x, Tensor)]
    is_new = type(result) is Tensor and result.ndim and not isinstance(result._link, View)
    if not (is_new and callable(function)) or all(np.asarray(x._value).flags.c_contiguous for x in given):
        return result
    args, kwargs = tree.map_leaves(lambda x: x._read() if isinstance(x, Tensor) else x, (args, kwargs))
    with switched(runner=EAGER), np.errstate(all="ignore"):
        strides = np.abs(function(*args, **kwargs).strides)
    if tuple(strides) == result._value.strides:
        return result
    order = np.argsort(-strides, kind="stable").tolist()
    return ops.transpose(ops.copy(ops.transpose(result, order), "C"), np.argsort(order).tolist())


def _staying_plain(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if name == f"__i{_OPERATORS.get(name)}__" and real_type(args[0]) is not np.ndarray:
            return NotImplemented  # a scalar cannot change, so Python goes on to `x = x + y`
        if name in _OPERATORS and all(map(_is_number, args)):
            return _as_python(name, method, args, careful=not _runs_in(sys._getframe(1), "tinygrad_mlp."))
        if name == "__array_function__" and args[1] not in (np.where, np.clip):
            args = tree.map_leaves(lambda x: stand_in(x.detach()._value) if _is_weak(x) else x, args)
        result = method(*args, **kwargs)
        if any(type(x) is Tensor for x in tree.flatten((args, kwargs))[0]):
            return result
        if name == "__array_function__" or not name.startswith("__"):
            result = _in_numpys_order(result, name, args, kwargs)
        for x in tree.flatten(result)[0]:
            if type(x) is Tensor:
                x.__class__ = StandIn
        return result

    return call


for _name, _member in vars(ArrayMethods).items():
    if _name in ("T", "mT"):
        setattr(StandIn, _name, property(_staying_plain(_name, _member.fget)))
    elif callable(_member) and _name not in ("__hash__", "__len__"):
        setattr(StandIn, _name, _staying_plain(_name, _member))
