"""Where values live: buffers, and strided places inside them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Op, Shape


@dataclass(eq=False)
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
        return self if self.alias is None else self.alias.home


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
        kept = [i for i, n in enumerate(self.shape) if n != 1]
        return self.picked(kept)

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
        ghost = as_strided(_ORIGIN, self.shape, self.strides, writeable=False)
        if op is ops.getitem_op:
            key = params["key"]
            view = ghost[key if any(part is ... for part in key) else (*key, ...)]
        else:
            try:
                view = ghost.reshape(params["shape"], copy=False)
            except ValueError:
                return None
        return Place(self.buffer, self.offset + address(view) - address(_ORIGIN), view.shape, view.strides)

    def over(self, memory: NDArray[Any]) -> NDArray[Any]:
        """This place as an array, given its buffer's memory."""
        size = memory.itemsize
        return np.ndarray(
            self.shape, memory.dtype, memory, self.offset * size, [s * size for s in self.strides]
        )


_ORIGIN = np.zeros(1, np.uint8)


def address(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def whole(buffer: Buffer, shape: Shape, by_columns: bool = False) -> Place:
    if by_columns:
        return whole(buffer, shape[::-1]).T
    return Place(buffer, 0, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))


@dataclass(eq=False)
class Task:
    """One op, reading places and writing one."""

    op: Op
    args: list[Place]
    out: Place
    params: Mapping[str, Any] = field(default_factory=dict)
    also: Sequence[Place] = ()  # a loop writes some of its `args` too

    @property
    def written(self) -> list[Buffer]:
        return [place.buffer for place in (self.out, *self.also)]

    @property
    def shape(self) -> Shape:
        """What its loops run over."""
        return self.args[0].shape if self.op.kind == "reduce" else self.out.shape

    def operands(self) -> list[Place]:
        """Its inputs as its loops see them, if it is elementwise or a reduction."""
        return [arg.stretched(self.shape).core() for arg in self.args]
