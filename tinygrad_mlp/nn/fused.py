"""Runs of ops that stay one record until somebody reads the tape.

On a small network, keeping a record costs more than the arithmetic. Only a plain `backward()` ever meets a
fused one: `ancestors` splits it for every other reader, and none is made under `jit`, `grad` or
`detect_anomaly`. `dense` and `cross_entropy` give None for anything unusual, which then goes op by op.
While `jit` traces they are not called at all, as it would take the time to read them.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, quick
from tinygrad_mlp.autograd.convert import snapshot
from tinygrad_mlp.autograd.mode import mode, switched
from tinygrad_mlp.autograd.namespace import ARRAYS
from tinygrad_mlp.autograd.op import Fused, Op, Value
from tinygrad_mlp.autograd.tape import Node, ancestors, tick
from tinygrad_mlp.autograd.tensor import Tensor, wrap

_LAST_AXIS = (1,)


def _split(node: Node, spelled_out: Callable[..., Any], values: Sequence[Any]) -> None:
    """Put the records of `spelled_out(*values)` in the place of `node`, which becomes the last of them."""
    start = tick()
    with switched(recording=True, trace=None, anomaly=False), np.errstate(all="ignore"):
        last = spelled_out(*map(wrap, values, node.parents))._node
    records = ancestors([last], start)
    for before, record in enumerate(reversed(records)):
        record.seq = node.seq - before / len(records)
        if node.released:
            record.inputs = record.out = None
    node.op, node.inputs, node.params, node.parents = last.op, last.inputs, last.params, last.parents


class _SmallArrays:
    """The `xp` for matmul's rules where `quick.product` is known to choose `dot`."""

    @staticmethod
    def matmul(a: Any, b: Any, transposed: bool = False) -> Any:
        return a.dot(b.T if transposed else b)


def _dense_shares(g: Value, node: Any, selected: bool) -> list[Value]:
    """The rules of add, matmul and the activation, from the last layer to the first."""
    adding: Any = ops.add.rules
    multiplying: Any = ops.matmul_op.rules
    activation, parents = node.params["activation"], node.parents
    shares: list[Value] = []
    for z, x, w, b, xp, for_w, for_b in reversed(node.inputs):
        if selected:
            multiplying, xp = ops.matmul_op.selected_rules, ARRAYS
        h = adding[0](xp, g, None, None, b)
        shares.append(for_b and quick.column_sums(adding[1](xp, g, None, None, b)))
        shares.append(for_w and multiplying[1](xp, h, None, x, w, True))
        if z is None:
            break
        h = multiplying[0](xp, h, None, x, w, True)
        g = activation.rules[0](ARRAYS, h, x, z)
        if selected and not activation.keeps_zeros:
            g = ARRAYS.keep_zero(h, g)
        selected = selected or activation.selects
    shares.append(parents[0] and multiplying[0](xp, h, None, x, w, True))
    return shares[::-1]


def _split_dense(node: Node) -> None:
    activation, widths = node.params["activation"], node.params["widths"]

    def spelled_out(x: Tensor, *weights: Tensor) -> Tensor:
        for i in range(0, len(weights), 2):
            x = ops.add(ops.matmul_op(activation(x) if i else x, weights[i], transposed=True), weights[i + 1])
        return x

    if node.inputs is not None:
        values = [node.inputs[0][1], *(array for layer in node.inputs for array in layer[2:4])]
    else:
        shapes = [shape for n_in, n in itertools.pairwise(widths) for shape in ((n, n_in), (n,))]
        values = [np.zeros(shape, node.dtype) for shape in ((node.shape[0], widths[0]), *shapes)]
    _split(node, spelled_out, values)


_DENSE = Op("add", np.add, fused=Fused(_dense_shares, _split_dense))
_SELECTING_DENSE = Op("add", np.add, fused=_DENSE.fused, selects=True)


def dense(x: Any, layers: Iterable[Any], activation: Op | None = None) -> Tensor | None:
    """`x @ layer.weight.T + layer.bias` for each layer in turn, with an elementwise op between them."""
    if mode.anomaly or mode.differentiating:
        return None
    recording = mode.recording
    parents: list[Node | None]
    if type(x) is np.ndarray:
        x, parents = snapshot(x) if recording else x, [None]
    else:
        x, parents = x._read(), [x._node]
    if x.ndim != 2:
        return None
    (n, n_in), dtype = x.shape, x.dtype
    saved: list[Any] = []
    widths = []
    z = None
    for layer in layers:
        weight, bias = layer.weight, layer.bias
        if type(weight) is not Tensor or type(bias) is not Tensor:
            return None
        w = weight._value if weight._link is None else weight._read()
        b = bias._value if bias._link is None else bias._read()
        n_out = b.size
        if b.ndim != 1 or w.shape != (n_out, n_in) or not (w.dtype is b.dtype is dtype):
            return None
        if z is not None:
            x = activation.forward(z)  # type: ignore[union-attr]
        xp: Any = ARRAYS
        if n > 1 and n_in > 1 and (n + n_in) * (n_in + n_out) < 4 * quick.SMALL_PRODUCT:
            xp, out = _SmallArrays, np.empty((n, n_out), dtype)
            out[...] = b  # quicker than a broadcast inside the sum
            out += x.dot(w.T)
        else:
            out = quick.product(x, w, transposed=True)
            out += b
        if recording and (saved or weight._node or bias._node or parents[0]):
            saved.append((z if saved else None, x, w, b, xp, weight._node, bias._node))
            parents += weight._node, bias._node
            widths.append(n_in)
        z, n_in = out, n_out
    if not saved:
        return wrap(z)
    widths.append(n_in)
    op = _SELECTING_DENSE if activation is not None and activation.selects and len(saved) > 1 else _DENSE
    return wrap(z, Node(op, saved, {"activation": activation, "widths": widths}, parents, z))


def _cross_entropy_shares(g: Value, node: Any, selected: bool) -> tuple[Value, None]:
    """`(P - Y) / n`, as each row of the target sums to 1."""
    _, target, p = node.inputs
    share = p - target
    share *= g / len(share)
    return ARRAYS.keep_zero(g, share) if selected else share, None


def _split_cross_entropy(node: Any) -> None:
    def spelled_out(z: Tensor, target: Tensor) -> Tensor:
        return ops.nll(ops.log_softmax_op(z, axis=_LAST_AXIS), target, count=len(z))

    _split(node, spelled_out, (node.inputs or [np.zeros(node.parents[0].shape, node.dtype)] * 2)[:2])


_CROSS_ENTROPY = Op("nll", ops.nll.forward, fused=Fused(_cross_entropy_shares, _split_cross_entropy))


def cross_entropy(scores: Any, labels: Any) -> Tensor | None:
    """The mean loss of recorded (n, classes) scores for n integer labels."""
    if mode.anomaly or mode.differentiating or not mode.recording:
        return None
    if type(scores) is not Tensor or scores._link is not None or scores._node is None:
        return None
    z, shape = scores._value, scores._node.shape
    if type(labels) is not np.ndarray or labels.dtype.kind not in "iu" or len(shape) != 2:
        return None
    n, classes = shape
    if labels.shape != (n,) or classes < 2 or not n:
        return None
    target = ops.one_hot.forward(labels, classes, z.dtype)
    p = quick.small_softmax(z, _LAST_AXIS, True)
    if p is None:
        log_p = ops.log_softmax_op.forward(z, _LAST_AXIS)
        p = ops.exp.forward(log_p)
    else:
        log_p = np.log(p)
    out = ops.nll.forward(log_p, target, n)
    return wrap(out, Node(_CROSS_ENTROPY, (z, target, p), {}, (scores._node, None), out))
