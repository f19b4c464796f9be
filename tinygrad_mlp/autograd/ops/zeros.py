"""What a selection leaves out has a gradient of 0, which must stay 0 even against an infinite slope."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import quick
from tinygrad_mlp.autograd.core.op import Op, Rule, Rules, Value
from tinygrad_mlp.autograd.core.tape import Node, Pull, Shares
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.batching import multiplying
from tinygrad_mlp.autograd.ops.corners import corner, minding_corners
from tinygrad_mlp.autograd.ops.primitives import matmul_op
from tinygrad_mlp.autograd.ops.usage import Saved, Usage, is_a_loop, rules_with

# Where an op's slope by its first input is infinite.
_POLES = {
    "sqrt": [0], "cbrt": [0], "power": [0], "log": [0], "log2": [0], "log10": [0], "log1p": [-1],
    "arcsin": [-1, 1], "arccos": [-1, 1], "arccosh": [1],
}  # fmt: skip
# The rules of these need to know which entries are used.
_ASKING = ("eigenvalues", "eigenvectors", "singular_values", "singular_vectors")


def sparing_zeros(pull: Pull, seeds: Mapping[Node, Value]) -> Pull:
    """Wrap `pull` for one walk. A seed that is no scalar may select too, by holding zeros."""
    selected: set[Node | None] = {node for node in seeds if node.shape}
    saved: Saved = {}
    step, usage = pull, Usage(pull, seeds, saved)

    def sparing(node: Any, g: Value) -> Shares:
        nonlocal step
        if node in selected or node.op.selects:
            rules = _sparing_rules(node, usage) if node in selected else None
            selected.update(node.parents)
            saved[node] = node.inputs, node.out
            if node.op is corner and step is pull:  # only a second derivative meets one
                step = minding_corners(pull)
            return step(node, g, rules)
        return pull(node, g)

    return sparing


def _sparing_rules(node: Any, usage: Usage) -> Rules | None:
    if node.op is matmul_op:  # its sums would spread a NaN before it could be mended
        return sparing_matmul.rules
    if is_a_loop(node.op):  # whose steps may need to know
        return rules_with(node.op, uses=partial(usage, node))
    return None if node.op.keeps_zeros else _Mended(node, usage)


@dataclass(slots=True)
class _Mended:
    """The rules of a record, with 0 for the NaN that an unused entry would get."""

    node: Any
    usage: Usage

    def __getitem__(self, position: int) -> Rule:
        return partial(self._share, position)

    def _share(self, position: int, xp: Any, g: Value, out: Value, *inputs: Value, **params: Any) -> Value:
        op = self.node.op
        if op.kind == "matrices" and op.name in _ASKING:
            params["uses"] = partial(self.usage, self.node)
        share = op.rules[position](xp, g, out, *inputs, **params)
        if share is None or not (op.kind == "reduce" or share.shape == g.shape):
            return share
        if not isinstance(share, Tensor) and not has_nan(share):
            return share
        if position == 0 and (poles := _at_poles(op, *inputs)) is not None:
            g = xp.where(poles, self.usage(self.node), g)
        return xp.keep_zero(g, share)


def needs_uses(op: Op, others: Sequence[Value]) -> bool:
    """Whether its share can depend on why a gradient is 0. `others` are its inputs after the first."""
    return _has_poles(op, others) or (op.kind == "matrices" and op.name in _ASKING)


def _has_poles(op: Op, others: Sequence[Value]) -> bool:
    if op.kind == "opaque" or op.name not in _POLES or op.composite:  # a rescued log has no pole
        return False
    return not (others and type(others[0]) in (int, float) and others[0] >= 1)


def _at_poles(op: Op, x: Value, *others: Value) -> Value:
    """Where `op` has an infinite slope, or None if it is known to have none."""
    if not _has_poles(op, others):
        return None
    poles = functools.reduce(operator.or_, (x == pole for pole in _POLES[op.name]))
    return poles if isinstance(poles, Tensor) or poles.any() else None


def has_nan(x: Any) -> bool:
    """Whether any entry is NaN, in one quick pass: a sum of squares is NaN for no other reason."""
    flat = x.ravel("K")
    total = quick.flat_dot(flat, flat)
    return bool(total != total)


def _mend(g: Value, share: Value) -> Value:
    return np.where((g == 0) & (share != share), 0, share)


# Only a NaN is replaced. Replacing every share of a zero `g` would also erase its derivative by `g`.
keep_zero = Op(
    "keep_zero",
    lambda g, share: _mend(g, share) if has_nan(share) else share,
    [
        lambda xp, h, out, g, share: None,
        lambda xp, h, out, g, share: xp.gate((g != 0) | (share == share), h),
    ],
    selects=True,
    keeps_zeros=True,
    expand=_mend,
    doc="A rule's result `share`, with 0 where it is NaN only because a zero gradient met an infinite slope.",
)


def _sparing_product(a: Any, b: Any, transposed: bool = False) -> Any:
    """The product in which 0 · inf and 0 · NaN are 0."""
    out = quick.product(a, b, transposed)
    if not has_nan(out):
        return out

    def meet(left: Any, right: Any) -> Any:
        return quick.product(left.astype(np.float32), right.astype(np.float32), transposed) > 0

    def infinite_terms(sign: int) -> Any:
        by_a = meet(a == np.inf, sign * b > 0) | meet(a == -np.inf, sign * b < 0)
        return by_a | meet(sign * a > 0, b == np.inf) | meet(sign * a < 0, b == -np.inf)

    finite = quick.product(np.where(np.isfinite(a), a, 0), np.where(np.isfinite(b), b, 0), transposed)
    up, down = infinite_terms(1), infinite_terms(-1)
    undefined = meet(a != a, b != 0) | meet(a != 0, b != b) | (up & down)
    return np.where(undefined, np.nan, np.where(up, np.inf, np.where(down, -np.inf, finite)))[()]


class _Sparing:
    """The `xp` under which matmul's own rules spare zeros."""

    def __init__(self, xp: Any) -> None:
        self.matmul, self._keep_zero = xp.sparing_matmul, xp.keep_zero

    def multiply(self, g: Value, vector: Value) -> Value:
        return self._keep_zero(g, g * vector)


def _sparing_share(position: int, xp: Any, *values: Value, **params: Any) -> Value:
    return matmul_op.rules[position](_Sparing(xp), *values, **params)  # type: ignore[index]


sparing_matmul = Op(
    "sparing_matmul",
    _sparing_product,
    [partial(_sparing_share, 0), partial(_sparing_share, 1)],
    kind="other",
    batch=multiplying,
    keeps_zeros=True,
)
