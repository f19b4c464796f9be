"""Several mistakes, and among them one that no edit mends."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import loaded

rng = np.random.default_rng(0)
ARGUMENTS = [rng.normal(size=shape) for shape in [(3, 4), (4, 2), (6, 3), (6, 2)]]
SOURCE = """\
import numpy as np

def loss(W1, W2, X, y):
    return np.sum((np.tanh(X @ W1) @ W2 - y) ** 2) / 2 + np.sum(np.sort(W1, axis=0)[1] ** 3)

def gradients(W1, W2, X, y):
    z = X @ W1
    h = np.tanh(z)
    delta = h @ W2 - y
    dW2 = h.T @ delta
    dW1 = X.T @ (delta @ W2.T * (1 - h**2))
    return dW1, dW2
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The gradients lack the penalty on the medians, which none of their variables can spell."""
    monkeypatch.setattr("tinygrad_mlp.check.comparison.SEARCH_SECONDS", 1.5)

    def check(old, new):
        names = loaded(SOURCE.replace(old, new), tmp_path)
        return tm.compare(names["loss"], names["gradients"], *ARGUMENTS)

    return check


def test_the_mistake_that_can_be_mended_is_told(check):
    report = check("dW2 = h.T", "dW2 = z.T")
    assert (report.location.line, report.cause.kind, report.fix) == (10, "wrong-operand", None)
    assert (report.mistakes[0].partial_fix, report.mended) == ("dW2 = h.T @ delta", ["dW2"])
    assert "10 +    dW2 = h.T @ delta" in str(report) and "these pass: dW2." in str(report)
    assert report.to_dict()["mistakes"][0]["partial_fix"] == "dW2 = h.T @ delta"


def test_a_sign_that_could_go_on_any_line_is_not(check):
    assert check("h @ W2 - y\n", "y - h @ W2\n").location is None
