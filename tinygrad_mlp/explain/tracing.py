"""One run of a function as formulas that hold at other arguments too."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.convert import as_array
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.records import ancestors
from tinygrad_mlp.explain.recorded import Run, record
from tinygrad_mlp.explain.shortcut import take_shortcuts
from tinygrad_mlp.explain.simplify import constant, reduction, variable
from tinygrad_mlp.explain.steps import Region, in_steps
from tinygrad_mlp.explain.symbols import Formulas, Symbols
from tinygrad_mlp.graph.program import Var
from tinygrad_mlp.usercode.origins import naming

_SMALLEST_LITERAL = 1e-280  # a probability that 1 / p can still be taken of, with room to spare
_SMALLEST_COMPLEMENT = 1e-6  # a 1 - p that still has ten digits
_COMPARISONS = ("greater", "greater_equal", "less", "less_equal")


@dataclass(frozen=True)
class Traced:
    """`inputs` has a variable for each of `run.entries` that is an array or a float, else None."""

    run: Run
    inputs: list[Var | None]
    values: dict[Node, Var]
    gradients: dict[Node, Var]
    guards: list[Var]
    bypassed: set[Node]  # whose gradients a shortcut has made needless


def formulas_of(f: Callable[..., Any], args: Sequence[Any], shortcut: bool = False) -> Traced:
    symbols = Symbols()
    run, inputs = _watch(f, args, symbols)
    floats = {e.name: x for e, x in zip(run.entries, inputs, strict=True) if x and x.dtype == float}
    if np.size(run.value) != 1:
        raise ShapeError(
            f"derive needs a scalar loss, and the function gave shape {np.shape(run.value)}. "
            "Reduce it with .sum() or .mean()."
        )
    if run.root is None:
        raise ValueError("The result does not depend on any float argument, so there is nothing to derive.")
    last = symbols.guards[-1] if symbols.guards else None
    if last and last.params["use"].startswith(".item()") and last.args[0] is symbols.find(run.root.out):
        symbols.guards.pop()  # `return float(loss)` looks at the loss, but nothing depends on what it saw
    for node in ancestors(run.ends):
        if node.op is ops.rescued_log:
            _settle_log(node, symbols)
    run = in_steps(run, _holds_everywhere(symbols))
    assert run.root is not None
    xp = Formulas(symbols, {run.named[name]: x for name, x in floats.items()}, run.ends)
    gradients = xp.gradients(run.root, constant(np.ones(run.root.shape)), xp.values)
    bypassed = take_shortcuts(xp, gradients) if shortcut else set()
    return Traced(run, inputs, xp.values, gradients, symbols.guards, {x for x in bypassed if not x.name})


def _watch(f: Callable[..., Any], args: Sequence[Any], symbols: Symbols) -> tuple[Run, list[Var | None]]:
    """Record `f`. Integer and boolean arrays reach it as Tensors, so that what it makes of them is seen."""
    inputs: list[Var | None] = []

    def watched(x: Any) -> Any:
        if not isinstance(x, Tensor) and hasattr(x, "__array__") and np.asarray(x).dtype.kind in "iub":
            x = wrap(as_array(x).copy())
        inputs.append(var := variable(x._value) if isinstance(x, Tensor) else None)
        if var is not None:
            symbols.know(x._value, var)
            if x.requires_grad:
                x.retain_grad()  # so that a backward() inside `f` comes to the runner, which refuses it
        return x

    @functools.wraps(f)
    def traced(*given: Any) -> Any:
        given = tree.map_leaves(watched, given)
        with symbols:
            return f(*given)

    with naming(f) as taped:
        return replace(record(traced, args), origins=taped.origins), inputs


def _settle_log(node: Node, symbols: Symbols) -> None:
    """Under a trace, the log of a probability has two paths. Keep one where that will do.

    Log space is right everywhere, but bypasses the probability. So the log of a named one is literal,
    and guarded against underflow, unless it has underflowed already.
    """
    assert node.inputs is not None
    (literal, log_p), probabilities, smallest = node.parents, node.inputs[0], _SMALLEST_LITERAL
    if literal is not None and literal.op is ops.where_op and literal.inputs:  # 1 - p, taken for 0 near 0
        probabilities, smallest = literal.inputs[2], _SMALLEST_COMPLEMENT
        literal = literal.parents[2]
    p = literal
    while p is not None and not p.name and p.op in (ops.getitem_op, ops.subtract):
        p = p.parents[p.op is ops.subtract]
    if p is not None and not p.name and log_p is not None:
        node.op, node.inputs, node.params, node.parents = log_p.op, log_p.inputs, log_p.params, log_p.parents
    elif probabilities.size and probabilities.min() > smallest:
        node.op, node.inputs, node.parents = ops.log_op, [probabilities], [literal]
        sides = reduction(ops.min_op, symbols.var(probabilities)), constant(smallest)
        clear = Var((), np.dtype(bool), ops.greater, sides)
        symbols.guard(clear, True, "The test that no probability has underflowed")


def _holds_everywhere(symbols: Symbols) -> Callable[[Region], bool]:
    """A test of whether a region that matches a known function here would match it at any arguments.

    It would not if it hides a bound, or a constant that the arguments affect, other than its source's sign.
    """

    @functools.cache
    def relies_on(node: Node) -> set[Var]:
        found = set()
        for parent, x in zip(node.parents, node.inputs or (), strict=True):
            if parent is None:
                e = symbols.var(x)
                e = e.args[0] if e.kind == "astype" else e
                if e.kind in _COMPARISONS and any(side.equals(0) for side in e.args):
                    found |= {side for side in e.args if not side.equals(0)}
                elif not (e.equals(0) if node.op in (ops.maximum, ops.minimum) else e.is_number):
                    found.add(e)
        return found

    def holds(region: Region) -> bool:
        source = {symbols.find(region.source.out)}
        return all(relies_on(node) <= source for node in region.inner)

    return holds
