"""A batch of matrices, whose members a kernel goes through by number."""

import math
from typing import Any

from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.compiler.native.ir import Index, Pointer
from tinygrad_mlp.compiler.planning.places import Place


def matrix(place: Place) -> Place:
    """The first member."""
    return place.picked([-2, -1])


def unravelled(number: Any, shape: Shape) -> list[Index]:
    """The index of the entry with this number, in C order."""
    index = []
    for axis, size in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        part = 0 if size == 1 else number if inner == 1 else number // inner
        index.append(part % size if size > 1 and math.prod(shape[:axis]) > 1 else part)
    return index


def member(start: Pointer, place: Place, index: list[Index], axes: int = 2) -> Pointer:
    """Where a member begins, if it is the last `axes` of `place`. The other axes broadcast."""
    own = range(len(place.shape) - axes)
    for axis, i in zip(reversed(own), reversed(index), strict=False):
        start = start.at(i, place.strides[axis] if place.shape[axis] > 1 else 0)
    return start
