"""How values leave a Tensor, guarded so that no gradient is lost unseen."""

import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd.array import callers, writes
from tinygrad_mlp.autograd.array.advice import instead_of_converting
from tinygrad_mlp.autograd.convert import refuse_if_recorded
from tinygrad_mlp.autograd.core.errors import ShapeError, TapeError
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import user_line

AS_NUMBER = ".item() or float()"
_NOT_A_NUMBER = "Write np.log(x) for math.log(x), and so on. For a number to report, pass x.item(). "
_NOT_A_LEAF = (
    "This .grad stays None: backward() fills it only on leaves, and this Tensor is the result of an op. "
    "Read the .grad of the leaf that it came from, or call retain_grad() on it before backward()."
)
_GRAD: Any = vars(Tensor)["grad"]


class Exits(Tensor):
    """The package copies these onto Tensor."""

    __slots__ = ()

    @property
    def data(self) -> Any:
        """The values. A write changes this Tensor but no earlier record. A result's are read-only."""
        mode.runner.leave(self, ".data")
        return mode.runner.expose(self)

    @data.setter
    def data(self, values: Any) -> None:
        mode.runner.leave(self, ".data")
        if values is self._value:  # `w.data -= step` has written already
            return
        if np.shape(values) != self.shape:
            raise ShapeError(
                f"Cannot give values of shape {np.shape(values)} to a Tensor of shape {self.shape}. "
                "To broadcast, write x.data[...] = values; for another shape, make a new Tensor."
            )
        with switched(recording=False):
            writes.assign(self, values)

    def _grad_or_why_not(self) -> NDArray[Any] | None:
        """The sum of the gradients of every `backward` so far, or None."""
        grad = _GRAD.fget(self)
        if grad is None and not self.is_leaf and self._recorded_node(".grad").owner is None:
            warnings.warn(_NOT_A_LEAF, stacklevel=2)
        return grad  # type: ignore[no-any-return]

    grad = property(_grad_or_why_not, _GRAD.fset)

    def numpy(self) -> NDArray[Any]:
        """A copy of the values."""
        mode.runner.leave(self, ".numpy()")
        return mode.runner.plain(self._read(), copy=True)  # type: ignore[no-any-return]

    def item(self, *index: Any) -> Any:
        """The only value, or the one at `index`, as a Python number."""
        mode.runner.leave(self, AS_NUMBER)
        return self._concrete(AS_NUMBER).item(*index)

    def tolist(self) -> Any:
        mode.runner.leave(self, ".tolist()")
        return self._concrete(".tolist()").tolist()

    def _concrete(self, use: str) -> NDArray[Any]:
        """The values, for Python to look at."""
        value = self._read()
        mode.runner.look(value, use)
        return np.asarray(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        caller = sys._getframe(1)
        if callers.is_sparse_product(caller):
            return np.empty((), object)  # SciPy's sign to leave the product to us
        if self.requires_grad:
            refuse_if_recorded(self, "Converting to a NumPy array", instead_of_converting(caller))
        if copy is False:
            raise ValueError("A Tensor becomes an array only by copying. Its own array is x.data.")
        array = np.array(self._concrete("Converting to a NumPy array"), dtype)
        # np.asarray promises shared memory. A write to this copy would be lost, so it is refused.
        array.flags.writeable = bool(copy)
        return array

    def __float__(self) -> float:
        number, caller, node = float(self.item()), sys._getframe(1), self._current_node()
        if node is not None and callers.is_assigning(caller):  # array[i] = x
            refuse_if_recorded(self, "Storing in a NumPy array", instead_of_converting(caller))
        elif node is not None and not node.released and not callers.wants_a_plain_number(caller):
            refuse_if_recorded(self, "A function of plain numbers", f"\n  {user_line()}\n{_NOT_A_NUMBER}")
        return number

    def __int__(self) -> int:
        return int(self._concrete("int()").item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(
                f"Only one integer can stand as an index, not {self.dtype} of shape {self.shape}."
            )
        return int(self._concrete("Using it as a Python integer"))

    def __bool__(self) -> bool:
        return bool(self._concrete("A Python condition"))

    def __format__(self, spec: str) -> str:
        return format(self._concrete("Formatting"), spec) if spec else str(self)

    def __repr__(self) -> str:
        parts = [mode.runner.show(self._read())]
        if self.dtype == np.float32:
            parts.append("dtype=float32")
        if self._node is not None:
            parts.append("requires_grad=True" if self._node.op is None else f"op={self._node.op.name}")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return f"Tensor({', '.join(parts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_leaf:
            raise TapeError(
                "A recorded result cannot be copied or pickled with its tape. Use copy() or detach()."
            )
        return Tensor, (self._concrete("Copying"), self.requires_grad, None, self._name)
