"""What the runners of `vmap` and of `scan`'s body share: some values are theirs, and the rest pass inward."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.backward import TENSORS
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import Stacked, switched
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.errors import TraceError, user_line
from tinygrad_mlp.autograd.ops.links import View, view

_LOOKING = (
    "Choose with np.where(condition, a, b), build arrays with np.stack, and look rows up in a Tensor, "
    "as in tm.Tensor(table)[i]."
)


class Owning(Stacked):
    """An owned value stands for many: all the members of a batch, or all the steps of a loop."""

    xp = TENSORS
    walk = EAGER.walk  # the inner runners see its ops, and have no business with its records
    transform: str
    varies: str  # how an owned value does
    find: Callable[[Any], Any]  # what a value means, if it is owned
    own_array: Callable[[Any], Any]  # an owned value again, as an array even if it is a scalar

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[int, tuple[weakref.ref[Tensor], tuple[Any, Any, Any]]] = {}

    def refuse(self, what: str, advice: str) -> NoReturn:
        raise TraceError(f"Inside {self.transform}, {what}.\n  {user_line()}\n{advice}")

    def show_mode(self) -> None:
        """Run an op that does nothing: a trace sees how errors are handled only when an op reaches it."""
        self.inner.run(ops.copy_op, [np.zeros(())], {}, [None])

    def outlived(self, matters: Callable[[Tensor], bool]) -> list[Tensor]:
        """Take back the writes to Tensors that are still there after the function, and give those Tensors."""
        found = [(x, was) for ref, was in self._written.values() if (x := ref()) is not None and matters(x)]
        self._written.clear()
        for x, was in found:
            x._value, x._link, x._node = was
        return [x for x, _ in found]

    def new(self, data: Any, dtype: Any, requires_grad: bool = False) -> Any:
        return (EAGER if isinstance(data, Tensor) else self.inner).new(data, dtype, requires_grad)

    def read(self, x: Tensor) -> Any:
        if isinstance(x._link, View):
            return x._link.read(x)
        return self.inner.read(x) if self.find(x._value) is None else x._value

    def write(self, x: Tensor, value: Any) -> None:
        if id(x) not in self._written or self._written[id(x)][0]() is not x:
            self._written[id(x)] = weakref.ref(x), (x._value, x._link, x._node)
        if self.find(value) is not None:
            x._value, x._link = self.own_array(value), None
        elif self.find(x._value) is not None:
            self.inner.write(unowned := wrap(value), value)
            x._value, x._link = unowned._value, None
        else:
            self.inner.write(x, value)

    def plain(self, value: Any, copy: bool = False) -> Any:
        if self.find(value) is None:
            return self.inner.plain(value, copy)
        return wrap(self.own_array(value) if copy else value)

    def expose(self, x: Tensor) -> Any:
        if self.find(x._read()) is None:
            return self.inner.expose(x)
        with switched(recording=False):
            return view(ops.copy_op, x)

    def look(self, value: Any, use: str) -> None:
        if self.find(value) is not None:
            self.refuse(f"a value differs {self.varies}, so Python cannot look at it ({use})", _LOOKING)
        self.inner.look(value, use)

    def as_float(self, x: Tensor) -> Any:
        return self.inner.as_float(x) if self.find(x._read()) is None else x.astype(float)

    def set_grad(self, x: Tensor, grad: Any) -> None:
        self.refuse(
            "`.grad` cannot be set, by backward() or by hand", "Use tm.grad, and return the gradient."
        )

    def possibly(self, condition: Any) -> bool:
        return True

    def show(self, value: Any) -> Any:
        return (
            self.inner.show(value)
            if self.find(value) is None
            else f"<in {self.transform}>, shape={value.shape}"
        )
