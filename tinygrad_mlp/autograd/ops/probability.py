"""Probabilities and their logarithms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import POSITIVE, Op, Shape, Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor, apply, wrap
from tinygrad_mlp.autograd.errors import ALL_MASKED
from tinygrad_mlp.autograd.ops.activations import softplus
from tinygrad_mlp.autograd.ops.arithmetic import (
    exp,
    log1p_op,
    log2_op,
    log10_op,
    multiply,
    negative,
    subtract,
)
from tinygrad_mlp.autograd.ops.batching import Batch, along_axes, broadcasting
from tinygrad_mlp.autograd.ops.links import Logs, logs_of, root_of
from tinygrad_mlp.autograd.ops.odds import Negated, Odds, odds_of
from tinygrad_mlp.autograd.ops.primitives import log_op, sigmoid_op, softmax_op
from tinygrad_mlp.autograd.ops.reductions import Axis, axes_of
from tinygrad_mlp.autograd.ops.selection import checked, where_op
from tinygrad_mlp.autograd.ops.zeros import sparing_matmul
from tinygrad_mlp.autograd.quick import flat_dot, largest, small_softmax, total

_MOST_UNIT_ROWS = 256
_NUMBERS = (int, float, np.float32, np.float64)


def _log_softmax(z: Value, axis: Shape) -> Value:
    if (p := small_softmax(z, axis)) is not None:
        return np.log(p)
    shifted = z - largest(z, axis, True)
    return shifted - np.log(total(np.exp(shifted), axis, True))


def _logsumexp(z: Value, axis: Shape, keepdims: bool) -> Value:
    top = largest(z, axis, True)
    shift = np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):  # all scores -inf: the answer is -inf
        logs = np.log(total(np.exp(z - shift), axis, keepdims))
    return logs + shift.reshape(logs.shape)


def _logsumexp_rule(xp: Any, g: Value, out: Value, z: Value, axis: Shape, keepdims: bool) -> Value:
    """Scores that are all masked have no softmax, and an outer softmax or logsumexp gives them no weight."""
    return xp.keep_zero(g, g * xp.softmax(z, axis=axis))


log_softmax_op = Op(
    "log_softmax",
    _log_softmax,
    [lambda xp, g, out, z, axis: g - xp.exp(out) * xp.sum(g, axis=axis, keepdims=True)],
    kind="other",
    composite=True,
    batch=along_axes,
    hint=ALL_MASKED,
)
logsumexp_op = Op(
    "logsumexp",
    _logsumexp,
    [_logsumexp_rule],
    kind="reduce",
    composite=True,
)


@functools.cache
def _floor(dtype: np.dtype[Any]) -> float:
    """The probability below which digits are lost, or 1 / p leaves no room for a gradient."""
    return float(np.finfo(dtype).tiny / np.finfo(dtype).eps)


def _above_floor(xp: Any, p: Value) -> Value:
    return xp.where(p < _floor(p.dtype), 1, p)


# The log of a probability `p`, which takes its value and gradient from `log_p` where `p` has underflowed.
rescued_log = Op(
    "log",
    lambda p, log_p: np.where(p < _floor(p.dtype), log_p, np.log(_above_floor(np, p))),
    [
        lambda xp, g, out, p, log_p: xp.where(p < _floor(p.dtype), 0, g / _above_floor(xp, p)),
        lambda xp, g, out, p, log_p: xp.gate(p < _floor(p.dtype), g),
    ],
    composite=True,
    domain=POSITIVE,
)
LogForm = Callable[[Tensor], Tensor]


def _with_logs(p: Tensor, z: Tensor, log_p: LogForm, log_against: LogForm) -> Tensor:
    """`p`, with the ways to `log p` and `log(1 - p)` from the scores `z` as they are now."""
    scores, node = (z._read(), None) if p._node is None else (p._node.inputs[0], z._node)  # type: ignore[index]
    p._link = Odds(lambda: log_p(wrap(scores, node)), lambda: log_against(wrap(scores, node)))
    return p


def _scores(z: Any) -> Tensor:
    scores = as_tensor(z)
    return scores if scores.dtype.kind == "f" else scores.astype(np.float64)


def sigmoid(z: Any) -> Tensor:
    """`σ(z) = 1 / (1 + exp(-z))`, entry by entry.

    >>> sigmoid([0.0, 800.0])
    Tensor([0.5, 1. ])
    """
    scores = z if type(z) is Tensor and z._node is not None else _scores(z)
    return _with_logs(apply(sigmoid_op, scores), scores, log_sigmoid, _log_against_sigmoid)


def log_sigmoid(z: Any) -> Tensor:
    """`log σ(z)`, without underflow."""
    return -softplus(-_scores(z))


def _log_against_sigmoid(z: Tensor) -> Tensor:
    return -softplus(z)


def _log_against_softmax(z: Tensor, axis: Shape) -> Tensor:
    """`log(1 - p)`. Only one `p` of a row can be near 1, and `1 - p` is then the sum of the others."""
    logs = log_softmax_op(z, axis=axis)
    likely = logs > -0.5
    others = logsumexp_op(where_op(likely, -np.inf, logs), axis=axis, keepdims=True)
    return where_op(likely, others, log1p_op(-exp(where_op(likely, -1, logs))))


def softmax(z: Any, axis: Axis = -1) -> Tensor:
    """`exp(z) / Σ exp(z)` along `axis`. A score of -inf masks its entry.

    >>> softmax([0.0, 0.0, -np.inf])
    Tensor([0.5, 0.5, 0. ])
    """
    scores = _scores(z)
    axes = axes_of(scores, axis)
    p = apply(softmax_op, scores, axis=axes)
    return _with_logs(
        p, scores, lambda z: log_softmax_op(z, axis=axes), lambda z: _log_against_softmax(z, axes)
    )


def log_softmax(z: Any, axis: Axis = -1) -> Tensor:
    """`z - log Σ exp(z)` along `axis`."""
    scores = _scores(z)
    return apply(log_softmax_op, scores, axis=axes_of(scores, axis))


def logsumexp(z: Any, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log Σ exp(z)`, without overflow."""
    scores = _scores(z)
    if not scores.size:
        return scores.sum(axis, keepdims=keepdims) - np.inf
    return apply(logsumexp_op, scores, axis=axes_of(scores, axis), keepdims=keepdims)


def log(x: Any) -> Tensor:
    """The natural logarithm. Of a softmax or sigmoid, it is right even where the probability underflowed.

    >>> log(softmax([1000.0, -1000.0]))
    Tensor([    0., -2000.])
    """
    return log_from(x, logs_of(x) if isinstance(x, Tensor) else None)


def log_from(p: Any, logs: Logs | None) -> Tensor:
    """`log p`, which is taken from `logs` where `p` has underflowed."""
    return apply(log_op, p) if (rescued := _rescued(p, logs)) is None else rescued


def _rescued(p: Any, logs: Logs | None) -> Tensor | None:
    """`log p`, if `p` is a probability of which some entries have too few digits left."""
    if logs is None:
        return None
    subtracted = getattr(root_of(p)._link, "subtracted", False)
    floor = float(np.finfo(p.dtype).eps) ** 0.4 if subtracted else _floor(p.dtype)
    if not mode.runner.possibly((p._read() < floor).any()):
        return None
    return apply(rescued_log, where_op(p < floor, 0, p) if subtracted else p, logs())


def _complement(q: Tensor, odds: Odds | None) -> Tensor:
    """`q`, which is `1 - p` for a `p` with these odds."""
    if odds is not None:
        q._link = Odds(odds.against, odds.logs, subtracted=True)
    return q


def minus(a: Any, b: Any) -> Tensor:
    """`a - b`."""
    result = apply(subtract, a, b)
    is_from_one = getattr(b, "_link", None) is not None and type(a) in _NUMBERS and a == 1
    return _complement(result, odds_of(b)) if is_from_one else result


def negated(x: Any) -> Tensor:
    """`-x`."""
    result = apply(negative, x)
    if getattr(x, "_link", None) is not None and (odds := odds_of(x)) is not None:
        result._link = Negated(odds)
    return result


def log1p(x: Any) -> Tensor:
    """`log(1 + x)`, accurate near 0. `log1p(-p)` is right even where a probability has rounded to 1."""
    if isinstance(link := getattr(x, "_link", None), Negated):
        q = _complement(1 + x, link.odds)
        if (rescued := _rescued(q, logs_of(q))) is not None:
            likely = x < -0.5
            return where_op(likely, rescued, log1p_op(where_op(likely, 0, x)))
    return apply(log1p_op, x)


def _log_in_base(base: int, op: Op, x: Any) -> Tensor:
    rescued = _rescued(x, logs_of(x) if isinstance(x, Tensor) else None)
    return apply(op, x) if rescued is None else rescued / math.log(base)


def log2(x: Any) -> Tensor:
    """`log x / log 2`, entry by entry."""
    return _log_in_base(2, log2_op, x)


def log10(x: Any) -> Tensor:
    """`log x / log 10`, entry by entry."""
    return _log_in_base(10, log10_op, x)


def xlogy(x: Any, y: Any) -> Tensor:
    """`x log y`, and 0 where `x` is 0 even if `y` is."""
    x = x if type(x) in (int, float) else as_tensor(x)
    y = Tensor(y, dtype=np.result_type(x, 1.0)) if type(y) in (int, float) else as_tensor(y)
    if logs_of(y) is None:
        return multiply(x, log_op(where_op((x == 0) & ((y <= 0) | (y == np.inf)), 1, y)))
    with np.errstate(divide="ignore"):
        logs = log(y)
    return multiply(x, where_op((x == 0) & np.isinf(logs), 0, logs))


def _bad_label(labels: Any, classes: int) -> ValueError:
    known = np.isin(labels, np.arange(classes))
    row = int(np.argmin(known))
    return ValueError(
        f"Label {np.ravel(labels)[row]} in row {row} is not a class: with {classes} classes, labels are the "
        f"whole numbers 0 to {classes - 1}. Renumber the labels, or give the model an output for each class."
    )


_INDEX = np.dtype(np.intp)
_unit_rows = functools.lru_cache(maxsize=16)(lambda size, dtype: np.eye(size, dtype=dtype))


def _one_hot(labels: Any, classes: int, dtype: np.dtype[Any]) -> Any:
    if labels.dtype is _INDEX and labels.ndim == 1 and labels.size and classes <= _MOST_UNIT_ROWS:
        try:
            if labels.item(labels.argmin()) >= 0:
                return _unit_rows(classes, dtype).take(labels, 0)
        except IndexError:
            pass
    hot = labels[..., None] == np.arange(classes)
    if np.count_nonzero(hot) != labels.size:
        raise _bad_label(labels, classes)
    return hot.astype(dtype)


def _one_hot_expanded(labels: Any, classes: int, dtype: np.dtype[Any]) -> Any:
    index = labels.astype(np.int32)
    index = checked(index, (index == labels) & (index >= 0) & (index < classes), error=ValueError)
    return (index[..., None] == np.arange(classes, dtype=np.int32)).astype(dtype)


one_hot = Op(
    "one_hot",
    _one_hot,
    kind="other",
    expand=_one_hot_expanded,
    batch=broadcasting,
    doc="`one_hot(labels, classes=, dtype=)`: rows of 0 with a 1 at each label. Any other label is an error.",
)


def _nll_sparing(log_p: Value, target: Value, count: float) -> Value:
    return (np.where(target == 0, 0, log_p) * target).sum() / -count


def _nll(log_p: Any, target: Any, count: float) -> Any:
    quick = flat_dot(log_p, target)
    return quick / -count if quick == quick else _nll_sparing(log_p, target, count)


def _nll_of_each(op: Op, batch: Batch, *pair: Tensor, count: float) -> Tensor:
    log_p, target = map(batch.spread, pair, batch.mapped)
    size = math.prod(log_p.shape[1:])
    return (
        sparing_matmul(log_p.reshape(batch.size, 1, size), target.reshape(batch.size, size, 1))[:, 0, 0]
        / -count
    )


nll = Op(
    "nll",
    _nll,
    [
        lambda xp, g, out, log_p, target, count: target * (g / -count),
        lambda xp, g, out, log_p, target, count: log_p * (g / -count),
    ],
    kind="other",
    expand=_nll_sparing,
    batch=_nll_of_each,
    doc="`nll(log_p, target, count=)`: `-Σ target log_p / count` for equal shapes, with 0 · -inf as 0.",
)
