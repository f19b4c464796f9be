"""Slips in indices, brackets, branches and the order of updates: each gets its own line, and a fix."""

import runpy
from operator import index

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.depth import slow

NET = """\
import numpy as np

class Net:
    def __init__(self, rng):
        self.__weights = list(rng.normal(size=(3, 4, 4)))

    def cost(self, X, Y):
        self.A = [X]
        for W in self.__weights:
            self.A.append(1 / (1 + np.exp(-self.A[-1] @ W)))
        return -np.sum(Y * np.log(self.A[-1]) + (1 - Y) * np.log(1 - self.A[-1]))

    def train(self, X, Y, lr):
        A, last = self.A[-1], len(self.__weights) - 1
        dA = -Y / A + (1 - Y) / (1 - A)
        delta = self.through_a_sigmoid(dA, A)
        steps = []
        for l in range(last, -1, -1):
            if l < last:
                delta = self.through_a_sigmoid(delta @ self.__weights[l + 1].T, self.A[l + 1])
            steps.append(lr * self.A[l].T @ delta)
        for k in range(len(steps)):
            self.__weights[k] -= steps[last - k]

    def through_a_sigmoid(self, incoming, out):
        return incoming * out * (1 - out)
"""
EARLY = NET.replace("steps.append(lr * self.A[l].T @ delta)", "self.__weights[l] -= lr * self.A[l].T @ delta")
LAYERS = """\
import numpy as np

def scale(x, eps=1e-2):
    mean_square = np.mean(x**2, axis=1, keepdims=True)
    return x / np.sqrt(mean_square + eps), (x, mean_square, eps)

def scale_backward(dout, cache):
    x, mean_square, eps = cache
    root = np.sqrt(mean_square + eps)
    return dout / root - x * np.mean(dout * x, axis=1, keepdims=True) / root**3

def top(x):
    return x.max(axis=(1, 2)), x

def top_backward(dout, x):
    dx = np.zeros_like(x)
    for n in range(len(x)):
        at_row, at_column = divmod(x[n].argmax(), x.shape[2])
        dx[n, at_row, at_column] = dout[n]
    return dx

KERNEL = np.array([[1.0, -2.0], [0.5, 3.0]])

def windows(x):
    return np.lib.stride_tricks.as_strided(x, (len(x) - 1, len(x) - 1, 2, 2), x.strides * 2)

def blur(x):
    return np.tensordot(windows(x), KERNEL), None

def blur_backward(dout, cache):
    kernel = np.flip(KERNEL, (0, 1))
    return np.tensordot(windows(np.pad(dout, 1)), kernel)
"""
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(6, 4)), rng.integers(0, 2, (6, 4)).astype(float)
INPUTS = {"scale": X, "top": rng.normal(size=(5, 3, 3)), "blur": rng.normal(size=(4, 4))}


def loaded(source, folder):
    (path := folder / f"net{abs(hash(source))}.py").write_text(source)
    return runpy.run_path(str(path))


def of_the_net(source, folder):
    net = loaded(source, folder)["Net"](np.random.default_rng(1))
    return tm.compare(net.cost, net.train, X, Y, lr=0.1)


def mended(source, report):
    for mistake in report.mistakes:
        source = source.replace(mistake.location.source, mistake.fix)
    return source


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ("self.__weights[l + 1].T", "self.__weights[l].T", "wrong-operand"),
        ("steps[last - k]", "steps[k]", "wrong-operand"),
        ("dA = -Y / A + (1 - Y) / (1 - A)", "dA = A - Y", "loss"),
        pytest.param("if l < last:", "if l == 0:", "missing-path", marks=slow),
        ("dA = -Y / A + (1 - Y) / (1 - A)", "dA = -Y / A + (1 - 12) / (1 - A)", "wrong-operand"),
    ],
)
def test_a_slip_in_a_network(right, wrong, kind, tmp_path, monkeypatch):
    # These need much of the search's time, and a slow machine must not decide them.
    monkeypatch.setattr("tinygrad_mlp.check.comparison.SEARCH_SECONDS", 30)
    monkeypatch.setattr("tinygrad_mlp.check.mending.search._FOR_A_BETTER_ONE", 2)
    report = of_the_net(source := NET.replace(right, wrong), tmp_path)
    assert report.fix and wrong in report.location.source and report.cause.kind == kind, report
    assert of_the_net(mended(source, report), tmp_path)


def test_an_update_that_stands_after_its_loop_is_moved_into_it(tmp_path):
    update = "self.__weights[k] -= step"
    loop = f"            step = steps[last - k]\n        {update}\n"
    source = NET.replace("            self.__weights[k] -= steps[last - k]\n", loop)
    source = source.replace(
        "        for k in", "        self.__weights = [1 * W for W in self.__weights]\n        for k in"
    )
    report = of_the_net(source, tmp_path)
    assert (report.location.source, report.fix) == (update, f"    {update}"), report
    assert of_the_net(mended(source, report), tmp_path)


def test_weights_that_a_loop_updates_a_turn_early_are_read_from_a_copy(tmp_path):
    report = of_the_net(EARLY, tmp_path)
    assert (report.location.line, report.cause.kind) == (20, "wrong-operand"), report
    assert report.mistakes[1].cause is None and "It needs a new line too" in str(report)
    assert of_the_net(mended(EARLY, report), tmp_path)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "kind"),
    [
        ("scale", "root = np.sqrt(mean_square + eps)", "root = np.sqrt(mean_square) + eps", "epsilon"),
        ("top", "dx[n, at_row, at_column]", "dx[n, at_column, at_row]", "transpose"),
        ("blur", "np.flip(KERNEL, (0, 1))", "KERNEL.T", "transpose"),
    ],
)
def test_a_slip_in_a_layer(name, right, wrong, kind, tmp_path):
    def check(source):
        program = loaded(source, tmp_path)
        return tm.compare_layer(program[name], program[f"{name}_backward"], INPUTS[name])

    assert (report := check(LAYERS)) and report.method == "tape", report
    report = check(source := LAYERS.replace(right, wrong))
    assert report.fix and wrong in report.location.source and report.cause.kind == kind, report
    assert check(mended(source, report))


def test_no_edit_asks_for_an_array_far_larger_than_the_codes_own(monkeypatch):
    sizes, eye, labels = [], np.eye, np.array([0, 2, 1, 3, 1, 0])
    monkeypatch.setattr(np, "eye", lambda n, **options: sizes.append(index(n)) or eye(min(n, 50), **options))

    def loss(W):
        return tm.nn.cross_entropy(X @ W, labels)

    def hand(W):
        budget, E = 10_000, np.exp(X @ W)
        return X.T @ (E / E.sum(axis=1, keepdims=True) + np.eye(len(W))[labels]) / len(X) + 0 * budget

    assert tm.compare(loss, hand, np.arange(16.0).reshape(4, 4) / 30).cause.kind in ("sign", "softmax")
    assert 4 < max(sizes) <= 12


@slow
def test_the_gradient_from_the_next_time_step_is_put_back_inside_a_product():
    def states(U):
        h = [np.zeros(4)]
        for x in X[:4]:
            h.append(np.tanh(x + U @ h[-1]))
        return h

    def hand(U):
        h, dU, from_next = states(U), np.zeros((4, 4)), np.zeros(4)
        for t in reversed(range(4)):
            delta = (Y.T @ (Y @ h[t + 1])) * (1 - h[t + 1] ** 2)
            dU += np.outer(delta, h[t])
            from_next = delta  # noqa: F841
        return dU

    report = tm.compare(lambda U: sum(np.sum((Y @ h) ** 2) / 2 for h in states(U)), hand, X[:4] / 3)
    assert report.fix and report.fix.startswith("delta =") and "from_next" in report.fix, report
    assert report.cause.kind == "missing-path", report


def test_a_mask_that_is_the_wrong_way_round_is_mended_in_the_mask():
    def backward(dout, cache):
        z = cache
        dz = dout.copy()
        dz[z >= 0] = 0
        return dz

    assert tm.compare_layer(lambda z: (np.maximum(z, 0), z), backward, X).fix == "dz[z <= 0] = 0"


def test_the_letters_of_an_einsum():
    def backward(dout, cache):
        x, w = cache
        return dout @ w.T, np.einsum("bi,bo->oi", x, dout)

    report = tm.compare_layer(lambda x, w: (x @ w, (x, w)), backward, X, X[:4])
    assert "bi,bo->io" in report.fix and report.cause.kind == "transpose", report


def test_a_batch_of_matrices_that_is_not_transposed():
    def backward(dout, cache):
        q, k = cache
        return dout @ k, dout @ q

    q, k = np.random.default_rng(2).normal(size=(2, 2, 3, 5))
    report = tm.compare_layer(lambda q, k: (q @ k.swapaxes(1, 2), (q, k)), backward, q, k)
    assert report.fix == "return dout @ k, dout.swapaxes(-1, -2) @ q", report


def test_a_call_that_writes_its_result_into_an_argument():
    def backward(dout, out):
        dx = np.empty_like(out)
        np.add(dout, out, out=dx)
        return dx

    report = tm.compare_layer(lambda x: (np.exp(x), np.exp(x)), backward, X)
    assert report.fix == "np.multiply(dout, out, out=dx)", report


def test_an_entry_of_an_array_that_the_statement_does_not_mention():
    def backward(dout, cache):
        x, w = cache
        dx, dw = dout * w, np.zeros_like(w)
        for i in range(len(x)):
            for j in range(len(w)):
                dw[j] += dout[i, j]
        return dx, dw

    report = tm.compare_layer(lambda x, w: (x * w, (x, w)), backward, X, X[0])
    assert report.fix == "dw[j] += x[i, j] * dout[i, j]", report


def test_a_weight_that_is_handed_on_without_its_step():
    def step(w, b, lr):
        error = X @ w + b - Y[:, 0]
        dw, db = 2 * X.T @ error, 2 * error.sum()  # noqa: F841
        w = w
        b = b - lr * db
        return w, b

    report = tm.compare(lambda w, b: np.sum((X @ w + b - Y[:, 0]) ** 2), step, X[0], 0.5, lr=0.1)
    assert report.fix == "w = w - lr * dw", report


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('cache["A" + str(l)].T', 'cache["A1"].T'),
        ("np.sum(delta, axis=0)", "np.average(delta, axis=0)"),
        ('np.where(cache["A" + str(l)] == 0)', "np.where(delta == 0)"),
    ],
)
def test_a_slip_in_a_loop_over_keys(right, wrong, tmp_path):
    source = """\
import numpy as np

def loss(Ws, bs, X, Y):
    cache = {"A0": X}
    for l in range(3):
        cache["A" + str(l + 1)] = np.maximum(cache["A" + str(l)] @ Ws[l] + bs[l], 0)
    return np.sum((cache["A3"] - Y) ** 2) / 2, cache

def gradients(Ws, Y, cache):
    delta, dWs, dbs = (cache["A3"] - Y) * (cache["A3"] > 0), [], []
    for l in (2, 1, 0):
        dWs.insert(0, cache["A" + str(l)].T @ delta)
        dbs.insert(0, np.sum(delta, axis=0))
        delta = delta @ Ws[l].T
        delta[np.where(cache["A" + str(l)] == 0)] = 0
    return dWs, dbs
"""
    rng = np.random.default_rng(3)
    arguments = list(rng.normal(size=(3, 4, 4))), list(rng.normal(size=(3, 4))), X, Y

    def checked(source):
        return tm.compare(*map(loaded(source, tmp_path).get, ["loss", "gradients"]), *arguments)

    report = checked(source := source.replace(right, wrong))
    assert wrong in report.location.source and checked(mended(source, report)), report
