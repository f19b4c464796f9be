"""`jit`'s trace. Where an input is more than its values, it is pinned, and the trace restarts."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.graph.program import Var, ordered
from tinygrad_mlp.graph.trace import Restart, Trace

_CONSTANTS = "captured arrays are constants"


class Pinning(Trace):
    """`pinned` holds the positions of the fixed arguments, and whatever else restarts have learned."""

    def __init__(self, pinned: set[Any]) -> None:
        super().__init__()
        self.find_live: Callable[[Any], Any] = lambda array: None  # see `captured`
        self._pinned = pinned
        self._tensors: dict[int, set[int]] = {}  # the positions of each Tensor that is seen through a proxy
        self._floats: dict[Var, int] = {}
        self._live: set[Var] = set()  # captured arrays that are read in place, and views of them

    def proxy(self, position: int, x: Any) -> Any:
        if position in self._pinned:
            return x
        proxy = super().proxy(position, x)
        if isinstance(x, Tensor):
            self._tensors.setdefault(id(x), set()).add(position)
        elif isinstance(x, float | np.floating):
            self._floats[self.var(proxy._value)] = position
        return proxy

    def _restart(self, *pins: Any) -> NoReturn:
        raise Restart(lambda: self._pinned.update(pins))

    def restart_once(self, reason: str) -> None:
        if reason not in self._pinned:
            self.object_to(Restart(lambda: self._pinned.add(reason)))

    def pin_tensors(self, among: Container[int] | None = None) -> None:
        """The function can tell Tensor arguments by their identity, so it must get them and not proxies."""
        found = [places for key, places in self._tensors.items() if among is None or key in among]
        if found:
            self.object_to(Restart(lambda: self._pinned.update(*found)))

    def borrow(self, x: Tensor) -> Any:
        if id(x) in self._tensors:  # an argument that is also captured: it must be one state, not two
            self._restart(*self._tensors[id(x)])
        return super().borrow(x)

    def constant(self, data: Any, kept: bool) -> Any:
        may_be_live = type(data) is np.ndarray and _CONSTANTS not in self._pinned
        live = self.find_live(data) if may_be_live else None
        if live is None:
            return super().constant(data, kept)
        var = live.var
        self._live.add(var)
        if (data.shape, data.strides) != (live.memory.shape, live.memory.strides):
            var = self.note(ops.transpose_op, [var], {"axes": tuple(range(data.ndim))[::-1]}, data)
        return self.bind(self.inner.constant(data, True), var)

    def note(self, op: Op, args: Sequence[Var], params: Mapping[str, Any], out: Any) -> Var:
        var = super().note(op, args, params, out)
        if (
            self._live
            and var.constant is None
            and all(x in self._live or x.constant is not None for x in args)
        ):
            if op.kind != "view" and op is not ops.copy_op:  # as a constant, it needs working out only once
                self._restart(_CONSTANTS)
            self._live.add(var)
        return var

    def look(self, value: Any, use: str) -> None:
        var = self.var(value)
        if var.constant is None:
            sources = [
                x for x in ordered([var]) if x.constant is None and (not x.op or x.op.kind == "opaque")
            ]
            if all(x in self._floats for x in sources):
                self._restart(*(self._floats[x] for x in sources))
            if self._live:  # it may come from nothing but those arrays and floats
                self._restart(_CONSTANTS)
        super().look(value, use)
