"""Keeps a formula for each value, in the forward pass and in the engine's backward walk."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.autograd.convert import snapshot
from tinygrad_mlp.autograd.errors import UnsupportedError, user_line
from tinygrad_mlp.autograd.mode import switched
from tinygrad_mlp.autograd.namespace import Tensors
from tinygrad_mlp.autograd.op import Op, Value, named
from tinygrad_mlp.autograd.tape import Node, ancestors, walk
from tinygrad_mlp.autograd.tensor import Tensor, wrap
from tinygrad_mlp.explain.expression import Expr, constant, reduction, variable
from tinygrad_mlp.explain.standalone import expect

MAX_OPS = 20_000
EXPECT = Op("expect", expect, kind="opaque")


class Symbols:
    """A `mode.trace` that knows each value by its identity. Unlike a tape, it sees masks and indices."""

    def __init__(self) -> None:
        self.guards: list[Expr] = []  # what Python looked at, and so must stay as it was
        self._known: dict[int, tuple[Value, Expr]] = {}  # holding the value keeps its id from being reused
        self._constants: dict[Any, Expr] = {}
        self._ops = 0

    def bind(self, value: Value, expr: Expr) -> Value:
        """A new object with the same contents, which stands for `expr`."""
        fresh = np.asarray(value).view()
        if not isinstance(value, np.ndarray) and fresh.dtype != bool:  # there is only one np.True_
            fresh = fresh[()]
        self.know(fresh, expr)
        return fresh

    def know(self, value: Value, expr: Expr) -> Expr:
        self._known[id(value)] = value, expr
        return expr

    def find(self, value: Value) -> Expr | None:
        return self._known[id(value)][1] if id(value) in self._known else None

    def of(self, value: Value) -> Expr:
        """The formula for `value`. Equal arrays from outside are one constant."""
        found = self.find(value)
        if found is None and isinstance(value, np.ndarray):
            key = value.shape, value.dtype, value.tobytes()
            found = self._constants.setdefault(key, constant(value.copy()))
        return found or constant(value)

    # The rest is what the engine asks of a trace.

    def record(self, op: Op, values: Sequence[Value], params: Mapping[str, Any], out: Value) -> Value:
        self._ops += 1
        if self._ops > MAX_OPS:
            raise UnsupportedError(
                f"A derivation is limited to {MAX_OPS:,} operations, forward and backward together. "
                "Derive one step of the loop, or fewer layers."
            )
        args = tuple(map(self.of, values))
        expr = variable(out) if any(arg.value is None for arg in args) else constant(out)
        expr.op, expr.args, expr.params = op, args, params
        return self.bind(out, expr)

    def require_constant(self, value: Value, use: str) -> None:
        seen = self.of(value)
        if seen.value is not None:
            return
        if use == "A boolean-mask index":  # which entries it picks may change, but not how many
            seen, value = reduction(named("sum"), seen), value.sum()
        line = user_line().partition(": ")[2]
        self.guard(seen, value, f"{use} in `{line}`" if line else use)

    def guard(self, expr: Expr, value: Value, use: str) -> None:
        self.guards.append(Expr(EXPECT, (expr, constant(value)), {"use": use}, (), np.dtype(bool)))

    def read(self, x: Tensor) -> Value:
        if x.name is not None and self.find(x._value) is None:
            self.know(x._value, constant(np.array(x._value))).name = x.name
        return x._value

    def as_array(self, value: Value) -> Value:
        return self.bind(np.asarray(value), self.of(value))

    def stand_in(self, value: Value, array: bool = False) -> Tensor:
        return wrap(value)

    def expose(self, x: Tensor) -> Value:
        return np.asarray(x)

    def capture(self, array: Any) -> Value:
        return snapshot(array)

    def adopt(self, value: Value) -> Value:
        return value

    number = before_write = adopt

    def backward(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "A function to derive returns its loss, and uses neither backward() nor .grad."
        )

    expose_grad = set_grad = backward


class Formulas(Tensors):
    """The `xp` under which a walk yields formulas. `values` has one per record that `leaves` affect."""

    def __init__(self, symbols: Symbols, leaves: Mapping[Node, Expr], roots: Iterable[Node]) -> None:
        self.symbols = symbols
        self.values = dict(leaves)
        nodes = ancestors(roots)
        # A step that was recognised has a new record, but the records after it still hold its old value.
        pairs = (pair for node in nodes for pair in zip(node.parents, node.inputs or (), strict=False))
        seen = {parent: x for parent, x in pairs if symbols.find(x)}
        for node in nodes:
            if node not in self.values and any(parent in self.values for parent in node.parents):
                self.values[node] = self._formula(node, symbols.find(seen.get(node, node.out)))

    def _operands(self, node: Node) -> tuple[Expr, ...]:
        pairs = zip(node.parents, node.inputs or (), strict=True)
        return tuple(self.values[p] if p in self.values else self.symbols.of(x) for p, x in pairs)

    def _formula(self, node: Node, traced: Expr | None) -> Expr:
        args = self._operands(node)
        # Changed in place, so that masks made from it follow. A nested grad records a value a second time.
        expr = variable(node.out) if traced is None or traced in args else traced
        expr.op, expr.args, expr.params = node.op, args, node.params
        return expr

    def _tensor(self, value: Value, expr: Expr) -> Value:
        return value if type(value) in (int, float) else wrap(self.symbols.bind(value, expr))

    def saved(self, node: Node) -> tuple[Any, list[Any]]:  # type: ignore[override]
        inputs = map(self._tensor, node.inputs or (), self._operands(node))
        return self._tensor(node.out, self.values[node]), list(inputs)

    def gradients(self, root: Node, seed: Expr, within: Iterable[Node]) -> dict[Node, Expr]:
        """The gradient of each record, in backward order, given the root's."""
        start = {root: self._tensor(np.ones(root.shape, root.dtype), seed)}
        wanted = set(within)
        with np.errstate(all="ignore"), switched(trace=self.symbols, recording=False, anomaly=False):
            grads = walk(start, self, keep=wanted, within=wanted)
        return {node: self.symbols.of(g._value) for node, g in grads.items() if node in wanted}
