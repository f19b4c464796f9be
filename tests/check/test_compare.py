import functools
import json
from collections import namedtuple

import numpy as np
import pytest

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
W, b, X, y = rng.normal(size=(3, 2)), rng.normal(size=2), rng.normal(size=(5, 3)), rng.normal(size=(5, 2))


def loss(W, b, X, y):
    return np.mean((X @ W + b - y) ** 2)


def gradients(W, b, X, y):
    dZ = 2 * (X @ W + b - y) / np.size(y)
    return np.transpose(X) @ dZ, np.sum(dZ, axis=0)


dW, db = gradients(W, b, X, y)
foreign = functools.partial(np.asarray)  # as inside a library, where no stand-in reaches
Pair = namedtuple("Pair", "W b")


def names(report):
    report.assert_ok()
    return [row.name for row in report.rows]


@pytest.mark.parametrize(
    "result",
    [
        (dW, db),
        [dW, db, None, None],
        {"W": dW, "b": db},
        {"db": db, "dW": dW, "dX": None},
        {"grad_W": dW.tolist(), "dL_db": db},
        (loss(W, b, X, y), {"dW": dW, "db": db}),
    ],
)
def test_forms_of_the_result(result):
    report = tm.compare(loss, lambda *args: result, W, b, X, y)
    assert names(report) == ["dW", "db"]
    assert report.unchecked == ["X", "y"]


@pytest.mark.parametrize(
    ("params", "result", "expected"),
    [
        ({"W": W, "b": b}, {"dW": dW, "db": db}, ["dW", "db"]),
        ({"W": W, "b": b}, (dW, db), ["dW", "db"]),
        ({"W": W, "b": b}, ({"W": dW, "b": db}, None, None), ["dW", "db"]),
        ({0: W, 1: b}, {0: dW, 1: db}, ["dp[0]", "dp[1]"]),
        ([W, b], [dW, db], ["dp[0]", "dp[1]"]),
        (Pair(W, b), Pair(dW, db), ["dW", "db"]),
        ([{"W": W}, {"W": b}], [{"dW": dW}, {"dW": db}], ["dp[0].W", "dp[1].W"]),
    ],
)
def test_containers(params, result, expected):
    def nested(p, X, y):
        return loss(*tm.autograd.tree.flatten(p)[0], X, y)

    assert names(tm.compare(nested, lambda *args: result, params, X, y)) == expected


def test_data_may_come_first():
    assert names(tm.compare(lambda X, y, W, b: loss(W, b, X, y), lambda *args: (dW, db), X, y, W, b)) == [
        "dW",
        "db",
    ]


def test_a_wrong_shape_does_not_move_a_gradient_to_another_argument():
    unsummed = 2 * (X @ W + b - y) / y.size  # the shape of y
    report = tm.compare(loss, lambda *args: (dW, unsummed), W, b, X, y)
    assert (report.first_wrong, report.cause.kind) == ("db", "shape")


def test_scalars_lists_integers_tensors_and_frames():
    pd = pytest.importorskip("pandas")
    assert names(tm.compare(lambda a, n: a**n, lambda a, n: n * a ** (n - 1), 1.5, 3)) == ["da"]
    assert names(
        tm.compare(lambda p: p[0] * p[1] ** 2, lambda p: (p[1] ** 2, 2 * p[0] * p[1]), [2.0, 3.0])
    ) == ["dp"]
    assert names(tm.compare(lambda x: np.sum(x**2), lambda x: 2 * x, np.arange(3))) == ["dx"]
    assert names(tm.compare(loss, gradients, tm.Tensor(W, requires_grad=True), b, X.tolist(), y)) == [
        "dW",
        "db",
    ]
    report = tm.compare(
        lambda W, X: np.sum((X @ W).to_numpy() ** 2), lambda W, X: 2 * X.T @ X @ W, W, pd.DataFrame(X)
    )
    assert names(report) == ["dW"]


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ({"dW": dW, "dbb": db}, ValueError, "'dbb' matches no argument.*Did you mean 'db'"),
        ({"dW": dW, "W": dW}, ValueError, "two gradients for W"),
        ({}, ValueError, "no gradient"),
        (None, TypeError, "return missing"),
        ({"dW": "text"}, TypeError, "not an array"),
    ],
)
def test_results_that_cannot_be_read(result, error, message):
    with pytest.raises(error, match=message):
        tm.compare(loss, lambda *args: result, W, b, X, y)


@pytest.mark.parametrize("convert", [lambda x: x, foreign], ids=["tape", "differences"])
def test_arguments_come_back_untouched(convert):
    def writing_loss(w, X):
        X -= 1
        w *= 2
        return np.sum(X @ convert(w))

    def writing_hand(w, X):
        X -= 1
        w[...] = 2 * X.sum(0)
        return w

    w, data = np.ones(3), X.copy()
    tm.compare(writing_loss, writing_hand, w, data).assert_ok()
    assert np.array_equal(data, X) and np.array_equal(w, np.ones(3))


def test_a_cache_kept_by_the_forward_holds_arrays_for_hand():
    class Layer:
        def forward(self, w):
            self.a = np.tanh(w)
            return self.a.sum()

        def backward(self, w):
            return 1 - self.a**2

    layer = Layer()
    tm.compare(layer.forward, layer.backward, b).assert_ok()
    assert not vars(layer)


def test_unseeded_dropout_is_named_and_a_passed_generator_is_fine():
    def dropped(W, rng):
        return np.sum(W * rng.random(W.shape))

    report = tm.compare(lambda W: dropped(W, np.random.default_rng()), np.ones_like, W)
    assert report.verdict == "inconclusive" and "not repeatable" in report.notes[0]
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        report.assert_ok()
    tm.compare(dropped, lambda W, rng: rng.random(W.shape), W, np.random.default_rng()).assert_ok()


def named_loss(W, b, X, y):
    Z = X @ W + b
    return np.mean(np.sum((Z - y) ** 2, axis=1)) / 2, {"A0": X, "Z": Z, "unused": np.tanh(Z)}


@pytest.mark.parametrize(
    ("in_dZ", "in_dW", "first_wrong"),
    [(5, 5, None), (1, 5, None), (1, 1, "dZ"), (5, 25, "dW"), (25, 5, "dZ")],
)
def test_the_mean_may_be_taken_in_dZ_or_in_dW_but_only_once(in_dZ, in_dW, first_wrong):
    error = X @ W + b - y
    grads = {
        "dZ": error / in_dZ,
        "dW": X.T @ error / in_dW,
        "db": error.sum(0) / in_dW,
        "dA0": error @ W.T / in_dZ,
    }
    report = tm.compare(named_loss, lambda *args: grads, W, b, X, y)
    assert report.first_wrong == first_wrong
    assert report.cause.kind == "scale" if first_wrong else report.verdict == "pass"


def test_an_intermediate_that_the_loss_does_not_use_is_not_checked():
    report = tm.compare(named_loss, lambda *args: {"dunused": y, "dW": dW}, W, b, X, y)
    assert names(report) == ["dW"] and "unused" in report.unchecked


def test_nan_fails_in_the_hand_and_is_inconclusive_in_the_reference():
    assert tm.compare(np.sum, lambda x: x * np.nan, b).verdict == "fail"
    report = tm.compare(lambda x: np.sum(np.sqrt(x)), lambda x: 0.5 / np.sqrt(x), np.array([1.0, -1.0]))
    assert report.verdict == "inconclusive" and "NaN" in report.notes[-1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("scale", [1e-7, 1, 1e4])
def test_the_tolerance_follows_scale_and_dtype(dtype, scale):
    def scaled(w, scale):
        return scale * np.sum(np.tanh(w))

    w = W.astype(dtype)
    assert tm.compare(scaled, lambda w, s: s * (1 - np.tanh(w) ** 2), w, scale).verdict == "pass"
    assert tm.compare(scaled, lambda w, s: s * (1 - np.tanh(w) ** 2) * 1.001, w, scale).verdict == "fail"


def test_float32_inside_the_hand_is_no_mistake():
    def hand(w):
        return (1 - np.tanh(w).astype(np.float32) ** 2) * np.float64(1)

    tm.compare(lambda w: np.sum(np.tanh(w)), hand, W.astype(np.float32)).assert_ok()


@pytest.mark.parametrize(
    ("in_loss", "in_hand", "kind"), [(1e-9, 0, None), (0, 1e-8, None), (1e-3, 0, "epsilon")]
)
def test_an_epsilon_in_a_logarithm_counts_only_if_it_matters(in_loss, in_hand, kind):
    report = tm.compare(
        lambda p: np.sum(np.log(p + in_loss)), lambda p: 1 / (p + in_hand), np.array([0.2, 0.3, 0.5])
    )
    assert (report.verdict, report.cause and report.cause.kind) == ("fail" if kind else "pass", kind)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((W, X[:1]), "one example"),
        ((W, 0 * X), "gradient is zero"),
        ((100 * W, X), "saturated"),
        ((W, X), None),
    ],
)
def test_notes_on_a_point_that_proves_little(args, words):
    report = tm.compare(
        lambda W, X: np.sum(np.tanh(X @ W)), lambda W, X: X.T @ (1 - np.tanh(X @ W) ** 2), *args
    )
    assert report.verdict == "pass"
    assert words in " ".join(report.notes) if words else not report.notes


def softmax(a):
    return np.exp(a) / np.sum(np.exp(a))


@pytest.mark.parametrize("convert", [lambda x: x, foreign], ids=["tape", "differences"])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_a_jacobian_is_checked_entry_by_entry(convert, shape):
    a = np.array([0.3, -1.0, 0.8]).reshape(shape)
    J = np.diagflat(softmax(a)) - np.outer(softmax(a), softmax(a))
    tm.compare(lambda a: softmax(convert(a)), lambda a: J, a).assert_ok()
    J[1, 0] *= -1
    report = tm.compare(lambda a: softmax(convert(a)), lambda a: J, a)
    assert report.rows[0].wrong_entries == [(1, 0) if len(shape) == 1 else (1, 0, 0, 0)]
    assert "da[1, 0" in str(report)
    assert convert is foreign or report.cause.kind == "softmax"


def test_an_elementwise_derivative_stands_for_its_diagonal_jacobian():
    tm.compare(np.tanh, lambda z: 1 - np.tanh(z) ** 2, W).assert_ok()
    assert tm.compare(softmax, lambda a: softmax(a) * (1 - softmax(a)), b).cause.kind == "softmax"


def test_a_huge_jacobian_is_refused():
    with pytest.raises(ValueError, match="limits are"):
        tm.compare(np.tanh, np.ones_like, np.ones(20_000))


def test_to_dict_is_strict_json():
    result = json.loads(
        json.dumps(tm.compare(loss, lambda *args: (-dW, db[:, None]), W, b, X, y).to_dict(), allow_nan=False)
    )
    assert (result["verdict"], result["first_wrong"], result["cause"]["kind"]) == ("fail", "dW", "sign")
    assert [row["error"] for row in result["rows"]] == [pytest.approx(2), None]


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", "{x} $\\frac$ 'q'"])
def test_names_stay_text(name):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    report = tm.compare(lambda p: np.sum(np.tanh(p[name])), lambda p: {name: 1 - p[name] ** 2}, {name: W})
    assert name in report.cause.text and name in report.right
    assert "<script>" not in report._repr_html_()
    figure = report.plot()
    figure.canvas.draw()
    assert figure.axes[0].get_title() == f"d{name}: hand"
    pyplot.close(figure)


def test_plot_shows_hand_auto_and_difference():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    report = tm.compare(loss, lambda *args: (3 * dW, db), W, b, X, y)
    figure = report.plot()
    np.testing.assert_allclose([ax.images[0].get_array() for ax in figure.axes[:3]], [3 * dW, dW, 2 * dW])
    pyplot.close(figure)
    with pytest.raises(ValueError, match="No row is called 'dZ'"):
        report.plot("dZ")


def test_a_captured_tensor_is_a_constant_and_keeps_its_tape():
    w = tm.Tensor([1.0, 2.0], requires_grad=True)
    h = w * 3

    def loss(x):
        return (x * h * w).sum(), {"w": w, "h": h}

    tm.compare(loss, lambda x: np.array([3.0, 12.0]), np.array([0.5, -1.0])).assert_ok()
    assert w.grad is None and h.name is None
    h.sum().backward()
    np.testing.assert_array_equal(w.grad, [3, 3])
