"""NumPy's indexing, for reading and for writing."""

import math
import operator
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import ShapeError, TapeError
from tinygrad_mlp.autograd.core.op import Op, Shape, Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.ops.keys import ARRAY, Key, full_key, picking, scattering, writing
from tinygrad_mlp.autograd.ops.links import view
from tinygrad_mlp.autograd.ops.odds import linked_view, moved
from tinygrad_mlp.autograd.ops.selection import where_op
from tinygrad_mlp.autograd.quick import needs_doubles

_MOST_COPIED = 2 << 30
_PLAIN = (int, type(None))


def add_at(total: Any, g: Any, *arrays: Any, key: Key) -> None:
    if not arrays:
        total[key] += g
    elif total.size <= 4 * g.size and needs_doubles(total.dtype, max(index.size for index in arrays)):
        wide = total.astype(np.float64)
        np.add.at(wide, full_key(key, arrays), g.astype(np.float64))
        total[...] = wide
    else:
        np.add.at(total, full_key(key, arrays), g)  # the same position may come up twice


def _scatter(g: Any, *arrays: Any, key: Key, shape: Shape) -> Any:
    total = np.zeros(shape, g.dtype)
    if arrays:
        add_at(total, g, *arrays, key=key)
    else:
        total[key] = g
    return total


def _setitem(x: Any, values: Any, *arrays: Any, key: Key) -> Any:
    out = np.array(x)
    out[full_key(key, arrays)] = values
    return out


def _written(xp: Any, g: Value, out: Value, x: Value, values: Value, *arrays: Value, key: Key) -> Value:
    share = xp.getitem(g, *arrays, key=key)
    if all(index.dtype == bool for index in arrays):
        return share
    # Of several writes to one position only the last survives. Writing their numbers shows which.
    numbers = np.arange(share.size).reshape(share.shape)
    survivors = xp.getitem(xp.setitem(np.zeros(g.shape, int), numbers, *arrays, key=key), *arrays, key=key)
    return xp.gate(survivors == numbers, share)


getitem_op = Op(
    "getitem",
    lambda x, *arrays, key: x[full_key(key, arrays) if arrays else key],
    [lambda xp, g, out, x, *arrays, key: xp.scatter(g, *arrays, key=key, shape=x.shape)],
    kind="view",
    batch=picking,
    selects=True,
    keeps_zeros=True,
)
scatter = Op(
    "scatter",
    _scatter,
    [lambda xp, g, out, x, *arrays, key, shape: xp.getitem(g, *arrays, key=key)],
    kind="other",
    batch=scattering,
    keeps_zeros=True,
)
setitem_op = Op(
    "setitem",
    _setitem,
    [lambda xp, g, out, x, values, *arrays, key: xp.setitem(g, 0, *arrays, key=key), _written],
    kind="other",
    batch=writing,
    selects=True,
    keeps_zeros=True,
    explain=lambda x, values, *arrays, key: (
        f"Values of shape {values} do not fit the part of {x} being written."
    ),
)


def _bound(n: Any) -> int | None:
    return None if n is None else operator.index(n)


def _parse(index: Any) -> tuple[Key, list[Tensor]]:
    key: list[Any] = []
    arrays = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, slice):
            key.append(slice(_bound(part.start), _bound(part.stop), _bound(part.step)))
        elif part is None or part is ... or isinstance(part, int):
            key.append(part)
        elif isinstance(part, np.integer):
            key.append(int(part))
        else:
            array = as_tensor(part)
            if array.dtype.kind == "f" and array.size:
                raise IndexError(f"An index must hold integers or booleans, not {array.dtype}.")
            key.append(ARRAY)
            arrays.append(array.detach().astype(np.intp) if array.dtype.kind == "f" else array)
    return tuple(key), arrays


def _require_fixed_size(arrays: list[Tensor]) -> None:
    for array in arrays:
        if array.dtype == bool:
            array._concrete("A boolean-mask index")


def getitem(x: Any, index: Any) -> Tensor:
    """`x[index]`."""
    x = x if type(x) is Tensor else as_tensor(x)
    if type(index) is int or (
        type(index) is slice
        and type(index.start) in _PLAIN
        and type(index.stop) in _PLAIN
        and index.step is None
    ):
        return (view if x._link is None else linked_view)(getitem_op, x, key=(index,))
    key, arrays = _parse(index)
    if not arrays and bool not in map(type, key):
        return (view if x._link is None else linked_view)(getitem_op, x, key=key)
    _require_fixed_size(arrays)
    return moved(getitem_op, x, *arrays, key=key)


def added_at(x: Tensor, index: Any, values: Any) -> Tensor:
    """What `x` would hold after `np.add.at(x, index, values)`."""
    key, arrays = _parse(index)
    terms = as_tensor(values)
    whole = x.dtype.kind in "iu" and terms.dtype.kind != "f"
    terms = terms.astype(x.dtype if whole else np.promote_types(x.dtype, terms.dtype), copy=False)
    spread = np.broadcast_to(terms, getitem(x.detach(), index).shape)
    return x + apply(scatter, spread, *arrays, key=key, shape=x.shape)


def updated(x: Tensor, index: Any, values: Any) -> Tensor:
    """What `x` would hold after `x[index] = values`."""
    key, arrays = _parse(index)
    new = values if type(values) in (int, float) else as_tensor(values)
    if x.dtype.kind != "f" and isinstance(new, Tensor) and new.requires_grad and mode.recording:
        raise TypeError(f"Writing into a {x.dtype} Tensor would drop the gradient. Make it a float one.")
    if key == (ARRAY,) and arrays[0].dtype == bool and not np.ndim(new) and arrays[0].shape == x.shape:
        return where_op(arrays[0], as_tensor(new).astype(x.dtype), x)  # of fixed size, so it compiles
    _require_fixed_size(arrays)
    if isinstance(new, Tensor) and new.ndim and new.shape[0] == 1:
        # NumPy lets the values have more axes than their place, if those have length 1.
        place = np.broadcast_to(False, x.shape)[full_key(key, tuple(a._read() for a in arrays))]
        if new.ndim > place.ndim:
            if any(n != 1 for n in new.shape[: new.ndim - place.ndim]):
                raise ShapeError(f"Values of shape {new.shape} do not fit a place of shape {place.shape}.")
            new = new.reshape(new.shape[new.ndim - place.ndim :])
    result = apply(setitem_op, x, new, *arrays, key=key)
    if result._node is not None:
        result._node = _Write(result._node)
    return result


class _Write(Node):
    """An item assignment's record. It counts the bytes that its run of writes to one array has saved."""

    __slots__ = ("copied",)

    def __init__(self, node: Node) -> None:
        super().__init__(node.op, node.inputs, node.params, node.parents, node.out)
        self.line = node.line
        size = math.prod(self.shape) * self.dtype.itemsize
        self.copied: int = getattr(node.parents[0], "copied", 0) + size
        if self.copied > max(_MOST_COPIED, 64 * size):
            raise TapeError(
                f"Each recorded write keeps a copy of the whole {self.shape} array, and these have passed "
                f"{_MOST_COPIED >> 30} GB. Collect the pieces in a list, and np.stack them once."
            )
