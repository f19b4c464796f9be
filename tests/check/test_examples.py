"""A loop that takes one example at a time, whose first is all zeros and has the label 0."""

import re

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import loaded, mended

X, Y = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 1])
SOURCE = """\
import numpy as np

def train(X, Y):
    w, b = np.array([0.3, -0.8]), 0.2
    for epoch in range(5):
        {}
            p = 1 / (1 + np.exp(-(np.dot(x, w) + b)))
            loss = -y * np.log(p) - (1 - y) * np.log(1 - p)
            error = p - y
            w -= 0.1 * error * x
            b -= 0.1 * error
"""
LOOPS = {
    "zip": "for x, y in zip(X, Y):",
    "indices": "for i in range(len(X)):\n            x, y = X[i], Y[i]",
    "enumerate": "for i, x in enumerate(X):\n            y = Y[i]",
    "pairs": "for pair in list(zip(X.tolist(), Y)):\n            x, y = np.array(pair[0]), pair[1]",
    "while": "i = 0\n        while i < 4:\n            x, y, i = X[i], Y[i], i + 1",
    "random": "np.random.seed(2)\n        for _ in X:\n            x, y = X[i := np.random.choice(4)], Y[i]",
    "loader": "for x, y in iter(zip(X, Y)):",
}


def checked(source, folder):
    return tm.compare_training(loaded(source, folder)["train"], X, Y, lr=0.1)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_mistake_that_the_first_example_hides(loop, tmp_path):
    right = SOURCE.format(LOOPS[loop])
    report = checked(right, tmp_path)
    assert report and "zero to rounding" not in str(report)
    report = checked(source := right.replace("w -= ", "w += "), tmp_path)
    assert mended(source, report) == right and "a later one" in str(report)
    assert X.sum(axis=1).tolist() == [0, 1, 1, 2]


def test_a_fix_has_to_pass_for_the_other_label(tmp_path):
    right = SOURCE.format(LOOPS["zip"])
    source = right.replace("error = p - y", "error = -p - y")  # for a label of 0, just the sign is wrong
    assert mended(source, checked(source, tmp_path)) == right


@pytest.mark.parametrize("wrong", ["p * bit", "p ** bit"])  # nor does their first step follow the weights
def test_only_a_later_example_tells_two_fixes_apart(wrong, tmp_path):
    right = re.sub(r"\by\b", "bit", SOURCE.format(LOOPS["zip"])).replace("Y", "bits")  # no target by its name
    source = right.replace("error = p - bit", f"error = {wrong}")  # for a 0, `p + bit` mends it too
    assert mended(source, checked(source, tmp_path)) == right


def test_the_tape_takes_the_later_example_though_its_loss_is_nearly_the_first(tmp_path):
    right = SOURCE.format(LOOPS["indices"])
    train = loaded(source := right.replace("error = p - y", "error = p + y"), tmp_path)["train"]
    report = tm.compare_training(train, np.array([[1, 1], [1, 1.003]]), np.array([1, 1]), lr=0.1)
    assert report.fix and mended(source, report) == right, report


def test_a_difference_that_no_edit_mends_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.check.comparison.mend", lambda *_: None)
    report = checked(SOURCE.format(LOOPS["zip"]).replace("w -= ", "w += "), tmp_path)
    assert {row.name: row.verdict for row in report.rows} == {"dw": "inconclusive", "db": "pass"}


def test_an_iterator_is_not_read_further(tmp_path):
    train = loaded(SOURCE.format("for x, y in X:"), tmp_path)["train"]
    pairs = zip(X, Y, strict=True)
    assert tm.compare_training(train, pairs, None, lr=0.1) and len(list(pairs)) == 3


def test_a_loader_is_not_started_again(tmp_path):
    starts = iter(range(9))

    class Loader:
        def __iter__(self):
            next(starts)
            return zip(X, Y, strict=True)

    train = loaded(SOURCE.format("for x, y in X:"), tmp_path)["train"]
    assert tm.compare_training(train, Loader(), None, lr=0.1) and next(starts) == 1


def test_a_loop_of_one_batch_gets_no_second():
    def train(X, Y, w):
        for j in range(1):
            x, y = X[4 * j : 4 * j + 4], Y[4 * j : 4 * j + 4]
            error = x @ w - y
            w -= 0.1 * x.T @ error / len(x)

    assert tm.compare_training(train, X, Y, np.array([0.3, -0.8]), loss="np.sum(error**2) / 8", lr=0.1)


def test_a_clip_in_a_loop_over_the_gradients_is_told_as_one(tmp_path):
    clip = "for d in [dw, db]:\n                np.clip(d, -0.2, 0.2, out=d)\n            w -= 0.1 * dw"
    source = SOURCE.format(LOOPS["zip"]).replace("b -= 0.1 * error", "b -= 0.1 * db[0]")
    gradients = f"dw, db = error * x, np.array([error])\n            {clip}"
    source = source.replace("w -= 0.1 * error * x", gradients)
    report = checked(source, tmp_path)
    assert (report.cause.kind, report.fix) == ("clipping", "pass"), report


def test_a_counter_is_given_no_value_that_its_loop_never_has():
    def train(X, Y, w):
        for j in range(1):
            error = X @ w - Y
            loss = (1 + j) * np.sum(error**2) / 2
            w -= 0.1 * X.T @ error
        return loss

    assert tm.compare_training(train, X, Y, np.array([0.3, -0.8]), lr=0.1)
