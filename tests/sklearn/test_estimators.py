import inspect
import pickle
from importlib.metadata import version

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info, threadpool_limits

import tinygrad_mlp as tm
from tinygrad_mlp.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(80, 4))
LABELS = np.array(["ant", "bee", "cat"])[X[:, :3].argmax(axis=1)]
SMALL = {
    "hidden_layer_sizes": (6, 5),
    "max_iter": 12,
    "batch_size": 32,
    "random_state": 0,
    "backend": "numpy",
}


def flat(estimator):
    return np.concatenate(estimator.coefs_ + estimator.intercepts_, axis=None)


QUICK = {"hidden_layer_sizes": 16, "max_iter": 40, "learning_rate_init": 0.03, "backend": "eager"}


@parametrize_with_checks([MLPClassifier(**QUICK), MLPRegressor(**QUICK)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_every_parameter_has_scikit_learns_place_and_default(kind):
    ours = inspect.signature(kind).parameters
    for place, theirs in enumerate(
        inspect.signature(getattr(neural_network, kind.__name__)).parameters.values()
    ):
        assert (ours[theirs.name].default, ours[theirs.name].kind) == (theirs.default, theirs.kind)
        assert theirs.kind is theirs.KEYWORD_ONLY or list(ours)[place] == theirs.name


SGD = {"solver": "sgd", "learning_rate_init": 0.05}


@pytest.mark.parametrize(
    ("kind", "y", "settings"),
    [
        (MLPClassifier, LABELS, {"epsilon": 1e-3, "backend": None}),
        (MLPClassifier, X[:, 0] > 0, {"activation": "logistic", "tol": 0.01, "n_iter_no_change": 3}),
        (MLPClassifier, (X > 0) * 1, {"activation": "tanh"}),
        (
            MLPClassifier,
            X[:, 0] > 0,
            {"early_stopping": True, "validation_fraction": 0.3, "n_iter_no_change": 2},
        ),
        (MLPClassifier, LABELS, SGD | {"learning_rate": "invscaling", "nesterovs_momentum": False}),
        (MLPClassifier, LABELS, SGD | {"learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 1}),
        (MLPClassifier, LABELS, {"solver": "lbfgs"}),
        (MLPRegressor, X[:, 0], SGD | {"momentum": 0, "activation": "identity", "early_stopping": True}),
        (MLPRegressor, X[:, :2], {}),
        (MLPRegressor, np.round(X[:, :2] ** 2), {"loss": "poisson"}),
        (MLPRegressor, X[:, 0], {"solver": "lbfgs"}),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_unshuffled_training_equals_scikit_learns(kind, y, settings, weighted):
    batch_size = "auto" if weighted else 32  # several batches are alike only without weights
    settings = SMALL | {"shuffle": False, "alpha": 0.3, "batch_size": batch_size} | settings
    weights = np.arange(80) % 4 if weighted else None
    ours = kind(**settings).fit(X, y, weights)
    del settings["backend"]
    theirs = getattr(neural_network, kind.__name__)(**settings).fit(X, y, weights)
    assert_allclose(flat(ours), flat(theirs), atol=1e-8)
    for name, value in vars(theirs).items():
        if name.endswith("_") and name not in ("coefs_", "intercepts_"):
            assert getattr(ours, name) == pytest.approx(value), name
    for method in ("predict", "predict_proba", "predict_log_proba"):
        if hasattr(theirs, method):
            assert getattr(ours, method)(X) == pytest.approx(getattr(theirs, method)(X), abs=1e-7)


@pytest.mark.parametrize("settings", [{}, {"early_stopping": True}, SGD | {"learning_rate": "invscaling"}])
def test_warm_starts_add_up_even_through_pickles(settings):
    settings = SMALL | {"dropout": 0.2, "n_iter_no_change": 99} | settings
    long, short = MLPClassifier(**settings), MLPClassifier(**settings | {"max_iter": 4, "warm_start": True})
    for _ in range(3):
        short = pickle.loads(pickle.dumps(short.fit(X, LABELS)))
    assert_array_equal(flat(short), flat(long.fit(X, LABELS)))
    assert short.loss_curve_ == long.loss_curve_


def test_partial_fits_add_up():
    stepwise = MLPClassifier(**SMALL)
    for _ in range(12):
        stepwise.partial_fit(X, LABELS, classes=["cat", "ant", "bee"])
    assert_array_equal(flat(stepwise), flat(MLPClassifier(**SMALL).fit(X, LABELS)))
    with pytest.raises(ValueError, match="unknown label 'dog' in row 1"):
        stepwise.partial_fit(X[:2], ["ant", "dog"])


def test_frames_and_sparse_matrices_equal_arrays():
    expected = MLPClassifier(**SMALL).fit(X, LABELS).predict_proba(X)
    for data in (sparse.csc_matrix(X), pd.DataFrame(X, columns=list("abcd"))):
        assert_allclose(MLPClassifier(**SMALL).fit(data, pd.Series(LABELS)).predict_proba(data), expected)


def test_class_weights_are_sample_weights_by_class():
    expected = MLPClassifier(**SMALL).fit(X, LABELS, np.where(LABELS == "bee", 5, 1))
    assert_allclose(flat(MLPClassifier(**SMALL, class_weight={"bee": 5}).fit(X, LABELS)), flat(expected))


def test_own_loss_and_activation():
    own = MLPRegressor(lambda p, y: (p - y) ** 2 / 2, activation=lambda z: np.maximum(z, 0), **SMALL)
    assert_allclose(flat(own.fit(X, X[:, 0])), flat(MLPRegressor(**SMALL).fit(X, X[:, 0])))


def test_the_validation_loss_has_no_penalty_or_dropout():
    estimator = MLPClassifier(**SMALL, alpha=1.0, dropout=0.5).fit(
        X[:60], LABELS[:60], X_val=X[60:], y_val=LABELS[60:]
    )
    chances = estimator.predict_proba(X[60:])[LABELS[60:, None] == estimator.classes_]
    assert len(estimator.validation_loss_curve_) == 12
    assert estimator.validation_loss_curve_[-1] == pytest.approx(-np.log(chances).mean())


def test_writes_to_the_coefficients_count():
    estimator = pickle.loads(pickle.dumps(MLPRegressor(**SMALL).fit(X, X[:, 0])))
    estimator.coefs_[-1][:] = 0
    estimator.intercepts_[-1] = np.array([7.0])
    assert_array_equal(estimator.predict(X), np.full(80, 7))


def test_trouble_is_reported():
    with pytest.warns(ConvergenceWarning):
        fitted = MLPRegressor(**SMALL).fit(X, X[:, 0])
    bad = np.where(np.arange(320).reshape(80, 4) == 22, np.nan, X)
    for call in (fitted.predict, lambda X: clone(fitted).fit(X, X[:, 0])):
        with pytest.raises(ValueError, match="NaN in row 5, column 2"):
            call(bad)
    with pytest.raises(ValueError, match="y holds NaN in row 5"):
        clone(fitted).fit(X, bad[:, 2])
    with pytest.raises(ValueError, match="in row 1"):
        MLPClassifier().fit(X[:3], pd.Series(["ant", None, "bee"]))
    with pytest.raises(ValueError, match="diverged"):
        MLPRegressor(**SMALL, solver="sgd").fit(X * 1e100, X[:, 0])


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (MLPClassifier(**SMALL), LABELS),
        (MLPClassifier(**SMALL), X[:, :3].argmax(axis=1) + 1),
        (MLPRegressor(**SMALL, loss="poisson"), abs(X[:, 0])),
    ],
)
def test_the_saved_model_inside_predicts_the_same(tmp_path, estimator, y):
    tm.save(estimator.fit(X, y).model_, tmp_path / "model")
    assert_array_equal(tm.load(tmp_path / "model").predict(X), estimator.predict(X))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_a_custom_loss_pairs_the_rows_up(solver):
    flat, column = (
        MLPRegressor(**SMALL, solver=solver, loss=loss).fit(X, X[:, 0]).predict(X)
        for loss in (lambda p, y: (p.ravel() - y) ** 2, lambda p, y: (p - y) ** 2)
    )
    assert_allclose(flat, column)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (
            MLPClassifier(**SMALL, early_stopping=True, dropout=0.2, class_weight={"bee": 2}),
            pd.Series(LABELS),
        ),
        (MLPClassifier(**SMALL, solver="lbfgs", class_weight={3: 2}), (X[:, 0] > 0) + 3),
        (MLPClassifier(**SMALL | SGD, learning_rate="invscaling"), X > 0),
        (MLPRegressor(**SMALL | {"random_state": np.random.RandomState(0)}), X[:, :2]),
    ],
)
def test_a_saved_estimator_comes_back_and_carries_on(tmp_path, estimator, y):
    frame = pd.DataFrame(X, columns=list("abcd"))
    tm.save(estimator.set_params(warm_start=True).fit(frame, y), tmp_path / "model")
    loaded = tm.load(tmp_path / "model")
    assert repr(loaded).split("RandomState")[0] == repr(estimator).split("RandomState")[0]
    for name in vars(estimator):
        if name.endswith("_") and name != "model_":
            np.testing.assert_equal(getattr(loaded, name), getattr(estimator, name))
    assert_array_equal(loaded.predict(frame), estimator.predict(frame), strict=True)
    assert_array_equal(flat(loaded.fit(frame, y)), flat(estimator.fit(frame, y)))


def test_an_estimator_that_a_file_cannot_hold_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not fitted"):
        tm.save(MLPRegressor(), tmp_path / "model")
    with pytest.raises(ValueError, match="estimator's activation"):
        tm.save(MLPRegressor(**SMALL, activation=np.sin).fit(X, X[:, 0]), tmp_path / "model")


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_a_warm_fit_leaves_the_arrays_that_were_kept(solver):
    estimator = MLPRegressor(**SMALL, solver=solver, warm_start=True).fit(X, X[:, 0])
    kept, before = estimator.coefs_ + estimator.intercepts_, flat(estimator)
    assert (flat(estimator.fit(X, X[:, 1])) != before).any()
    assert_array_equal(np.concatenate(kept, axis=None), before)


@pytest.mark.parametrize("y", [LABELS, X[:, 0] > 0, (X > 0) * 1, sparse.csr_matrix(X > 0), X[:, 0]])
@pytest.mark.parametrize("change", [{}, {"out_activation_": "identity"}, {"activation": "tanh"}])
def test_a_rebuilt_or_changed_estimator_predicts_as_scikit_learns(y, change):
    kind = MLPRegressor if y.dtype == float else MLPClassifier
    theirs = getattr(neural_network, kind.__name__)(
        hidden_layer_sizes=(6, 5), max_iter=3, random_state=0
    ).fit(X.astype("f4"), y)
    fitted, rebuilt = kind(**SMALL).fit(X.astype("f4"), y), kind()
    for name in ("coefs_", "intercepts_", "out_activation_", "n_layers_", "n_outputs_", "classes_"):
        for ours in (fitted, rebuilt) if hasattr(theirs, name) else ():
            setattr(ours, name, getattr(theirs, name))
    for estimator in (theirs, fitted, rebuilt):
        vars(estimator).update(change)
    method = "predict" if kind is MLPRegressor else "predict_proba"
    for ours in (fitted, rebuilt):  # float64 rows get float64 arithmetic
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-12, strict=True)
    found, expected = fitted.predict(X), theirs.predict(X)
    assert sparse.issparse(found) == sparse.issparse(y)
    assert found.shape == expected.shape and (kind is MLPRegressor or not (found != expected).sum())


def test_multi_label_targets_may_be_signs():
    signs, bits = (MLPClassifier(**SMALL).fit(X, y) for y in (np.sign(X), X > 0))
    assert_array_equal(flat(signs), flat(bits))


def test_divergence_ends_early_stopping_on_its_best_epoch():
    settings = SMALL | {"solver": "sgd", "learning_rate_init": 3, "batch_size": 72, "max_iter": 99}
    estimator = MLPRegressor(**settings, activation="identity", early_stopping=True, n_iter_no_change=99)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        estimator.fit(X, X[:, 0], X_val=X[:9], y_val=X[:9, 0])
    assert estimator.score(X[:9], X[:9, 0]) == pytest.approx(np.nanmax(estimator.validation_scores_))


def test_errors_name_the_users_labels_and_columns():
    lone = "only 1 member" if version("scikit-learn").startswith("1.7.") else r"\['b'\]"  # 1.7 names none
    with pytest.raises(ValueError, match=lone):
        MLPClassifier(early_stopping=True).fit(X, ["a"] * 79 + ["b"])
    with pytest.raises(ValueError, match=r"warm_start needs.*\['ant' 'bee'\]"):
        MLPClassifier(**SMALL, warm_start=True).fit(X, LABELS).fit(X[:2], ["ant", "bee"])
    with pytest.raises(ValueError, match="row 0, column 'age'"):
        MLPClassifier().fit(pd.DataFrame(X, columns=list("abcd")).assign(age=np.nan), LABELS)


def search(n_jobs):
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(**SMALL | {"backend": None, "batch_size": 20}))
    grid = GridSearchCV(
        pipeline, {"mlpclassifier__alpha": [0.01, 1]}, scoring="neg_log_loss", cv=2, n_jobs=n_jobs
    )
    return grid.fit(X, LABELS).cv_results_["mean_test_score"]


def test_a_search_on_a_dask_cluster_equals_a_serial_one():
    distributed = pytest.importorskip("distributed")
    with threadpool_limits(1):
        serial = search(n_jobs=1)
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        assert_array_equal(search(n_jobs=-1), serial)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        assert {pool["num_threads"] for pools in client.run(threadpool_info).values() for pool in pools} == {
            1
        }
