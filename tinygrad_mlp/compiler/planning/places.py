"""Where values live: buffers, and strided places inside them."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Op, Shape


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory: the array at `position` in each call, a constant, or else room for a temporary."""

    size: int
    dtype: np.dtype[Any]
    position: int | None = None
    constant: bool = False
    array: NDArray[Any] | None = None  # flat; a temporary gets one when memory is planned
    alias: "Buffer | None" = None  # the buffer whose memory it was planned into

    @property
    def temporary(self) -> bool:
        return self.position is None and not self.constant

    @property
    def home(self) -> "Buffer":
        buffer = self
        while buffer.alias is not None:
            buffer = buffer.alias
        return buffer


class Place(NamedTuple):
    """An array inside a buffer. Offset and strides count elements."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Place":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def number(self) -> Any:
        """Its value if it is the same constant everywhere, else None."""
        buffer = self.buffer
        return buffer.array[0] if buffer.constant and buffer.size == 1 and buffer.array is not None else None

    @property
    def dense(self) -> bool:
        """Whether it is one unbroken run of memory, by rows or by columns."""
        core = self.core()
        return any(core.strides == whole(core.buffer, core.shape, flag).strides for flag in (False, True))

    def flat(self) -> "Place":
        """The run of memory of a dense place."""
        return self._replace(shape=(self.size,), strides=(1,))

    def core(self) -> "Place":
        """Without its axes of length 1. Places with equal cores hold the same entries in the same order."""
        return self.picked([i for i, n in enumerate(self.shape) if n != 1]) if 1 in self.shape else self

    def picked(self, axes: Sequence[int]) -> "Place":
        shape, strides = self.shape, self.strides
        return Place(
            self.buffer, self.offset, tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes])
        )

    def stretched(self, shape: Shape) -> "Place":
        if shape == self.shape:
            return self
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return Place(self.buffer, self.offset, shape, (0,) * (len(shape) - len(own)) + tuple(own))

    def viewed(self, op: Op, params: Mapping[str, Any]) -> "Place | None":
        """The result of a view op, or None if it needs a copy. NumPy works it out, reading nothing."""
        if op is ops.transpose_op:
            return self.picked(params["axes"])
        if op is ops.broadcast_op:
            return self.stretched(params["shape"])
        if op is ops.getitem_op:  # before Python 3.12 a slice has no hash
            key = tuple((x.start, x.stop, x.step) if type(x) is slice else x for x in params["key"])
            offset, shape, strides = _part(self.shape, self.strides, key)
            return Place(self.buffer, self.offset + offset, shape, strides)
        layout = _reshaped(self.shape, self.strides, tuple(params["shape"]))
        return layout and Place(self.buffer, self.offset, *layout)

    def over(self, memory: NDArray[Any]) -> NDArray[Any]:
        """This place as an array, given its buffer's memory."""
        size = memory.itemsize
        return np.ndarray(
            self.shape, memory.dtype, memory, self.offset * size, [s * size for s in self.strides]
        )


_ORIGIN = np.zeros(1, np.uint8)


@functools.lru_cache(1024)
def _part(shape: Shape, strides: Shape, key: tuple[Any, ...]) -> tuple[int, Shape, Shape]:
    key = tuple(slice(*x) if type(x) is tuple else x for x in key)
    view = as_strided(_ORIGIN, shape, strides, writeable=False)[key if ... in key else (*key, ...)]
    return address(view) - address(_ORIGIN), view.shape, view.strides


@functools.lru_cache(1024)
def _reshaped(shape: Shape, strides: Shape, wanted: Shape) -> tuple[Shape, Shape] | None:
    try:
        view = as_strided(_ORIGIN, shape, strides, writeable=False).reshape(wanted, copy=False)
    except ValueError:
        return None
    return view.shape, view.strides


def address(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def whole(buffer: Buffer, shape: Shape, by_columns: bool = False) -> Place:
    if by_columns:
        return whole(buffer, shape[::-1]).T
    return Place(buffer, 0, shape, _row_strides(shape))


@functools.lru_cache(1024)
def _row_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


@functools.cache
def padding(dtype: np.dtype[Any]) -> Place:
    """The zero around the gradient of a slice. Eager code does not add it, so compiled code need not."""
    return whole(Buffer(1, dtype, constant=True, array=np.zeros(1, dtype)), ())


@dataclass(eq=False, slots=True)
class Task:
    """One op, reading places and writing one."""

    op: Op
    args: list[Place]
    out: Place
    params: Mapping[str, Any] = field(default_factory=dict)
    also: Sequence[Place] = ()  # a loop writes some of its `args` too

    @property
    def written(self) -> list[Buffer]:
        return [self.out.buffer, *(place.buffer for place in self.also)] if self.also else [self.out.buffer]

    @property
    def shape(self) -> Shape:
        """What its loops run over."""
        return self.args[0].shape if self.op.kind == "reduce" else self.out.shape

    def operands(self) -> list[Place]:
        """Its inputs as its loops see them, if it is elementwise or a reduction."""
        shape = self.shape
        return [arg.stretched(shape).core() for arg in self.args]
