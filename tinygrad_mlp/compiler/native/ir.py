"""A small builder of LLVM IR: typed values with operators, loops and branches.

It writes text directly, which is several times quicker than llvmlite's own IR objects.
"""

import functools
import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

BOOL, I32, I64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOAT_TESTS = {"<": "olt", "<=": "ole", ">": "ogt", ">=": "oge", "==": "oeq", "!=": "une"}
_INTEGER_TESTS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
# Without the width, LLVM would split 512-bit vectors on processors where it prefers narrower ones.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'
_RARE = ', !prof !{!"branch_weights", i32 1, i32 100000}'


@functools.cache
def type_name(dtype: np.dtype[Any], lanes: int = 1) -> str:
    scalar = {F32: "float", F64: "double", BOOL: "i1"}.get(dtype) or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


Operator = Callable[["Value", Any], "Value"]


def _operator(for_floats: str, signed: str, unsigned: str = "") -> tuple[Operator, Operator]:
    def forward(a: "Value", b: Any) -> "Value":
        code = {"f": for_floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        return a.derive(f"{code} {a}, {a.like(b).text}")

    return forward, lambda a, b: forward(a.like(b), a)


class Value:
    """A scalar or a vector in a register."""

    __slots__ = ("dtype", "function", "lanes", "text", "type")

    def __init__(self, function: "Function", text: str, dtype: np.dtype[Any], lanes: int = 1) -> None:
        self.function, self.text, self.dtype, self.lanes = function, text, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, x: Any) -> "Value":
        return x if isinstance(x, Value) else self.function.constant(x, self.dtype, self.lanes)

    def derive(self, instruction: str, dtype: np.dtype[Any] | None = None, lanes: int = 0) -> "Value":
        return self.function.value(instruction, self.dtype if dtype is None else dtype, lanes or self.lanes)

    __add__, __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub")
    __mul__, __rmul__ = _operator("fmul", "mul")
    __truediv__, __rtruediv__ = _operator("fdiv", "sdiv", "udiv")
    __floordiv__ = __truediv__  # for indices, which are not negative
    __mod__, __rmod__ = _operator("frem", "srem", "urem")
    __and__, __rand__ = _operator("", "and")
    __or__, __ror__ = _operator("", "or")
    __xor__, __rxor__ = _operator("", "xor")
    __lshift__, __rlshift__ = _operator("", "shl")
    __rshift__, __rrshift__ = _operator("", "ashr", "lshr")

    def __neg__(self) -> "Value":
        return self.derive(f"fneg {self}" if self.dtype.kind == "f" else f"sub {self.like(0)}, {self.text}")

    def __invert__(self) -> "Value":
        return self.derive(f"xor {self}, {self.like(-1).text}")

    def test(self, relation: str, other: Any) -> "Value":
        if self.dtype.kind == "f":
            code = f"fcmp {_FLOAT_TESTS[relation]}"
        elif relation in _INTEGER_TESTS:
            code = f"icmp {'s' if self.dtype.kind == 'i' else 'u'}{_INTEGER_TESTS[relation]}"
        else:
            code = "icmp eq" if relation == "==" else "icmp ne"
        return self.derive(f"{code} {self}, {self.like(other).text}", BOOL)

    def __lt__(self, other: Any) -> "Value":
        return self.test("<", other)

    def __gt__(self, other: Any) -> "Value":
        return self.test(">", other)

    def either_nan(self, other: "Value") -> "Value":
        return self.derive(f"fcmp uno {self}, {other.text}", BOOL)

    def select(self, a: Any, b: Any) -> "Value":
        model: Value = a if isinstance(a, Value) else b
        return model.derive(f"select {self}, {model.like(a)}, {model.like(b)}")

    def at_least(self, bound: Any) -> "Value":
        """The larger of the two; a NaN here stays."""
        return self.test("<", bound).select(bound, self)

    def at_most(self, bound: Any) -> "Value":
        return self.test(">", bound).select(bound, self)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        kind = "f" if self.dtype.kind == "f" else "i"
        suffix = f"{f'v{self.lanes}' * (self.lanes > 1)}{kind}{8 * self.dtype.itemsize}"
        return self.function.call(
            f"llvm.{name}.{suffix}", [self, *map(self.like, others)], self.dtype, self.lanes
        )

    def fma(self, factor: Any, addend: Any) -> "Value":
        return self.intrinsic("fmuladd", factor, addend)

    def fma_sparing(self, factor: "Value", addend: "Value") -> "Value":
        """The same, with 0 · inf and 0 · NaN as 0."""
        return (self.test("==", 0) | factor.test("==", 0)).select(addend, self.fma(factor, addend))

    def bits_as(self, dtype: np.dtype[Any]) -> "Value":
        return self.derive(f"bitcast {self} to {type_name(dtype, self.lanes)}", dtype)

    def cast(self, dtype: np.dtype[Any]) -> "Value":
        old, signed = self.dtype, self.dtype.kind == "i"
        if dtype == old:
            return self
        if dtype == BOOL:
            return self.test("!=", 0)
        if type_name(dtype) == type_name(old):
            return Value(self.function, self.text, dtype, self.lanes)
        wider = dtype.itemsize > old.itemsize or old == BOOL
        if old.kind == "f":
            code = (
                ("fpext" if wider else "fptrunc")
                if dtype.kind == "f"
                else f"fpto{dtype.kind.replace('i', 's')}i"
            )
        elif dtype.kind == "f":
            code = "sitofp" if signed else "uitofp"
        else:
            code = ("sext" if signed else "zext") if wider else "trunc"
        result = self.derive(f"{code} {self} to {type_name(dtype, self.lanes)}", dtype)
        # A float that does not fit gives some integer, as in NumPy, rather than undefined behaviour.
        return result.derive(f"freeze {result}") if code.startswith("fpto") else result

    def splat(self, lanes: int) -> "Value":
        return self if lanes == self.lanes else self.function.pack([self], lanes).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        """Lanes by number; those of `other` follow this vector's own."""
        if len(picks) == 1:
            return self.lane(picks[0])
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {i}' for i in picks)}>"
        return self.derive(
            f"shufflevector {self}, {other or f'{self.type} poison'}, {mask}", lanes=len(picks)
        )

    def lane(self, i: int) -> "Value":
        return self if self.lanes == 1 else self.derive(f"extractelement {self}, i32 {i}", lanes=1)

    def padded(self, lanes: int, fill: Any) -> "Value":
        if self.lanes == 1 < lanes:
            filled = self.function.constant(fill, self.dtype, lanes)
            return filled.derive(f"insertelement {filled}, {self}, i32 0")
        picks = [min(i, self.lanes) for i in range(lanes)]
        return self if lanes == self.lanes else self.shuffle(picks, self.like(fill))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes combined into a scalar. Their number must be a power of two."""
        x = self
        while x.lanes > 1:
            x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
        return x

    def any(self) -> "Value":
        return (
            self
            if self.lanes == 1
            else self.function.call(f"llvm.vector.reduce.or.v{self.lanes}i1", [self], BOOL)
        )


Index = Value | int


class Pointer:
    """The address of elements of one dtype."""

    __slots__ = ("dtype", "function", "text")

    def __init__(self, function: "Function", text: str, dtype: np.dtype[Any]) -> None:
        self.function, self.text, self.dtype = function, text, dtype

    def __str__(self) -> str:
        return f"ptr {self.text}"

    @property
    def _stored(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def to(self, dtype: np.dtype[Any]) -> "Pointer":
        return Pointer(self.function, self.text, dtype)

    def at(self, index: Index, stride: int = 1) -> "Pointer":
        if not stride or (isinstance(index, int) and not index):
            return self
        offset = (
            f"i64 {index * stride}" if isinstance(index, int) else index if stride == 1 else index * stride
        )
        text = self.function.assign(f"getelementptr {type_name(self._stored)}, {self}, {offset}")
        return Pointer(self.function, text, self.dtype)

    def load(self, lanes: int = 1, stride: int = 1) -> Value:
        if lanes > 1 and stride == 0:
            return self.load().splat(lanes)
        if lanes > 1 and stride != 1:
            return self.function.pack([self.at(i, stride).load() for i in range(lanes)], lanes)
        loaded = self.function.value(
            f"load {type_name(self._stored, lanes)}, {self}, align 1", self._stored, lanes
        )
        return loaded.cast(self.dtype)

    def store(self, value: Value, stride: int = 1) -> None:
        if value.lanes > 1 and stride != 1:
            for i in range(value.lanes):
                self.at(i, stride).store(value.lane(i))
        else:
            self.function.emit(f"store {value.cast(self._stored)}, {self}, align 1")

    def prefetch(self, writing: bool) -> None:
        """Start to bring this cache line here. Any address is allowed."""
        hints = [self.function.constant(n, I32) for n in (writing, 3, 1)]  # into the first cache; data
        self.function.call("llvm.prefetch.p0", [self, *hints], None)

    def follow(self, dtype: np.dtype[Any] = I64) -> "Pointer":
        """The pointer that is stored here."""
        return Pointer(self.function, self.function.assign(f"load ptr, {self}"), dtype)

    def point_to(self, target: "Pointer") -> None:
        self.function.emit(f"store {target}, {self}")

    def atomic_load(self) -> Value:
        return self.function.value(f"load atomic i64, {self} seq_cst, align 8", I64)

    def atomic(self, operation: str, operand: Index) -> Value:
        """Change the word here in one step (`add`, `or`, `xchg`), and return what it was."""
        return self.function.value(
            f"atomicrmw {operation} {self}, {self.function.index(operand)} seq_cst", I64
        )


class Function:
    """A function that returns an i64. Each parameter is a pointer to its dtype, or an i64 for None."""

    def __init__(self, *parameters: np.dtype[Any] | None, cold: bool = False) -> None:
        self.args: list[Any] = [
            Value(self, f"%a{i}", I64) if dtype is None else Pointer(self, f"%a{i}", dtype)
            for i, dtype in enumerate(parameters)
        ]
        self.cold = cold  # whether compiling quickly matters more than running quickly
        self._lines = ["b0:"]
        self._block = "b0"
        self._count = 0
        self._needs: dict[str, None] = {}

    @functools.cached_property
    def _text(self) -> str:
        attributes = _ATTRIBUTES + " optnone noinline" * self.cold
        return f"({', '.join(map(str, self.args))}) {attributes} {{\n" + "\n".join(self._lines) + "\n}"

    @functools.cached_property
    def name(self) -> str:
        return "f" + hashlib.blake2b(self._text.encode(), digest_size=12).hexdigest()

    def definitions(self) -> list[str]:
        """Its text, after that of everything it calls."""
        return [*self._needs, f"define i64 @{self.name}{self._text}"]

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def assign(self, instruction: str) -> str:
        name = self._fresh("%v")
        self._lines.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: np.dtype[Any], lanes: int = 1) -> Value:
        return Value(self, self.assign(instruction), dtype, lanes)

    def constant(self, number: Any, dtype: np.dtype[Any], lanes: int = 1) -> Value:
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", dtype.type(number)).hex()
        else:
            text = str(bool(number)).lower() if dtype == BOOL else str(int(number))
        return Value(self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes)

    def index(self, x: Index) -> Value:
        return x if isinstance(x, Value) else self.constant(x, I64)

    def pack(self, scalars: Sequence[Value], lanes: int) -> Value:
        if lanes == 1:
            return scalars[0]
        vector = Value(self, "poison", scalars[0].dtype, lanes)
        for i, scalar in enumerate(scalars):
            vector = vector.derive(f"insertelement {vector}, {scalar}, i32 {i}")
        return vector

    def local(self, count: int, dtype: np.dtype[Any]) -> Pointer:
        """Room on the stack."""
        name = self._fresh("%v")
        self._lines.insert(1, f"{name} = alloca i8, i64 {count * dtype.itemsize}, align 64")
        return Pointer(self, name, dtype)

    def call(self, callee: Any, args: Sequence[Any], dtype: Any = I64, lanes: int = 1) -> Value:
        """Call a Function, a Pointer, or an outside function by name. `dtype` None means no result."""
        given = [self.index(x) if isinstance(x, int) else x for x in args]
        returns = "void" if dtype is None else type_name(dtype, lanes)
        if isinstance(callee, Function):
            self._needs.update(dict.fromkeys(callee.definitions()))
        elif isinstance(callee, str):
            types = ", ".join(getattr(x, "type", "ptr") for x in given)
            self._needs[f"declare {returns} @{callee}({types})"] = None
        target = callee.text if isinstance(callee, Pointer) else f"@{getattr(callee, 'name', callee)}"
        instruction = f"call {returns} {target}({', '.join(map(str, given))})"
        if dtype is None:
            self.emit(instruction)
            return self.index(0)
        return self.value(instruction, dtype, lanes)

    def finish(self, result: Index = 0) -> "Function":
        self.emit(f"ret {self.index(result)}")
        return self

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        then, after = self._fresh("b"), self._fresh("b")
        self.emit(f"br {condition}, label %{then}, label %{after}{_RARE * rare}")
        self._begin(then)
        yield
        if not self._lines[-1].startswith("ret "):
            self.emit(f"br label %{after}")
        self._begin(after)

    def rarely(self, condition: Value, instead: Callable[[], Value], usual: Value) -> Value:
        """`usual`, or else what `instead` computes, in code that is kept out of the way."""
        before = self._block
        with self.when(condition, rare=True):
            other, inside = instead(), self._block
        return self._merged([usual], before, [other], inside)[0]

    def _merged(self, first: Sequence[Value], one: str, second: Sequence[Value], other: str) -> list[Value]:
        """Where two blocks meet: the values from whichever has run."""
        pairs = zip(first, second, strict=True)
        return [a.derive(f"phi {a.type} [{a.text}, %{one}], [{b.text}, %{other}]") for a, b in pairs]

    def repeat(
        self, carried: Sequence[Value], body: Callable[..., tuple[Value, Sequence[Value]]]
    ) -> list[Value]:
        """do … while: `body(*carried)` returns whether to go again, and the values to carry."""
        entry, head, after = self._block, self._fresh("b"), self._fresh("b")
        self.emit(f"br label %{head}")
        self._begin(head)
        start = len(self._lines)
        current = [x.derive("phi") for x in carried]
        again, following = body(*current)
        start += next(
            i for i, line in enumerate(self._lines[start - 1 :]) if line == f"{head}:"
        )  # past new locals
        for i, (first, now, then) in enumerate(zip(carried, current, following, strict=True)):
            self._lines[start + i] += f" {now.type} [{first.text}, %{entry}], [{then.text}, %{self._block}]"
        self.emit(f"br {again}, label %{head}, label %{after}")
        self._begin(after)
        return list(following)

    def loop(
        self,
        start: Index,
        stop: Index,
        body: Callable[..., Any],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        """`carried = body(i, *carried)` for i in a range, which must not be empty unless it is known here."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return list(body(start, *carried) or ()) if start < stop else list(carried)

        def once(i: Value, *values: Value) -> tuple[Value, list[Value]]:
            following = body(i, *values) or ()
            i = i + step
            return i < stop, [i, *following]

        return self.repeat([self.index(start), *carried], once)[1:]

    def loop_if_any(
        self, start: Index, stop: Index, body: Callable[..., Any], carried: Sequence[Value]
    ) -> list[Value]:
        """`loop`, for a range that may be empty."""
        before = self._block
        with self.when(self.index(start) < stop):
            found, inside = self.loop(start, stop, body, carried), self._block
        return self._merged(carried, before, found, inside)
