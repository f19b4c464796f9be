"""`Tensor`, and `apply`, which runs an op and records it."""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_mlp.autograd import anomaly, namespace, quick, writes
from tinygrad_mlp.autograd.convert import as_array, floating, frozen
from tinygrad_mlp.autograd.errors import ShapeError, TapeError, UnsupportedError, user_line
from tinygrad_mlp.autograd.exits import Exits
from tinygrad_mlp.autograd.mode import mode, switched
from tinygrad_mlp.autograd.tape import Node, walk

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.op import Op


class Tensor(Exits):
    """An array that records what is done to it, so that `backward` can find its gradients.

    >>> w = Tensor([1.0, 2.0], requires_grad=True)
    >>> (w * w).sum().backward()
    >>> w.grad
    array([2., 4.])

    `data` is copied. The shape and dtype are fixed for life.
    """

    __slots__ = ("__weakref__", "_grad", "_link", "_log", "_name", "_node", "_value")
    _value: Any  # never written to while `_link` is None, so the tape can share it
    _node: Node | None  # the record that made the value, if it is on a tape
    _link: Any  # None, or why `_value` cannot be taken as it is: see `writes`
    _log: Any  # for a probability, a function that gives its logarithm without underflow
    _grad: Any  # read-only for as long as it may share memory
    _name: str | None

    def __init__(
        self, data: Any, requires_grad: bool = False, dtype: DTypeLike | None = None, name: str | None = None
    ) -> None:
        if isinstance(data, Tensor):
            data._refuse_if_recorded("Tensor(x)")
        else:
            data = as_array(data)
        if dtype is None:
            dtype = floating(data.dtype) if requires_grad or data.dtype.kind == "f" else data.dtype
        if isinstance(data, Tensor):
            value = data.detach().astype(dtype)._value
        else:
            value = as_array(np.array(data, dtype, order="C"))
        self._value = value if mode.trace is None else mode.trace.adopt(value)
        self._node = self._link = self._log = self._grad = None
        self._name = name
        self.requires_grad = requires_grad

    def _read(self) -> Any:
        """The current value, as an array that will never change."""
        return self._value if self._link is None and mode.trace is None else writes.read(self)

    def _current_node(self) -> Node | None:
        if isinstance(self._link, writes.View):
            writes.read(self)
        return self._node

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
        if mode.trace is not None:
            mode.trace.before_write(self)
        if isinstance(self._link, writes.View):
            self._link = None
        self._log = None
        if self._node is not None:
            self._node.owner = None
        self._node = Node(None, (), {}, (), self._value) if wanted else None
        if self._node is not None:
            self._node.name = self._name
            self.retain_grad()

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
    def data(self) -> NDArray[Any]:
        """The values. A write changes this Tensor but no earlier record. A result's are read-only."""
        self._refuse_inside_grad(".data")
        return writes.expose(self)

    @data.setter
    def data(self, values: Any) -> None:
        self._refuse_inside_grad(".data")
        if values is self._value:  # `w.data -= step` has written already
            return
        if np.shape(values) != self.shape:
            raise ShapeError(
                f"Cannot give values of shape {np.shape(values)} to a Tensor of shape {self.shape}. "
                "To broadcast, write x.data[...] = values; for another shape, make a new Tensor."
            )
        with switched(recording=False):
            writes.assign(self, values)

    @property
    def grad(self) -> NDArray[Any] | None:
        """The sum of the gradients of every `backward` so far, or None."""
        if mode.trace is not None:
            return mode.trace.expose_grad(self)  # type: ignore[no-any-return]
        if self._grad is not None and not self._grad.flags.writeable:
            self._grad = np.array(self._grad, order="C")
        return self._grad  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, grad: Any) -> None:
        if grad is not None and np.shape(grad) != self.shape:
            raise ShapeError(
                f"A gradient of shape {np.shape(grad)} does not fit a Tensor of shape {self.shape}."
            )
        if mode.trace is not None:
            mode.trace.set_grad(self, grad)
        elif grad is not self._grad:
            self._grad = None if grad is None else np.array(grad, self.dtype, order="C")

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` although this is not a leaf."""
        self._recorded_node("retain_grad()").owner = weakref.ref(self)

    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add the gradient of this scalar to `.grad` of every leaf behind it.

        For a non-scalar, `grad` weighs its entries. The tape's saved values are released unless retained.
        """
        node = self._recorded_node("backward()")
        if grad is None and node.shape and self.size != 1:
            raise ShapeError(
                f"backward() needs a scalar, and this Tensor has shape {self.shape}. "
                "Reduce it with .sum() or .mean(), or pass grad= with that shape."
            )
        if grad is not None and np.shape(grad) != node.shape:
            raise ShapeError(f"grad has shape {np.shape(grad)}, but the Tensor has shape {node.shape}.")
        if mode.trace is not None:
            self._read()  # a result from outside makes the call run eagerly, with its tape untouched
            mode.trace.backward(node, grad, retain_graph)
            return
        seed = quick.constant(1, node.shape, node.dtype) if grad is None else np.array(grad, node.dtype)
        _accumulate(node, seed[()], not retain_graph)

    def detach(self) -> "Tensor":
        """The same values, off the tape. Writes to one do not reach the other."""
        return wrap(self._read())

    def _recorded_node(self, use: str) -> Node:
        node = self._node if self._link is None else self._current_node()
        if node is None:
            raise TapeError(
                f"{use} needs a recorded Tensor. Create its inputs with requires_grad=True, "
                "and compute it outside no_grad()."
            )
        return node


def _accumulate(root: Node, seed: Any, release: bool) -> None:
    errors = quick.ERRORS.set(quick.IGNORED)
    try:
        for node, g in walk({root: seed}, namespace.ARRAYS, release=release).items():
            owner = node.owner and node.owner()
            if owner is not None:
                owner._grad = total = g if owner._grad is None else owner._grad + g
                total.setflags(False)
    finally:
        quick.ERRORS.reset(errors)


def wrap(value: Any, node: Node | None = None) -> Tensor:
    """A Tensor around a value that nobody will write to."""
    tensor = object.__new__(Tensor)
    tensor._value = value
    tensor._node = node
    tensor._link = tensor._log = tensor._grad = tensor._name = None
    return tensor


def as_tensor(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data
    if type(data) is np.ndarray and data.dtype.char in "fdlq?" and data.dtype.isnative:
        return wrap(frozen(data))  # a large constant that is used again gets the same copy
    return Tensor(data)


def plain(tensor: Tensor) -> NDArray[Any]:
    """The values as a new array, or as the stand-in for one while `jit` traces."""
    value = tensor._read()
    return np.array(value) if mode.trace is None else mode.trace.stand_in(value, array=True)


def apply(op: "Op", *operands: Any, **params: Any) -> Tensor:
    """Run `op` on Tensors, arrays and numbers, and record it if any of them is on a tape."""
    trace = mode.trace
    values = []
    parents: list[Node | None] = []
    recorded = foreign = False
    for x in operands:
        if isinstance(x, Tensor):
            values.append(x._value if x._link is None and trace is None else writes.read(x))
            parents.append(x._node)
            if x._node is not None:
                recorded = True
        else:
            parents.append(None)
            if type(x) is float or type(x) is int:
                values.append(x)
            elif type(x) is np.matrix and op.name == "multiply":
                raise UnsupportedError("For np.matrix, * is a matrix product. Use @, or np.asarray it first.")
            else:
                values.append(as_array(x))
                foreign = True
    recorded = recorded and op.rules is not None and mode.recording
    if foreign and (recorded or trace is not None or op.kind in ("view", "opaque")):
        for i, x in enumerate(operands):
            if not isinstance(x, Tensor):
                values[i] = frozen(values[i])

    checking = mode.anomaly
    try:
        if checking:
            out = anomaly.checked_forward(op, values, params)
        else:
            out = op.forward(*values, **params) if params else op.forward(*values)
    except ValueError as error:
        anomaly.explain_shapes(op, values, params, error)
        raise
    if trace is not None:
        out = trace.record(op, values, params, out)
    elif foreign and out is values[0]:
        out = frozen(out)
    if not recorded:
        return wrap(out)
    node = Node(op, values, params, parents, out)
    if checking:
        node.line = user_line()
    return wrap(out, node)
