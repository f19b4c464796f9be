"""What makes a Tensor read like an ndarray: operators, methods and NumPy's protocols."""

import dis
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd import dispatch, ops, tensor, writes
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.mode import mode

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.tensor import Tensor

Method = Callable[..., "Tensor"]
_NOT_AN_ARRAY = (
    "Write a @ x for a.dot(x), np.stack for np.array([...]), and np.zeros_like(x) for an array to fill; "
    "wrap other code in custom_op. "
)


def _method(name: str) -> Method:
    """A method that calls the function of this name in `ops`, looked up late as `ops` needs Tensor first."""

    def method(self: "Tensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(ops, name)(self, *args, **kwargs)

    method.__doc__ = f"`{name}` of this Tensor."
    return method


def _numpy_method(function: Callable[..., Any]) -> Method:
    """A method with the arguments of NumPy's function of the same name."""

    def method(self: "Tensor", *args: Any, **kwargs: Any) -> Any:
        return dispatch.function(function, (self, *args), kwargs)

    method.__doc__ = f"`np.{function.__name__}` of this Tensor."
    return method


def _operators(name: str) -> tuple[Method, Method, Method]:
    """`x + y`, `y + x` and `x += y`, for one op."""

    def forward(self: "Tensor", other: Any) -> "Tensor":
        return tensor.apply(getattr(ops, name), self, other)

    def reflected(self: "Tensor", other: Any) -> "Tensor":
        return tensor.apply(getattr(ops, name), other, self)

    return forward, reflected, _in_place(name)


def _in_place(name: str) -> Method:
    def method(self: "Tensor", other: Any) -> "Tensor":
        result: Tensor = getattr(ops, name)(self, other)
        # NumPy's scalars are immutable: after `total = loss; total += penalty`, `loss` is as it was.
        if not isinstance(self._value, np.ndarray) and not (self.is_leaf and self.requires_grad):
            return result
        writes.assign(self, result)
        return self

    return method


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: "Tensor", other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return dispatch.without_gradient(tensor.apply(getattr(ops, name), self, other))

    return method


def _called_by_assignment() -> bool:
    """Whether the method that asks was called by a statement of the form `a[i] = b`."""
    caller = sys._getframe(2)
    return dis.opname[caller.f_code.co_code[caller.f_lasti]] == "STORE_SUBSCR"


class ArrayMethods:
    __slots__ = ()
    __pandas_priority__ = 5000  # `frame * x` is ours to record
    _value: Any

    @property
    def _tensor(self) -> "Tensor":
        return cast("Tensor", self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype  # type: ignore[no-any-return]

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
    def real(self) -> "Tensor":
        return self._tensor

    @property
    def T(self) -> "Tensor":
        return ops.transpose(self)

    @property
    def mT(self) -> "Tensor":
        return ops.swapaxes(self, -1, -2)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __rmul__, __imul__ = _operators("multiply")[1:]
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __rpow__, __ipow__ = _operators("power")[1:]
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __imatmul__ = _in_place("matmul")
    __neg__ = _method("negative")
    __pos__ = conj = _method("positive")
    __abs__ = _method("absolute")
    __invert__ = _method("invert")
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __hash__ = object.__hash__

    def __mul__(self, other: Any) -> "Tensor":
        return ops.times(self, other) if other is self else tensor.apply(ops.multiply, self, other)

    def __pow__(self, other: Any) -> "Tensor":
        return ops.raised(self, other)

    def __divmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __round__(self, ndigits: int | None = None) -> Any:
        return int(self.round()) if ndigits is None else self.round(ndigits)

    def __matmul__(self, other: Any) -> "Tensor":
        return ops.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return ops.matmul(other, self)

    def __getitem__(self, key: Any) -> "Tensor":
        return ops.getitem(self, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        # Compiled code that moves a row within this Tensor is `shuffle`. It swaps as if rows were copies.
        moves_row = type(key) is int and mode.trace is None and writes.share_root(values, self._tensor)
        if moves_row and not _called_by_assignment():
            raise UnsupportedError(
                "NumPy's shuffle would overwrite rows of a Tensor. Write x = x[rng.permutation(len(x))]."
            )
        writes.assign(self._tensor, ops.updated(self._tensor, key, values))

    def fill(self, value: Any) -> None:
        self[...] = value

    def reshape(self, *shape: Any, order: str = "C") -> "Tensor":
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> "Tensor":
        return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> "Tensor":
        return ops.copy(self, order)

    def flatten(self, order: str = "C") -> "Tensor":
        return ops.copy(ops.ravel(self, order))

    def sort(self, axis: int = -1, kind: str | None = None) -> None:
        self[...] = ops.sort(self, axis)

    def tolist(self) -> Any:
        self._tensor._refuse_inside_grad(".tolist()")
        return self._tensor._concrete(".tolist()").tolist()

    sum, mean, prod = _numpy_method(np.sum), _numpy_method(np.mean), _numpy_method(np.prod)
    max, min = _numpy_method(np.max), _numpy_method(np.min)
    var, std = _numpy_method(np.var), _numpy_method(np.std)
    cumsum, cumprod = _numpy_method(np.cumsum), _numpy_method(np.cumprod)
    dot, trace, diagonal = _numpy_method(np.dot), _numpy_method(np.trace), _numpy_method(np.diagonal)
    ravel, squeeze, swapaxes = _numpy_method(np.ravel), _numpy_method(np.squeeze), _numpy_method(np.swapaxes)
    repeat, take = _numpy_method(np.repeat), _numpy_method(np.take)
    clip, round = _numpy_method(np.clip), _numpy_method(np.round)
    astype = _numpy_method(np.astype)
    argmax, argmin, argsort = _numpy_method(np.argmax), _numpy_method(np.argmin), _numpy_method(np.argsort)
    any, all, nonzero = _numpy_method(np.any), _numpy_method(np.all), _numpy_method(np.nonzero)

    add = _method("add")
    subtract = _method("subtract")
    multiply = _method("multiply")
    divide = _method("divide")
    power = _method("raised")
    matmul = _method("matmul")
    negative = _method("negative")
    abs = _method("abs")
    square = _method("squared")
    sqrt = _method("sqrt")
    exp = _method("exp")
    expm1 = _method("expm1")
    log = _method("log")
    log1p = _method("log1p")
    log2 = _method("log2")
    log10 = _method("log10")
    sin = _method("sin")
    cos = _method("cos")
    tan = _method("tan")
    sinh = _method("sinh")
    cosh = _method("cosh")
    tanh = _method("tanh")
    maximum = _method("maximum")
    minimum = _method("minimum")
    sigmoid = _method("sigmoid")
    log_sigmoid = _method("log_sigmoid")
    softmax = _method("softmax")
    log_softmax = _method("log_softmax")
    logsumexp = _method("logsumexp")
    relu = _method("relu")
    leaky_relu = _method("leaky_relu")
    elu = _method("elu")
    gelu = _method("gelu")
    silu = _method("silu")
    softplus = _method("softplus")
    norm = _method("norm")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.function(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        self._tensor._refuse_if_recorded("Converting to a NumPy array", _NOT_AN_ARRAY)
        if copy is False:
            raise ValueError("A Tensor becomes an array only by copying. Its own array is x.data.")
        array = np.array(self._tensor._concrete("Converting to a NumPy array"), dtype)
        # np.asarray promises shared memory. A write to this copy would be lost, so it is refused.
        array.flags.writeable = bool(copy)
        return array

    def __float__(self) -> float:
        if _called_by_assignment():  # array[i] = x
            self._tensor._refuse_if_recorded("Storing in a NumPy array", _NOT_AN_ARRAY)
        return float(self._tensor.item())

    def __int__(self) -> int:
        return int(self._tensor._concrete("int()").item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(
                f"Only one integer can stand as an index, not {self.dtype} of shape {self.shape}."
            )
        return int(self._tensor._concrete("Using it as a Python integer"))

    def __bool__(self) -> bool:
        return bool(self._tensor._concrete("A Python condition"))

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __format__(self, spec: str) -> str:
        return format(self._tensor._concrete("Formatting"), spec) if spec else str(self)

    def __repr__(self) -> str:
        x = self._tensor
        if mode.trace is not None:
            return f"Tensor(<traced>, shape={x.shape}, dtype={x.dtype})"
        parts = [np.array2string(np.asarray(x._read()), separator=", ", prefix="Tensor(")]
        if x.dtype == np.float32:
            parts.append("dtype=float32")
        if x._node is not None:
            parts.append("requires_grad=True" if x._node.op is None else f"op={x._node.op.name}")
        if x.name is not None:
            parts.append(f"name={x.name!r}")
        return f"Tensor({', '.join(parts)})"
