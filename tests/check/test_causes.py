"""The kind of a mistake, the forward's line that goes with it, and fixes that a person would write."""

import runpy

import numpy as np
import pytest

import tinygrad_mlp as tm

SOURCE = """\
import numpy as np

def cost(W, V, X, y):
    hidden = np.tanh(X @ W)
    p = 1 / (1 + np.exp(-(hidden @ V)))
    loss = -np.sum(y * np.log(p) + (1 - y) * np.log(1 - p)) / len(X)
    return loss, (hidden, p)

def backward(W, V, X, y, cache):
    hidden, p = cache
    m = len(X)
    dp = (p - y) / (p * (1 - p))
    dz = dp * p * (1 - p)
    dV = hidden.T @ dz / m
    dh = dz @ V.T * (1 - hidden**2)
    dW = X.T @ dh / m
    return dW, dV
"""
rng = np.random.default_rng(0)
W, V, X = rng.normal(size=(3, 4)), rng.normal(size=(4, 2)), rng.normal(size=(7, 3))
y = rng.integers(0, 2, (7, 2)) * 1.0


@pytest.fixture
def checked(tmp_path):
    def check(right, wrong, X=X):
        assert SOURCE.count(right) == 1
        (path := tmp_path / "net.py").write_text(SOURCE.replace(right, wrong))
        names = runpy.run_path(str(path))
        return tm.compare(names["cost"], names["backward"], W, V, X, y)

    return check


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ("dp = (p - y) /", "dp = np.sign(p - y) /", "loss"),
        ("dp = (p - y) /", "dp = np.abs(p - y) /", "loss"),
        ("(p * (1 - p))", "(p * (1 - p) + 0.01)", "epsilon"),
        ("(1 - hidden**2)", "(1 + hidden**2)", "activation"),
        ("(1 - hidden**2)", "hidden", "activation"),
        ("dz @ V.T * (1 - hidden**2)", "dz @ V.T * 1 - hidden**2", "activation"),
        ("hidden.T @ dz / m", "hidden.T @ dz / (m - 1)", "scale"),
        ("hidden.T @ dz / m", "hidden.T @ (dz * p * (1 - p)) / m", "activation"),
    ],
)
def test_the_fix_gives_back_what_was_there(right, wrong, kind, checked):
    report = checked(right, wrong)
    line = next(line.strip() for line in SOURCE.splitlines() if right in line)
    assert report.cause.kind == kind, report
    assert [c for c in report.fix if c not in "( )"] == [c for c in line if c not in "( )"], report


def test_the_cause_quotes_the_line_of_the_forward(checked):
    assert "(line 4: hidden = np.tanh(X @ W))" in checked("(1 - hidden**2)", "(2 - hidden**3)").cause.text


def test_a_lost_term_of_the_loss_is_printed_in_their_variables(checked):
    report = checked("dp = (p - y) / (p * (1 - p))", "dp = -y / p")
    assert (report.location.line, report.cause.kind) == (12, "loss")
    p, names = rng.uniform(0.1, 0.9, (5, 2)), {"np": np}
    exec(report.fix, names := names | {"p": p, "y": y[:5], "m": 5, "X": X[:5]})  # another size of batch
    np.testing.assert_allclose(names["dp"], (p - y[:5]) / (p * (1 - p)))


def test_a_fix_that_holds_only_for_zeros_and_ones_loses():
    def misplaced(w, x):
        squares = x**2
        return 3 * w * np.exp(3 * w * squares)

    report = tm.compare(lambda w, x: np.sum(np.exp(3 * w * x**2)), misplaced, W[0], np.array([0.0, 1, 1, 0]))
    assert report.fix == "return 3 * squares * np.exp(3 * w * squares)"


def test_a_factor_that_follows_the_weights_is_no_scale():
    def gradient(a, b):
        da = 2 * (a * b - 1) / b
        db = 2 * (a * b - 1) * a
        return da, db

    report = tm.compare(lambda a, b: (a * b - 1) ** 2, gradient, 0.7, 0.4)
    assert report.fix == "da = 2 * (a * b - 1) * b" and report.cause.kind != "scale"


def test_a_value_that_is_changed_through_another_name_gets_a_copy():
    def step(P, Q):
        miss = P[0] @ Q[1] - 1
        row = P[0]
        P[0] -= 0.1 * miss * Q[1]
        Q[1] -= 0.1 * miss * row

    report = tm.compare(lambda P, Q: (P[0] @ Q[1] - 1) ** 2 / 2, step, X[:2], X[2:4], lr=0.1)
    assert report.cause.kind == "wrong-operand"
    assert report.fix == "row = P[0].copy()" or report.fix.startswith("Q[1] -=")


def test_without_a_fix_a_story_is_only_a_note(monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.check.mending.search.candidates", lambda *_: [])

    def gradient(z):
        slope = 1 - z**2
        return slope

    report = tm.compare(lambda z: np.sum(np.tanh(z)), gradient, W)
    assert (report.verdict, report.location, report.cause) == ("fail", None, None)
    assert "no edit of your code bore it out: the tanh's derivative" in str(report)


def test_a_division_that_is_indented_into_the_loop():
    def gradient(w, X):
        total = np.zeros(3)
        for row in X:
            total += 2 * (row @ w) * row
            total /= len(X)
        return total

    report = tm.compare(lambda w, X: np.mean((X @ w) ** 2), gradient, X[0], X)
    assert (report.fix, report.cause.kind) == ("total /= len(X)", "scale") and "inside the loop" in str(
        report
    )


def test_an_update_in_two_statements_is_moved_down_whole():
    def with_a_cache(u, v, x):
        hidden = u * x
        delta = 2 * (v @ hidden)
        v[0] -= 0.1 * delta * hidden[0]
        v[1] -= 0.1 * delta * hidden[1]
        u -= 0.1 * delta * v * x

    report = tm.compare(lambda u, v, x: (v @ (u * x)) ** 2, with_a_cache, *V[:3], lr=0.1)
    assert [line.split()[0] for line in report.fix.splitlines()] == ["u", "v[0]", "v[1]"]


def test_a_count_that_is_wrong_in_two_terms():
    def backward(dout, x):
        n = len(x)
        dout = dout.reshape(n, 2, 5)
        return (
            dout - dout.sum(axis=(0, 2), keepdims=True) / n - dout[::-1].sum(axis=(0, 2), keepdims=True) / n
        )

    images = rng.normal(size=(3, 2, 5))
    report = tm.compare_layer(lambda x: x - 2 * x.mean(axis=(0, 2), keepdims=True), backward, images)
    assert report.cause.kind == "scale" and report.fix.count("size // ") == 2


def test_a_printed_step_keeps_their_scale_where_any_would_pass():
    def cost(W, X, y):
        p = 1 / (1 + np.exp(-X @ W))
        return -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))

    def step(W, X, y):
        p = 1 / (1 + np.exp(-X @ W))
        dp = -y / p
        W -= 0.3 * X.T @ (dp * p * (1 - p)) / len(X)

    p, labels = rng.uniform(0.1, 0.9, (7, 1)), y[:, :1]
    exec(tm.compare(cost, step, V[:3, :1], X, labels).fix, names := {"p": p, "y": labels})
    np.testing.assert_allclose(names["dp"], (p - labels) / (p * (1 - p)))
