"""Keeps a formula for each value, in the forward pass and in the engine's backward walk."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.autograd.array.backward import Tensors, confined, gradients
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.op import Op, Value, named
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tape import Node, pull
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.errors import UnsupportedError, user_line
from tinygrad_mlp.autograd.ops.links import View
from tinygrad_mlp.autograd.records import ancestors
from tinygrad_mlp.explain.simplify import constant, reduction, variable
from tinygrad_mlp.explain.standalone import expect
from tinygrad_mlp.graph.program import Var
from tinygrad_mlp.graph.tracer import Tracer

MAX_OPS = 20_000
EXPECT = Op("expect", expect, kind="opaque")


class Symbols(Tracer):
    """The tracer of `derive`. What Python looks at becomes a check, and what `f` captures is a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.guards: list[Var] = []  # what Python looked at, and so must stay as it was
        self._constants: dict[Any, Var] = {}
        self._ops = 0

    def var(self, value: Value) -> Var:
        """The formula for `value`. Equal arrays from outside are one constant."""
        found = self.find(value)
        if found is None and isinstance(value, np.ndarray):
            key = value.shape, value.dtype, value.tobytes()
            found = self._constants.setdefault(key, constant(value.copy()))
        return found or constant(value)

    def note(self, op: Op, args: Sequence[Var], params: Mapping[str, Any], out: Value) -> Var:
        self._ops += 1
        if self._ops > MAX_OPS:
            raise UnsupportedError(
                f"A derivation is limited to {MAX_OPS:,} operations, forward and backward together. "
                "Derive one step of the loop, or fewer layers."
            )
        var = super().note(op, args, params, out)
        var.constant = None if any(arg.constant is None for arg in args) else out
        var.finite = bool(np.isfinite(out).all())
        return var

    def look(self, value: Value, use: str) -> None:
        seen = self.var(value)
        if seen.constant is not None:
            return
        if use == "A boolean-mask index":  # which entries it picks may change, but not how many
            seen, value = reduction(named("sum"), seen), value.sum()
        line = user_line().partition(": ")[2]
        self.guard(seen, value, f"{use} in `{line}`" if line else use)

    def guard(self, expr: Var, value: Value, use: str) -> None:
        self.guards.append(Var((), np.dtype(bool), EXPECT, (expr, constant(value)), {"use": use}))

    def read(self, x: Tensor) -> Value:
        if x.name is not None and self.find(x._value) is None:
            self.know(x._value, replace(constant(np.array(x._value)), name=x.name))
        return x._link.read(x) if isinstance(x._link, View) else x._value

    def constant(self, data: Any, kept: bool) -> Value:
        return self.inner.constant(data, True)

    def write(self, x: Tensor, value: Value) -> None:
        x._value, x._link = self.as_array(value), None

    def plain(self, value: Value, copy: bool = False) -> Any:
        return value if type(value) in (int, float) else wrap(value)

    def expose(self, x: Tensor) -> Value:
        return np.asarray(x)

    def grad(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "A function to derive returns its loss, and uses neither backward() nor .grad."
        )

    set_grad = grad


class Formulas(Tensors):
    """The `xp` under which a walk yields formulas. `values` has one per record that `leaves` affect."""

    def __init__(self, symbols: Symbols, leaves: Mapping[Node, Var], roots: Iterable[Node]) -> None:
        self.symbols = symbols
        self.values = dict(leaves)
        nodes = ancestors(roots)
        # A step that was recognised has a new record, but the records after it still hold its old value.
        pairs = (pair for node in nodes for pair in zip(node.parents, node.inputs or (), strict=False))
        seen = {parent: x for parent, x in pairs if symbols.find(x)}
        for node in nodes:
            if node not in self.values and any(parent in self.values for parent in node.parents):
                self.values[node] = self._formula(node, symbols.find(seen.get(node, node.out)))

    def for_reading(self) -> "Formulas":
        """Leave out the care for 0 · inf behind a selection, as a person's own formula does."""
        vars(self).update(keep_zero=lambda g, share: share, sparing_matmul=self.matmul)
        return self

    def _operands(self, node: Node) -> tuple[Var, ...]:
        pairs = zip(node.parents, node.inputs or (), strict=True)
        return tuple(self.values[p] if p in self.values else self.symbols.var(x) for p, x in pairs)

    def _formula(self, node: Node, traced: Var | None) -> Var:
        args = self._operands(node)
        # Changed in place, so that masks made from it follow. A nested grad records a value a second time.
        expr = variable(node.out) if traced is None or traced in args else traced
        expr.op, expr.args, expr.params = node.op, args, node.params
        return expr

    def _tensor(self, value: Value, expr: Var) -> Value:
        return value if type(value) in (int, float) else wrap(self.symbols.bind(value, expr))

    def saved(self, node: Node) -> tuple[Any, list[Any]]:
        inputs = map(self._tensor, node.inputs or (), self._operands(node))
        return self._tensor(node.out, self.values[node]), list(inputs)

    def gradients(self, root: Node, seed: Var, within: Iterable[Node]) -> dict[Node, Var]:
        """The gradient of each record, in backward order, given the root's."""
        value = np.full(root.shape, 1 if seed.constant is None else seed.constant, root.dtype)
        start = {root: self._tensor(value, seed)}
        wanted = set(within)
        with np.errstate(all="ignore"), switched(runner=EAGER, recording=False), self.symbols:
            grads = gradients(start, wanted, confined(partial(pull, self), wanted))
        return {node: self.symbols.var(g._value) for node, g in grads.items()}
