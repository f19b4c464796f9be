"""`Tensor`, and `apply`, which runs an op and records it."""

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_mlp.autograd.core.errors import ShapeError, TapeError
from tinygrad_mlp.autograd.core.op import Op, Shape
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tape import Node, pull

if TYPE_CHECKING:  # the signatures of NumPy's operators and methods, which the package adds later
    from tinygrad_mlp.autograd.core.arraylike import ArrayLike
else:
    ArrayLike = object


def apply(op: Op, *operands: Any, **params: Any) -> "Tensor":
    """Run `op` on Tensors, arrays and numbers, and record it if any of them is on a tape."""
    runner, recording = mode.runner, mode.recording
    values, parents = [], []
    for x in operands:
        if isinstance(x, Tensor):
            values.append(runner.read(x))
            parents.append(x._node)
        else:
            values.append(runner.constant(x, recording))
            parents.append(None)
    out = runner.run(op, values, params, parents)
    recorded = recording and op.rules and any(parents)
    return wrap(out, runner.record(op, values, params, parents, out) if recorded else None)


Op.__call__ = apply  # type: ignore[method-assign, assignment]


def wrap(value: Any, node: Node | None = None) -> "Tensor":
    """A Tensor around a value that nobody will write to."""
    tensor = object.__new__(Tensor)
    tensor._value, tensor._node = value, node
    tensor._link = tensor._grad = tensor._name = None
    return tensor


class Tensor(ArrayLike):
    """An array that records what is done to it, so that `backward` can find its gradients.

    >>> w = Tensor([1.0, 2.0], requires_grad=True)
    >>> (w * w).sum().backward()
    >>> w.grad
    array([2., 4.])

    `data` is copied. The shape and dtype are fixed for life.
    """

    __slots__ = ("__weakref__", "_grad", "_link", "_name", "_node", "_value")
    _value: Any  # never written to, so the tape can share it
    _node: Node | None  # the record that made the value, if it is on a tape
    _link: Any  # None, or something that has more to say about the value, such as what it is a view of
    _grad: Any
    _name: str | None

    def __init__(
        self, data: Any, requires_grad: bool = False, dtype: DTypeLike | None = None, name: str | None = None
    ) -> None:
        self._value = mode.runner.new(data, dtype, requires_grad)
        self._node = self._link = self._grad = None
        self._name = name
        self.requires_grad = requires_grad

    @np.errstate(all="ignore")
    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add the gradient of this scalar to `.grad` of every leaf behind it.

        For a non-scalar, `grad` weighs its entries. The tape's saved values are released unless retained.
        """
        runner, root = mode.runner, self._recorded_node("backward()")
        if self._read().size != 1 and grad is None:
            raise ShapeError(
                f"backward() needs a scalar, and this Tensor has shape {root.shape}. "
                "Reduce it with .sum() or .mean(), or pass grad= with that shape."
            )
        seed = self._as_gradient(np.array(1, ndmin=len(root.shape)) if grad is None else grad)
        found = []
        with switched(recording=False):
            for node, g in runner.walk({root: seed[()]}, partial(pull, runner.xp)):
                if node.owner and (owner := node.owner()) is not None:
                    found.append((owner, g))
                if not retain_graph:
                    node.release()
            for owner, g in found:  # only now, so that an error leaves every `.grad` as it was
                earlier = runner.grad(owner)
                runner.set_grad(owner, g if earlier is None else earlier + g)

    @property
    def grad(self) -> NDArray[Any] | None:
        """The sum of the gradients of every `backward` so far, or None."""
        if self._grad is not None and not self._grad.flags.writeable:
            self._grad = np.array(self._grad, order="C")
        return mode.runner.grad(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, grad: Any) -> None:
        if grad is None or grad is not self._grad:  # `w.grad *= 2` has written already
            mode.runner.set_grad(self, None if grad is None else self._as_gradient(grad))

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` although this is not a leaf."""
        self._recorded_node("retain_grad()").owner = weakref.ref(self)

    def detach(self) -> "Tensor":
        """The same values, off the tape. Writes to one do not reach the other."""
        return wrap(self._read())

    @property
    def requires_grad(self) -> bool:
        """Whether it is on a tape. Set it to False to freeze a parameter."""
        return self._current_node() is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise TapeError("This Tensor is the result of recorded ops. Use detach() for one that is not.")
        if wanted and self.dtype not in (np.float32, np.float64):
            raise TypeError(f"Gradients need float32 or float64, not {self.dtype}.")
        mode.runner.write(self, self._read())  # from now on the values are its own
        if self._node is None:
            self._node = Node(None, (), {}, (), self._value)
            self._node.name, self._node.owner = self._name, weakref.ref(self)
        else:
            self._node.owner, self._node = None, None

    @property
    def is_leaf(self) -> bool:
        node = self._current_node()
        return node is None or node.op is None

    @property
    def name(self) -> str | None:
        """A label for tapes, reports and pictures."""
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._name = name
        if self._node is not None:
            self._node.name = name

    @property
    def shape(self) -> Shape:
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype  # type: ignore[no-any-return]

    def _read(self) -> Any:
        """The current value, as an array that will never change."""
        return mode.runner.read(self)

    def _current_node(self) -> Node | None:
        if self._link is not None:
            self._link.follow(self)
        return self._node

    def _recorded_node(self, use: str) -> Node:
        if (node := self._current_node()) is None:
            raise TapeError(
                f"{use} needs a recorded Tensor. Create its inputs with requires_grad=True, "
                "and compute it outside no_grad()."
            )
        return node

    def _as_gradient(self, grad: Any) -> Any:
        value = mode.runner.new(grad, self._value.dtype)
        if value.shape != self._value.shape:
            raise ShapeError(
                f"A gradient of shape {value.shape} does not fit a Tensor of shape {self.shape}."
            )
        return mode.runner.xp.operand(value)
