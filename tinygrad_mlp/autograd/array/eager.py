"""The package's own runner, around which every other is stacked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.array.anomaly import explain_shapes
from tinygrad_mlp.autograd.array.backward import SPARSELY, sparse_adder
from tinygrad_mlp.autograd.convert import as_array, floating, refuse_if_recorded, snapshot
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.runner import Runner
from tinygrad_mlp.autograd.core.tape import Node, Parents, Pull, Walk, walk
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.zeros import sparing_zeros


class Eager(Runner):
    """The core's runner, for data as users hold it, and with the ways by which values reach Python."""

    xp = SPARSELY
    differentiating = False  # whether this is inside a function given to `grad` or its family

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        try:
            return op.forward(*values, **params) if params else op.forward(*values)
        except ValueError as error:
            explain_shapes(op, values, params, error)
            raise

    def walk(self, seeds: Mapping[Node, Value], pull: Pull) -> Walk:
        return walk(seeds, sparing_zeros(pull, seeds), sparse_adder())

    def new(self, data: Any, dtype: Any, requires_grad: bool = False) -> Any:
        if isinstance(data, Tensor):
            refuse_if_recorded(data, "Tensor(x)")
        else:
            data = as_array(data)
        if dtype is None:
            dtype = floating(data.dtype) if requires_grad or data.dtype.kind == "f" else data.dtype
        if isinstance(data, Tensor):
            return data.detach().astype(dtype)._value
        return as_array(np.array(data, dtype, order="C"))

    def constant(self, data: Any, kept: bool) -> Any:
        if type(data) is float or type(data) is int:  # it will adapt to the other operands' dtype
            return data
        return snapshot(as_array(data)) if kept else as_array(data)

    def write(self, x: Tensor, value: Any) -> None:
        writes.store(x, value)

    def expose(self, x: Tensor) -> Any:
        """`x.data`."""
        return writes.expose(x)

    def plain(self, value: Any, copy: bool = False) -> Any:
        """A value as the user gets it when no Tensor is due. With `copy`, it is an array of their own."""
        return np.array(value) if copy else value

    def as_float(self, x: Tensor) -> Any:
        """A scalar as a Python float to compute with, which leaves float32 arrays as they are."""
        return float(x._value)

    def leave(self, x: Tensor, use: str) -> None:
        """The values of `x` are about to go on without their record."""

    def look(self, value: Any, use: str) -> None:
        """Python is about to look at a value, and may act on what it sees."""

    def possibly(self, condition: Any) -> Any:
        """Whether to take the careful way. A runner that stands for other values too must say yes."""
        return condition

    def aside(self, chore: Callable[[], object]) -> None:
        """Do something that changes Python's objects once and for all, and no result."""
        chore()

    def member(self) -> Any:
        """A number that tells the members of a batch apart."""
        return 0

    def suspects(self, values: Sequence[Any]) -> Iterable[Sequence[Any]]:
        """`values` as each member of a batch has them, at least wherever the first is not finite."""
        return [values]

    def scan(self, loop: Any) -> Any:
        return loop.unrolled()

    def show(self, value: Any) -> str:
        return np.array2string(np.asarray(value), separator=", ", prefix="Tensor(")


EAGER = Eager()
