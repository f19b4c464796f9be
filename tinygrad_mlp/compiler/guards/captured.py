"""Large captured arrays that the program may read where they lie, as it reads an argument.

Other captured arrays are compared with a copy at each call, since Python may have made constants from them
that the trace cannot see. It has made none if all it did with the array was `X @ w`, or another operator,
with a Tensor on the other side. The bytecode shows each load, and the trace shows what became of it.
"""

import sys
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tinygrad_mlp.compiler.guards.bytecode import ENGINE, consumers, reads
from tinygrad_mlp.compiler.guards.reach import Reach
from tinygrad_mlp.graph.program import Var

_FROM_BYTES = 1 << 16  # a smaller one is compared in a microsecond, and is better off as a constant
_SHORTEST_RUN = 8  # of entries side by side; a constant with shorter rows is turned, for vectors to fit
_INTROSPECTION = {"globals", "locals", "__closure__", "__globals__", "f_locals", "f_globals"}


class Live(NamedTuple):
    array: NDArray[Any]
    memory: NDArray[Any]  # the array or its transpose, whichever lies by rows
    var: Var


class Captured:
    def __init__(self, reach: Reach) -> None:
        self.live: dict[int, Live] = {}
        self._reach = reach
        self._entries: dict[int, list[CodeType]] = defaultdict(list)  # by id: the code, once for each call
        self._arrivals: dict[tuple[int, int, int], set[FrameType]] = defaultdict(set)

    def entered(self, code: CodeType) -> None:
        self._entries[id(code)].append(code)

    def find(self, value: NDArray[Any]) -> Live | None:
        """The captured array, if `value` is it or its transpose and has just come from such an operator."""
        if value.nbytes < _FROM_BYTES or value.dtype.char not in "fd" or not value.flags.forc:
            return None
        if value.shape[-1 if value.flags.c_contiguous else 0] < _SHORTEST_RUN:
            return None
        frame: Any = sys._getframe()
        while str(frame.f_globals.get("__name__")).startswith(ENGINE):
            frame = frame.f_back
        for array, names in self._reach.named.values():
            if not any(frame.f_lasti in consumers(frame.f_code, name) for name in names):
                continue
            memory = array if array.flags.c_contiguous else array.T
            if _layout(memory) in (_layout(value), _layout(value.T)) and array.flags.aligned:
                self._arrivals[id(array), id(frame.f_code), frame.f_lasti].add(frame)
                return self.live.setdefault(id(array), Live(array, memory, Var(memory.shape, memory.dtype)))
        return None

    def only_operands(self) -> list[NDArray[Any]]:
        """The live arrays that nothing but ops has read."""
        return [live.array for live in self.live.values() if self._is_only_operand(live.array)]

    def _is_only_operand(self, array: NDArray[Any]) -> bool:
        if self._reach.has_other_ways_to(array):
            return False
        names = self._reach.named[id(array)][1]
        for key, (code, *later) in self._entries.items():
            if reads(code).anything or not _INTROSPECTION.isdisjoint(code.co_names):
                return False
            # No load is in a loop, so each call of the code must show up once at each operator.
            for offset in (offset for name in names for offset in consumers(code, name)):
                if offset is None or len(self._arrivals[id(array), key, offset]) != 1 + len(later):
                    return False
        return True


def _layout(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.__array_interface__["data"][0], array.dtype, array.shape, array.strides
