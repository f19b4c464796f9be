"""Large captured arrays that the program may read where they lie, as it reads an argument.

Other captured arrays are compared with a copy at each call, since Python may have made constants from them
that the trace cannot see. It has made none if the array only ever met Tensors, which a wire in its place
can tell.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.compiler.guards.wires import Tripwire, unwired
from tinygrad_mlp.graph.standin import stand_in

MEASURES = ("shape", "size", "ndim", "dtype")
_FROM_BYTES = 1 << 16  # a smaller one is compared in a microsecond, and is better off as a constant
_SHORTEST_RUN = 8  # of entries side by side; a constant with shorter rows is turned, for vectors to fit


def is_worth_reading_in_place(value: Any) -> bool:
    if type(value) is not np.ndarray or value.nbytes < _FROM_BYTES or value.dtype.char not in "fd":
        return False
    run = value.shape[-1 if value.flags.c_contiguous else 0]
    return bool(value.flags.forc and value.flags.aligned and value.dtype.isnative and run >= _SHORTEST_RUN)


class Captured(Tripwire):
    """Stands for `whole`, or its transpose. Any use trips it but measuring it, or an op with a Tensor."""

    __slots__ = ("_is_traced", "_whole")

    def __init__(self, target: Any, trip: Callable[[], object], is_traced: Callable[[], bool], whole: Any):
        super().__init__(target, trip)
        object.__setattr__(self, "_is_traced", is_traced)
        object.__setattr__(self, "_whole", whole)

    def __getattr__(self, name: str) -> Any:
        if name == "T" and self._is_traced():
            return Captured(self._target.T, self._trip, self._is_traced, self._whole)
        return getattr(self._target, name) if name in MEASURES else super().__getattr__(name)

    def __len__(self) -> int:
        return len(self._target)

    def _special(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(Tensor, name) and not name.startswith(("__i", "__set")) and self._meets_tensor(args):
            return getattr(self._as_operand(self), name)(*args)
        return super()._special(name, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._apply(getattr(ufunc, method), args, kwargs, method == "__call__")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._apply(function, args, kwargs, function in (np.dot, np.einsum, np.tensordot))

    def _apply(self, function: Any, args: Any, kwargs: Any, only_reads: bool) -> Any:
        if only_reads and not kwargs and self._meets_tensor(args):
            return function(*map(self._as_operand, args))
        self._trip()
        return function(*tree.map_leaves(unwired, args), **tree.map_leaves(unwired, kwargs))

    def _meets_tensor(self, args: Any) -> bool:
        return any(isinstance(x, Tensor) for x in args) and self._is_traced()

    @staticmethod
    def _as_operand(x: Any) -> Any:
        return stand_in(mode.runner.constant(x, True)) if type(x) is Captured else x
