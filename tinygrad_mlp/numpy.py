"""NumPy, whose `array`, `asarray`, `zeros`, `full`, `r_` and their like also take Tensors.

NumPy hands most of its functions over to a Tensor by itself. It cannot where the Tensor sits in a list, or
is written into an array later. Import this module in its place, and such code stays on the tape:

>>> import tinygrad_mlp as tm
>>> import tinygrad_mlp.numpy as np
>>> def f(x):
...     out = np.zeros(2)
...     out[0] = x[0] * x[1]
...     return np.sum(out + np.array([x[0], 1.0]))
>>> tm.grad(f)(np.array([2.0, 3.0]))
array([4., 2.])

Inside a function that is being differentiated, a new array of floats is a Tensor, so that it can be filled.
Anywhere else it is NumPy's own, as is every other name here.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array.dispatch import UFUNCS
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.table import FUNCTIONS

_JOINING = ("concatenate", "stack", "vstack", "hstack", "dstack", "column_stack")


def _holds_tensors(x: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree.flatten(x)[0])


def _joined(x: Any) -> Any:
    """A list with Tensors in it, at any depth, as one Tensor. Anything else as it is."""
    return ops.stack(map(_joined, x)) if isinstance(x, list | tuple) and _holds_tensors(x) else x


def _fillable(x: Any) -> Any:
    wanted = mode.runner.differentiating and type(x) is numpy.ndarray and x.dtype.kind == "f"
    return Tensor(x) if wanted else x


def _making(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: _fillable(function(*args, **kwargs)))


zeros, ones, empty = _making(numpy.zeros), _making(numpy.ones), _making(numpy.empty)
zeros_like, ones_like = _making(numpy.zeros_like), _making(numpy.ones_like)
empty_like, eye, identity = _making(numpy.empty_like), _making(numpy.eye), _making(numpy.identity)
copy = _making(numpy.copy)


def array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, **options: Any) -> Any:
    """`np.array`, also of a Tensor or of lists that hold some."""
    x = _joined(object)
    if not isinstance(x, Tensor):
        made = numpy.array(x, dtype, copy=copy, ndmin=ndmin, **options)
        return _fillable(made) if copy or isinstance(x, list | tuple) else made
    x = x if dtype is None or x.dtype == dtype else x.astype(dtype)
    x = x.copy(options.get("order") or "K") if copy else x
    return x.reshape((1,) * (ndmin - x.ndim) + x.shape) if ndmin > x.ndim else x


def _converting(function: Callable[..., Any], ndmin: int = 0) -> Callable[..., Any]:
    @functools.wraps(function)
    def convert(a: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
        if _holds_tensors(a):
            return array(a, dtype, copy=options.get("copy"), ndmin=ndmin)
        return function(a, dtype, *args, **options)

    return convert


asarray, asanyarray = _converting(numpy.asarray), _converting(numpy.asanyarray)
ascontiguousarray = _converting(numpy.ascontiguousarray, ndmin=1)


def full(shape: Any, fill_value: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    """`np.full`, whose value may be a Tensor."""
    if _holds_tensors(fill_value):
        return array(numpy.broadcast_to(_joined(fill_value), shape), dtype, order="C")
    return _fillable(numpy.full(shape, fill_value, dtype, *args, **options))


def full_like(a: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    """`np.full_like`, whose value may be a Tensor."""
    if _holds_tensors(fill_value):
        return full(options.get("shape", numpy.shape(a)), fill_value, dtype or asarray(a).dtype)
    return _fillable(numpy.full_like(a, fill_value, dtype, **options))


class _Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, original: Any, join: Callable[..., Any]) -> None:
        self._original, self._join = original, join

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not _holds_tensors(items):
            return self._original[key]
        if isinstance(items[0], str):
            raise TypeError("r_ and c_ take no string together with Tensors. Use np.concatenate.")
        pieces = [numpy.r_[x] if isinstance(x, slice) else array(x, copy=None, ndmin=1) for x in items]
        return self._join(pieces)


r_ = _Joiner(numpy.r_, numpy.concatenate)
c_ = _Joiner(
    numpy.c_, lambda pieces: numpy.concatenate([x[:, None] if x.ndim == 1 else x for x in pieces], axis=-1)
)


class _TakingLists:
    """One of NumPy's functions, for which `[a, b]` may hold Tensors, as in `np.sum([a, b])`."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if function.__name__ in _JOINING and args and isinstance(args[0], list | tuple):
            return function(list(map(_joined, args[0])), *args[1:], **kwargs)
        return function(*map(_joined, args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return __getattr__, (self.__wrapped__.__name__,)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


@functools.cache
def __getattr__(name: str) -> Any:
    if name == "__path__":  # this is no package: write np.linalg, or import numpy.linalg
        raise AttributeError(name)
    found = getattr(numpy, name)
    recorded = callable(found) and (
        found in FUNCTIONS or (isinstance(found, numpy.ufunc) and found.__name__ in UFUNCS)
    )
    return _TakingLists(found) if recorded and name not in ("shape", "ndim", "size") else found


def __dir__() -> list[str]:
    return dir(numpy)
