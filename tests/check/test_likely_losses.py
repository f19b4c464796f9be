"""Training code that is not given its loss, and has none or only prints something like one."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import loaded, mended

X, Y = np.random.default_rng(0).normal(size=(6, 3)), np.eye(2)[[0, 1, 1, 0, 1, 0]]
SOURCE = """\
import numpy as np

def train(X, y):
    rng = np.random.default_rng(1)
    W1, W2 = rng.normal(size=(3, 4)), rng.normal(size=(4, 2))
    for epoch in range(3):
        h = np.tanh(X @ W1)
        z = h @ W2
        out = {out}
        {shown}
        delta = {delta}
        back = delta @ W2.T * (1 - h**2)
        W2 += 0.1 * h.T @ delta
        W1 += 0.1 * X.T @ back
"""
SIGMOID, SOFTMAX = "1 / (1 + np.exp(-z))", "np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)"
SQUARED = "(y - out) * out * (1 - out)"


@pytest.fixture
def check(tmp_path):
    return lambda source: tm.compare_training(loaded(source, tmp_path)["train"], X, Y)


@pytest.mark.parametrize(
    ("out", "delta", "shown", "loss"),
    [
        (SIGMOID, SQUARED, "pass", "np.sum((out - y)**2) / 2"),
        (SIGMOID, "y - out", "pass", "-np.sum(y * np.log(out) + (1 - y) * np.log(1 - out))"),
        (SOFTMAX, "y - out", "pass", "-np.sum(y * np.log(out))"),
        (SIGMOID, SQUARED, "error = np.mean(np.abs(y - out))", "np.sum((out - y)**2) / 2"),
        (SIGMOID, SQUARED, "[total_error] = [np.sum(y - out)]", "np.sum((out - y)**2) / 2"),
        (SOFTMAX, "y - out", "cost = np.sum(y * np.log(out))", "-(cost)"),
    ],
    ids=["squared", "binary", "softmax", "mean size", "signed sum", "likelihood"],
)
def test_the_loss_is_the_one_that_is_descended(check, out, delta, shown, loss):
    right = SOURCE.format(out=out, delta=delta, shown=shown)
    report = check(right)
    assert report and f"with `{loss}` as the loss" in report.notes[0], report
    source = right.replace("(1 - h**2)", "(1 + h**2)")
    assert mended(source, check(source)) == right


def test_the_mean_size_of_the_errors_may_be_the_loss(check):
    shown = "error = np.mean(np.abs(y - out))"
    report = check(SOURCE.format(out="z", delta="np.sign(y - out)", shown=shown))
    assert report and "with `error` as the loss" in report.notes[0]


def test_usual_losses_are_not_told_apart_at_weights_of_0(check):
    source = SOURCE.format(out=SIGMOID, delta="y - out", shown="pass")
    report = check(source.replace("rng.normal(size=(4, 2))", "np.zeros((4, 2))"))
    assert report and "np.log(1 - out)" in report.notes[0]


def test_a_loss_that_is_worked_out_is_held_to(check):
    shown = "loss = np.mean((y - out) ** 2)"
    source = SOURCE.format(out=SIGMOID, delta="y - out", shown=shown)
    report = check(source)
    assert report.verdict == "fail" and report.cause.kind == "activation"
    assert 'say so: loss="-np.sum(y * np.log(out) + (1 - y) * np.log(1 - out))"' in report.notes[-1]
    assert check(mended(source, report))


@pytest.mark.parametrize(
    ("delta", "shown", "step"),
    [
        (SQUARED, "pass", " - 0.01 * W1"),
        ("np.sign(y - out) * out * (1 - out)", "pass", ""),
        (SQUARED, "loss = np.mean((y[:, :1] - out[:, 0]) ** 2)", ""),
        (SQUARED, "loss = np.exp(np.mean((y - out) ** 2))", ""),
    ],
    ids=["a penalty", "another loss", "a printed loss that broadcasts", "a function of the loss"],
)
def test_right_code_for_an_unknown_loss_gets_no_fix(check, monkeypatch, delta, shown, step):
    monkeypatch.setattr("tinygrad_mlp.check.choosing.SEARCH_SECONDS", 2)
    monkeypatch.setattr("tinygrad_mlp.check.choosing._TO_BEAR_OUT", 1)
    report = check(SOURCE.format(out=SIGMOID, delta=delta, shown=shown).replace("@ back", "@ back" + step))
    assert report.verdict == "inconclusive" and not report.location and 'loss="' in str(report), report


@pytest.mark.parametrize(
    "body",
    [
        "e = np.zeros(2)\n        for i in range(2):\n            e[i] = y[i] - out[i]",
        "o1, o2, y1, y2 = *out, *y\n        e = [y1 - o1, y2 - o2]",
    ],
    ids=["entry by entry", "a variable for each"],
)
def test_errors_of_single_outputs_are_taken_together(tmp_path, body):
    source = f"""\
import numpy as np
def train(x, y):
    W = np.arange(6.0).reshape(2, 3) / 9
    for epoch in range(3):
        out = W @ x
        {body}
        W += 0.1 * np.outer(e, x)
"""
    assert tm.compare_training(loaded(source, tmp_path)["train"], X[0], Y[0])


def test_a_loss_of_the_whole_epoch_is_not_held_against_its_first_batch(check, tmp_path):
    source = """\
import numpy as np

def train(X, y):
    W, size = np.ones((3, 2)), 3
    for epoch in range(3):
        for start in range(0, 6, size):
            inputs, targets = X[start : start + size], y[start : start + size]
            out = inputs @ W
            W -= 0.1 * inputs.T @ (out - targets)
        loss = np.sum((X @ W - y) ** 2)
"""
    report = check(source)
    assert report and "loop at line 6" in report.notes[0], report
    report = tm.compare_training(loaded(source, tmp_path)["train"], X, Y, loss="loss")
    assert report.verdict == "inconclusive" and "several steps" in str(report), report


def test_a_loss_from_a_function_that_is_passed_in_is_taken_by_its_name(tmp_path):
    shown = "loss = criterion(y, out)"
    right = SOURCE.format(out="z", delta="(y - out) ** 3", shown=shown).replace("X, y)", "X, y, criterion)")
    train = loaded(source := right.replace("(1 - h**2)", "(1 + h**2)"), tmp_path)["train"]
    assert mended(source, tm.compare_training(train, X, Y, lambda a, b: np.sum((a - b) ** 4))) == right
