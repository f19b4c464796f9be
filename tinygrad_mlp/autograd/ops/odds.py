"""A probability `p` also remembers the way to `log(1 - p)`, which is lost as soon as `p` rounds to 1."""

from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.ops import links
from tinygrad_mlp.autograd.ops.links import Link, Logs, Probability, root_of


@dataclass(slots=True)
class Odds(Probability):
    against: Logs
    subtracted: bool = False  # whether the values came from `1 - p`, so that small ones have few digits


@dataclass(slots=True)
class Negated(Link):
    """The link of `-p`, for `log1p(-p)`."""

    odds: Odds


def odds_of(x: Any) -> Odds | None:
    """The ways to both logarithms, if `x` is a probability or a view of one."""
    source = root_of(x)._link if isinstance(x, Tensor) else None
    if not isinstance(source, Odds):
        return None
    link = x._link
    if link is source:
        return source  # type: ignore[no-any-return]
    return Odds(lambda: link.cut(source.logs()), lambda: link.cut(source.against()), source.subtracted)


def moved(op: Op, x: Tensor, *indices: Tensor, **params: Any) -> Tensor:
    """`links.moved`, keeping both logarithms."""
    result = links.moved(op, x, *indices, **params)
    if result._link is not None and (odds := odds_of(x)) is not None:
        fixed = [index.detach() for index in indices]
        result._link = Odds(
            result._link.logs, lambda: apply(op, odds.against(), *fixed, **params), odds.subtracted
        )
    return result
