"""Writes that look like NumPy's, on a tape whose values never change.

A write gives a Tensor a new value and leaves the old one to the records that saw it. A write to a view goes
to its root. And once `x.data` has handed out a Tensor's own array, the user may write to that at any time.
"""

import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.convert import as_tensor, snapshot
from tinygrad_mlp.autograd.core.errors import ShapeError, TapeError
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.keys import full_key
from tinygrad_mlp.autograd.ops.links import Link, View, move_to


class _Writable(Link):
    """The Tensor's array may be written to in place, so the tape gets a copy while anybody holds it."""

    def read(self, x: Tensor) -> Any:
        if is_held(x):
            return snapshot(x._value)
        x._link = None
        return x._value


OPEN = _Writable()  # by the user
OWNED = _Writable()  # by compiled code, which it promises that the user does not


class _Holder:
    __slots__ = ("_value",)
    _value: Any


def _references(holder: Any) -> int:
    return sys.getrefcount(holder._value)


_probe = _Holder()
_probe._value = np.empty(1)
_ALONE = _references(_probe)  # what this interpreter counts for an array that only its Tensor holds


def is_held(x: Tensor) -> bool:
    """Whether anything but `x` refers to its array."""
    return _references(x) > _ALONE


def open_up(x: Tensor) -> NDArray[Any]:
    """Give `x` a C-ordered array that no record shares, and return it for writing."""
    shareable, x._link = not isinstance(x._link, _Writable), OPEN
    if shareable and (
        is_held(x)
        or type(x._value) is not np.ndarray
        or x._value.base is not None
        or not x._value.flags.carray
    ):
        x._value = np.array(x._value, order="C")
    return x._value  # type: ignore[no-any-return]


def expose(x: Tensor) -> NDArray[Any]:
    """`x.data`."""
    link = x._link
    if x.is_leaf and not isinstance(link, View):
        return open_up(x)
    if x.is_leaf and link.root.is_leaf:
        memory = open_up(link.root)
        cut: NDArray[Any] = link.cut(memory)
        if np.may_share_memory(cut, memory):
            return cut
    # A write here would change the value and leave its gradient as it was.
    values: NDArray[Any] = np.asarray(x._read()).view()
    values.flags.writeable = False
    return values


def assign(x: Tensor, values: Any) -> None:
    """Make `values`, which have the shape of `x`, its contents and its place on the tape."""
    new = as_tensor(values)
    if new.shape != x.shape:
        raise ShapeError(f"A result of shape {new.shape} cannot be written into a Tensor of shape {x.shape}.")
    if new.dtype != x.dtype:
        if not np.can_cast(new.dtype, x.dtype, "same_kind"):
            raise TypeError(
                f"{new.dtype} values cannot be written into a {x.dtype} Tensor. Make it a float one."
            )
        new = new.astype(x.dtype)
    link = x._link
    if isinstance(link, View):
        _assign_through(link, new)
        return
    if mode.recording and x._node is not None and x._node.op is None:
        raise TapeError(
            "A leaf that requires a gradient cannot be changed while recording. "
            "Update it inside `with no_grad():` or through .data, or work on x.copy()."
        )
    if not mode.recording and not x.is_leaf:
        raise TapeError(
            "Changing a recorded result without recording would leave its gradient wrong. "
            "Write to the Tensor itself, outside no_grad(), or work on x.detach()."
        )
    value = new._read()
    node = new._node if mode.recording else x._node
    mode.runner.write(x, value)
    move_to(x, node)


def store(x: Tensor, value: Any) -> None:
    """Replace the values of `x` by `value`, which nobody else will write to."""
    if x._link is OWNED or (x._link is OPEN and is_held(x)):
        x._value[...] = value
    else:
        x._value, x._link = laid_out_like(x._value, np.asarray(value)), None


def laid_out_like(old: Any, new: NDArray[Any]) -> NDArray[Any]:
    """A write keeps the order in memory, which decides whether a later reshape is a view."""
    if np.ndim(old) == 0 or new.strides == old.strides or not new.size:
        return new
    kept: NDArray[Any] = np.empty_like(old)
    if kept.strides != old.strides and all(old.strides):  # it has gaps, or runs backward
        low, high = byte_bounds(old)
        offset = old.__array_interface__["data"][0] - low
        kept = np.ndarray(old.shape, old.dtype, np.empty(high - low, np.uint8), offset, old.strides)
    kept[...] = new
    return kept


def _assign_through(link: View, new: Tensor) -> None:
    root = link.root
    steps = link.steps()
    if any(step.op is ops.broadcast_op for step in steps):
        raise ValueError("A broadcast Tensor is read-only, as in NumPy. Write to its copy().")
    if steps[0].op is ops.copy_op and mode.recording:  # a runner's `x.data`, which is off the tape
        with switched(recording=False):
            return _assign_through(link, new)
    if mode.recording and not link.recording and (root.requires_grad or new.requires_grad):
        raise TapeError("This view was made under no_grad(), so a write through it cannot be recorded.")
    steps = [step for step in steps if step.op is not ops.copy_op]
    if not steps:
        updated = new
    elif len(steps) == 1 and link.op is ops.getitem_op:
        updated = ops.updated(root, full_key(link.params["key"], link.indices), new)
    else:
        positions: Any = np.arange(root.size).reshape(root.shape)
        positions = link.cut(as_tensor(positions) if any(step.indices for step in steps) else positions)
        updated = ops.updated(root.reshape(-1), positions, new).reshape(root.shape)
    assign(root, updated)
