"""What a result remembers of the op that made it, whether or not there is a tape.

A view remembers its source, since a write to either must show in both. A probability remembers its scores,
from which its logarithm is right even where it has underflowed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor, apply, wrap

Logs = Callable[[], Tensor]

# There is only one `np.True_`. A runner that tells values apart by identity holds a view of this instead.
TRUTHS = np.array([False, True])


def is_array(value: Any) -> bool:
    """Whether NumPy would have an array here, and not a scalar."""
    return type(value) is np.ndarray and value.base is not TRUTHS


class Link:
    """A Tensor's `_link`. A write that gives the Tensor values of its own drops it."""

    __slots__ = ()

    def follow(self, x: Tensor) -> None:
        """Bring the value and the record of `x` up to date."""

    def read(self, x: Tensor) -> Any:
        return x._value


@dataclass(slots=True)
class Probability(Link):
    logs: Logs


@dataclass(slots=True)
class View(Link):
    """How a Tensor is cut from `root`: the steps of `before`, then `op`."""

    root: Tensor
    before: "View | None"
    op: Op
    params: dict[str, Any]
    recording: bool
    seen: Any  # the root's value and node when the view last followed it
    seen_node: Node | None
    indices: tuple[Tensor, ...] = ()  # the integers in its key that ops have computed

    def follow(self, x: Tensor) -> None:
        value, node = self.root._read(), self.root._node
        if value is not self.seen or node is not self.seen_node:
            fresh = self.cut(wrap(value, node))
            x._value, self.seen, self.seen_node = fresh._value, value, node
            move_to(x, fresh._node)

    def read(self, x: Tensor) -> Any:
        self.follow(x)
        return x._value

    def steps(self) -> list["View"]:
        chain = [self]
        while chain[-1].before is not None:
            chain.append(chain[-1].before)
        return chain[::-1]

    def cut(self, whole: Any) -> Any:
        """The same part of another Tensor, or array, of the root's shape."""
        with switched(recording=self.recording):
            for step in self.steps():
                if isinstance(whole, Tensor):
                    whole = step.op(whole, *step.indices, **step.params)
                else:
                    whole = step.op.forward(whole, *(index._value for index in step.indices), **step.params)
        return whole


def move_to(x: Tensor, node: Node | None) -> None:
    """Move `x` to a new record; its name and its `retain_grad` move with it."""
    old, x._node = x._node, node
    if node is None or node is old:
        return
    node.name = x._name or node.name
    if old is not None and old.op is not None and old.owner is not None:
        node.owner, old.owner = old.owner, None


def root_of(x: Tensor) -> Tensor:
    return x._link.root if isinstance(x._link, View) else x


def logs_of(x: Tensor) -> Logs | None:
    """The way to the logarithm of `x` from its scores, if it is a probability or a view of one."""
    link, source = x._link, root_of(x)._link
    if not isinstance(source, Probability):
        return None
    return source.logs if link is source else lambda: link.cut(source.logs())


def moved(op: Op, x: Tensor, *indices: Tensor, **params: Any) -> Tensor:
    """Apply an op that only moves entries. Probabilities stay probabilities, for `log(P[i, y])`."""
    result = apply(op, x, *indices, **params)
    if x._link is not None and (logs := logs_of(x)) is not None:
        fixed = [index.detach() for index in indices]
        result._link = Probability(lambda: apply(op, logs(), *fixed, **params))
    # An integer cuts out a view even if it was computed, as in `M[np.argmin(d)]`.
    if indices and all(isinstance(index._value, np.integer) for index in indices):
        is_cut = is_array(result._value) and bool not in map(type, params["key"])
        return _tied(result, x, op, params, tuple(index.detach() for index in indices)) if is_cut else result
    return result


def view(op: Op, x: Tensor, *, even_if_copied: bool = False, **params: Any) -> Tensor:
    """Apply `op`, and tie the result to `x` where NumPy would have them share memory."""
    result = moved(op, x, **params)
    if op.name != "broadcast_to" and not (is_array(result._value) and is_array(x._value)):
        return result  # a scalar shares nothing, though its broadcast is read-only like any other
    if op.name == "reshape" and not even_if_copied:
        source = x._read()
        if not (source.flags.c_contiguous or np.may_share_memory(result._value, source)):
            return result
    return _tied(result, x, op, params)


def _tied(
    result: Tensor, x: Tensor, op: Op, params: dict[str, Any], indices: tuple[Tensor, ...] = ()
) -> Tensor:
    link = x._link
    if isinstance(link, View):
        recording = link.recording and mode.recording
        result._link = View(link.root, link, op, params, recording, link.seen, link.seen_node, indices)
    else:
        result._link = View(x, None, op, params, mode.recording, x._read(), x._node, indices)
    return result
