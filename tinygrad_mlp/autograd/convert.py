"""Users' data as arrays that the tape can trust."""

import functools
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.errors import UnsupportedError

_NUMPYS_OWN = np.ndarray.__array_ufunc__
# Below this, copying again is cheaper than finding an earlier copy.
_SHARED_FROM_BYTES = 1 << 14
_copies: "weakref.WeakValueDictionary[object, NDArray[Any]]" = weakref.WeakValueDictionary()
# An optimiser calls `grad` on the same data again and again. Where BLAS's threads have the last copy in their
# caches, comparing is up to three times as quick as copying over it. So a few copies outlive their tapes.
_KEPT_BYTES = range(1 << 20, 32 << 20)
_kept: deque[tuple[Any, NDArray[Any]]] = deque(maxlen=4)


def as_array(data: Any) -> NDArray[Any]:
    """`data` as a plain array of real numbers, copied only if it has to be."""
    if type(data) is not np.ndarray:
        if isinstance(data, np.ndarray) and hasattr(data, "mask"):
            raise UnsupportedError(
                "A masked array would lose its mask. Use .filled(), or np.where with the mask."
            )
        if hasattr(data, "tocoo"):
            raise UnsupportedError("A sparse matrix can only multiply a Tensor with @. Else call toarray().")
        data = np.asarray(data)
    if data.dtype.kind in "fiub":
        return data if data.dtype.isnative else data.astype(data.dtype.newbyteorder())  # type: ignore[no-any-return]
    # A DataFrame with mixed numeric columns arrives as objects.
    if data.dtype.kind == "O" and all(
        isinstance(x, int | float | np.integer | np.floating | np.bool) for x in data.flat
    ):
        return np.array(data.tolist())
    found = (
        type(data.flat[0]).__name__ if data.dtype.kind == "O" and data.size == 1 else f"dtype {data.dtype}"
    )
    raise UnsupportedError(
        f"Tensors work on dense arrays of real numbers, and got {found}. Convert it first."
    )


def floating(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which values of `dtype` are differentiated."""
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def same_bytes(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Equality that tells 0.0 from -0.0 and finds NaN equal to itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes < _SHARED_FROM_BYTES or a.dtype.kind not in "fiub" or a.itemsize > 8:
        return a.tobytes() == b.tobytes()
    bits = f"u{a.itemsize}"
    a, b = a.view(bits), b.view(bits)
    return bool(a.item(0) == b.item(0) and (a == b).all())


def snapshot(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that nobody writes to. A large array that is used again, unchanged, gets the same copy."""
    if array.nbytes < _SHARED_FROM_BYTES:
        return array.copy("K")
    key = array.__array_interface__["data"], array.shape, array.strides
    copy = _copies.get(key)
    if copy is None or not same_bytes(copy, array):
        copy = _copies[key] = array.copy("K")
        copy.flags.writeable = False
        if mode.runner.differentiating and array.nbytes in _KEPT_BYTES:
            owner = array.base if isinstance(array.base, np.ndarray) else array
            _kept.append((weakref.ref(owner, lambda _: _kept.clear()), copy))
    return copy


def as_tensor(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data
    if type(data) is np.ndarray and data.dtype.char in "fdlq?" and data.dtype.isnative:
        return wrap(
            mode.runner.constant(data, True)
        )  # a large constant that is used again gets the same copy
    return Tensor(data)


def refuse_if_recorded(x: Tensor, use: str, instead: str = "") -> None:
    if mode.recording and x.requires_grad:
        raise TapeError(
            f"{use} would take a recorded Tensor off the tape and lose its gradient. {instead}"
            "To treat it as a constant, call detach() first."
        )


def is_foreign(x: Any) -> bool:
    """Whether this operand is not ours to convert, so that it gets its turn (NEP 13)."""
    return _is_foreign_type(x.__class__)


@functools.lru_cache(maxsize=256)
def _is_foreign_type(kind: type) -> bool:
    if issubclass(kind, Tensor) or hasattr(kind, "to_numpy") or hasattr(kind, "tocoo"):  # tables, sparse data
        return False
    if getattr(kind, "__array_ufunc__", _NUMPYS_OWN) is not _NUMPYS_OWN:
        return True
    is_data = hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")
    return not (is_data or issubclass(kind, int | float | complex | Sequence))
