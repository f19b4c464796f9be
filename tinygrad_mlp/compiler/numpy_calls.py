"""The NumPy back end: one line of Python for each task, writing into planned memory."""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, quick
from tinygrad_mlp.autograd.ops.selection import has_nan
from tinygrad_mlp.compiler.memory import aligned
from tinygrad_mlp.compiler.passes import can_fail
from tinygrad_mlp.compiler.places import Buffer, Place, Task, whole
from tinygrad_mlp.compiler.source import Source, indented
from tinygrad_mlp.compiler.views import Views

# A product with ones adds in sequence, which is quicker than np.sum but loses digits on long axes.
_SUM_BY_PRODUCT = 2048
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}
_SPREAD = 1 << 15  # entries up to which writing a broadcast out costs less than NumPy's looping over it


class Calls(Views):
    """Writes lines. A method named after an op gives a quicker spelling, or None if that does not fit."""

    def __init__(self, source: Source, shapes: list[tuple[int, ...]]) -> None:
        super().__init__(source, shapes)
        self._finite: set[Buffer] = set()  # values that an earlier line has checked
        self._exponentials: dict[Place, Place] = {}

    def lines(self, task: Task) -> list[str]:
        if can_fail(task.op, len(task.args)):  # eager code will raise it again, where the user can catch it
            return ["try:", *indented(self._lines(task)), "except Exception: return True"]
        return self._lines(task)

    def _lines(self, task: Task) -> list[str]:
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

    def _softmax(self, task: Task) -> list[str] | None:
        return self._if_moderate(task, task.out, [], [])

    def _log_softmax(self, task: Task) -> list[str] | None:
        """The probabilities are kept, as the backward pass will ask for the `exp` of this."""
        out = task.out
        p = out._replace(buffer=Buffer(out.size, out.dtype, array=aligned((out.size,), out.dtype)), offset=0)
        lines = self._if_moderate(task, p, self._ufunc(np.log, [p], out), self._ufunc(np.exp, [out], p))
        if lines is not None:
            self._exponentials[out] = p
        return lines

    def _exp(self, task: Task) -> list[str] | None:
        p, buffer = self._exponentials.pop(task.args[0], None), task.out.buffer
        if p is None or task.out != p._replace(buffer=buffer) or not buffer.home.temporary:
            return None
        buffer.alias = p.buffer
        return []

    def _if_moderate(self, task: Task, p: Place, then: list[str], otherwise: list[str]) -> list[str] | None:
        """`quick.small_softmax` into `p`, where it applies; else the op's forward."""
        (z,), name = task.args, self._source.name
        if z.strides != p.strides:
            return None
        totals = whole(self._spare(p, p.dtype, "totals").buffer, (z.shape[0], 1))
        adding = f"{self.array(p)}.dot({name(np.ones(z.shape[1], z.dtype))}, {self.array(totals.flat())})"
        lines = [*self._ufunc(np.exp, [z], p), adding, *self._ufunc(np.divide, [p, totals], p), *then]
        moderate = f"{name(quick.is_moderate)}({self.array(z.flat())})"
        return [f"if {moderate}:", *indented(lines), "else:", *indented([self._forward(task), *otherwise])]

    def _one_hot(self, task: Task) -> list[str] | None:
        (labels,), classes = task.args, task.params["classes"]
        if labels.dtype != np.intp or len(labels.shape) != 1 or classes > quick.MOST_UNIT_ROWS:
            return None
        y, rows = self.array(labels), self._source.name(quick.unit_rows(classes, task.out.dtype))
        return [
            f"if {y}.item({y}.argmin()) < 0: return True",
            f"{self.array(task.out)}[...] = {rows}.take({y}, 0)",
        ]

    def _nll(self, task: Task) -> list[str] | None:
        a, b = task.args
        if a.strides != b.strides or a.dtype != b.dtype or not (a.dense and b.dense):
            return None
        quickly = (
            f"{self.array(a.flat())}.dot({self.array(b.flat())}) / {self._source.name(-task.params['count'])}"
        )
        return [f"{self.array(task.out)}[()] = loss = {quickly}", f"if loss != loss: {self._forward(task)}"]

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
        x_bits, out_bits = (f"{self.array(place)}.view({self._source.name(bits)})" for place in (x, task.out))
        lines = []
        if task.out.size <= _SPREAD and task.out.dense:  # quicker than a cast inside the ufunc
            wide = self._spare(task.out, bits, 0)
            lines, mask = [f"{self.array(wide)}[...] = {self.array(mask)}"], wide
        return [*lines, f"{self._source.name(np.multiply)}({x_bits}, {self.array(mask)}, {out_bits})"]

    def _product(self, a: Place, b: Place, out: Place) -> str:
        if len(out.shape) == 2 and out.core() != whole(out.buffer, out.shape).core():
            a, b, out = b.T, a.T, out.T
        # The method is the quickest to call, but clears its output first and copies strided operands.
        # It also takes a lone 0 times NaN as 0, so an operand of one entry goes to matmul.
        matrices = len(out.shape) == 2 and out.dtype.kind == "f" and min(a.size, b.size) > 1
        if matrices and b.strides[0] == 1 and quick.is_quicker_turned(a.shape[0], a.shape[1], b.shape[1]):
            return f"{self.array(out.T)}[...] = {self.array(b.T)} @ {self.array(a.T)}"
        if matrices and (out.size < 16384 or a.shape[1] == 1):
            return f"{self.array(a)}.dot({self.array(b)}, {self.array(out)})"
        return self._source.name(np.matmul) + f"({self.array(a)}, {self.array(b)}, {self.array(out)})"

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
        if (
            len(x.shape) == 2
            and len(axes) == 1
            and x.shape[axes[0]] <= _SUM_BY_PRODUCT
            and x.dtype.char in "fd"
        ):
            ones = self._source.name(np.ones(x.shape[axes[0]], x.dtype))
            out = self.array(whole(task.out.buffer, (task.out.size,)))
            return [f"{self.array(x if axes[0] else x.T)}.dot({ones}, {out})"]
        return self._reduce(np.add, task)

    def _reduce(self, ufunc: Any, task: Task) -> list[str]:
        x, axis, keepdims = task.args[0], task.params["axis"], task.params["keepdims"]
        if len(axis) == 1 and x.shape[axis[0]] == 2 and x.dtype == task.out.dtype:
            rest = x.picked([i for i in range(len(x.shape)) if i != axis[0]])
            halves = [rest.core(), rest._replace(offset=x.offset + x.strides[axis[0]]).core()]
            return self._ufunc(ufunc, halves, task.out.core())
        reduce, out = self._source.name(ufunc.reduce), self.array(task.out)
        return [f"{reduce}({self.array(x)}, {axis}, None, {out}, {keepdims})"]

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

    def _scatter(self, task: Task) -> list[str]:
        args = ", ".join(map(self.array, [task.out, *task.args]))
        add_at, key = map(self._source.name, (ops.getitem_op.add_into, task.params["key"]))
        return [f"{add_at}({args}, key={key})"]
