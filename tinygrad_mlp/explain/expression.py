"""Formulas as data: what the ops' own rules compute, before it is written as NumPy or LaTeX."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.op import Op, Shape


@dataclass(eq=False, repr=False)
class Expr:
    """`op` applied to `args`. Without an op it is a constant if it has a value, and otherwise a variable."""

    op: Op | None
    args: tuple["Expr", ...]
    params: Mapping[str, Any]
    shape: Shape
    dtype: np.dtype[Any]
    value: Any = None  # known only where no variable affects it
    finite: bool = True  # False if it is known to hold a NaN or an infinity, or liable to
    name: str | None = None  # of a captured Tensor

    @property
    def kind(self) -> str:
        return "" if self.op is None else self.op.name

    @property
    def is_number(self) -> bool:
        return self.value is not None and not self.shape

    def equals(self, number: float) -> bool:
        return self.is_number and bool(self.value == number)


def constant(value: Any) -> Expr:
    array = np.asarray(value)
    return Expr(None, (), {}, array.shape, array.dtype, value, bool(np.isfinite(array).all()))


def variable(like: Any) -> Expr:
    expr = constant(like)
    expr.value = None
    return expr


def reduction(op: Op, x: Expr) -> Expr:
    """`op` over all the entries of `x`."""
    return Expr(op, (x,), {"axis": tuple(range(len(x.shape))), "keepdims": False}, (), np.dtype(float))


def ordered(roots: Iterable[Expr], given: Container[Expr] = ()) -> list[Expr]:
    """The roots and what they are made of, each after its parts, without looking inside the `given` ones."""
    done: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        parts = [] if stack[-1] in given or stack[-1] in done else stack[-1].args
        missing = [part for part in reversed(parts) if part not in done]
        if missing:
            stack += missing
        else:
            done[stack.pop()] = None
    return list(done)
