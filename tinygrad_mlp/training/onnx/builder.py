"""Writes ONNX nodes and constants, with each size that depends on the rows computed from the input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.graph.program import Var
from tinygrad_mlp.nn.inputs import Array

ROWS = (37, 41)  # of the two traces: primes, which a model's own sizes seldom are


class Twin(NamedTuple):
    """One value in both traces."""

    first: Var
    second: Var

    @property
    def args(self) -> list["Twin"]:
        return [Twin(*pair) for pair in zip(self.first.args, self.second.args, strict=True)]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [x.shape for x in self]


def not_free(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"This model cannot be exported for any number of rows: {reason}. Write it with ops on whole "
        "arrays, with no loop over the rows and no Python choice that depends on how many there are."
    )


def tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Builder:
    def __init__(self, inputs: dict[Twin, str]) -> None:
        self.names = dict(inputs)
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._rows = ""

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def array(self, values: Any, dtype: Any = None) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype, order="C"), name))
        return name

    def integers(self, values: Any) -> str:
        return self.array(values, np.int64)

    def cast(self, x: str, dtype: Any) -> str:
        return self.node("Cast", x, to=tensor_type(dtype))

    def by_rows(self, both: Sequence[Any], dtype: Any = np.int64) -> str:
        """Numbers that were `both` in the traces, as `a · rows + b`."""
        first, second = (np.array(x, dtype) for x in both)
        if np.array_equal(first, second):
            return self.array(first)
        if not self._rows:
            shape = self.node("Shape", next(iter(self.names.values())))
            self._rows = self.node("Gather", shape, self.integers(0))
        slope = ((second - first) / (ROWS[1] - ROWS[0])).astype(dtype)
        if first.dtype.kind != "f" and not np.array_equal(slope * (ROWS[1] - ROWS[0]), second - first):
            raise not_free("a size in it is not in proportion to the rows")
        grown = self.node("Mul", self.cast(self._rows, dtype), self.array(slope))
        return self.node("Add", grown, self.array(first - slope * ROWS[0], dtype))

    def reshape(self, x: str, shapes: Sequence[Sequence[int]]) -> str:
        return self.node("Reshape", x, self.by_rows(shapes), allowzero=1)

    def expand(self, x: str, shapes: Sequence[Sequence[int]]) -> str:
        return self.node("Expand", x, self.by_rows(shapes))

    def positions(self, x: Twin) -> str:
        """0, 1, 2, ... in the shape of `x`."""
        size = self.node("ReduceProd", self.by_rows(x.shapes), keepdims=0)
        return self.reshape(self.node("Range", self.integers(0), size, self.integers(1)), x.shapes)

    def name(self, x: Twin) -> str:
        if x not in self.names:
            if x.first.constant is None or x.second.constant is None:
                raise not_free("it runs other ops for another number of rows")
            self.names[x] = self._constant(x, *(np.asarray(var.constant, var.dtype) for var in x))
        return self.names[x]

    def _constant(self, x: Twin, first: Array, second: Array) -> str:
        if first.shape == second.shape and np.array_equal(first, second, equal_nan=True):
            return self.array(first)
        if first.ndim == second.ndim == 0:  # such as len(X)
            return self.by_rows([first, second], first.dtype)
        # One row, repeated.
        one = tuple(slice(None if a == b else 1) for a, b in zip(first.shape, second.shape, strict=True))
        if all((values == first[one]).all() for values in (first, second)):
            return self.expand(self.array(first[one]), x.shapes)
        if all(np.array_equal(values.ravel(), np.arange(values.size)) for values in (first, second)):
            return self.cast(self.positions(x), first.dtype)
        raise not_free(f"it makes an array of shape {first.shape} from the number of rows, {ROWS[0]}")
