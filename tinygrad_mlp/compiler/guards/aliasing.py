"""Where it matters which arrays share memory, and not only what they hold."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.links import View, root_of, view
from tinygrad_mlp.compiler.guards.pinning import Pinning
from tinygrad_mlp.graph.program import Output, Program, Var
from tinygrad_mlp.graph.standin import StandIn
from tinygrad_mlp.graph.trace import RunEagerly


@dataclass
class Cut:
    """How a result is cut from an array or Tensor that the caller has too."""

    steps: list[tuple[Op, dict[str, Any]]]

    def __call__(self, x: Any) -> Any:
        for op, params in self.steps:
            if not isinstance(x, Tensor):
                x = x if op is ops.copy_op else op.forward(x, **params)
            elif op is ops.copy_op:
                x = x.data
            else:
                with switched(recording=False):
                    x = view(op, x, **params)
        return x


def uncut(results: list[Any], is_outside: Callable[[Tensor], bool]) -> dict[int, Cut]:
    """Put its root in the place of each result that is a view of an argument, state or another result."""
    roots = Counter(id(root_of(x)) for x in results if isinstance(x, Tensor))
    cuts = {}
    for position, x in enumerate(results):
        if not (isinstance(x, Tensor) and isinstance(x._link, View)) or x.requires_grad:
            continue
        root, steps = x._link.root, x._link.steps()
        is_shared = is_outside(root) or (roots[id(root)] > 1 and not root.requires_grad)
        if is_shared and (type(x) is StandIn or type(root) is not StandIn):
            if any(step.indices for step in steps):
                raise RunEagerly("its result is a view at a computed index")
            results[position], cuts[position] = root, Cut([(step.op, step.params) for step in steps])
    return cuts


def are_distinct(arguments: Sequence[Any], captured: Sequence[Any]) -> bool:
    arrays = [id(x) for x in arguments if isinstance(x, np.ndarray | Tensor)]
    return len(set(arrays).difference(map(id, captured))) == len(arrays)


def layout_matters(program: Program, trace: Pinning, cuts: Iterable[Cut]) -> bool:
    """Whether anyone could tell if a reshape made a view or a copy, which depends on the order in memory."""
    doubtful = {source for var in filter(_may_copy, trace.reshaped) for source in _sources(var)}
    results = [list(_sources(x.var)) for x in program.results if isinstance(x, Output)]
    return (
        any(not doubtful.isdisjoint(_sources(var)) for var in trace.overwritten)
        or any(chain[-1].op is None and any(map(_may_copy, chain)) for chain in results)
        or any(op is ops.reshape_op for cut in cuts for op, _ in cut.steps)
    )


def _may_copy(var: Var) -> bool:
    """Only `ravel` copies a vector."""
    return var.op is ops.reshape_op and (len(var.args[0].shape) > 1 or var.args[0].shape == var.shape)


def _sources(var: Var) -> Iterator[Var]:
    """The value, and those whose memory it may share."""
    yield var
    while var.op is not None and (var.op.kind == "view" or var.op is ops.copy_op):
        yield (var := var.args[0])
