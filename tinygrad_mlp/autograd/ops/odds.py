"""A probability `p` also remembers the way to `log(1 - p)`, which is lost as soon as `p` rounds to 1."""

from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.autograd.core.op import Op, named
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.ops import links
from tinygrad_mlp.autograd.ops.links import Link, Logs, Probability, logs_of, root_of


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
    if not isinstance(x, Tensor) or (logs := logs_of(x)) is None:
        return None
    link, source = x._link, root_of(x)._link
    if not isinstance(source, Odds):  # as compiled code returns it. This lasts until `log p` rounds to 0
        return Odds(logs, lambda: named("log")(-named("expm1")(logs())))
    return Odds(
        logs, source.against if link is source else lambda: link.cut(source.against()), source.subtracted
    )


def _with_odds(result: Tensor, op: Op, x: Tensor, *indices: Tensor, **params: Any) -> Tensor:
    if type(result._link) is Probability and (odds := odds_of(x)) is not None:
        fixed = [index.detach() for index in indices]
        result._link = Odds(
            result._link.logs, lambda: apply(op, odds.against(), *fixed, **params), odds.subtracted
        )
    return result


def moved(op: Op, x: Tensor, *indices: Tensor, **params: Any) -> Tensor:
    """`links.moved`, keeping both logarithms."""
    result = links.moved(op, x, *indices, **params)
    return result if result._link is None else _with_odds(result, op, x, *indices, **params)


def linked_view(op: Op, x: Tensor, **params: Any) -> Tensor:
    """`links.view` of a Tensor that has a link, keeping both logarithms where NumPy copies after all."""
    return _with_odds(links.view(op, x, **params), op, x, **params)
