import inspect

import numpy as np
import pytest
import scipy.sparse

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import REGISTRY, named
from tinygrad_mlp.explain.printer import gradient_text
from tinygrad_mlp.explain.recorded import record
from tinygrad_mlp.explain.steps import in_steps

from .running import assert_matches_tape, network_2, network_2_arguments

EYE = np.eye(3)
PRINTABLE = [op for op in REGISTRY if op.name != "flush"]  # which only optimisers use, on their state


def on_masks(op):
    return lambda a, b: op(a > 1, b > 0)


# How to call the ops that need more than one or two float matrices.
CALLS = {
    **{name: on_masks(named(name)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{
        name: lambda a, b, name=name: named(name)(a, axis=(1,), keepdims=False)
        for name in ("sum", "mean", "max", "min", "norm", "logsumexp")
    },
    **{name: lambda a, b, name=name: named(name)(a, axis=(0,)) for name in ("softmax", "log_softmax")},
    **{
        name: lambda a, b, name=name: getattr(np, name)(a, axis=0) for name in ("argmax", "argmin", "argsort")
    },
    "astype": lambda a, b: a.astype(int) + (b > 0).astype(float) * a,
    "broadcast_to": lambda a, b: np.broadcast_to(a[0], (3, 3)),
    "checked": lambda a, b: ops.checked(a.detach(), b < 9, error=ValueError),
    "cholesky": lambda a, b: np.linalg.cholesky(a @ a.T + EYE),
    "concatenate": lambda a, b: np.concatenate([a[:, :1], b[:, 1:]], axis=1),
    "corner": lambda a, b: ops.corner(a, np.floor(b)),
    "completion": lambda a, b: np.linalg.qr(a[:, :2], "complete").Q,
    **dict.fromkeys(("eigenvalues", "eigenvectors", "factorise"), lambda a, b: np.add(*np.linalg.eigh(a))),
    **dict.fromkeys(("singular_values", "singular_vectors"), lambda a, b: sum(np.linalg.svd(a))),
    "orthonormal": lambda a, b: sum(np.linalg.qr(a)),
    "substitute": lambda a, b: tm.cho_solve((a, True), b),
    "pinv": lambda a, b: np.linalg.pinv(a[:2]).sum(1),
    "polygamma": lambda a, b: tm.polygamma(2, a),
    "bessel_i": lambda a, b: ops.bessel_i(a, n=2),
    "partition": lambda a, b: np.partition(a, 1),
    "searchsorted": lambda a, b: np.interp(a, np.sort(b[0]), b[1]),
    "sparse_matmul": lambda a, b: scipy.sparse.csr_array(np.tri(3)) @ a,
    "cumsum": lambda a, b: np.cumsum(a, axis=1),
    "gate": lambda a, b: ops.gate(a > 0, b),
    "getitem": lambda a, b: a[None, ..., ::-1][0, np.array([2, 2, 0])],
    "invert": lambda a, b: ~(a > 0),
    "matmul": lambda a, b: ops.matmul_op(a, b, transposed=True),
    "nll": lambda a, b: ops.nll(a, b, count=3),
    "one_hot": lambda a, b: ops.one_hot(a.argmax(axis=0), classes=3, dtype=a.dtype),
    "reshape": lambda a, b: a.reshape(9, 1).T.reshape(3, 3),
    "right_shift": lambda a, b: (a * 10).astype(int) >> 1,
    "round": lambda a, b: np.round(a, 1),
    "scatter": lambda a, b: np.diag(a[0]),
    "setitem": lambda a, b: ops.updated(a, (np.array([0, 0]), slice(1, None)), b[:2, :2]),
    "transpose": lambda a, b: np.stack([a, b]).transpose(1, 2, 0).mT.sum(axis=1),
    "where": lambda a, b: np.where(a > 0, a, b),
}


def plain_call(op):
    parameters = () if isinstance(op.forward, np.ufunc) else inspect.signature(op.forward).parameters.values()
    count = (
        getattr(op.forward, "nin", None)
        or len(op.rules or ())
        or sum(p.default is p.empty for p in parameters)
    )
    return lambda *operands: op(*operands[:count])


@pytest.mark.parametrize("op", PRINTABLE, ids=lambda op: op.name)
def test_every_op_prints_as_source_with_its_value_and_its_rules(op):
    call = CALLS.get(op.name) or plain_call(op)

    def f(a, b, weights):  # the gradient of `weights` is the op's value
        return (call(a, b) * weights).sum()

    assert_matches_tape(f, *np.random.default_rng(0).uniform(*op.domain, size=(2, 3, 3, 3)))


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: a - (b - a) - a / (b / a) / (a * b),
        lambda a, b: (-a) ** 2 - a**2 + (a**b) ** a + a ** (b**a) + 2.0**-a + (-2.0) ** np.floor(a) * b,
        lambda a, b: a * (a @ b) @ (a * b) % 7 * ((a > 1) == (b > 1)),
        lambda a, b: np.minimum(a, np.inf) * 1e-300 * 1e300 + np.float32(0.1) * b * np.array([0.1, -2, 1e22]),
        lambda a, b: a[:0].sum() + a[()] * np.arange(3, dtype=np.uint8) + b[True],
    ],
)
def test_brackets_and_literals(f):
    assert_matches_tape(
        lambda a, b: f(a, b).sum(), *np.random.default_rng(1).uniform(0.5, 2, size=(2, 2, 3, 3))
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Z1", "dZ1 = dA1 * A1 * (1 - A1)"),
        ("W2", "dW2 = dZ2 @ A1.T"),
        ("b1", "db1 = np.sum(dZ1, axis=1, keepdims=True)"),
        ("P", "dP = -Y / 8 / np.sum(Y * P, axis=0)"),
    ],
)
def test_one_gradient_in_terms_of_its_neighbours(name, text):
    run = in_steps(record(network_2, network_2_arguments(0)))
    assert gradient_text(run.named[name], run.root, {node: key for key, node in run.named.items()}) == text


def test_labels_and_unnamed_values_in_one_gradient():
    y = np.array([1, 0])
    run = record(lambda z: tm.sigmoid(z)[y].sum(), [np.ones(2)])
    z = run.named["z"]
    assert gradient_text(z, run.root, {z: "z"}, {"y": y}) == (
        "dz = scatter(np.ones((2,)), np.s_[y], (2,)) * t1 * (1 - t1), where t1 = sigmoid(z)"
    )


def test_one_gradient_behind_a_selection_is_plain():
    def f(W, x):
        s = np.log(W @ np.log(x))
        return s[0], {"s": s}

    run = record(f, [np.ones((2, 2)), np.full(2, 3.0)])
    text = gradient_text(run.named["x"], run.root, {node: key for key, node in run.named.items()})
    assert text == "dx = ((ds / (W @ np.log(x))) @ W) / x"
