"""The line, the fix and the cause."""

import json
import linecache
import runpy

import numpy as np
import pytest

import tinygrad_mlp as tm

NET = """\
import numpy as np

def loss(W1, W2, X, y):
    z1 = X @ W1
    hidden = np.maximum(0, z1)
    return np.sum((hidden @ W2 - y) ** 2) / len(X)

def hand(W1, W2, X, y):
    m = len(X)
    hidden = np.maximum(0, X @ W1)
    dscores = 2 * (hidden @ W2 - y) / m
    dW2 = hidden.T @ dscores
    dhidden = dscores.dot(W2.T) * (hidden > 0)  # back
    dW1 = X.T @ dhidden
    return dW1, dW2
"""
rng = np.random.default_rng(0)
ARGS = [rng.normal(size=shape) for shape in [(3, 4), (4, 4), (5, 3), (5, 4)]]


@pytest.fixture
def written(tmp_path):
    def load(*changes, source=NET):
        for old, new in changes:
            assert old in source
            source = source.replace(old, new)
        (tmp_path / "net.py").write_text(source)
        found = runpy.run_path(str(tmp_path / "net.py"))
        return found["loss"], found["hand"]

    return load


NO_MASK = (" * (hidden > 0)", "")


def test_the_report_in_full(written, tmp_path):
    report = tm.compare(*written(NO_MASK), *ARGS)
    assert str(report).splitlines()[:7] == [
        "FAIL  1 of 2 gradients differs. The first wrong step is in net.py, line 13:",
        "",
        "  13 -    dhidden = dscores.dot(W2.T)",
        "  13 +    dhidden = dscores.dot(W2.T) * (hidden > 0)",
        "",
        "Cause: the relu's derivative was left out (line 5: hidden = np.maximum(0, z1)).",
        "With that one change your code passes.",
    ]
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["location"]["file"], data["location"]["line"]) == (str(tmp_path / "net.py"), 13)
    assert data["fix"] == report.fix == data["mistakes"][0]["fix"]
    assert "(hidden &gt; 0)" in report._repr_html_()
    assert (tmp_path / "net.py").read_text() == NET.replace(*NO_MASK)


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ("2 * (hidden @ W2 - y) / m", "2 * (y - hidden @ W2) / m", "sign"),
        ("2 * (hidden @ W2 - y) / m", "2 * (hidden @ W2 - y)", "scale"),
        ("2 * (hidden @ W2 - y) / m", "7 * (hidden @ W2 - y) / m", "scale"),
        ("dscores.dot(W2.T)", "dscores.dot(W2)", "transpose"),
        ("X.T @ dhidden", "X.T @ dscores", "wrong-operand"),
        ("(hidden > 0)", "(hidden >= 0)", "activation"),
    ],
)
def test_the_fix_is_what_the_person_would_write(written, right, wrong, kind):
    report = tm.compare(*written((right, wrong)), *ARGS)
    assert wrong in report.location.source and report.cause.kind == kind
    assert report.fix == report.location.source.replace(wrong, right)


def test_several_mistakes_are_told_in_order(written):
    report = tm.compare(*written(NO_MASK, (" - y) / m", " - y)")), *ARGS)
    assert [(m.location.line, m.cause.kind) for m in report.mistakes] == [(11, "scale"), (13, "activation")]
    assert "The next is in net.py, line 13:" in str(report) and "those 2 changes" in str(report)


def test_an_early_update_is_moved(written):
    early = ("    dhidden =", "    W2 -= 0.1 * dW2\n    dhidden ="), ("return dW1, dW2", "W1 -= 0.1 * dW1")
    report = tm.compare(*written(*early), *ARGS, lr=0.1)
    assert (report.location.line, report.cause.kind) == (13, "wrong-operand")
    assert report.fix.startswith("dhidden =") and report.fix.endswith("W2 -= 0.1 * dW2")


def test_a_step_that_no_edit_mends_is_printed_from_the_tape():
    def loss(w):
        return np.sum(np.arcsinh(w))

    def hand(w):
        slope = 1 / w
        return slope

    report = tm.compare(loss, hand, np.array([0.5, -1.0, 2.0]))
    assert (report.location.source, report.fix) == ("slope = 1 / w", "slope = 1 / np.hypot(w, 1)")


def test_an_edit_that_is_right_only_at_this_point_is_no_fix():
    def hand(w):
        stale = np.array([2.0, 4.0])
        slope = 3 * w
        return slope if len(stale) else stale

    assert tm.compare(lambda w: np.sum(w**2), hand, np.array([1.0, 2.0])).fix == "slope = 2 * w"


def test_an_edit_may_not_change_the_loss():
    def both(w):
        factor = 3.0
        return np.sum(factor * w**2), 2 * w

    report = tm.compare(both, both, np.array([1.0, 2.0]))
    assert report.location.source.startswith("return np.sum(factor * w**2), ") and report.fix


def test_an_edit_that_never_ends_is_given_up():
    def hand(w):
        total, left = 0 * w, 3
        while left:
            total = total + w
            left = left - 1
        return total

    assert tm.compare(lambda w: np.sum(w**2), hand, np.array([1.0, 2.0])).fix


def test_without_source_or_with_a_changed_file_the_numbers_alone_speak(written, tmp_path):
    found = {}
    exec(NET.replace(*NO_MASK), found)
    stale = written(NO_MASK)
    (tmp_path / "net.py").write_text(NET)
    for functions in (stale, (found["loss"], found["hand"])):
        report = tm.compare(*functions, *ARGS)
        assert (report.location, report.fix, report.cause.kind) == (None, None, "activation")
        assert report.right and "reproduces your numbers" in str(report)


def test_a_notebook_cell(monkeypatch):
    name, source, found = "<ipython-input-7-1a2b>", NET.replace(*NO_MASK), {}
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), found)
    assert "in your code, line 13" in str(tm.compare(found["loss"], found["hand"], *ARGS))


def test_closures_private_names_super_and_decorators():
    def doubled(f):
        return lambda self, w: 2 * f(self, w)

    class Base:
        def slope(self, w):
            return np.cos(w)

    class Model(Base):
        __sign = -1.0

        @doubled
        def slope(self, w):
            π = super().slope(w) * scale
            return Model.__sign * π

    scale = 3.0
    report = tm.compare(lambda w: 2 * scale * np.sum(np.sin(w)), Model().slope, np.array([0.5, 1.0]))
    assert report.cause.kind == "sign" and report.fix


def test_copies_write_no_files_and_code_that_starts_programs_is_not_edited(written, tmp_path):
    saving = ("    return dW1", f"    np.save({str(tmp_path / 'dW1')!r}, dW1)\n    return dW1")
    assert tm.compare(*written(NO_MASK, saving), *ARGS).fix
    assert not list(tmp_path.glob("*.npy"))
    outside = ("    return dW1", "    import os\n    where = os.getcwd()\n    return dW1")
    report = tm.compare(*written(NO_MASK, outside), *ARGS)
    assert report.fix is None and "No edits were tried, since line 16" in str(report)


LOGISTIC = """\
import numpy as np

def tanh_backward(dout, out):
    return dout * (1 - out**2)

def loss(W1, W2, X, y):
    p = 1 / (1 + np.exp(-np.tanh(X @ W1) @ W2))
    return -np.sum(y * np.log(p) + (1 - y) * np.log(1 - p))

def hand(W1, W2, X, y):
    h = np.tanh(X @ W1)
    p = 1 / (1 + np.exp(-h @ W2))
    dp = -(y / p - (1 - y) / (1 - p))
    dz = dp * p * (1 - p)
    dh = dz @ W2.T
    return X.T @ tanh_backward(dh, h), h.T @ dz
"""


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [("y / p - (", "y / p + (", "sign"), ("tanh_backward(dh,", "tanh_backward(p,", "wrong-operand")],
)
def test_what_only_stands_near_a_slope_is_not_blamed_on_the_activation(written, right, wrong, kind):
    report = tm.compare(*written((right, wrong), source=LOGISTIC), *ARGS)
    assert (report.cause.kind, report.fix) == (kind, report.location.source.replace(wrong, right))


def test_a_slope_that_has_lost_the_incoming_gradient(written):
    report = tm.compare(*written(("dscores.dot(W2.T) * (hidden > 0)", "hidden > 0")), *ARGS)
    assert "multiplied by 0" not in report.cause.text
    assert report.cause.kind == "missing-path" and "dscores @ W2.T" in report.fix


IMAGES = """\
import numpy as np

def loss(x, b, weights, pad):
    padded = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    return np.sum((padded + b).transpose(0, 3, 1, 2) * weights)

def hand(x, b, weights, pad):
    rows, columns = x.shape[1:3]
    dpadded = weights.transpose(0, 2, 3, 1)
    db = dpadded.sum(axis=(0, 1, 2))
    dx = dpadded[:, pad:pad + rows, pad:pad + columns]
    return dx, db
"""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("pad:pad + rows, pad:pad + columns", ":rows, :columns"),
        ("sum(axis=(0, 1, 2))", "sum()"),
        ("weights.transpose(0, 2, 3, 1)", "weights.transpose(0, 3, 1, 2)"),
        ("weights.transpose(0, 2, 3, 1)", "weights"),
    ],
)
def test_mistakes_with_many_axes(written, right, wrong):
    args = [np.random.default_rng(0).normal(size=shape) for shape in [(2, 3, 3, 5), (5,), (2, 5, 5, 5)]]
    report = tm.compare(*written((right, wrong), source=IMAGES), *args, 1)
    assert report.fix == report.location.source.replace(wrong, right)


def test_a_return_that_is_indented_into_the_loop(written):
    source = (
        "import numpy as np\n"
        "def loss(w, X):\n"
        "    return np.sum(np.sin(X @ w))\n"
        "def hand(w, X):\n"
        "    dw = np.zeros_like(w)\n"
        "    for x in X:\n"
        "        dw += np.cos(x @ w) * x\n"
        "        return dw\n"
    )
    report = tm.compare(*written(source=source), np.ones(3), ARGS[2])
    assert report.mistakes[0].difference() == ["  8 -        return dw", "  8 +    return dw"]
    assert "inside the loop at line 6" in report.cause.text


def test_a_penalty_that_should_spare_the_column_of_biases(written):
    source = (
        "import numpy as np\n"
        "def loss(W, decay):\n"
        "    return np.sum(np.sin(W)) + decay / 2 * np.sum(W[:, 1:] ** 2)\n"
        "def hand(W, decay):\n"
        "    return np.cos(W) + decay * W\n"
    )
    report = tm.compare(*written(source=source), ARGS[0], 0.5)
    assert report.fix == "return np.cos(W) + decay * np.c_[np.zeros(len(W)), W[:, 1:]]"
