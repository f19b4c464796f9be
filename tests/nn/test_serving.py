"""Compiled prediction gives what the layers would, whatever has happened to the model since."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import tinygrad_mlp as tm
from tinygrad_mlp.compiler import reuse
from tinygrad_mlp.nn import inference, serving
from tinygrad_mlp.sklearn import MLPClassifier, MLPRegressor

X = np.random.default_rng(0).normal(size=(5000, 4)).astype(np.float32)
ROWS = X[:6]


@pytest.fixture
def eager_calls(monkeypatch):
    """Makes compiling pay at once, and lists the calls that are still eager."""
    calls, eagerly = [], inference._eagerly
    monkeypatch.setattr(serving, "_COMPILING_COST", 0)
    monkeypatch.setattr(inference, "_eagerly", lambda *args: calls.append(1) or eagerly(*args))
    return calls


@pytest.fixture
def compilations(monkeypatch):
    made, compile_routine = [], reuse.compile_routine
    monkeypatch.setattr(reuse, "_shelves", {})
    monkeypatch.setattr(reuse, "compile_routine", lambda r, _: made.append(1) or compile_routine(r, False))
    return made


def mlp(**settings):
    return tm.MLP([4, 8, 3], "tanh", **{"head": "softmax", "seed": 0} | settings)


def by_hand(model, X):
    (W1, b1), (W2, b2) = (layer.in_raw_units() for layer in model.layers)
    return softmax(np.tanh(np.asarray(X, float) @ W1.T + b1) @ W2.T + b2, axis=-1)


def warmed(predict, X=ROWS):
    for _ in range(3):
        predict(X)


def test_only_calls_that_keep_coming_are_compiled(compilations):
    model = mlp()
    model.predict_proba(np.tile(X, (20, 1)))
    model = mlp()
    for _ in range(100):
        model.predict_proba(ROWS)
    assert not compilations
    for _ in range(1500):
        model.predict_proba(ROWS)
    assert len(compilations) == 1


def test_new_batch_sizes_share_a_few_programs(eager_calls, compilations):
    model = mlp()
    for rows in [*range(1, 140), *range(2040, 5000, 97)]:
        assert_allclose(model.predict_proba(X[:rows]), by_hand(model, X[:rows]), atol=1e-6)
    assert len(compilations) <= 12
    assert not eager_calls


@pytest.mark.parametrize(
    "rows",
    [ROWS[0], ROWS.tolist(), np.asfortranarray(ROWS), X[:12:2], ROWS.astype(np.int8), X[:4099]],
    ids=["one example", "list", "by columns", "strided", "integers", "several blocks"],
)
def test_rows_as_users_hold_them(eager_calls, rows):
    model = mlp(dropout=0.5)
    warmed(model.predict_proba, rows)
    first = model.predict_proba(rows)
    model.predict_proba(np.zeros_like(rows))
    assert_allclose(first, by_hand(model, rows), atol=1e-6)
    assert not eager_calls


def _set_weight(model):
    model.layers[0].weight = tm.Tensor(np.ones((4, 8), np.float32), requires_grad=True).T.detach()


def _standardise(model):
    tm.fit(model, X[:64] * 9 + 5, np.arange(64) % 3, 1, standardize=True, backend="eager")


class Doubled(tm.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "written weights": lambda m: m.layers[0].weight.data.fill(0.3),
    "loaded weights": lambda m: m.load_state_dict(mlp(seed=1).state_dict()),
    "a new Tensor": _set_weight,
    "a new layer": lambda m: m.layers.__setitem__(1, tm.nn.Linear(8, 5, seed=3)),
    "one more layer": lambda m: m.layers.append(tm.nn.Linear(3, 2, seed=3)),
    "no bias": lambda m: setattr(m.layers[1], "bias", None),
    "scales": _standardise,
    "head": lambda m: setattr(m, "head", "sigmoid"),
    "classes": lambda m: setattr(m, "classes", np.array(["a", "b", "c"])),
    "activation": lambda m: setattr(m, "activation", tm.relu),
    "own activation": lambda m: setattr(m, "activation", lambda z: z - z.mean(0)),
    "squash": lambda m: setattr(m, "squash", True),
    "a layer's class": lambda m: setattr(m.layers[0], "__class__", Doubled),
    "a layer's forward": lambda m: setattr(m.layers[1], "forward", lambda x: x[:, :3]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_predicts_as_it_now_is(eager_calls, compilations, change):
    model = mlp()
    model.layers[1].bias.data = [0.1, 0.2, 0.3]
    warmed(model.predict_proba), warmed(model.predict)
    change(model)
    scores = model(ROWS).detach().numpy()
    best = scores.argmax(axis=1) if model.head == "softmax" else scores > 0
    for _ in range(3):
        expected = softmax(scores, axis=1) if model.head == "softmax" else expit(scores)
        assert_allclose(model.predict_proba(ROWS), expected, atol=1e-6)
        assert_array_equal(model.predict(ROWS), best if model.classes is None else model.classes[best])


def test_a_patched_class_is_heard(eager_calls, compilations, monkeypatch):
    model, forward = mlp(), tm.nn.Linear.forward
    warmed(model.predict_proba)
    monkeypatch.setattr(tm.nn.Linear, "forward", lambda self, x: 0 * forward(self, x))
    assert_allclose(model.predict_proba(ROWS), 1 / 3, rtol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_goes_its_own_way(eager_calls, compilations, duplicate):
    model = mlp()
    warmed(model.predict_proba)
    twin = duplicate(model)
    twin.layers = mlp(seed=1).layers
    for each in twin, model, twin:
        assert_allclose(each.predict_proba(ROWS), by_hand(each, ROWS), atol=1e-6)


@pytest.mark.parametrize(("rows", "bad"), [(6, np.nan), (6, 1e300), (4099, np.inf)])
def test_a_bad_row_is_still_named(eager_calls, rows, bad):
    model, table = mlp(), X[:rows].astype(float)
    warmed(model.predict_proba, table)
    table[-2, 1] = bad
    with pytest.raises(ValueError, match=f"row {rows - 2}, column 1"):
        model.predict_proba(table)
    with pytest.raises(tm.ShapeError, match=r"shape \(7, 3\)"):
        model.predict_proba(X[:7, :3])


def test_threads_get_their_own_answers(eager_calls):
    models = mlp(), mlp(seed=1)
    jobs = [(models[i % 2], X[i : i + 512]) for i in range(300)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda job: job[0].predict_proba(job[1]), jobs))
    assert_allclose(answers, [by_hand(*job) for job in jobs], atol=1e-6)
    assert len(eager_calls) < len(jobs)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_estimators_follow_their_attributes(eager_calls, compilations, kind):
    estimator = kind(hidden_layer_sizes=5, max_iter=1, backend="eager").fit(X[:50], X[:50, 0] > 0)
    predict = (lambda X: estimator.predict_proba(X)[:, 1]) if kind is MLPClassifier else estimator.predict
    warmed(predict)
    estimator.coefs_[0] *= 2
    estimator.intercepts_[1] = np.array([0.5], np.float32)
    estimator.set_params(activation="tanh").out_activation_ = "logistic"
    (W1, W2), (b1, b2) = estimator.coefs_, estimator.intercepts_
    for _ in range(3):
        assert_allclose(predict(ROWS), expit(np.tanh(ROWS @ W1 + b1) @ W2 + b2)[:, 0], atol=1e-6)
    assert not eager_calls
