"""The flat program that a trace leaves: values, and the ops between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd.op import Op, Shape


@dataclass(eq=False, slots=True)
class Var:
    """A value: a constant, the result of `op`, or else an array that the caller passes in."""

    shape: Shape
    dtype: np.dtype[Any]
    op: Op | None = None
    args: tuple["Var", ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    constant: NDArray[Any] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_number(self, number: float) -> bool:
        """Whether it is a constant with this value everywhere."""
        c = self.constant
        return c is not None and c.size > 0 and not any(c.strides) and bool(c.flat[0] == number)


@dataclass
class Program:
    """Computes `values` in order, then writes the second of each pair in `stores` into the first.

    `arrays` are what a call passes, all C-ordered: the inputs, and the destinations of the stores.
    Those in `fresh` hold nothing of value until the call has succeeded.
    """

    arrays: list[Var]
    values: list[Var]
    stores: list[tuple[Var, Var]]
    fresh: set[Var]
    fixed: dict[int, NDArray[Any]] = field(default_factory=dict)  # by position, those that every call passes
