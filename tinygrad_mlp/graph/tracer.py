"""The runner that writes down each op, as it runs on real values.

Values never change, so an array's identity says which `Var` it is.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.backward import TENSORS
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.runner import Stacked
from tinygrad_mlp.autograd.core.tape import Parents
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.links import TRUTHS, is_array
from tinygrad_mlp.graph.program import Var, constant
from tinygrad_mlp.graph.standin import stand_in


class Tracer(Stacked):
    xp = TENSORS

    def __init__(self) -> None:
        self.values: list[Var] = []
        self._known: dict[int, tuple[Any, Var]] = {}

    def know(self, value: Any, var: Var) -> Any:
        """From now on this very object means `var`."""
        # An array is forgotten when it goes, so tracing takes no more memory than an eager call.
        key, known = id(value), self._known
        held = weakref.ref(value, lambda _: known.pop(key)) if isinstance(value, np.ndarray) else value
        known[key] = held, var
        return value

    def bind(self, value: Any, var: Var) -> Any:
        """A new object with this value, which means `var`."""
        if type(value) is np.bool:  # there is only one np.True_
            return self.know(TRUTHS[int(value), ...], var)
        if isinstance(value, np.ndarray):
            return self.know(value.copy() if value.base is TRUTHS else np.asarray(value).view(), var)
        return self.know(type(value)(np.asarray(value)), var)

    def find(self, value: Any) -> Var | None:
        known = self._known.get(id(value))
        return known and known[1]

    def known_values(self) -> list[Any]:
        held = [value for value, _ in list(self._known.values())]
        return [
            x for value in held if (x := value() if isinstance(value, weakref.ref) else value) is not None
        ]

    def var(self, value: Any) -> Var:
        return self.find(value) or constant(value)

    def note(self, op: Op, args: Sequence[Var], params: Mapping[str, Any], out: Any) -> Var:
        """Write down that `op` gave `out`."""
        var = Var(out.shape, out.dtype, op, tuple(args), params)
        if op.kind != "opaque" and (not out.size or all(arg.constant is not None for arg in args)):
            var.constant = out
        else:
            self.values.append(var)
        return var

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        real = [x if type(x) is not np.ndarray or is_array(x) else x[()] for x in values]
        out = self.inner.run(op, real, params, parents)
        return self.bind(out, self.note(op, [self.var(value) for value in values], params, out))

    def plain(self, value: Any, copy: bool = False) -> Any:
        if type(value) in (int, float) and not copy and self.find(value) is None:
            return value
        return stand_in(self.as_array(value) if copy else value)

    def as_array(self, value: Any) -> Any:
        var = self.var(value)
        if var.weak:  # as an array, a Python number has a dtype of its own
            var = self.note(ops.copy_op, [var], {}, np.asarray(value))
        return self.bind(np.asarray(value), var)

    def as_float(self, x: Tensor) -> Tensor:
        value = x._read()
        var = self.note(ops.astype_op, [self.var(value)], {"dtype": np.dtype(float)}, np.float64(value))
        var.weak = True
        return stand_in(self.bind(float(value), var))

    def possibly(self, condition: Any) -> bool:
        return True

    def show(self, value: Any) -> str:
        return f"<traced>, shape={np.shape(value)}"
