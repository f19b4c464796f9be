"""`tape(loss)`: the records behind a result, as data and as a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.records import ancestors

_SHOWN_ROWS = 200


@dataclass(frozen=True)
class Record:
    """One op on the tape. `name` is the user's, or `%n` for the nth record; `inputs` are such names."""

    op: str
    name: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Tape(tuple[Record, ...]):
    def __repr__(self) -> str:
        half = _SHOWN_ROWS // 2
        shown = self if len(self) <= _SHOWN_ROWS else self[:half] + self[-half:]
        rows = [("result", "op", "inputs", "shape", "dtype")]
        rows += [(r.name, r.op, ", ".join(r.inputs), str(r.shape), str(r.dtype)) for r in shown]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if len(shown) < len(self):
            lines.insert(half + 1, f"... {len(self) - len(shown)} more records ...")
        return "\n".join(lines)


def tape(loss: Tensor) -> Tape:
    """The records behind `loss`, in execution order.

    >>> import tinygrad_mlp as tm
    >>> w = tm.Tensor([0.5, -1.0], requires_grad=True, name="w")
    >>> tm.tape(tm.sigmoid(2 * w).sum())
    result  op        inputs  shape  dtype
    %1      multiply  2, w    (2,)   float64
    %2      sigmoid   %1      (2,)   float64
    %3      sum       %2      ()     float64
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"tape() takes a Tensor, not {type(loss).__name__}.")
    root = loss._current_node()
    names: dict[Node, str] = {}
    records: list[Record] = []
    for node in ancestors([] if root is None else [root]):
        if node.op is None:
            names[node] = node.name or f"leaf{len(names) - len(records) + 1}"
            continue
        names[node] = node.name or f"%{len(records) + 1}"
        inputs = tuple(_constant(node, i) if p is None else names[p] for i, p in enumerate(node.parents))
        records.append(Record(node.op.name, names[node], inputs, node.shape, node.dtype))
    return Tape(records)


def _constant(node: Node, position: int) -> str:
    if node.inputs is None:
        return "const"
    value = node.inputs[position]
    return f"const{np.shape(value)}" if np.ndim(value) else f"{value:g}"
