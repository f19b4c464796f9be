"""A report says how sure it is: of its line, of its fix, and that it has told all."""

import json

import numpy as np

import tinygrad_mlp as tm
from tests.check.test_slips import EARLY, loaded, mended, of_the_net

rng = np.random.default_rng(0)
w, X, y = rng.normal(size=3), rng.normal(size=(6, 3)), rng.normal(size=6)
TWO_SIGNS = """\
import numpy as np

def train(w, X, y):
    error = y - X @ w
    loss = np.sum(error**2) / 2
    pull = X.T @ error
    w -= 0.1 * pull
"""


def test_each_line_that_could_be_meant_is_shown_with_a_fix_that_passes(tmp_path):
    def checked(source):
        return tm.compare_training(loaded(source, tmp_path)["train"], w, X, y, lr=0.1)

    report = checked(TWO_SIGNS)
    ways = [report.mistakes, *report.alternatives]
    assert {4, 7} <= {way[0].location.line for way in ways} and "most likely" in str(report), report
    for (mistake,) in ways:
        assert checked(TWO_SIGNS.replace(mistake.location.source, mistake.fix))
        assert mistake.fix in str(report) and mistake.fix in report._repr_html_()
    listed = json.loads(json.dumps(report.to_dict()))["alternatives"]
    assert [way[0]["fix"] for way in listed] == [way[0].fix for way in report.alternatives]


def test_a_fix_that_needs_the_data_to_be_as_it_is_says_so():
    def loss(w, x):
        return np.sum(w * np.sinc(x - 1))

    def hand(w, x):
        return -x

    bits = np.array([0.0, 1.0, 1.0])  # on which that sinc is x itself
    report = tm.compare(loss, hand, w, bits)
    assert report.fix == "return x" and "not on all other inputs" in str(report)


def test_an_early_update_is_named_though_another_mistake_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.check.mending.search.Stage.begin", lambda _: None)
    report = of_the_net(EARLY.replace("out * (1 - out)", "np.sin(out)"), tmp_path)
    assert (report.location.line, report.fix, report.cause.kind) == (20, None, "wrong-operand"), report
    assert "a further mistake" in str(report) and "your code passes" not in str(report)


SLOPES = """\
import numpy as np

def tanh_slope(z):
    return 1 - np.tanh(z) ** 2

def loss(W, V, X):
    return np.sum(np.tanh(np.tanh(X @ W) @ V))

def hand(W, V, X):
    a = np.tanh(X @ W)
    b = np.tanh(a @ V)
    top = tanh_slope(b)
    back = top @ V.T * tanh_slope(a)
    return X.T @ back, a.T @ top
"""


def test_a_slope_that_is_given_the_output_has_its_calls_named(tmp_path):
    def checked(source):
        program = loaded(source, tmp_path)
        return tm.compare(program["loss"], program["hand"], X[:3], X[3:], X)

    report = checked(SLOPES)
    assert report.location.line == 4 and "at lines 12, 13" in str(report), report
    assert checked(mended(SLOPES, report))
