"""Numbers that agree by chance must neither pass a mistake nor choose its fix."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import X, Y, loaded
from tinygrad_mlp.check.comparison import examine
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.script import check_script

LINE = """\
import numpy as np

def cost(w, X, y):
    return np.sum((X @ w - y) ** 2) / 2

def gradient(w, X, y):
    return X.T @ (X @ w - y)
"""


def of_the_script(source, folder, lr=None):
    (path := folder / "train.py").write_text("import numpy as np\n" + source)
    return check_script(str(path), [], None, lr)


def test_weights_of_zero_hide_no_mistake(tmp_path):
    right, wrong = (loaded(x, tmp_path) for x in (LINE, LINE.replace("@ (X @ w", "@ (2 * X @ w")))
    w = np.zeros(4)
    assert tm.compare(right["cost"], right["gradient"], w, X, Y[:, 0])
    report = tm.compare(wrong["cost"], wrong["gradient"], w, X, Y[:, 0])
    assert report.location.line == 7 and "random values of w" in str(report) and not w.any()
    assert examine(Pair(wrong["cost"], wrong["gradient"], (w, X, Y[:, 0]), None, {}), 2, mending=False)


def test_a_target_of_zero_is_not_taken_out(tmp_path):
    source = """\
x, labels, w = np.array([0.3, -1.2]), [0, 1], np.array([0.7, 0.4])
for y in labels:
    p = np.tanh(x @ w)
    loss = (p - y) ** 2 / 2
    delta = (y - p) * (1 - p**2)
    w -= 0.1 * delta * x
"""
    assert "y" in of_the_script(source, tmp_path, 0.1).fix


def test_the_rate_that_was_given_is_not_changed(tmp_path):
    source = """\
x, y, w = 1.3, 0.4, 0.7
loss = (w * x - y) ** 2
dloss = w * x - y
h = 0.1
w = w - h * dloss * x
"""
    assert of_the_script(source, tmp_path, 0.1).location.line in (4, 6)


def test_a_count_too_many_is_taken_out_and_not_made_up_for(tmp_path):
    source = """\
rng, batch_size, width = np.random.default_rng(0), 6, 1
x, y, W = rng.normal(size=(batch_size, width)), rng.normal(size=(batch_size, 2)), np.ones((width, 2))
for _ in range(3):
    out = x @ W
    loss = np.sum((out - y) ** 2)
    grad_out = 2.0 * (out - y) / batch_size
    W -= 0.1 * x.T @ grad_out
"""
    assert of_the_script(source, tmp_path, 0.1).fix == "grad_out = 2.0 * (out - y)"


def test_two_equal_gradients_go_by_the_order_of_the_arguments():
    x, y = X[:, 0], Y[:, 0]

    def cost(c0, c1):
        return np.mean((c0 + c1 * x - y) ** 2)

    def gradients(c0, c1):
        r = c0 + c1 * x - y
        return 2 * np.mean(r), 2 * np.mean(r)

    assert tm.compare(cost, gradients, 0.7, -0.4).fix.startswith("return 2 * np.mean(r), ")


class Gain:
    def __init__(self, factor):
        self.g, self.b, self.factor = np.linspace(1, 2, 4), np.ones(4), factor

    def forward(self, x, squared, *args, **kwargs):
        self.x = x**2 if squared else x
        return self.g * self.x + self.b

    def backward(self, dout):
        self.d_g, self.d_b = self.factor * np.sum(dout * self.x, axis=0), dout.sum(axis=0)


@pytest.mark.parametrize("factor", [1, -1])
def test_a_gain_called_g_is_checked_and_a_keyword_reaches_a_forward_with_idle_args(factor):
    layer = Gain(factor)
    report = tm.compare_layer(layer.forward, layer.backward, X, squared=True)
    assert {row.name: row.verdict == "pass" for row in report.rows} == {"dg": factor == 1, "db": True}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_weight_that_is_updated_in_place_beside_a_returned_one_is_checked(sign):
    def cost(W1, W2, X, Y):
        return np.sum((X @ W1 @ W2 - Y) ** 2) / 2

    def train(W1, W2, X, Y, lr):
        error = X @ W1 @ W2 - Y
        dW1, dW2 = X.T @ error @ W2.T, (X @ W1).T @ error
        W2 -= sign * lr * dW2
        W1 = W1 - lr * dW1
        return W1

    report = tm.compare(cost, train, X[:4], X[2:], X, Y, lr=0.1)
    assert {row.name: row.verdict == "pass" for row in report.rows} == {"dW1": True, "dW2": sign == 1}


@pytest.mark.parametrize(
    ("update", "fix"), [("w -= grad", "w -= 0.01 * grad"), ("w -= 0.01 / grad", "w -= 0.01 * grad")]
)
def test_a_slip_in_the_update_is_mended_there(update, fix, tmp_path):
    source = f"""\
x, y, w = np.linspace(0, 1, 7), np.linspace(3, 1, 7), 0.3
for _ in range(3):
    loss = np.mean((w * x - y) ** 2) / 2
    grad = np.sum((w * x - y) * x) / len(x)
    {update}
"""
    assert of_the_script(source, tmp_path, 0.01).fix == fix


def test_a_fix_has_to_hold_for_the_other_label_too(tmp_path):
    source = """\
X, Y, w = np.array([[0.3, -1.2], [0.8, 0.5]]), np.array([0.0, 1.0]), np.array([0.7, 0.4])
for i, row in enumerate(X):
    p = 1 / (1 + np.exp(-row @ w))
    loss = -Y[i] * np.log(p) - (1 - Y[i]) * np.log(1 - p)
    error = Y[i] + p
    gradient = error * row
    w = w + 0.1 * gradient
"""
    assert of_the_script(source, tmp_path, 0.1).fix == "error = Y[i] - p"


def test_biases_of_zero_leave_no_room_for_a_factor_at_their_kink():
    def cost(W, b):
        return np.sum(np.maximum(0, np.array([[0.0, 0.0], [1.0, 2.0]]) @ W + b))

    def gradients(W, b):
        inputs = np.array([[0.0, 0.0], [1.0, 2.0]])
        dz = 1.0 * (inputs @ W + b >= 0)
        db = dz.mean(axis=0)
        return inputs.T @ dz, db

    assert tm.compare(cost, gradients, np.ones((2, 3)), np.zeros(3)).first_wrong == "db"


def test_a_number_will_do_for_an_array_of_one():
    assert tm.compare(lambda w: np.sum(w**2), lambda w: 2 * w[0], np.array([1.5]))
