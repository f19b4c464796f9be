"""Right gradients on which checkers cry wolf. Each function makes `(loss, hand, args)` such a case."""

import functools

import numpy as np

from benchmarks.diagnosis.networks import BINARY, RESIDUAL, ROWS, SQUASHED, TIED, sigmoid
from tinygrad_mlp.autograd.tree import map_leaves


def _floats(change, args):
    return map_leaves(lambda x: change(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x, args)


def _with_loss(change, loss):
    return functools.wraps(loss)(lambda *args: change(loss(*args)))


def float32(loss, hand, args):
    return loss, hand, _floats(lambda x: x.astype(np.float32), args)


def on_the_kink(loss, hand, args):
    params, X, *rest = args
    return loss, hand, (params | {"b1": 0 * params["b1"]}, X * (np.arange(len(X)) % 2)[:, None], *rest)


def large_inputs(loss, hand, args):
    return loss, hand, (args[0], 1e4 * args[1], *args[2:])


def offset_loss(loss, hand, args):
    return _with_loss(lambda value: value + 1e6, loss), hand, args


def tiny_loss(loss, hand, args):
    return (
        _with_loss(lambda value: 1e-7 * value, loss),
        lambda *a: _floats(lambda g: 1e-7 * g, hand(*a)),
        args,
    )


def saturated(loss, hand, args):
    return loss, hand, (_floats(lambda W: 40 * W / np.abs(W).max(), args[0]), *args[1:])


def near_a_minimum(loss, hand, args):
    params, X, _ = args
    return loss, hand, (params, X, RESIDUAL.loss(*args)[1]["out"] + 1e-12)


def guarded_logarithm(loss, hand, args):
    def guarded(W1, b1, W2, b2, X, Y):
        A = sigmoid(W2 @ np.tanh(W1 @ X + b1) + b2)
        return -np.mean(Y * np.log(A + 1e-12) + (1 - Y) * np.log(1 - A + 1e-12))

    return guarded, hand, args


def unrecordable(loss, hand, args):
    return functools.wraps(loss)(lambda *args: loss(*map_leaves(np.asarray, args))), hand, args


HARD = [
    (SQUASHED, [float32]),
    (ROWS, [float32]),
    (ROWS, [on_the_kink]),
    (ROWS, [on_the_kink, float32]),
    (SQUASHED, [large_inputs]),
    (RESIDUAL, [large_inputs, float32]),
    (TIED, [offset_loss]),
    (TIED, [tiny_loss]),
    (SQUASHED, [saturated]),
    (SQUASHED, [saturated, float32]),
    (RESIDUAL, [near_a_minimum]),
    (RESIDUAL, [near_a_minimum, float32]),
    (BINARY, [guarded_logarithm]),
    (TIED, [offset_loss, unrecordable]),
    (SQUASHED, [large_inputs, unrecordable]),
    (SQUASHED, [saturated, unrecordable]),
    (ROWS, [on_the_kink, unrecordable]),
    (RESIDUAL, [near_a_minimum, unrecordable]),
    (ROWS, [float32, unrecordable]),
]


def hard_case(network, changes, seed, scale):
    case = (*network.functions(named=False), network.arguments(seed, scale))
    for change in changes:
        case = change(*case)
    return case
