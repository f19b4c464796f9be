"""Activations that have no op, such as a leaky ReLU spelled with `where`, as one step each."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.backward import gradients
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.records import operands
from tinygrad_mlp.explain.recorded import Run
from tinygrad_mlp.explain.steps import Region, Step, rewritten


def _rule(xp: Any, g: Any, out: Any, z: Any, region: Region) -> Any:
    leaf, *_, result = region.replay(z)
    return gradients({result: g}, {leaf})[leaf]


_CURVE = Op("function", lambda z, region: region.replay(z)[-1].out, [_rule], kind="opaque")


def _is_curve(region: Region) -> bool:
    """Whether it works entry by entry, on its source alone, and joins two branches at its end."""
    for node in region.inner:
        tables = [x for x in operands(node) if not isinstance(x, Node) and np.ndim(x) and x.dtype != bool]
        if node.op is None or node.op.kind != "elementwise" or node.shape != region.source.shape or tables:
            return False
    return sum(parent is not None for parent in region.inner[-1].parents) > 1


def _curve_step(regions: list[Region]) -> Step | None:
    if not regions or not _is_curve(region := regions[-1]):
        return None
    result = region.inner[-1]
    return lambda new: Node(_CURVE, [region.source.out], {"region": region}, [new(region.source)], result.out)


def with_curves(run: Run) -> Run | None:
    """The run with each such function as one record, or None if it has none."""
    folded = rewritten(run, _curve_step, lambda source, result: source.shape == result.shape)
    return folded if any(node.op is _CURVE for node in folded.nodes) else None
