"""The NumPy back end: one line of Python for each task, writing into planned memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, quick
from tinygrad_mlp.autograd.ops.keys import full_key
from tinygrad_mlp.autograd.ops.zeros import has_nan
from tinygrad_mlp.autograd.transforms.loops import loop_op
from tinygrad_mlp.compiler.emitter.views import Views
from tinygrad_mlp.compiler.passes.axes import SHORT_ROW
from tinygrad_mlp.compiler.passes.liveness import can_fail
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task, whole
from tinygrad_mlp.compiler.source import Source, as_tuple, indented

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}
_SPREAD = 1 << 15  # entries up to which writing a broadcast out costs less than NumPy's looping over it


class Calls(Views):
    """Writes lines. A method named after an op gives a quicker spelling, or None if that does not fit."""

    def __init__(self, source: Source, shapes: list[tuple[int, ...]]) -> None:
        super().__init__(source, shapes)
        self._finite: set[Buffer] = set()  # values that an earlier line has checked

    def lines(self, task: Task) -> list[str]:
        if can_fail(task.op, task.params):  # eager code will raise it again, where the user can catch it
            return ["try:", *indented(self._lines(task)), "except Exception: return True"]
        return self._lines(task)

    def _lines(self, task: Task) -> list[str]:
        if task.op is loop_op:
            run = self._source.name(task.params["repeat"].run())
            return [f"if {run}({as_tuple(map(self.array, task.args))}): return True"]
        if task.op.kind == "opaque":  # its name and its keywords are the user's
            args = [*map(self.array, task.args), f"**{self._source.name(task.params)}"]
            return [f"{self.array(task.out)}[...] = {self._source.name(task.op.forward)}({', '.join(args)})"]
        special = getattr(self, f"_{task.op.name}", None)
        found: list[str] | None = special(task) if special else None
        if found is not None:
            return found
        if task.op.name in _OPERATORS and all(not x.shape and x.dtype.kind == "f" for x in task.args):
            operands = (f"{self.array(x)}[()]" for x in task.args)  # scalars are quicker than arrays
            return [f"{self.array(task.out)}[()] = {_OPERATORS[task.op.name].join(operands)}"]
        if isinstance(task.op.forward, np.ufunc):
            return self._ufunc(task.op.forward, task.args, task.out)
        return [self._forward(task)]

    def _forward(self, task: Task) -> str:
        params = "".join(f", {key}={self._source.name(value)}" for key, value in task.params.items())
        args = ", ".join(map(self.array, task.args))
        return f"{self.array(task.out)}[...] = {self._source.name(task.op.forward)}({args}{params})"

    def _ufunc(self, ufunc: Any, args: list[Place], out: Place) -> list[str]:
        """NumPy is quickest on scalars and on operands laid out like the output, so small ones are."""
        extreme = ufunc in (np.maximum, np.minimum)  # these have no vector loop for a scalar operand
        lines: list[str] = []
        names: list[str] = []
        for position, arg in enumerate(args):
            full = arg.stretched(out.shape).core()
            scalar = not any(full.strides)
            if scalar and extreme and arg.number is not None and out.size <= 4 * _SPREAD and out.dense:
                spread = self._spare(out, arg.dtype, repr(arg.number))
                spread.buffer.array[:] = arg.number  # type: ignore[index]
                full = spread.core()
            elif not scalar and full.strides != out.core().strides and out.size <= _SPREAD and out.dense:
                spread = self._spare(out, arg.dtype, position)
                lines.append(f"{self.array(spread)}[...] = {self.array(arg)}")
                full = spread.core()
            elif not scalar and 0 in full.strides:  # NumPy broadcasts it just as well
                lines, names = [], []
                break
            names.append(self.array(full if any(full.strides) else full.picked([])))
        result = self.array(out.core() if names else out)
        operands = ", ".join(names or map(self.array, args))
        return [*lines, f"{self._source.name(ufunc)}({operands}, {'out=' * extreme}{result})"]

    def _checked(self, task: Task) -> list[str]:
        x = task.args[1]
        if not task.params.get("finite"):
            return [f"if 0 in {self.array(x)}.tobytes('A'): return True"]
        self._finite.update([x.buffer] if x.dense and x.size == x.buffer.size else [])
        finite = f"{self._source.name(np.isfinite)}({self.array(x)}).all()"
        return [f"if not ({self._surely_finite(x)} or {finite}): return True"]

    def _surely_finite(self, *places: Place) -> str:
        """True unless a value is not finite, or large enough for the sum of the squares to overflow."""
        if not all(x.dense for x in places):
            return "False"
        flats = [self.array(x.flat()) for x in places]
        return f"{self._source.name(math.isfinite)}({' + '.join(f'{x}.dot({x})' for x in flats)})"

    def _copy(self, task: Task, source: Place | None = None) -> list[str]:
        a, out = self.array(source or task.args[0]), self.array(task.out)
        return [] if a == out else [f"{out}[...] = {a}"]

    _astype = _copy

    def _flush(self, task: Task) -> list[str]:
        return [*self._copy(task), f"if {self.array(task.args[1])}: {self._forward(task)}"]

    def _keep_zero(self, task: Task) -> list[str]:
        return [*self._copy(task, task.args[1]), f"if {self._has_nan(task.out)}: {self._forward(task)}"]

    def _has_nan(self, place: Place) -> str:
        if not place.dense:
            return f"{self._source.name(has_nan)}({self.array(place)})"
        flat = self.array(place.flat())
        return f"{self._source.name(math.isnan)}({flat}.dot({flat}))"

    def _gate(self, task: Task) -> list[str] | None:
        mask, x = task.args
        if x.dtype.kind != "f" or x.dtype.itemsize > 8:
            return None
        bits = np.dtype(f"i{x.dtype.itemsize}")
        x_bits, out_bits = (self.bits(place, bits) for place in (x, task.out))
        lines = []
        if task.out.size <= _SPREAD and task.out.dense:  # quicker than a cast inside the ufunc
            wide = self._spare(task.out, bits, 0)
            lines, mask = [f"{self.array(wide)}[...] = {self.array(mask)}"], wide
        return [*lines, f"{self._source.name(np.multiply)}({x_bits}, {self.array(mask)}, {out_bits})"]

    def _product(self, a: Place, b: Place, out: Place) -> str:
        if len(out.shape) == 2 and out.core() != whole(out.buffer, out.shape).core():
            a, b, out = b.T, a.T, out.T
        multiply = self._source.name(quick.multiplier(a.shape, b.shape, b.strides[0] == 1))
        return f"{multiply}({self.array(a)}, {self.array(b)}, {self.array(out)})"

    def _matmul(self, task: Task) -> list[str]:
        return [self._product(task.args[0], task.args[1], task.out)]

    def _sparing_matmul(self, task: Task) -> list[str]:
        # A NaN from 0 · inf needs an operand that is not finite; look at whichever is less to read.
        unknown = [x for x in task.args if x.buffer not in self._finite]
        if not unknown:
            return self._matmul(task)
        if sum(x.size for x in unknown) < task.out.size and all(x.dense for x in unknown):
            suspect = f"not {self._surely_finite(*unknown)}"
        else:
            suspect = self._has_nan(task.out)
        return [*self._matmul(task), f"if {suspect}: {self._forward(task)}"]

    def _sum(self, task: Task) -> list[str]:
        x, axes = task.args[0], task.params["axis"]
        if len(axes) == len(x.shape) and x.dense:
            x, axes = x._replace(shape=(1, x.size), strides=(x.size, 1)), (1,)
        if (ones := quick.adder(x.shape, x.dtype, axes)) is not None:
            out = self.array(whole(task.out.buffer, (task.out.size,)))
            return [f"{self.array(x if axes[0] else x.T)}.dot({self._source.name(ones)}, {out})"]
        terms = x.size // max(task.out.size, 1)
        return [self._forward(task)] if quick.needs_doubles(x.dtype, terms) else self._reduce(np.add, task)

    def _reduce(self, ufunc: Any, task: Task) -> list[str]:
        x, axis, keepdims = task.args[0], task.params["axis"], task.params["keepdims"]
        if len(axis) == 1 and x.dtype == task.out.dtype:
            lines = x.picked([axis[0], *(i for i, n in enumerate(x.shape) if i != axis[0] and n != 1)])
            overlaps = ufunc is not np.add and lines == whole(x.buffer, lines.shape)
            if 2 <= lines.shape[0] <= (SHORT_ROW if overlaps else 2):
                return self._by_halves(ufunc, lines, task.out.core())
        reduce, out = self._source.name(ufunc.reduce), self.array(task.out)
        return [f"{reduce}({self.array(x)}, {axis}, None, {out}, {keepdims})"]

    def _by_halves(self, ufunc: Any, x: Place, out: Place) -> list[str]:
        """For a short first axis, this is done before NumPy's `reduce` has started. Halves may overlap."""
        lines: list[str] = []
        while True:
            count = (x.shape[0] + 1) // 2
            first = x._replace(shape=(count, *x.shape[1:]))
            halves = [first.core(), first._replace(offset=x.offset + x.shape[0] // 2 * x.strides[0]).core()]
            if count == 1:
                return lines + self._ufunc(ufunc, halves, out)
            x = self._spare(first, x.dtype, "half")
            lines += self._ufunc(ufunc, halves, x.core())

    def _nll(self, task: Task) -> list[str] | None:
        """It pairs entries and adds them all up, so it may take them as they lie in memory."""
        a, b = task.args
        if not a.dense or a.core().strides != b.core().strides:
            return None
        return [self._forward(replace(task, args=[a.flat(), b.flat()]))]

    def _max(self, task: Task) -> list[str]:
        return self._reduce(np.maximum, task)

    def _min(self, task: Task) -> list[str]:
        return self._reduce(np.minimum, task)

    def _concatenate(self, task: Task) -> list[str]:
        pieces = ", ".join(map(self.array, task.args))
        return [
            f"{self._source.name(np.concatenate)}(({pieces},), {task.params['axis']}, {self.array(task.out)})"
        ]

    def _getitem(self, task: Task) -> list[str] | None:
        if task.params["key"] != (ops.ARRAY,) or task.args[1].dtype.kind != "i":
            return None
        return [
            f"{self.array(task.out)}[...] = {self.array(task.args[0])}.take({self.array(task.args[1])}, 0)"
        ]

    def _setitem(self, task: Task) -> list[str]:
        values, *arrays = map(self.array, task.args)
        index = f"{self._source.name(full_key)}({self._source.name(task.params['key'])}, {as_tuple(arrays)})"
        return [f"{self.array(task.out)}[{index}] = {values}"]

    def _scatter(self, task: Task) -> list[str]:
        args = ", ".join(map(self.array, [task.out, *task.args]))
        add_at, key = map(self._source.name, (ops.add_at, task.params["key"]))
        return [f"{add_at}({args}, key={key})"]
