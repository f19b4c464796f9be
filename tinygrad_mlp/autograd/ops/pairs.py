"""Two ops in a row, kept as one record until somebody reads the tape.

On a small network, keeping a record costs more than the arithmetic. Only a plain `backward()` ever meets a
pair: `ancestors` splits it for every other reader, and none is made under `jit`, `grad` or `detect_anomaly`.
"""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd import quick
from tinygrad_mlp.autograd.convert import snapshot
from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.autograd.namespace import ARRAYS
from tinygrad_mlp.autograd.op import Op, Pair, Value
from tinygrad_mlp.autograd.ops.arithmetic import add
from tinygrad_mlp.autograd.ops.probability import log_softmax_op, nll, one_hot
from tinygrad_mlp.autograd.ops.products import matmul_op
from tinygrad_mlp.autograd.ops.selection import keep_zero
from tinygrad_mlp.autograd.tape import Node
from tinygrad_mlp.autograd.tensor import Tensor, wrap

_NO_PARAMS: dict[str, Any] = {}
_LAST_AXIS = (1,)


def _split(node: Node, first: Op, params: dict[str, Any], like: Node, second: Op, **settings: Any) -> None:
    """Make `node` a record of `second`, on its last input and on a new record of `first` for the others.

    The result of `first` has the shape and dtype of `like`.
    """
    *parents, last_parent = node.parents
    inner = Node(first, None, params, parents, like)
    inner.seq, inner.out = node.seq - 1, None
    if node.inputs is not None:
        inner.inputs = node.inputs[: len(parents)]
        with np.errstate(all="ignore"):
            inner.out = first.forward(*inner.inputs, **params)
        node.inputs = [inner.out, node.inputs[len(parents)]]
    node.op, node.params, node.parents = second, settings, [inner if any(parents) else None, last_parent]


class _SmallArrays:
    """The `xp` for matmul's rules where `quick.product` is known to choose `dot`."""

    @staticmethod
    def matmul(a: Any, b: Any, transposed: bool = False) -> Any:
        return a.dot(b.T if transposed else b)


def _affine_shares(g: Value, node: Any, selected: bool) -> tuple[Value, ...]:
    """The rules of add and of matmul, one after the other."""
    (x, w, b, xp), (for_x, for_w, for_b) = node.inputs, node.parents
    adding: Any = add.rules
    multiplying: Any = matmul_op.rules
    if selected:
        multiplying, xp = matmul_op.selected_rules, ARRAYS
    h = adding[0](xp, g, None, None, b)
    return (
        for_x and multiplying[0](xp, h, None, x, w, True),
        for_w and multiplying[1](xp, h, None, x, w, True),
        for_b and quick.column_sums(adding[1](xp, g, None, None, b)),
    )


_AFFINE = Op(
    "add",
    np.add,
    pair=Pair(_affine_shares, lambda node: _split(node, matmul_op, {"transposed": True}, node, add)),
)


def affine(x: Any, weight: Any, bias: Any) -> Tensor | None:
    """`x @ weight.T + bias` for a Tensor or array `x`, or None if the ops must go one by one."""
    if mode.trace is not None or mode.anomaly or mode.differentiating:
        return None
    if type(bias) is not Tensor or type(weight) is not Tensor:
        return None
    w = weight._value if weight._link is None else weight._read()
    b = bias._value if bias._link is None else bias._read()
    if type(x) is np.ndarray:
        x, parent = snapshot(x) if mode.recording else x, None
    else:
        x, parent = x._value if x._link is None else x._read(), x._node
    if x.ndim != 2 or b.ndim != 1 or not (x.dtype is w.dtype is b.dtype):
        return None
    n, n_in = x.shape
    if w.shape != (b.size, n_in):
        return None
    xp: Any = ARRAYS
    if n > 1 and n_in > 1 and (n + n_in) * (n_in + b.size) < 4 * quick.SMALL_PRODUCT:
        xp, out = _SmallArrays, np.empty((n, b.size), b.dtype)
        out[...] = b  # quicker than a broadcast inside the sum
        out += x.dot(w.T)
    else:
        out = x @ w.T
        out += b
    if not (mode.recording and (weight._node or bias._node or parent)):
        return wrap(out)
    return wrap(out, Node(_AFFINE, (x, w, b, xp), _NO_PARAMS, (parent, weight._node, bias._node), out))


def _cross_entropy_shares(g: Value, node: Any, selected: bool) -> tuple[Value, ...]:
    """`(P - Y) / n`, as each row of the target sums to 1."""
    _, target, log_p = node.inputs
    share = np.exp(log_p)
    share -= target
    share *= g / len(share)
    return keep_zero.forward(g, share) if selected else share, None


def _split_cross_entropy(node: Any) -> None:
    scores = node.parents[0]
    _split(node, log_softmax_op, {"axis": _LAST_AXIS}, scores, nll, count=scores.shape[0])


_CROSS_ENTROPY = Op("nll", nll.forward, pair=Pair(_cross_entropy_shares, _split_cross_entropy))


def mean_cross_entropy(scores: Any, labels: Any) -> Tensor | None:
    """The loss of recorded (n, classes) scores for n integer labels, or None as for `affine`."""
    if mode.trace is not None or mode.anomaly or mode.differentiating or not mode.recording:
        return None
    if type(scores) is not Tensor or scores._link is not None or scores._node is None:
        return None
    z, shape = scores._value, scores._node.shape
    if type(labels) is not np.ndarray or labels.dtype.kind not in "iu" or len(shape) != 2:
        return None
    n, classes = shape
    if labels.shape != (n,) or classes < 2 or not n:
        return None
    target = one_hot.forward(labels, classes, z.dtype)
    log_p = log_softmax_op.forward(z, _LAST_AXIS)
    out = nll.forward(log_p, target, n)
    return wrap(out, Node(_CROSS_ENTROPY, (z, target, log_p), _NO_PARAMS, (scores._node, None), out))
