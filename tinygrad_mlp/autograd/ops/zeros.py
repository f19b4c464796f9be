"""Behind a selection a zero gradient means "not used", and must stay 0 even against an infinite slope."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import quick
from tinygrad_mlp.autograd.core.op import EachInput, Op, Rules, Value
from tinygrad_mlp.autograd.core.tape import Node, Pull, Shares
from tinygrad_mlp.autograd.ops.batching import multiplying
from tinygrad_mlp.autograd.ops.corners import corner, minding_corners
from tinygrad_mlp.autograd.ops.primitives import matmul_op


def sparing_zeros(pull: Pull, seeds: Iterable[Node]) -> Pull:
    """Wrap `pull` for one walk. A seed that is no scalar may select too, by holding zeros."""
    selected: set[Node | None] = {node for node in seeds if node.shape}
    step = pull

    def sparing(node: Any, g: Value) -> Shares:
        nonlocal step
        if node in selected or node.op.selects:
            rules = sparing_rules(node.op) if node in selected else None
            selected.update(node.parents)
            if node.op is corner and step is pull:  # only a second derivative meets one
                step = minding_corners(pull)
            return step(node, g, rules)
        return pull(node, g)

    return sparing


def sparing_rules(op: Op) -> Rules | None:
    if op is matmul_op:  # its sums would spread a NaN before it could be mended
        return sparing_matmul.rules
    return op.rules if op.keeps_zeros else EachInput(partial(_mended_share, op))


def _mended_share(op: Any, position: int, xp: Any, g: Value, *values: Value, **params: Any) -> Value:
    share = op.rules[position](xp, g, *values, **params)
    pairs_up = share is not None and (op.kind == "reduce" or share.shape == g.shape)
    return xp.keep_zero(g, share) if pairs_up else share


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
