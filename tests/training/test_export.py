import json

import numpy as np
import onnx
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tm
from tests.training.problem import NAMES, Mixed, X, fit, mlp, y
from tinygrad_mlp import nn
from tinygrad_mlp.sklearn import MLPClassifier, MLPRegressor

onnxruntime = pytest.importorskip("onnxruntime")  # which comes late for a new Python
DTYPES = ["float32", "float64"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Exports a model, and gives ONNX Runtime's function of it, which has the file's `metadata`."""
    path, options = tmp_path_factory.mktemp("export") / "model.onnx", onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def export(model, example=None):
        tm.export(model, path, example)
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

        def run(*inputs):
            return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})[
                0
            ]

        run.metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
        return run

    return export


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 2e-5 if found.dtype == np.float32 else 1e-10
    assert_allclose(found, expected, tolerance, tolerance * np.abs(expected).max(initial=1))


def drawn(rows, columns, dtype):
    return np.random.default_rng(rows).normal(size=(rows, columns)).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", nn.ACTIVATIONS)
@pytest.mark.parametrize("head", ["softmax", "squash", "sigmoid", "linear", "poisson"])
def test_every_activation_and_head(exported, activation, head, dtype):
    rng = np.random.default_rng([*activation.encode(), *head.encode(), *dtype.encode()])
    sizes = [*rng.integers(1, 42, rng.integers(2, 4)), rng.integers(1, 4) + (head in ("softmax", "squash"))]
    model = tm.MLP(sizes, activation, head.replace("squash", "softmax"), head == "squash", 0.5, dtype, rng)
    for layer in model.layers:
        layer.bias.data = rng.normal(size=layer.bias.shape)
    run, predict = exported(model), model.predict if head in ("linear", "poisson") else model.predict_proba
    for rows in (0, 1, 53):
        assert_same(run(drawn(rows, sizes[0], dtype)), predict(drawn(rows, sizes[0], dtype)))
    assert model.training


@given(st.data(), st.sampled_from(DTYPES), st.integers(1, 60))
def test_drawn_stacks_of_layers(exported, data, dtype, rows):
    makers = [
        lambda: nn.Linear(5, 5, bias=False, dtype=dtype, seed=1),
        lambda: nn.LayerNorm(5, dtype=dtype),
        lambda: nn.BatchNorm(5, momentum=0.5, dtype=dtype),
        nn.Dropout,
        lambda: data.draw(st.sampled_from(list(nn.ACTIVATIONS))),
    ]
    layers = [make() for make in data.draw(st.lists(st.sampled_from(makers), max_size=5))]
    model = nn.Sequential(nn.Linear(3, 5, dtype=dtype, seed=0), *layers)
    model(drawn(9, 3, dtype))  # which moves the running statistics
    assert_same(exported(model)(drawn(rows, 3, dtype)), model.eval()(drawn(rows, 3, dtype)).numpy())


def written(x):
    out = np.zeros_like(x)
    out[:, ::2] = x[:, :2] ** 2
    out[:, [1]] += 3
    return out


def attention(x):
    tokens = x.reshape(len(x), 2, 2)
    return (tm.softmax(tokens @ tokens.mT) @ tokens).reshape(len(x), -1)


UNARY = "sin cos tan sinh cosh arcsinh expm1 exp2 cbrt square sign floor ceil trunc rint round"
ORDINARY = [
    lambda x: np.stack([getattr(np, name)(x) for name in UNARY.split()]),
    lambda x: np.log2(abs(x)) + np.log10(abs(x)) + np.log1p(abs(x)) + np.arccosh(2 + x * x) + 1 / x,
    lambda x: np.arctanh(np.tanh(x) / 2) + np.hypot(x, 2) + np.logaddexp(x, 1) + x % 0.7 + x // 0.7,
    lambda x: np.where((x > 0) & ~(x >= 1) | (x != x[:, :1]), np.clip(x, -1, 1), np.isfinite(x)),
    lambda x: x.max(1) - x.min(1) + x.std(1) + x.prod(1) + tm.logsumexp(x, 1) + tm.norm(x, axis=1),
    lambda x: x / len(x) - x.mean(0) + x.var() + np.ones((len(x), 1), x.dtype),
    lambda x: np.concatenate([x[:, ::-1], x[:, -1:], x[:, 1, None], x[..., [3, 0]], np.ones((len(x), 1))], 1),
    lambda x: x[np.arange(len(x)), x.argmax(1)] + x[:, 0] * x.argmin(1) + (x > 0).any(1),
    lambda x: x.reshape(-1, 2, 2)[:, [1, 0], [0, 0]] + x.reshape(-1, 2, 1, 2)[:, [1, 0], :, 1][..., 0].T,
    lambda x: np.sort(x, 1) + np.cumsum(x, 1) + np.roll(x, 1, 1) + np.pad(x[:, 1:], ((0, 0), (1, 0))),
    lambda x: np.einsum("ni,nj->nij", x, x) * tm.log(tm.softmax(x))[:, None] + tm.log_softmax(x)[..., None],
    lambda x: x @ x.T,
    tm.grad(lambda x: np.tanh(x[:, 1:] * x[:, :1]).sum()),
    lambda x: x[:, np.array([True, False, False, True])],
    attention,
    written,
    lambda x: x,
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", ORDINARY)
def test_ordinary_ops_at_any_number_of_rows(exported, function, dtype):
    run = exported(nn.Sequential(function), drawn(3, 4, dtype))
    for rows in (1, 4, 70):
        assert_same(run(drawn(rows, 4, dtype)), np.asarray(function(tm.Tensor(drawn(rows, 4, dtype)))))


STREAM = tm.RandomStream(0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.linalg.inv(x[:, :, None] * x[:, None] + np.eye(4)), "'inv' has no ONNX form"),
        (tm.custom_op(np.sin, lambda g, out, x: g), "has no ONNX form"),
        (lambda x: np.stack([row * 2 for row in x]), "any number of rows"),
        (lambda x: x / len(x) ** 0.5, "any number of rows"),
        (lambda x: x * (2 if len(x) > 100 else 3), "any number of rows"),
        (lambda x: x * np.linspace(0, 1, len(x))[:, None], "any number of rows"),
        (lambda x: x if x.sum() > 0 else -x, r"x\.sum\(\) > 0"),
        (lambda x: x + STREAM.normal(x.shape), "RandomStream"),
    ],
)
def test_what_cannot_be_exported_is_refused(function, message, tmp_path):
    with pytest.raises(tm.UnsupportedError, match=message):
        tm.export(nn.Sequential(function), tmp_path / "model.onnx", X)
    assert not list(tmp_path.iterdir())


def test_scales_names_and_labels_travel(exported):
    frame = pd.DataFrame(X * 50 + 1000, columns=["a", 'b"\n', "größe", "d"])
    classifier, regressor = mlp(), mlp(1, head="linear")
    fit(classifier, frame, NAMES[y])
    fit(regressor, frame, X[:, 0] * 1e4)
    run = exported(classifier, frame[frame.columns[::-1]])
    assert run.metadata == {"columns": list(frame), "classes": list(NAMES)}
    assert_same(run(frame.to_numpy()), classifier.predict_proba(frame))
    assert_same(exported(regressor)(frame.to_numpy()), regressor.predict(frame))


def test_several_inputs_and_unknown_codes(exported):
    model = Mixed()
    with pytest.raises(ValueError, match="example="):
        exported(model)
    run = exported(model, (X[:1], y[:1]))
    assert_same(run(X, y), model.eval()(X, y).numpy())
    with pytest.raises(Exception, match="out of data bounds"):
        run(X, y - 1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimators(exported):
    settings = {"max_iter": 2, "backend": "eager"}
    classifier, regressor = MLPClassifier(**settings).fit(X, (y > 0) + 4), MLPRegressor(**settings).fit(X, y)
    run = exported(classifier)
    assert_same(run(X), classifier.predict_proba(X))
    assert_array_equal(run.metadata["classes"], [4, 5])
    assert_same(exported(regressor)(X), regressor.predict(X))
