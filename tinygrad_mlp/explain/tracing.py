"""One run of a function as formulas that hold at other arguments too."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.convert import as_array
from tinygrad_mlp.autograd.errors import ShapeError
from tinygrad_mlp.autograd.mode import switched
from tinygrad_mlp.autograd.tape import Node, ancestors
from tinygrad_mlp.autograd.tensor import Tensor, wrap
from tinygrad_mlp.explain.expression import Expr, constant, variable
from tinygrad_mlp.explain.recorded import Run, record
from tinygrad_mlp.explain.steps import Region, in_steps
from tinygrad_mlp.explain.symbols import Formulas, Symbols

_SMALLEST_LITERAL = 1e-280  # a probability that 1 / p can still be taken of, with room to spare
_SIGN_TESTS = ("greater", "greater_equal", "less", "less_equal")


@dataclass(frozen=True)
class Traced:
    """`inputs` has a variable for each of `run.entries` that is an array or a float, and None for the rest."""

    run: Run
    inputs: list[Expr | None]
    loss: Expr
    values: dict[Node, Expr]
    gradients: dict[Node, Expr]
    guards: list[Expr]


def trace(f: Callable[..., Any], args: Sequence[Any]) -> Traced:
    symbols = Symbols()
    inputs: list[Expr | None] = []

    def watched(x: Any) -> Any:
        if (
            not isinstance(x, Tensor)
            and np.asarray(x if hasattr(x, "__array__") else None).dtype.kind in "iub"
        ):
            x = wrap(as_array(x).copy())
        inputs.append(variable(x._value) if isinstance(x, Tensor) else None)
        if inputs[-1] is not None:
            symbols.know(x._value, inputs[-1])
        return x

    @functools.wraps(f)
    def traced(*given: Any) -> Any:
        given = tree.map_leaves(watched, given)
        with switched(trace=symbols, anomaly=False):
            return f(*given)

    run = record(traced, args)
    if np.size(run.value) != 1:
        raise ShapeError(
            f"derive needs a scalar loss, and the function gave shape {np.shape(run.value)}. "
            "Reduce it with .sum() or .mean()."
        )
    literal_logs = _settle_logs(run, symbols)
    run = in_steps(run, lambda region: _holds_everywhere(region, symbols))
    leaves = {
        run.named[e.name]: x for e, x in zip(run.entries, inputs, strict=True) if x and x.dtype == float
    }
    xp = Formulas(symbols, leaves, [*run.named.values(), *filter(None, [run.root])])
    for p in literal_logs:
        smallest = Expr(
            ops.min_op, (p,), {"axis": tuple(range(len(p.shape))), "keepdims": False}, (), p.dtype
        )
        clear = Expr(ops.greater, (smallest, constant(_SMALLEST_LITERAL)), {}, (), np.dtype(bool))
        symbols.guard(clear, True, "The test that no probability has underflowed")
    if run.root not in xp.values:
        raise ValueError(
            "The function's result does not depend on any float argument: there is nothing to derive."
        )
    assert run.root is not None
    gradients = xp.gradients(run.root, constant(np.ones(run.root.shape)), xp.values)
    return Traced(run, inputs, xp.values[run.root], xp.values, gradients, symbols.guards)


def _settle_logs(run: Run, symbols: Symbols) -> list[Expr]:
    """Under a trace, the log of a probability has two paths. Keep one where that will do.

    Log space is right everywhere, but bypasses the probability. So the log of a named one is literal,
    unless it has underflowed already. Returns the probabilities that must not underflow later.
    """
    literal = []
    for node in ancestors([*run.named.values(), *filter(None, [run.root])]):
        if node.op is not ops.rescued_log or node.inputs is None:
            continue
        p = node.parents[0]
        while p is not None and not p.name and p.op is ops.getitem_op:
            p = p.parents[0]
        log_p = node.parents[1]
        if p is not None and not p.name and log_p is not None:
            node.op, node.inputs, node.params, node.parents = (
                log_p.op,
                log_p.inputs,
                log_p.params,
                log_p.parents,
            )
        elif math.prod(node.shape) and node.inputs[0].min() > _SMALLEST_LITERAL:
            node.op, node.inputs, node.parents = ops.log_op, node.inputs[:1], node.parents[:1]
            literal.append(symbols.of(node.inputs[0]))
    return literal


def _holds_everywhere(region: Region, symbols: Symbols) -> bool:
    """Whether a region that matches a known function here would match it at any arguments."""
    source = symbols.find(region.source.out)
    for node in region.inner:
        for parent, x in zip(node.parents, node.inputs or (), strict=True):
            if parent is not None:
                continue
            e = symbols.of(x)
            bound = node.op in (ops.maximum, ops.minimum) and not e.equals(0)
            e = e.args[0] if e.kind == "astype" else e
            sign_test = e.kind in _SIGN_TESTS and any(
                e.args[i] is source and e.args[1 - i].equals(0) for i in (0, 1)
            )
            if bound or (e.shape and not sign_test) or (e.value is None and not sign_test):
                return False
    return True
