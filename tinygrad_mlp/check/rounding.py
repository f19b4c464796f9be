"""How far a right gradient may lie from the reference."""

import math
import random
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.records import ancestors, new_record, operands, replay
from tinygrad_mlp.check.backward import Backward, Edge, Edits, Share, inputs_of, op_name, own_rule
from tinygrad_mlp.check.claims import Array, Gradients
from tinygrad_mlp.explain.recorded import Run

_SAMPLES = 4
_STARTS = 2048  # places at which the stock of noise may be entered
_MARGIN = 32  # times the largest sample
# Their slopes are at most 1, and common formulas for them, such as 1 - σ(-z), are good to eps and no better.
_BOUNDED_SLOPES = ("sigmoid", "softplus", "logaddexp", "tanh", "expm1", "normal_cdf", "erf")
_SWITCHES = ("relu", "maximum", "minimum", "max", "min", "absolute", "where")
_PASSING_ON = ("getitem", "maximum", "minimum")
HARMLESS_GUARD, HARMLESS_ERROR = 1e-6, 1e-4
GUARD_OF_A_LOG = 1e-4


def largest(x: Any) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(x)
    top = float(sizes.item(sizes.argmax())) if sizes.size else 0.0  # quicker than max
    return top if top < np.inf else float(sizes.max(initial=0.0, where=np.isfinite(sizes)))


def spread(backward: Backward, edits: Edits, eps: float) -> Gradients:
    """For each entry, the rounding to be expected of any code that computes it with precision `eps`.

    The tape is run forward and backward with every operand shaken by about `eps`. Cancellation, saturation
    and large inputs then show in how far the gradients move, with no error analysis for any op.
    """
    shake = _shaker(backward, 2 * eps)
    calm = backward.gradients(edits)
    moved = {name: np.zeros(g.shape) for name, g in calm.items()}
    for _ in range(_SAMPLES):
        for name, g in backward.gradients(_Shaken(backward, edits, shake).edits).items():
            moved[name] = np.fmax(moved[name], np.abs(g - calm[name]))
    return {name: _MARGIN * distance for name, distance in moved.items()}


def _shaker(backward: Backward, size: float) -> Share:
    """Multiplies by 1 + `size` · noise, read from one stock, as fresh draws would take most of the time."""
    room = max((math.prod(node.shape) for node in backward.nodes), default=0) + _STARTS
    stock, starts = 1 + size * np.random.default_rng(0).standard_normal(room), random.Random(0)

    def shake(x: Any) -> Array:
        x = np.asarray(x)
        start, count = starts.randrange(_STARTS), x.size
        # Before its broadcasting is undone, a share can be larger than any record.
        factors = stock[start : start + count] if start + count <= room else np.resize(stock[start:], count)
        return np.asarray(x * factors.reshape(x.shape))

    return shake


class _Shaken:
    def __init__(self, backward: Backward, edits: Edits, shake: Share) -> None:
        self._shake, self.given = shake, edits
        # The slope of an ELU, exp(z), is often recovered as `out + 1`.
        sums = [node for node in backward.nodes if op_name(node) == "subtract" and None in node.parents]
        self.offset = {parent for node in sums for parent in node.parents if op_name(parent) == "exp"}
        leaves = {node: node.out for node in backward.nodes if node.op is None}
        self.values = replay(backward.nodes, leaves, self._forward)
        edges = [edge for edges in backward.consumers.values() for edge in edges]
        self.edits: dict[Edge, Share] = {edge: partial(self._share, edge) for edge in edges}

    def _forward(self, node: Any, values: list[Any]) -> Any:
        pairs = zip(values, node.parents, strict=True)
        return node.op.forward(
            *(x if parent is None else self._shake(x) for x, parent in pairs), **node.params
        )

    def _inputs(self, node: Node) -> list[Any]:
        return [self._shake(self.values[x]) if isinstance(x, Node) else x for x in operands(node)]

    def _share(self, edge: Edge, g: Array) -> Any:
        node = edge[0]
        if op_name(node) in _SWITCHES or edge in self.given:  # shaking must not settle a tie
            return self._shake(self.given.get(edge, partial(own_rule, edge))(g))
        share = self._shake(
            own_rule(edge, self._shake(g), self._shake(self.values[node]), self._inputs(node))
        )
        bounded = op_name(node) in _BOUNDED_SLOPES or node in self.offset
        return share + (self._shake(g) - g) if bounded else share


def without_guards(run: Run, limit: float, before_a_log: float = 0) -> Run | None:
    """The run again without the ε ≤ `limit` in `x + ε` and `clip(p, ε, 1 - ε)`, if it has any."""
    nodes = ancestors(run.ends)
    logged = {node.parents[0] for node in nodes if op_name(node) == "log"}
    for _ in ("through an index", "and a clip's other half"):
        logged |= {x for node in logged if node and op_name(node) in _PASSING_ON for x in node.parents}
    guards = {node for node in nodes if _is_guard(node, max(limit, before_a_log * (node in logged)))}
    if not guards:
        return None

    def step(node: Node, made_from: list[Any]) -> Node:
        if node in guards and op_name(node) == "subtract":
            made_from = [1.0, made_from[1]]
        elif node in guards:
            return next(x for x in made_from if isinstance(x, Node))
        record = new_record(node.op, *made_from, **node.params) if node.op else node
        record.name = node.name
        return record

    return run.moved_to(replay(nodes, {}, step))


def _is_guard(node: Node, limit: float) -> bool:
    if op_name(node) == "subtract" and node.parents[0] is None:  # `1.000001 - p`
        return np.ndim(one := inputs_of(node)[0]) == 0 and bool(0 < one - 1 <= limit * 1.001)
    if op_name(node) not in ("add", "maximum", "minimum") or None not in node.parents:
        return False
    constant = inputs_of(node)[node.parents.index(None)]
    return np.ndim(constant) == 0 and bool(
        0 < (1 - constant if op_name(node) == "minimum" else constant) <= limit * 1.001
    )
