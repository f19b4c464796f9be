"""A probability `p` also remembers the way to `log(1 - p)`, which is lost as soon as `p` rounds to 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Op, named
from tinygrad_mlp.autograd.core.tensor import Tensor, apply, wrap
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


class Crossing:
    """Takes probabilities into or out of `vmap` and `scan`. Only values cross, so the logarithms go along."""

    def __init__(self) -> None:
        self._subtracted: dict[int, bool] = {}  # by the position of each probability
        self._settled = False

    def pack(self, values: Sequence[Any], among: Sequence[bool] | None = None) -> list[Any]:
        """`values`, and then both logarithms of each that was a probability at the first call."""
        if not self._settled:
            found = {i: odds_of(x) for i, x in enumerate(values) if not among or among[i]}
            self._subtracted, self._settled = {i: odds.subtracted for i, odds in found.items() if odds}, True
        if not self._subtracted:
            return list(values)
        return [*values, *(logs for i in self._subtracted for logs in _both_logs(values[i]))]

    def extended(self, settings: Sequence[Any]) -> list[Any]:
        """A setting for each packed value, from one for each of the given."""
        return [*settings, *(settings[i] for i in self._subtracted for _ in range(2))]

    def unpack(self, packed: Sequence[Any]) -> list[Any]:
        count = len(packed) - 2 * len(self._subtracted)
        values = list(packed[:count])
        for i, logs, against in zip(self._subtracted, packed[count::2], packed[count + 1 :: 2], strict=True):
            if type(values[i]) is Tensor:  # an array stays what it is
                values[i] = p = wrap(values[i]._read(), values[i]._node)
                p._link = Odds(logs.copy, against.copy, self._subtracted[i])
        return values


@np.errstate(all="ignore")
def _both_logs(p: Any) -> tuple[Any, Any]:
    odds = odds_of(p)
    return (odds.logs(), odds.against()) if odds else (np.log(p), np.log1p(-p))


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
