import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp import hand

from .running import assert_matches_tape, compiled, hostile, network_2, network_2_arguments, statements

rng = np.random.default_rng(0)


def test_network_2_reads_like_its_derivation():
    assert statements(tm.derive(network_2, *network_2_arguments(0))) == [
        "Z1 = W1 @ X + b1",
        "A1 = sigmoid(Z1)",
        "Z2 = W2 @ A1 + b2",
        "A2 = sigmoid(Z2)",
        "P = softmax(A2, axis=0)",
        "t1 = np.sum(Y * P, axis=0)",
        "loss = -np.mean(np.log(t1))",
        "",
        "dY = -P / 8 / t1",
        "dP = -Y / 8 / t1",
        "dA2 = P * (dP - np.sum(dP * P, axis=0, keepdims=True))",
        "dZ2 = dA2 * A2 * (1 - A2)",
        "dW2 = dZ2 @ A1.T",
        "db2 = np.sum(dZ2, axis=1, keepdims=True)",
        "dA1 = W2.T @ dZ2",
        "dZ1 = dA1 * A1 * (1 - A1)",
        "dW1 = dZ1 @ X.T",
        "db1 = np.sum(dZ1, axis=1, keepdims=True)",
        "dX = W1.T @ dZ1",
    ]


def test_network_2_gives_the_hand_formulas_at_new_arguments():
    backward = compiled(tm.derive(network_2, *network_2_arguments(0)))
    *weights, X, Y = network_2_arguments(1)
    params = dict(zip(["W1", "b1", "W2", "b2"], weights, strict=True))
    expected = hand.backward(params, hand.forward(params, X, squash=True), Y)
    for name, found in zip(["dW1", "db1", "dW2", "db2", "dA0"], backward(*weights, X, Y), strict=False):
        np.testing.assert_allclose(found, expected[name], rtol=1e-11)


def test_binary_cross_entropy_reads_well():
    def loss(Z, y):
        A = 1 / (1 + np.exp(-Z))
        return -1 / 6 * np.sum(y * np.log(A) + (1 - y) * np.log(1 - A)), {"A": A}

    lines = statements(assert_matches_tape(loss, rng.random((2, 6)), rng.random((2, 6))))
    assert "dA = (1 - y) / 6 / (1 - A) - y / 6 / A" in lines, lines


def test_shapes_are_comments():
    lines = tm.derive(network_2, *network_2_arguments(0)).numpy().splitlines()
    assert next(line for line in lines if "dW2 =" in line).endswith("# (3, 4)")


def test_rows_with_relu_and_cross_entropy():
    def loss(W, b, V, X, y):
        Z = X @ W.T + b
        H = np.maximum(0, Z)
        scores = H @ V
        return tm.nn.cross_entropy(scores, y), {"Z": Z, "H": H, "scores": scores}

    def point():
        return [*(rng.normal(size=s) for s in [(4, 5), (4,), (4, 3), (8, 5)]), rng.integers(3, size=8)]

    lines = statements(assert_matches_tape(loss, point(), point()))
    assert {"H = relu(Z)", "dZ = np.where(H > 0, dH, 0)", "dW = dZ.T @ X", "db = np.sum(dZ, axis=0)"} <= {
        *lines
    }


def test_containers_keep_their_structure():
    def loss(layers, settings, x):
        for layer in layers:
            x = np.tanh(layer["W"] @ x) * settings[0]
        return x.sum()

    def point():
        return [[{"W": rng.normal(size=(2, 2))} for _ in range(2)], (rng.normal(), 1.0), rng.normal(size=2)]

    assert_matches_tape(loss, point(), point())


def test_what_is_no_float_has_no_gradient():
    def loss(p, n, how):
        return (p["w"][p["rows"]] ** n).sum()

    backward = compiled(tm.derive(loss, {"w": np.ones(3), "rows": np.array([0, 0])}, 2, "sum"))
    (found,) = backward({"w": np.array([1.0, 2, 3]), "rows": np.array([2, 2])}, 2, "sum")
    assert found["rows"] is None and found["w"].tolist() == [0, 0, 12]
    with pytest.raises(ValueError, match="argument n saw 2"):
        backward({"w": np.ones(3), "rows": np.array([0, 0])}, 3, "sum")


@pytest.mark.parametrize("held", [np.ndarray.tolist, pd.DataFrame, tm.Tensor, np.float32, np.asfortranarray])
def test_data_as_users_hold_it(held):
    X = np.array([[1.0, 2.0], [3.0, 4.0]])
    backward = compiled(tm.derive(lambda X: (X @ X).sum(), held(X)))
    assert backward(held(X))[0].tolist() == [[7, 11], [9, 13]]


def test_other_shapes_are_refused():
    backward = compiled(tm.derive(lambda x: x.mean(), np.ones(4)))
    with pytest.raises(ValueError, match=r"shape \(4,\), not \(5,\)"):
        backward(np.ones(5))


def test_results_share_no_memory():
    a, b, y = np.ones((3, 3))
    for f in (lambda a, b, y: ((a + b) * y).sum(), lambda a, b, y: ((a.T + b[::-1]) * y).sum()):
        arrays = [a, b, y, *compiled(tm.derive(f, a, b, y))(a, b, y)]
        assert not any(np.shares_memory(p, q) for i, p in enumerate(arrays) for q in arrays[:i])


def test_unused_arguments_and_dead_ends_get_zeros():
    def loss(x, unused):
        return x, {"aside": 2 * x}

    dx, dunused = compiled(tm.derive(loss, 1.0, np.ones(2)))(3.0, np.ones(2))
    assert dx == 1 and dunused.tolist() == [0, 0]


def test_named_and_captured_tensors():
    W, table = tm.Tensor(rng.normal(size=(2, 3)), requires_grad=True, name="W"), rng.normal(size=2)

    def loss(x):
        h = np.tanh(W @ x)
        h.name = "hidden"
        return (h * table).sum() + (h / table).sum()

    derivation = assert_matches_tape(loss, [rng.normal(size=3)], [rng.normal(size=3)])
    assert "hidden = np.tanh(W @ x)" in statements(derivation)
    assert derivation.numpy().count("np.array(") == 2 and W.grad is None


@pytest.mark.parametrize("squash", [False, True])
def test_a_model_by_its_input(squash):
    model, y = tm.MLP([3, 4, 3], squash=squash, dtype="float64", seed=0), np.array([0, 2])
    assert_matches_tape(lambda X: model.loss(X, y), [rng.normal(size=(2, 3))], [rng.normal(size=(2, 3))])


def test_a_gradient_inside_the_function():
    def penalty(x):
        return (tm.grad(lambda v: np.sin(v * v).sum())(x) ** 2).sum()

    assert_matches_tape(penalty, [rng.normal(size=3)], [rng.normal(size=3)])


def test_hostile_names_stay_text():
    assert_matches_tape(hostile, [np.array([0.5, -1.0])], [np.array([2.0, 0.1])])
    keys = ['"]; 1/0 #', "\n", 3, ("a", 1)]
    assert_matches_tape(lambda np: sum(x * x for x in np.values()), [dict.fromkeys(keys, 2.0)])


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(1500):
            x = x + 0.001
        return np.sin(x)

    assert compiled(tm.derive(chain, 0.0))(1.0)[0] == pytest.approx(np.cos(2.5))


def endless(x):
    while True:
        x = x + 1


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda x: x * 2, tm.ShapeError, "scalar loss"),
        (lambda x: 3.0, ValueError, "does not depend"),
        (lambda x: tm.custom_op(np.sin, lambda g, out, x: g)(x).sum(), tm.UnsupportedError, "custom op"),
        (lambda x: (x[0] * np.arange(100_001.0)).sum(), tm.UnsupportedError, "100,000 entries"),
        (lambda x: x.sum().backward(), tm.UnsupportedError, "returns its loss"),
        (endless, tm.UnsupportedError, "20,000 operations"),
    ],
)
def test_refusals(f, error, words):
    with pytest.raises(error, match=words):
        tm.derive(f, np.ones(2))


def test_the_printed_lines_are_brief():
    mask = np.arange(12.0).reshape(3, 4)

    def loss(W):
        A = 1 / (1 + np.exp(-W))
        return np.sum(mask * np.log(A + 1e-15) + np.log(1 - A + 1e-15)) + 0.05 * np.sum(W * W)

    text = str(tm.derive(loss, np.linspace(-1, 1, 12).reshape(3, 4)))
    assert text.count("sigmoid(") == 1 and "c1 = np.array(...)" in text and "dW = 0.1 * W + " in text
