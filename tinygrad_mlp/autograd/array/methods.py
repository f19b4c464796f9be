"""What makes a Tensor read like an ndarray: operators, methods and NumPy's protocols."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array import callers, dispatch, writes
from tinygrad_mlp.autograd.convert import is_foreign
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops.links import View, root_of

Method = Callable[..., Tensor]
_USUAL = frozenset({Tensor, float, int, np.ndarray})


def _method(function: Method) -> Method:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__doc__ = (function.__doc__ or "").partition("\n")[0]
    return method


def _numpy_method(function: Callable[..., Any]) -> Method:
    """A method with the arguments of NumPy's function of the same name."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return dispatch.function(function, (self, *args), kwargs)

    method.__doc__ = f"`np.{function.__name__}` of this Tensor."
    return method


def _defer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    """Leave `a + b` to a foreign operand, as an ndarray would."""
    other = b if isinstance(a, Tensor) else a
    return NotImplemented if getattr(other, "__array_ufunc__", None) is None else ufunc(a, b)


def _operators(ufunc: np.ufunc, function: Any = None) -> tuple[Method, Method, Method]:
    """`x + y`, `y + x` and `x += y`."""
    ours = function or dispatch.UFUNCS[ufunc.__name__]
    run = partial(apply, ours) if isinstance(ours, Op) else ours

    def forward(self: Tensor, other: Any) -> Any:
        if type(other) in _USUAL or not is_foreign(other):
            return run(self, other)
        return _defer(ufunc, self, other)

    def reflected(self: Tensor, other: Any) -> Any:
        if type(other) in _USUAL or not is_foreign(other):
            return run(other, self)
        return _defer(ufunc, other, self)

    return forward, reflected, _in_place(ufunc, forward)


def _in_place(ufunc: np.ufunc, forward: Method) -> Method:
    def method(self: Tensor, other: Any) -> Any:
        if type(other) not in _USUAL and is_foreign(other):
            return ufunc(self, other, out=(self,))
        result = forward(self, other)
        # NumPy's scalars are immutable: after `total = loss; total += penalty`, `loss` is as it was.
        if not isinstance(self._value, np.ndarray) and not (self.is_leaf and self.requires_grad):
            return result
        writes.assign(self, result)
        return self

    return method


def _comparison(ufunc: np.ufunc) -> Callable[..., Any]:
    op: Any = dispatch.UFUNCS[ufunc.__name__]

    def method(self: Tensor, other: Any) -> Any:
        if type(other) in _USUAL or not (isinstance(other, str) or is_foreign(other)):
            return dispatch.without_gradient(apply(op, self, other))
        return _defer(ufunc, self, other)

    return method


def _times(a: Any, b: Any) -> Tensor:
    if type(a) is np.matrix or type(b) is np.matrix:
        raise UnsupportedError("For np.matrix, * is a matrix product. Use @, or np.asarray it first.")
    return ops.times(a, b) if a is b else apply(ops.multiply, a, b)


class ArrayMethods(Tensor):
    """The package copies these onto Tensor."""

    __slots__ = ()
    __pandas_priority__ = 5000  # `frame * x` is ours to record

    @property
    def ndim(self) -> int:
        return self._value.ndim  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return self._value.size  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        return self._value.nbytes  # type: ignore[no-any-return]

    @property
    def real(self) -> Tensor:
        return self

    @property
    def T(self) -> Tensor:
        return ops.transpose(self)

    @property
    def mT(self) -> Tensor:
        return ops.swapaxes(self, -1, -2)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __isub__ = _operators(np.subtract, ops.subtract)[::2]
    __rsub__ = _operators(np.subtract)[1]  # which knows `1 - p`
    __mul__, __rmul__, __imul__ = _operators(np.multiply, _times)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power, ops.to_the)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __neg__ = ops.negated
    __pos__ = conj = _method(ops.positive)
    __abs__ = _method(ops.absolute)
    __invert__ = _method(ops.invert)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __hash__ = object.__hash__

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __round__(self, ndigits: int | None = None) -> Any:
        return int(self.round()) if ndigits is None else self.round(ndigits)

    def __getitem__(self, key: Any) -> Tensor:
        return ops.getitem(self, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        # Compiled code that moves a row within this Tensor is `shuffle`. It swaps as if rows were copies.
        is_row = (
            type(key) is int and type(self) is Tensor and isinstance(getattr(values, "_link", None), View)
        )
        if is_row and root_of(values) is root_of(self) and not callers.is_assigning(sys._getframe(1)):
            raise UnsupportedError(
                "NumPy's shuffle would overwrite rows of a Tensor. Write x = x[rng.permutation(len(x))]."
            )
        writes.assign(self, ops.updated(self, key, values))

    def fill(self, value: Any) -> None:
        self[...] = value

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: Any) -> Tensor:
        return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> Tensor:
        return ops.copy(self, order)

    def flatten(self, order: str = "C") -> Tensor:
        return ops.copy(ops.ravel(self, order))

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Tensor:
        if casting != "unsafe":
            np.empty(0, self.dtype).astype(dtype, casting=casting)  # NumPy judges the cast
        cast = ops.astype(self, dtype, copy)
        return cast if order == "K" else ops.copy(cast, order)

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        self[...] = ops.sort(self, axis)

    sum, mean, prod = _numpy_method(np.sum), _numpy_method(np.mean), _numpy_method(np.prod)
    max, min = _numpy_method(np.max), _numpy_method(np.min)
    var, std = _numpy_method(np.var), _numpy_method(np.std)
    cumsum, cumprod = _numpy_method(np.cumsum), _numpy_method(np.cumprod)
    dot, trace, diagonal = _numpy_method(np.dot), _numpy_method(np.trace), _numpy_method(np.diagonal)
    ravel, squeeze, swapaxes = _numpy_method(np.ravel), _numpy_method(np.squeeze), _numpy_method(np.swapaxes)
    repeat, take = _numpy_method(np.repeat), _numpy_method(np.take)
    clip, round = _numpy_method(np.clip), _numpy_method(np.round)
    argmax, argmin, argsort = _numpy_method(np.argmax), _numpy_method(np.argmin), _numpy_method(np.argsort)
    any, all, nonzero = _numpy_method(np.any), _numpy_method(np.all), _numpy_method(np.nonzero)

    add = _method(ops.add)
    subtract = _method(ops.minus)
    multiply = _method(ops.multiply)
    divide = _method(ops.divide)
    power = _method(ops.raised)
    matmul = _method(ops.matmul)
    negative = _method(ops.negated)
    abs = _method(ops.abs)
    square = _method(ops.squared)
    sqrt = _method(ops.sqrt)
    exp = _method(ops.exp)
    expm1 = _method(ops.expm1)
    log = _method(ops.log)
    log1p = _method(ops.log1p)
    log2 = _method(ops.log2)
    log10 = _method(ops.log10)
    sin = _method(ops.sin)
    cos = _method(ops.cos)
    tan = _method(ops.tan)
    sinh = _method(ops.sinh)
    cosh = _method(ops.cosh)
    tanh = _method(ops.tanh)
    maximum = _method(ops.maximum)
    minimum = _method(ops.minimum)
    sigmoid = _method(ops.sigmoid)
    log_sigmoid = _method(ops.log_sigmoid)
    softmax = _method(ops.softmax)
    log_softmax = _method(ops.log_softmax)
    logsumexp = _method(ops.logsumexp)
    relu = _method(ops.relu)
    leaky_relu = _method(ops.leaky_relu)
    elu = _method(ops.elu)
    gelu = _method(ops.gelu)
    silu = _method(ops.silu)
    softplus = _method(ops.softplus)
    norm = _method(ops.norm)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if kwargs or len(inputs) > 1:
            for x in inputs + kwargs.get("out", ()):
                if type(x) not in _USUAL and hasattr(x, "__array_ufunc__") and is_foreign(x):
                    return NotImplemented
        return dispatch.ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if len(types) > 1 and not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
            return NotImplemented
        return dispatch.function(function, args, kwargs)

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))
