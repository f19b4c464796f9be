import numpy as np
import pytest
from hypothesis import given

import tinygrad_mlp as tm
from tinygrad_mlp import testing
from tinygrad_mlp.explain.recorded import record
from tinygrad_mlp.explain.steps import in_steps

Y = np.eye(3)[[0, 1, 2, 0]]


def steps(f, *args):
    return [node.op.name for node in in_steps(record(f, args)).nodes if node.op]


def sigmoid_by_halves(z):
    out, positive = np.zeros_like(z), z >= 0
    out[positive] = 1 / (1 + np.exp(-z[positive]))
    out[~positive] = np.exp(z[~positive]) / (1 + np.exp(z[~positive]))
    return out


def softmax(z):
    e = np.exp(z - z.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def log_softmax(z):
    return z - np.log(np.exp(z).sum(1))[:, None]


SPELLINGS = [
    (lambda z: 1 / (1 + np.exp(-z)), ["sigmoid"]),
    (lambda z: np.exp(z) / (np.exp(z) + 1), ["sigmoid"]),
    (lambda z: 0.5 * (1 + np.tanh(z / 2)), ["sigmoid"]),
    (lambda z: (1 + np.exp(-np.clip(z, -500, 500))) ** -1, ["sigmoid"]),
    (sigmoid_by_halves, ["sigmoid"]),
    (lambda z: 1 / (1 + np.exp(z)), ["negative", "sigmoid"]),
    (lambda z: (np.exp(2 * z) - 1) / (np.exp(2 * z) + 1), ["tanh"]),
    (lambda z: np.maximum(0, z), ["relu"]),
    (lambda z: z * (z > 0), ["relu"]),
    (lambda z: np.where(z < 0, 0, z), ["relu"]),
    (lambda z: (z + abs(z)) / 2, ["relu"]),
    (lambda z: np.log(1 + np.exp(z)), ["softplus"]),
    (softmax, ["softmax"]),
    (log_softmax, ["log_softmax"]),
    (lambda z: np.log(np.exp(z).sum(0)), ["logsumexp"]),
    (lambda z: -np.sum(Y * np.log(softmax(z))) / 4, ["softmax", "log", "nll"]),
    (lambda z: np.mean(-np.sum(log_softmax(z) * Y, axis=1)), ["log_softmax", "nll"]),
    # These agree with a known function on some inputs only.
    (lambda z: np.where(z > 0, z, 0.1 * z), ["multiply", "where"]),
    (lambda z: np.clip(z, 0, 6), ["relu", "minimum"]),
    (lambda z: z * 1.0, ["multiply"]),
]


@pytest.mark.parametrize(("f", "expected"), SPELLINGS)
@pytest.mark.parametrize(
    "change", [lambda z: z, lambda z: 0.01 * np.abs(z)], ids=["mixed", "small and positive"]
)
def test_spellings_are_recognised_by_their_values(f, expected, change):
    assert steps(f, change(np.random.default_rng(0).normal(size=(4, 3)))) == expected


@given(testing.arrays())
def test_a_sigmoid_is_found_at_any_point(z):
    assert steps(lambda z: 1 / (1 + np.exp(-z)), z) == ["sigmoid"]


def test_a_named_value_is_not_swallowed():
    def f(z):
        e = np.exp(-z)
        return 1 / (1 + e), {"e": e}

    run = in_steps(record(f, [np.array([0.5, -1.0])]))
    assert run.named["e"] in run.nodes


def test_one_minus_a_sigmoid_is_no_second_sigmoid():
    def f(z):
        a = 1 / (1 + np.exp(-z))
        return np.log(a) + 2 * np.log(1 - a)

    assert steps(f, np.array([0.5, -1.0])).count("sigmoid") == 1


def test_entries_go_by_their_shortest_unique_names():
    x = np.ones(2, np.float32)
    run = record(
        lambda params, layers, X, y: (X.sum(), {"Z": [2 * X]}), [{"b": x}, [{"W": x}, {"W": x}], [1.0, 2], 3]
    )
    assert list(run.named) == ["b", "layers[0].W", "layers[1].W", "X", "Z[0]"]
    assert {node.dtype for node in run.named.values()} == {np.dtype(np.float64)}


def test_float_is_allowed_on_the_result_only():
    assert record(lambda x: float(x.sum()), [np.ones(2)]).root.op.name == "sum"
    with pytest.raises(tm.TapeError, match="final result"):
        record(lambda x: x.sum() * float(x[0]), [np.ones(2)])


def test_a_row_that_is_indexed_twice_is_one_softmax():
    run = record(lambda Z: (np.exp(Z[1]) / np.exp(Z[1]).sum())[0], [np.arange(6.0).reshape(2, 3)])
    assert [node.op.name for node in in_steps(run).nodes if node.op] == ["getitem", "softmax", "getitem"]
