"""Writes that look like NumPy's, on a tape whose values never change.

A write gives a Tensor a new value and leaves the old one to the records that saw it. Two things need more,
and `Tensor._link` marks them:

- `OPEN`: the user may hold the Tensor's own array, and write to it at any time. `OWNED` is the same for
  compiled code, and promises it that the user does not.
- a `View`: NumPy would share memory with another array, so a write to either must show in both.
"""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops, tensor
from tinygrad_mlp.autograd.convert import snapshot
from tinygrad_mlp.autograd.errors import ShapeError, TapeError
from tinygrad_mlp.autograd.mode import mode, switched

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.op import Op
    from tinygrad_mlp.autograd.tensor import Tensor

OPEN = object()
OWNED = object()


@dataclass(slots=True)
class View:
    """How a Tensor is cut from `root`: the steps of `before`, then `op`."""

    root: "Tensor"
    before: "View | None"
    op: "Op"
    params: dict[str, Any]
    recording: bool
    seen: Any  # the root's value and node when the view last followed it
    seen_node: Any

    def steps(self) -> list["View"]:
        chain = [self]
        while chain[-1].before is not None:
            chain.append(chain[-1].before)
        return chain[::-1]

    def cut(self, array: NDArray[Any]) -> NDArray[Any]:
        for step in self.steps():
            array = step.op.forward(array, **step.params)
        return array


def moved(op: "Op", x: "Tensor", *indices: "Tensor", **params: Any) -> "Tensor":
    """Apply an op that only moves entries. Probabilities take their logarithms along, for `log(P[i, y])`."""
    result = tensor.apply(op, x, *indices, **params)
    logs = x._log
    if logs is not None:
        fixed = [index.detach() for index in indices]
        result._log = lambda: tensor.apply(op, logs(), *fixed, **params)
    return result


def view(op: "Op", x: "Tensor", *, even_if_copied: bool = False, **params: Any) -> "Tensor":
    """Apply `op`, and tie the result to `x` where NumPy would have them share memory."""
    result = tensor.apply(op, x, **params) if x._log is None else moved(op, x, **params)
    if op is not ops.broadcast_op and not (type(result._value) is type(x._value) is np.ndarray):
        return result  # a scalar shares nothing, though its broadcast is read-only like any other
    source = x._read()
    may_copy = op is ops.reshape_op and not (even_if_copied or source.flags.c_contiguous)
    if may_copy and not np.may_share_memory(result._value, source):
        return result
    link = x._link
    if isinstance(link, View):
        recording = link.recording and mode.recording
        result._link = View(link.root, link, op, params, recording, link.seen, link.seen_node)
    else:
        result._link = View(x, None, op, params, mode.recording, source, x._node)
    return result


def share_root(part: Any, x: "Tensor") -> bool:
    """Whether `part` is a view of `x`, or of what `x` is a view of."""
    link = part._link if isinstance(part, tensor.Tensor) else None
    return isinstance(link, View) and link.root is (x._link.root if isinstance(x._link, View) else x)


class _Holder:
    __slots__ = ("_value",)
    _value: Any


def _references(holder: Any) -> int:
    return sys.getrefcount(holder._value)


_probe = _Holder()
_probe._value = np.empty(1)
_ALONE = _references(_probe)  # what this interpreter counts for an array that only its Tensor holds


def is_held(x: "Tensor") -> bool:
    """Whether anything but `x` refers to its array."""
    return _references(x) > _ALONE


def read(x: "Tensor") -> Any:
    """The current value of `x`, as an array that will never change."""
    link = x._link
    if isinstance(link, View):
        root = link.root
        value = root._value if root._link is None and mode.trace is None else read(root)
        if value is not link.seen or root._node is not link.seen_node:
            with switched(recording=link.recording):
                fresh = tensor.wrap(value, root._node)
                for step in link.steps():
                    fresh = tensor.apply(step.op, fresh, **step.params)
            _rebind(x, fresh._value, fresh._node)
            link.seen, link.seen_node = value, root._node
    elif mode.trace is not None:
        return mode.trace.read(x)
    elif link is not None:
        if is_held(x):
            return snapshot(x._value)
        x._link = None
    return x._value


def open_up(x: "Tensor") -> NDArray[Any]:
    """Give `x` a C-ordered array that no record shares, and return it for writing."""
    shareable, x._link, x._log = x._link is None, OPEN, None
    if shareable and (
        is_held(x)
        or type(x._value) is not np.ndarray
        or x._value.base is not None
        or not x._value.flags.carray
    ):
        x._value = np.array(x._value, order="C")
    return x._value  # type: ignore[no-any-return]


def expose(x: "Tensor") -> NDArray[Any]:
    """`x.data`."""
    if mode.trace is not None:
        return mode.trace.expose(x)  # type: ignore[no-any-return]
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


def assign(x: "Tensor", values: Any) -> None:
    """Make `values`, which have the shape of `x`, its contents and its place on the tape."""
    new = tensor.as_tensor(values)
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
    store(x, value)
    _rebind(x, x._value, node)


def store(x: "Tensor", value: Any) -> None:
    """Replace the values of `x`, which is no view, by `value`, which nobody else will write to."""
    if mode.trace is not None:
        mode.trace.before_write(x)
        x._value, x._link = mode.trace.as_array(value), None
    elif x._link is OWNED or (x._link is OPEN and is_held(x)):
        x._value[...] = value
    else:
        x._value, x._link = _laid_out_like(x._value, np.asarray(value)), None
    x._log = None


def _laid_out_like(old: Any, new: NDArray[Any]) -> NDArray[Any]:
    """A write keeps the order in memory, which decides whether a later reshape is a view."""
    if new.strides == old.strides:
        return new
    kept: NDArray[Any] = np.empty_like(old)
    kept[...] = new
    return kept


def _rebind(x: "Tensor", value: Any, node: Any) -> None:
    """Move `x` to a new record; its name and its `retain_grad` move with it."""
    old, x._value, x._node, x._log = x._node, value, node, None
    if node is None or node is old:
        return
    node.name = x._name or node.name
    if old is not None and old.op is not None and old.owner is not None:
        node.owner, old.owner = old.owner, None


def _assign_through(link: View, new: "Tensor") -> None:
    root = link.root
    steps = link.steps()
    if any(step.op is ops.broadcast_op for step in steps):
        raise ValueError("A broadcast Tensor is read-only, as in NumPy. Write to its copy().")
    if steps[0].op is ops.copy_op and mode.recording:  # `x.data` while jit traces, which is off the tape
        with switched(recording=False):
            return _assign_through(link, new)
    if mode.recording and not link.recording and (root.requires_grad or new.requires_grad):
        raise TapeError("This view was made under no_grad(), so a write through it cannot be recorded.")
    steps = [step for step in steps if step.op is not ops.copy_op]
    if not steps:
        updated = new
    elif len(steps) == 1 and link.op is ops.getitem_op:
        updated = ops.updated(root, link.params["key"], new)
    else:
        positions = link.cut(np.arange(root.size).reshape(root.shape))
        updated = ops.updated(root.reshape(-1), positions, new).reshape(root.shape)
    assign(root, updated)
